"""Selects a test's worst errors: confident false positives, and missed objects."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.ops.boxes import box_area
from clod_torch.ops.matching import (
    FALSE_POSITIVE,
    compute_target_scores,
    concatenate_targets,
    match_detections,
)
from clod_torch.ops.segments import argmax_by_group, rank_in_group
from clod_torch.structures import Detections, DetectionTable, Target


class DetectionError(NamedTuple):
    """A false positive, or a missed ground-truth box.

    Attributes:
        image_index: Its image.
        label: Its class.
        box: Its `x1, y1, x2, y2`.
        score: The false positive's score, or the highest score of a detection that matches the
            object, which is minus infinity if none does.
    """

    image_index: int
    label: int
    box: list[float]
    score: float


class ErrorExamples(NamedTuple):
    """The worst errors of each type, and the number of all errors at the score threshold."""

    false_positives: list[DetectionError]
    false_positive_count: int
    missed_objects: list[DetectionError]
    missed_object_count: int


def _select_examples(
    table: DetectionTable, mask: Tensor, priorities: Tensor, max_count: int
) -> list[DetectionError]:
    """Return rows of `mask` by descending priority: one per image, from each class in turn."""
    (rows,) = mask.nonzero(as_tuple=True)
    rows = rows[argmax_by_group(priorities[rows], table.image_index[rows])]
    rows = rows[priorities[rows].argsort(descending=True, stable=True)]
    class_ranks = rank_in_group(priorities[rows], table.labels[rows])
    examples = table.select(rows[class_ranks.argsort(stable=True)[:max_count].sort().values])
    columns = examples.image_index, examples.labels, examples.boxes, examples.scores
    return [DetectionError(*row) for row in zip(*(c.tolist() for c in columns), strict=True)]


def find_worst_errors(
    detections: Sequence[Detections],
    targets: Sequence[Target],
    labels: Sequence[int],
    score_threshold: float,
    max_count: int,
) -> ErrorExamples:
    """Find the highest-scoring false positives, and the largest missed objects.

    Args:
        detections: Each image's detections, on the CPU.
        targets: The same images' ground truth.
        labels: The classes to consider.
        score_threshold: An object is missed unless a detection with at least this score matches it.
            False positives are counted from this score on, but lower ones may be examples too.
        max_count: The most examples of each type.
    """
    table = DetectionTable.from_list(detections, torch.device("cpu"))
    target_table = concatenate_targets(targets)
    selected_labels = table.labels.new_tensor(labels)

    is_false_positive = match_detections(table, target_table) == FALSE_POSITIVE
    is_false_positive &= torch.isin(table.labels, selected_labels)

    objects = DetectionTable(
        boxes=target_table["boxes"],
        scores=compute_target_scores(table, target_table),
        labels=target_table["labels"],
        image_index=target_table["image_index"],
    )
    is_missed = target_table["counted"] & (objects.scores < score_threshold)
    is_missed &= torch.isin(objects.labels, selected_labels)
    return ErrorExamples(
        false_positives=_select_examples(table, is_false_positive, table.scores, max_count),
        false_positive_count=int((table.scores[is_false_positive] >= score_threshold).sum()),
        missed_objects=_select_examples(objects, is_missed, box_area(objects.boxes), max_count),
        missed_object_count=int(is_missed.sum()),
    )
