"""Average precision (AP) by class, for detection and for classification."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clod_torch.ops.average_precision import (
    compute_average_precision,
    compute_bootstrap_ap,
    compute_precision_at_true_positives,
    draw_bootstrap_counts,
)
from clod_torch.ops.matching import (
    DEFAULT_IOU_THRESHOLD,
    TRUE_POSITIVE,
    concatenate_targets,
    match_detections,
)
from clod_torch.structures import Detections, DetectionTable, Target

_RESAMPLE_COUNT = 500


class Ranking(NamedTuple):
    """One class's N matched detections in I images, in input order.

    Attributes:
        scores: [N].
        outcomes: [N], `TRUE_POSITIVE`, `FALSE_POSITIVE` or `IGNORED`.
        image_index: Int64 [N], each detection's image.
        object_counts: Int64 [I], each image's number of counted objects.
        iou_threshold: The threshold that they were matched at; None for classification.
    """

    scores: Tensor
    outcomes: Tensor
    image_index: Tensor
    object_counts: Tensor
    iou_threshold: float | None = None

    def to(self, device: torch.device) -> Ranking:
        return self._replace(
            scores=self.scores.to(device),
            outcomes=self.outcomes.to(device),
            image_index=self.image_index.to(device),
            object_counts=self.object_counts.to(device),
        )

    def compute_ap(self, all_points: bool = False) -> float:
        """Return the 11-point or all-point AP; NaN if there are no objects."""
        object_count = int(self.object_counts.sum())
        return compute_average_precision(self.scores, self.outcomes, object_count, all_points)

    def compute_bootstrap_ap(self, draw_counts: Tensor, all_points: bool) -> Tensor:
        """Return the AP [B] with `draw_counts[b, i]` copies of image i."""
        return compute_bootstrap_ap(
            self.scores,
            self.outcomes,
            self.image_index,
            self.object_counts,
            draw_counts,
            all_points,
        )

    def compute_pr_curve(self) -> tuple[Tensor, Tensor]:
        """Return the recall and the precision at each true positive, in rank order."""
        precision = compute_precision_at_true_positives(self.scores, self.outcomes)
        return torch.ones_like(precision).cumsum(0) / self.object_counts.sum(), precision

    def compute_recall(self) -> float:
        """Return the fraction of objects detected, which a perfect ranking's AP would approach."""
        return float((self.outcomes == TRUE_POSITIVE).sum() / self.object_counts.sum())


def rank_detections(
    detections: Sequence[Detections],
    targets: Sequence[Target],
    class_count: int,
    iou_threshold: float = DEFAULT_IOU_THRESHOLD,
) -> list[Ranking]:
    """Match detections to ground-truth boxes with `match_detections`, and group them by class.

    Args:
        detections: One record for each image.
        targets: The same images' ground truth, on the same device.
        class_count: The number of classes; every label is below it.
        iou_threshold: The lowest IoU of a match.

    Returns:
        A ranking for each class.
    """
    records = [
        Detections(boxes=record["boxes"], scores=record["scores"], labels=record["labels"])
        for record in detections
    ]
    table = DetectionTable.from_list(records, records[0]["labels"].device)
    target_table = concatenate_targets(targets)
    outcomes = match_detections(table, target_table, iou_threshold)

    image_count = len(targets)
    groups = target_table["labels"] * image_count + target_table["image_index"]
    object_counts = groups[target_table["counted"]].bincount(minlength=class_count * image_count)
    object_counts = object_counts.view(class_count, -1)

    row_counts = table.labels.bincount(minlength=class_count).tolist()
    rows_by_class = table.labels.argsort(stable=True).split(row_counts)
    return [
        Ranking(table.scores[rows], outcomes[rows], table.image_index[rows], counts, iou_threshold)
        for rows, counts in zip(rows_by_class, object_counts, strict=True)
    ]


