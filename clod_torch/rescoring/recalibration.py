"""Refits a rescorer's sigmoids with additional negatives, which preserves each class's ranking."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from clod_torch.ops.matching import IGNORED
from clod_torch.ops.numerics import full_precision
from clod_torch.rescoring.labeling import LabeledCandidates
from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates
from clod_torch.svm.calibration import fit_sigmoid


@full_precision
def recalibrate_classes(
    rescorer: Rescorer,
    labels: Sequence[int],
    candidates: LabeledCandidates,
    negatives: ScoredCandidates,
) -> None:
    """Refit in place the sigmoid that gives the probabilities of each class in `labels`.

    Args:
        rescorer: A fitted rescorer.
        labels: The classes to recalibrate.
        candidates: The candidates that it was fitted on, from `label_candidates`.
        negatives: The candidates of other images, which have no objects.
    """
    negatives = negatives.to(rescorer.device)
    negatives = replace(negatives, scores=rescorer.scores_to_margins(negatives.scores))
    for label in labels:
        rows, inputs = _compute_sigmoid_inputs(rescorer, candidates, label)
        _, negative_inputs = _compute_sigmoid_inputs(rescorer, negatives, label)
        if not len(negative_inputs):
            continue
        is_counted = candidates.outcomes[rows] != IGNORED
        is_positive = candidates.is_true_positive[rows][is_counted]
        rescorer.calibration[label, int(rescorer.rescored[label])] = fit_sigmoid(
            torch.cat([inputs[is_counted], negative_inputs]),
            torch.cat([is_positive, is_positive.new_zeros(len(negative_inputs))]),
        )


def _compute_sigmoid_inputs(
    rescorer: Rescorer, candidates: ScoredCandidates, label: int
) -> tuple[Tensor, Tensor]:
    """Return the mask [N] of the rows that a class's sigmoid applies to, and its inputs."""
    rows = candidates.labels == label
    if not rescorer.rescored[label] or not len(candidates):
        return rows, candidates.scores[rows]
    rows &= candidates.in_budget
    selected = candidates.select(rows)
    context = rescorer.compute_context(candidates, int(candidates.image_index.max()) + 1)
    features = rescorer.compute_features(selected, context)
    return rows, rescorer.decision_function(features, selected.labels).double()
