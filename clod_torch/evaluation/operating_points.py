"""Precision and recall at a fixed score threshold, and at the threshold that maximizes F1."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from clod_torch.evaluation.average_precision import Ranking
from clod_torch.ops.matching import IGNORED, TRUE_POSITIVE


class OperatingPoint(TypedDict):
    """The metrics of the detections that score at least `threshold`. NaN means undefined."""

    threshold: float
    precision: float
    recall: float
    f1: float


def _divide(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def _evaluate_threshold(
    scores: Tensor, is_true_positive: Tensor, object_count: int, threshold: float
) -> OperatingPoint:
    is_kept = scores >= threshold
    kept_count, true_positive_count = int(is_kept.sum()), int(is_true_positive[is_kept].sum())
    return OperatingPoint(
        threshold=threshold,
        precision=_divide(true_positive_count, kept_count),
        recall=_divide(true_positive_count, object_count),
        f1=_divide(2 * true_positive_count, kept_count + object_count),
    )


def _find_best_f1_threshold(scores: Tensor, is_true_positive: Tensor, object_count: int) -> float:
    """Return the highest score at which F1 is maximal; NaN if there is no true positive."""
    if not is_true_positive.any():
        return math.nan
    scores, order = scores.sort(descending=True)
    kept_counts = torch.arange(1, len(scores) + 1, device=scores.device)
    f1 = 2 * is_true_positive[order].cumsum(0).double() / (kept_counts + object_count)
    f1[:-1].masked_fill_(scores[:-1] == scores[1:], -1)  # a threshold cannot separate equal scores
    return float(scores[f1.argmax()])


def _evaluate_rankings(rankings: Sequence[Ranking], threshold: float) -> dict[str, OperatingPoint]:
    scores = torch.cat([ranking.scores for ranking in rankings])
    outcomes = torch.cat([ranking.outcomes for ranking in rankings])
    object_count = sum(int(ranking.object_counts.sum()) for ranking in rankings)
    is_counted = outcomes != IGNORED
    inputs = scores[is_counted], outcomes[is_counted] == TRUE_POSITIVE, object_count
    return {
        "display": _evaluate_threshold(*inputs, threshold),
        "best_f1": _evaluate_threshold(*inputs, _find_best_f1_threshold(*inputs)),
    }


def compute_operating_points(
    rankings: Sequence[Ranking], classes: Sequence[str], display_threshold: float
) -> dict[str, Any]:
    """Compute precision, recall and F1 at two thresholds.

    Args:
        rankings: One for each of `classes`.
        classes: The class names.
        display_threshold: The fixed threshold.

    Returns:
        `classes`, with an entry for each class name, and `all`, for one threshold on the pooled
        detections of all classes. An entry has the `OperatingPoint`s `display` and `best_f1`.
    """
    pairs = zip(classes, rankings, strict=True)
    return {
        "all": _evaluate_rankings(rankings, display_threshold),
        "classes": {
            name: _evaluate_rankings([ranking], display_threshold) for name, ranking in pairs
        },
    }