def rank_images(scores: Tensor, presence: Tensor) -> list[Ranking]:
    """Return a ranking of whole images for each class.

    Args:
        scores: [images, classes].
        presence: [images, classes]: 1 if the class is present, -1 if absent, 0 to ignore.
    """
    image_index = torch.arange(len(scores), device=scores.device)
    return [
        Ranking(class_scores, outcomes, image_index, (outcomes > 0).long())
        for class_scores, outcomes in zip(scores.T, presence.T, strict=True)
    ]


def _summarize_values(values: Sequence[float], classes: Sequence[str]) -> dict[str, Any]:
    """Return `values` by class name as `ap`, and the mean of those that are not NaN as `map`."""
    defined_values = [value for value in values if not math.isnan(value)]
    mean = sum(defined_values) / len(defined_values) if defined_values else math.nan
    return {"map": mean, "ap": dict(zip(classes, values, strict=True))}


def _summarize_ap(
    rankings: Sequence[Ranking], classes: Sequence[str], all_points: bool
) -> dict[str, Any]:
    values = [ranking.compute_ap(all_points) for ranking in rankings]
    return _summarize_values(values, classes)


def summarize_rankings(
    rankings: Sequence[Ranking], classes: Sequence[str], all_points: bool
) -> dict[str, Any]:
    """Compute the AP of each class, and their mean.

    Args:
        rankings: One for each of `classes`.
        classes: The class names.
        all_points: Integrate the whole interpolated curve, instead of VOC2007's 11 recall levels.

    Returns:
        `ap` by class name, which is NaN for a class with no objects; `map`, the mean of the others;
        and `protocol`, with the `interpolation` and, for detection, the `iou_threshold`.
    """
    protocol: dict[str, str | float] = {"interpolation": "all-point" if all_points else "11-point"}
    if rankings and rankings[0].iou_threshold is not None:
        protocol["iou_threshold"] = rankings[0].iou_threshold
    return _summarize_ap(rankings, classes, all_points) | {"protocol": protocol}


def compute_gain_intervals(
    before: Sequence[Ranking],
    after: Sequence[Ranking],
    all_points: bool,
    resample_count: int = _RESAMPLE_COUNT,
) -> list[list[float]]:
    """Compute 95% percentile intervals of the gain in AP, by a paired bootstrap over the images.

    Args:
        before: The baseline's ranking for each class.
        after: The rankings to compare with it, of the same images.
        all_points: As in `summarize_rankings`.
        resample_count: The number of resamples. Their seed is fixed.

    Returns:
        `[lower, upper]` for each class, then for the mean. A resample with no object of a class
        counts neither for that class's interval nor in that resample's mean.
    """
    object_counts = before[0].object_counts
    draw_counts = draw_bootstrap_counts(len(object_counts), resample_count, 0, object_counts.device)
    class_gains = torch.stack(
        [
            ranking.compute_bootstrap_ap(draw_counts, all_points)
            - baseline.compute_bootstrap_ap(draw_counts, all_points)
            for baseline, ranking in zip(before, after, strict=True)
        ]
    )
    gains = torch.cat([class_gains, class_gains.nanmean(0, keepdim=True)])
    return gains.nanquantile(gains.new_tensor([0.025, 0.975]), 1).T.tolist()


def compare_rankings(
    before: Sequence[Ranking], after: Sequence[Ranking], classes: Sequence[str], all_points: bool
) -> dict[str, Any]:
    """Compare the detector's rankings, `before`, with the rescored ones, `after`.

    Returns:
        `summarize_rankings` of `after`, and three more entries that each have `map` and `ap`:
        `detector`, the AP of `before`; `gain_interval`, from `compute_gain_intervals`; and
        `recall`, that of `before`.
    """
    *class_intervals, mean_interval = compute_gain_intervals(before, after, all_points)
    return summarize_rankings(after, classes, all_points) | {
        "detector": _summarize_ap(before, classes, all_points),
        "gain_interval": {
            "map": mean_interval,
            "ap": dict(zip(classes, class_intervals, strict=True)),
        },
        "recall": _summarize_values([ranking.compute_recall() for ranking in before], classes),
    }
