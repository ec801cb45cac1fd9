"""`clod test`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from clod_torch.commands.evaluate import compute_split_coco_ap
from clod_torch.commands.inference import Inference
from clod_torch.commands.outputs import guard_outputs
from clod_torch.config import DRAW_THRESHOLD, TestConfig
from clod_torch.data.dataset import DatasetIndex
from clod_torch.data.ids import format_name_list
from clod_torch.data.training_images import HOLDOUT_FILE, select_test_images
from clod_torch.detector.external import ExternalDetector
from clod_torch.engine.inference import DetectionResult, ImageRequest
from clod_torch.engine.runner import Runner
from clod_torch.errors import ClodError, raise_first_error
from clod_torch.evaluation import average_precision
from clod_torch.evaluation.average_precision import Ranking
from clod_torch.evaluation.operating_points import compute_operating_points
from clod_torch.evaluation.tables import write_scores
from clod_torch.io.checkpoint import PRETRAINED_DIRECTORY
from clod_torch.io.images import check_header
from clod_torch.model import CLOD
from clod_torch.structures import Detections, Sample, normalize_class_name
from clod_torch.visualization.report import Comparison, write_report

log = logging.getLogger(__name__)

REPORT_FILE = "report.html"
_MAX_DRAWING_COUNT = 12


def test(
    config: TestConfig,
    detector: ExternalDetector | None = None,
    *,
    backbone: nn.Module | None = None,
) -> dict[str, Any]:
    """Compute a saved model's average precision on a test split.

    Args:
        config: The model, the data set, and the files to write.
        detector: Replaces the model's detector.
        backbone: The module that the model was fitted with, if it cannot be created by name.

    Returns:
        The scores that are written to `config.json`: `map`, `ap` by class name, and the number of
        `images`. A detection model's also have `detector`, `gain_interval`, `recall` and
        `operating_points`.
    """
    runner = Runner(config)
    with guard_outputs(config.overwrite) as outputs:
        return runner.run(
            lambda: run_test(config, Inference(config, runner, outputs, detector, backbone))
        )


test.__test__ = False  # type: ignore[attr-defined]  # pytest must not collect it


class _TestSet(NamedTuple):
    """The images to score, and the indices and names of the model's classes to score."""

    dataset_index: DatasetIndex
    indices: list[int]
    samples: list[Sample]
    labels: list[int]
    class_names: list[str]


def run_test(config: TestConfig, inference: Inference) -> dict[str, Any]:
    """Run `test` with a loaded model, inside `Runner.run`. Returns what `test` returns.

    Every output path and image header is checked before the model runs.
    """
    task = inference.model.task
    if config.task not in (None, task):
        raise ClodError(
            f"task={config.task}, but {inference.model_directory} was fitted for {task}"
        )
    if config.coco and task == "classification":
        raise ClodError(
            f"coco=true scores boxes, but {inference.model_directory} classifies images"
        )
    test_set = _load_test_set(config, inference)
    requests = inference.make_requests(test_set.samples, test_set.dataset_index)
    report_path = _check_outputs(config, inference, test_set)
    for sample in test_set.samples:
        check_header(sample.path, sample.size)
    if task == "classification":
        return _score_classification(config, inference, test_set, requests)

    results = raise_first_error(inference.detect_objects(requests))
    category_ids = test_set.dataset_index.get_json_category_ids(inference.model.classes)
    inference.write_detections(test_set.samples, results, category_ids)
    comparison = _rank_results(inference.model, test_set, results)
    scores = _score_comparison(comparison, test_set.class_names, config.all_points)
    if config.coco:
        scores["coco"] = compute_split_coco_ap(
            test_set.dataset_index,
            test_set.indices,
            comparison.detections,
            inference.model.classes,
            test_set.class_names,
        )
    write_scores(config.json, scores)
    if report_path:
        write_report(report_path, comparison, scores)
        log.info(f"wrote the report to {report_path}")
    if config.draw:
        drawn = slice(_MAX_DRAWING_COUNT)
        inference.write_drawings(
            config.draw, test_set.samples[drawn], results[drawn], DRAW_THRESHOLD
        )
        log.info(f"drew detections into {config.draw}")
    return scores


