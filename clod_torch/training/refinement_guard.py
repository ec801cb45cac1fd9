"""Enables refinement only for the classes whose AP it raises on the training images."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from clod_torch.engine.runner import Runner
from clod_torch.engine.tasks import ImageRecord
from clod_torch.ops.average_precision import compute_bootstrap_ap, draw_bootstrap_counts
from clod_torch.ops.encoding.regions import Regions
from clod_torch.ops.matching import concatenate_targets, count_objects, match_detections
from clod_torch.ops.numerics import full_precision
from clod_torch.rescoring.fitting import BOOTSTRAP_RESAMPLE_COUNT, APGain
from clod_torch.rescoring.labeling import label_candidates
from clod_torch.rescoring.refinement import BoxRefiner, refine_candidates
from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates
from clod_torch.structures import (
    DetectionTable,
    Target,
    concatenate_rows,
    get_tensors,
    move_tensors,
)
from clod_torch.svm import LinearSVM
from clod_torch.training.classifier_tasks import EncodeTask, RefineBoxesTask
from clod_torch.training.rescorer import map_by_fold

log = logging.getLogger(__name__)


def make_cross_fitted_refiner(
    runner: Runner,
    encode: EncodeTask,
    svms: Sequence[LinearSVM],
    records: Sequence[ImageRecord],
    mirror: bool,
) -> BoxRefiner:
    """Return a refiner for regions of the training images, in ascending order of image.

    Args:
        runner: Runs the per-image tasks.
        encode: Encodes an image with the fitted classifier.
        svms: For each image, an SVM that was not trained on it.
        records: The images.
        mirror: Whether to score the proposals in the mirrored image.
    """
    if mirror:
        encode = EncodeTask(encode.classifier, None, mirror=True)
    tasks = {svm: RefineBoxesTask(encode, runner.cache, svm) for svm in dict.fromkeys(svms)}

    def refine(regions: Regions) -> tuple[Tensor, Tensor]:
        boxes, image_index, labels = (column.cpu() for column in regions)
        unused_scores = torch.zeros_like(boxes[:, 0])
        table = DetectionTable(
            boxes=boxes, scores=unused_scores, labels=labels[:, 0], image_index=image_index
        )
        requests = {
            index: records[index].with_arguments(get_tensors(image_regions))
            for index, image_regions in enumerate(table.to_list(len(records)))
            if len(image_regions["labels"])
        }
        results = map_by_fold(runner, "refine", [tasks[svm] for svm in svms], requests)
        refined = move_tensors(concatenate_rows(results), runner.device)
        return refined["boxes"], refined["scores"]

    return refine


@full_precision
def select_refinable_classes(
    rescorer: Rescorer,
    candidates: ScoredCandidates,
    targets: Sequence[Target],
    refine: BoxRefiner,
    *,
    in_sample: Sequence[bool],
    seed: int,
) -> None:
    """Set `rescorer.refinable`, by running inference with and without refinement.

    A class is refined only if that gains over one standard error on rescoring alone, which
    `fit_rescorer` has already compared with the detector.

    Args:
        rescorer: A fitted rescorer, for a detector whose scores are margins.
        candidates: The candidates that it was fitted on.
        targets: Each image's ground truth.
        refine: Refines regions of those images.
        in_sample: For each image, whether the detector was trained on it.
        seed: The seed that it was fitted with.
    """
    image_count, device = len(targets), rescorer.device
    target_table = move_tensors(concatenate_targets(targets), device)
    labeled = label_candidates(rescorer, candidates, target_table, in_sample, seed)

    rescorer.refinable.fill_(False)
    baseline = replace(labeled, scores=rescorer.compute_probabilities(labeled, image_count))
    rescorer.refinable.fill_(True)
    refined = refine_candidates(rescorer, labeled, image_count, refine)
    refined = replace(refined, scores=rescorer.compute_probabilities(refined, image_count))
    draw_counts = draw_bootstrap_counts(image_count, BOOTSTRAP_RESAMPLE_COUNT, seed, device)

    def resample_ap(detections: DetectionTable, label: int) -> Tensor:
        class_detections = detections.select(detections.labels == label)
        return compute_bootstrap_ap(
            class_detections.scores,
            match_detections(class_detections, target_table),
            class_detections.image_index,
            count_objects(target_table, label, image_count),
            draw_counts,
            all_points=True,
        )

    for label in rescorer.rescored.nonzero()[:, 0].tolist():
        gain = APGain.from_resamples(resample_ap(baseline, label), resample_ap(refined, label))
        if gain.mean <= gain.standard_error:
            rescorer.refinable[label] = False
            name = rescorer.classes[label]
            log.warning(f"{name} is not refined: refinement changes its AP by {gain}")
