"""The rows of the tables: each one's config, and the function that measures it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from experiment import Experiment

import clod_torch
from clod_torch import CLOD
from clod_torch.engine.inference import ClassificationTask, ImageRequest, InferenceTask
from clod_torch.engine.tasks import ImageRecord
from clod_torch.errors import raise_first_error
from clod_torch.evaluation.average_precision import compare_rankings, summarize_rankings
from clod_torch.io.files import write_text
from clod_torch.rescoring import Rescorer, ScoredCandidates
from clod_torch.structures import Detections, DetectionTable
from clod_torch.training.rescorer import score_candidates
from clod_torch.visualization.curves import render_pr_curves

_CLASSIFIER_WEIGHTS = [0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0]
_OUT_OF_BUDGET_OFFSET = -10  # ranks the candidates that have no region score below the rest


def _run_on_test_images(experiment: Experiment, model: CLOD, title: str) -> list:
    runner = experiment.runner
    task_class = InferenceTask if model.task == "detection" else ClassificationTask
    task = task_class(model.to(runner.device), runner.cache)
    requests = [ImageRequest(sample.path, sample.size) for sample in experiment.test_samples]
    with experiment.measure_stage(title):
        return raise_first_error(runner.map(title, task, requests))


def measure_detector(experiment: Experiment) -> dict:
    """Measure the DPMs without rescoring."""
    return experiment.summarize_results(experiment.find_test_candidates())


def measure_classification(experiment: Experiment) -> dict:
    """Measure the whole-image classifier that `clod fit` saves."""
    with experiment.measure_stage("fit"):
        model = clod_torch.fit(experiment.config)
    results = _run_on_test_images(experiment, model, "classifying the test images")
    return experiment.summarize_results([result.scores for result in results])


def measure_full_model(experiment: Experiment, half_precision: bool = False) -> dict:
    """Measure the model that `clod fit` saves, and plot its precision-recall curves.

    With `half_precision`, its weights are rounded as the pretrained model's are, so the cached
    encodings do not apply.
    """
    output_directory, classes = experiment.config.out, experiment.classes
    # Candidates are found first so that they are timed separately; later stages hit the cache.
    experiment.find_training_candidates()
    with experiment.measure_stage("classifier and rescorer"):
        model = clod_torch.fit(experiment.config)
    if half_precision:
        model.half().save(output_directory / "half", overwrite=True)
        model = CLOD.load(output_directory / "half")
    candidates = experiment.find_test_candidates()
    results = _run_on_test_images(experiment, model, "rescoring the test candidates")
    detections = [result.detections for result in results]

    before, after = experiment.rank_results(candidates), experiment.rank_results(detections)
    write_text(output_directory / "precision-recall.svg", render_pr_curves(classes, before, after))
    comparison = compare_rankings(before, after, classes, all_points=False)
    return experiment.summarize_results(detections) | comparison


def _add_zero_region_scores(
    rescorer: Rescorer, records: Sequence[ImageRecord], candidates: Sequence[Detections]
) -> ScoredCandidates:
    table = DetectionTable.from_list(candidates, torch.device("cpu"))
    rows = rescorer.select_top_k(table.scores, table.image_index)
    bounds = torch.tensor([record.size.bounds for record in records], dtype=torch.float32)
    return ScoredCandidates.from_candidates(table, rows, torch.zeros(len(rows)), bounds)


def measure_context_rescoring(experiment: Experiment) -> dict:
    """Measure the rescorer with every classifier score set to zero."""
    pipeline = experiment.pipeline
    candidates = experiment.find_training_candidates()
    rescorer = pipeline.create_rescorer(candidates)
    training_table = _add_zero_region_scores(
        rescorer,
        pipeline.select_rescorer_images(experiment.plan.records),
        pipeline.select_rescorer_images(candidates),
    )
    pipeline.fit_rescorer(rescorer, training_table)

    records = experiment.test_records
    test_table = _add_zero_region_scores(rescorer, records, experiment.find_test_candidates())
    rescored = replace(test_table, scores=rescorer(test_table, len(records)).cpu())
    return experiment.summarize_results(rescored.to_list(len(records)))


def measure_summed_scores(experiment: Experiment) -> dict:
    """Measure the detector's score plus a weight times the classifier's.

    The weight is selected on the tuning images, because the detector's scores on its training
    images are biased.
    """
    pipeline, records = experiment.pipeline, experiment.test_records
    candidates = experiment.find_training_candidates()
    rescorer = pipeline.create_rescorer(candidates)  # not fitted: it only defines the budget
    with experiment.measure_stage("classifier"):
        encode = pipeline.fit_encoder()
        pipeline.fit_region_classifier(encode, rescorer, candidates)
    test_candidates = experiment.find_test_candidates()
    svms = [encode.classifier.svm] * len(records)
    with experiment.measure_stage("scoring the test candidates"):
        table = score_candidates(
            experiment.runner, rescorer, encode, svms, records, test_candidates
        )

    def sum_scores(weight: float) -> list[Detections]:
        offsets = (weight * table.region_scores).nan_to_num(_OUT_OF_BUDGET_OFFSET)
        return replace(table, scores=table.scores + offsets).to_list(len(records))

    def compute_tuning_map(weight: float) -> float:
        rankings = experiment.rank_results(sum_scores(weight), experiment.tuning_indices)
        return summarize_rankings(rankings, experiment.classes, all_points=True)["map"]

    best_weight = max(_CLASSIFIER_WEIGHTS, key=compute_tuning_map)
    return experiment.summarize_results(sum_scores(best_weight)) | {"weight": best_weight}


class Row(NamedTuple):
    arguments: str  # for `clod fit`
    measure: Callable[[Experiment], dict]


_VOC = "--config voc2007"
_PAPER = "--config voc2007 --config paper"
_CLASSIFICATION = "--config classification"
_LBP_ONLY = "--classifier.sift_sizes []"
ROWS = {
    "release5": Row("--config release5", measure_detector),
    "sift": Row(f"{_CLASSIFICATION} --classifier.lbp_sizes []", measure_classification),
    "lbp": Row(f"{_CLASSIFICATION} {_LBP_ONLY}", measure_classification),
    "sift_lbp": Row(_CLASSIFICATION, measure_classification),
    "detector": Row(_VOC, measure_detector),
    "cls_i": Row(f"{_PAPER} {_LBP_ONLY} --classifier.examples images", measure_summed_scores),
    "cls_rg": Row(f"{_PAPER} {_LBP_ONLY} --classifier.examples boxes", measure_summed_scores),
    "cls_rf": Row(
        f"{_PAPER} {_LBP_ONLY} --classifier.examples false_alarms", measure_summed_scores
    ),
    "context": Row(_PAPER, measure_context_rescoring),
    "whole_box": Row(f"{_PAPER} --classifier.whole_share 1", measure_full_model),
    "paper": Row(_PAPER, measure_full_model),
    "clod": Row(_VOC, measure_full_model),
    "handcrafted": Row(
        f"{_VOC} --config handcrafted", partial(measure_full_model, half_precision=True)
    ),
    "backbone": Row(f"{_VOC} --config backbone", measure_full_model),
}
