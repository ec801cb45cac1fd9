"""PASCAL VOC's matching of detections to ground-truth boxes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from clod_torch.ops.boxes import box_area, box_intersection, box_iou
from clod_torch.ops.chunking import get_chunk_numel
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.segments import argmax_by_group, iter_pairs
from clod_torch.structures import DetectionTable

#: The outcomes of matching a detection.
TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, -1, 0
DEFAULT_IOU_THRESHOLD = 0.5


class TargetTable(TypedDict):
    """The ground-truth boxes of several images, one row each, in ascending order of image.

    Attributes:
        boxes: [M, 4].
        labels: Int64 [M].
        image_index: Int64 [M].
        crowd: Bool [M].
        counted: Bool [M], true for the objects that recall counts: neither difficult nor crowds.
    """

    boxes: Tensor
    labels: Tensor
    image_index: Tensor
    crowd: Tensor
    counted: Tensor


def _concatenate_flags(targets: Sequence[Mapping[str, Any]], name: str) -> Tensor:
    flags = [
        target[name] if name in target else torch.zeros_like(target["labels"], dtype=torch.bool)
        for target in targets
    ]
    return torch.cat(flags).bool()


def concatenate_targets(targets: Sequence[Mapping[str, Any]]) -> TargetTable:
    """Concatenate the ground truth of one or more images.

    Args:
        targets: A `Target` for each image. Its `difficult` and `crowd` flags default to false.

    Returns:
        The table, on the targets' device.
    """
    labels = torch.cat([target["labels"] for target in targets]).long()
    box_counts = torch.tensor([len(target["labels"]) for target in targets], device=labels.device)
    crowd = _concatenate_flags(targets, "crowd")
    return TargetTable(
        boxes=torch.cat([target["boxes"] for target in targets]),
        labels=labels,
        image_index=torch.repeat_interleave(box_counts),
        crowd=crowd,
        counted=~(_concatenate_flags(targets, "difficult") | crowd),
    )


def count_objects(targets: TargetTable, label: int, image_count: int) -> Tensor:
    """Return each image's number of counted objects of class `label`, int64 [image_count]."""
    mask = targets["counted"] & (targets["labels"] == label)
    return targets["image_index"][mask].bincount(minlength=image_count)


@full_precision
def match_detections(
    detections: DetectionTable, targets: TargetTable, iou_threshold: float = DEFAULT_IOU_THRESHOLD
) -> Tensor:
    """Match detections to ground-truth boxes, as the VOC devkit does.

    A detection is assigned to the box of its class and image with the highest IoU, if that is at
    least `iou_threshold`. Of the detections assigned to a box, the one with the highest score is a
    true positive and the rest are false positives. In either tie, the earlier row wins.

    A detection is ignored if it is assigned to a difficult object, or if it would be a false
    positive and at least the fraction `iou_threshold` of its area lies inside a crowd box.

    Args:
        detections: N detections.
        targets: The ground truth of the same images, on the same device.
        iou_threshold: The lowest IoU of a match.

    Returns:
        Int64 [N]: `TRUE_POSITIVE`, `FALSE_POSITIVE` or `IGNORED`.
    """
    outcomes = torch.full((len(detections),), FALSE_POSITIVE, device=detections.labels.device)
    if not len(detections) or not len(targets["labels"]):
        return outcomes
    assignments = _assign_targets(detections, targets, iou_threshold, outcomes)
    (assigned_rows,) = (assignments >= 0).nonzero(as_tuple=True)
    target_rows = assignments[assigned_rows]
    best_rows = assigned_rows[argmax_by_group(detections.scores[assigned_rows], target_rows)]
    outcomes[best_rows] = TRUE_POSITIVE
    outcomes[assigned_rows[~targets["counted"][target_rows]]] = IGNORED
    return outcomes


@full_precision
def compute_target_scores(
    detections: DetectionTable, targets: TargetTable, iou_threshold: float = DEFAULT_IOU_THRESHOLD
) -> Tensor:
    """Return the highest score [M] that `match_detections` assigns to each box, or -inf."""
    scores = detections.scores.new_full(targets["labels"].shape, -torch.inf)
    if not len(detections) or not len(scores):
        return scores
    unused_outcomes = torch.empty_like(detections.labels)
    assignments = _assign_targets(detections, targets, iou_threshold, unused_outcomes)
    mask = assignments >= 0
    return scores.scatter_reduce_(0, assignments[mask], detections.scores[mask], "amax")


def _assign_targets(
    detections: DetectionTable, targets: TargetTable, iou_threshold: float, outcomes: Tensor
) -> Tensor:
    """Return each detection's target row, or -1. Set `outcomes` to `IGNORED` inside crowd boxes."""
    class_count = detections.labels.max().maximum(targets["labels"].max()) + 1
    detection_groups = detections.image_index * class_count + detections.labels
    target_groups = targets["image_index"] * class_count + targets["labels"]
    sorted_groups, target_order = target_groups.sort(stable=True)
    assignments = torch.full_like(outcomes, -1)
    max_pairs = get_chunk_numel(outcomes.device) // 8
    for chunk, _, rows, columns in iter_pairs(detection_groups, sorted_groups, max_pairs):
        detection_rows, target_rows = rows + chunk.start, target_order[columns]
        boxes = detections.boxes[detection_rows].double()
        target_boxes = targets["boxes"][target_rows].double()
        is_crowd = targets["crowd"][target_rows]
        is_inside = box_intersection(boxes, target_boxes) >= iou_threshold * box_area(boxes)
        outcomes[detection_rows[is_crowd & is_inside]] = IGNORED
        ious = box_iou(boxes, target_boxes).masked_fill_(is_crowd, -1)
        (pairs,) = (ious >= iou_threshold).nonzero(as_tuple=True)
        best_pairs = pairs[argmax_by_group(ious[pairs], detection_rows[pairs])]
        assignments[detection_rows[best_pairs]] = target_rows[best_pairs]
    return assignments