def _load_test_set(config: TestConfig, inference: Inference) -> _TestSet:
    model, model_directory = inference.model, inference.model_directory
    class_names = _select_classes(config.data.classes, model.classes)
    labels = [model.classes.index(name) for name in class_names]
    dataset_index = DatasetIndex(config.data, model.task)
    split = _select_split(dataset_index, model_directory)
    indices = select_test_images(dataset_index, split, model.training_images, model_directory)
    dataset_index.log_summary(indices, split)
    samples = dataset_index.load(indices, model.classes, split).samples
    return _TestSet(dataset_index, indices, samples, labels, class_names)


def _select_classes(requested_names: Sequence[str] | None, classes: Sequence[str]) -> list[str]:
    """Return the distinct, normalized `requested_names`. Default: all the model's `classes`."""
    names = list(dict.fromkeys(map(normalize_class_name, requested_names or classes)))
    if unknown_names := [name for name in names if name not in classes]:
        raise ClodError(f"data.classes: the model has no class {format_name_list(unknown_names)}")
    return names


def _select_split(dataset_index: DatasetIndex, model_directory: Path) -> str:
    """Return the test split's name, or else the path of the model's list of held-out images."""
    if split := dataset_index.test_split:
        return split
    holdout_path = model_directory / HOLDOUT_FILE
    if holdout_path.exists():
        log.info(f"testing on the images that fit held out, in {holdout_path}")
        return str(holdout_path)
    raise ClodError(
        f'{dataset_index.config.root} has no test split: set --data.split to a list file or "all"'
    )


def _check_outputs(config: TestConfig, inference: Inference, test_set: _TestSet) -> Path | None:
    """Check every output path. Returns the report's path, or None if there will be no report."""
    outputs, samples = inference.outputs, test_set.samples
    outputs.add_inputs(entry.path for entry in test_set.dataset_index.entries)
    paths = [config.json, *inference.list_output_paths(samples, samples[:_MAX_DRAWING_COUNT])]
    report_path = _get_report_path(config, inference)
    try:
        outputs.declare_outputs([*paths, report_path])
    except ClodError as error:
        if report_path is None or config.report:
            raise
        outputs.declare_outputs(paths)  # Only the default report is optional.
        log.warning(f"no report will be written: {error}")
        return None
    return report_path


def _get_report_path(config: TestConfig, inference: Inference) -> Path | None:
    if inference.model.task != "detection":
        return None
    if config.report or inference.model_directory == PRETRAINED_DIRECTORY:
        return config.report
    return inference.model_directory / REPORT_FILE


def _score_classification(
    config: TestConfig, inference: Inference, test_set: _TestSet, requests: Sequence[ImageRequest]
) -> dict[str, Any]:
    """Classify the images, and write their class scores and the AP."""
    results = raise_first_error(inference.classify_images(requests))
    class_scores = torch.stack([result.scores for result in results])
    inference.write_class_scores(test_set.samples, class_scores)
    presence = torch.stack([sample.presence for sample in test_set.samples])
    rankings = average_precision.rank_images(class_scores, presence)
    scores = average_precision.summarize_rankings(
        [rankings[label] for label in test_set.labels], test_set.class_names, config.all_points
    )
    return write_scores(config.json, scores | {"images": len(test_set.samples)})


def _rank_results(
    model: CLOD, test_set: _TestSet, results: Sequence[DetectionResult]
) -> Comparison:
    """Match the results to the ground-truth boxes, before and after rescoring."""
    targets = [sample.target for sample in test_set.samples]

    def rank_detections(detections: Sequence[Detections]) -> list[Ranking]:
        rankings = average_precision.rank_detections(detections, targets, len(model.classes))
        return [rankings[label] for label in test_set.labels]

    candidates = [result.candidates for result in results]
    detections = [result.detections for result in results]
    before, after = rank_detections(candidates), rank_detections(detections)
    return Comparison(
        model, test_set.samples, candidates, detections, test_set.labels, before, after
    )


def _score_comparison(
    comparison: Comparison, class_names: Sequence[str], all_points: bool
) -> dict[str, Any]:
    # The bootstrap repeats every detection hundreds of times, so it runs on the model's device.
    device = comparison.model.device
    before = [ranking.to(device) for ranking in comparison.before]
    after = [ranking.to(device) for ranking in comparison.after]
    scores = average_precision.compare_rankings(before, after, class_names, all_points)
    operating_points = compute_operating_points(after, class_names, DRAW_THRESHOLD)
    return scores | {"operating_points": operating_points, "images": len(comparison.samples)}
