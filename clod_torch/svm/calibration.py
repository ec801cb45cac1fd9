"""Platt scaling of decision values to probabilities."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_NEWTON_STEPS = 50
_MIN_STANDARDIZED_SLOPE = 0.05
_DEFAULT_SLOPE = 2.0
_MAX_STANDARDIZED_SLOPE = 1e4
_BISECTION_STEPS = 40


def fit_sigmoid(scores: Tensor, positive: Tensor) -> Tensor:
    """Fit `P(positive) = sigmoid(slope * score + intercept)` to Platt's smoothed targets.

    Args:
        scores: Tensor [N] of decision values.
        positive: Boolean tensor [N].

    Returns:
        Float64 tensor [2], the slope and the intercept; (2, 0) if N is 0. The slope is always
        positive, so calibration preserves the order of the scores.
    """
    scores = scores.double()
    if not len(scores):
        return scores.new_tensor([_DEFAULT_SLOPE, 0.0])
    positive_count = positive.sum()
    negative_count = len(scores) - positive_count
    positive_target = (positive_count + 1) / (positive_count + 2)
    targets = torch.where(positive, positive_target, 1 / (negative_count + 2)).double()

    mean = scores.mean()
    std = scores.std(correction=0).clamp(min=1e-6)
    standardized_slope, intercept = _fit_logistic_regression((scores - mean) / std, targets)
    slope = standardized_slope.clamp(min=_MIN_STANDARDIZED_SLOPE) / std
    return torch.stack([slope, intercept - slope * mean])


def fit_softmax_slope(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Fit `P(class) = softmax(slope * scores)` to Platt's smoothed targets.

    This is Platt scaling with one slope for all classes and no intercept, also called temperature
    scaling. It preserves the order of each example's classes.

    Args:
        scores: Tensor [N, K] of decision values, with K >= 2.
        labels: Int64 tensor [N] of class indices.
        weights: Tensor [N], each example's weight in the cross-entropy.

    Returns:
        Float64 tensor [], the slope, which is always positive.
    """
    scores = scores.double()
    class_count = scores.shape[1]
    is_label = F.one_hot(labels, class_count).double()
    smoothing = 1 / (is_label.sum(0)[labels, None] + 2)
    targets = is_label * (1 - smoothing) + (1 - is_label) * smoothing / (class_count - 1)
    std = scores.var(1, correction=0).mean().sqrt().clamp(min=1e-6)

    # The cross-entropy is convex in the slope, so bisect on the sign of its derivative.
    log_lower = scores.new_tensor(math.log(_MIN_STANDARDIZED_SLOPE))
    log_upper = scores.new_tensor(math.log(_MAX_STANDARDIZED_SLOPE))
    for _ in range(_BISECTION_STEPS):
        log_slope = (log_lower + log_upper) / 2
        probabilities = (log_slope.exp() / std * scores).softmax(1)
        derivative = (weights[:, None] * (probabilities - targets) * scores).sum()
        log_lower = log_slope.where(derivative < 0, log_lower)
        log_upper = log_upper.where(derivative < 0, log_slope)
    return log_lower.exp() / std


def _fit_logistic_regression(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return (slope, intercept) for `inputs` [N], by Newton steps of at most 1 per parameter."""
    design = torch.stack([inputs, torch.ones_like(inputs)], 1)
    parameters = torch.stack([inputs.new_zeros(()), targets.mean().logit()])
    for _ in range(_NEWTON_STEPS):
        probabilities = (design @ parameters).sigmoid()
        hessian = design.T @ (design * (probabilities * (1 - probabilities))[:, None])
        hessian.diagonal().add_(1e-6)
        step = torch.linalg.solve(hessian, design.T @ (targets - probabilities))
        parameters += step / step.abs().max().clamp(min=1)
    return parameters
