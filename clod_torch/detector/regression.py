"""Bounding-box prediction: a linear regression from filter positions to a detection's edges."""

import torch
import torch.nn.functional as F
from torch import Tensor

#: A small L2 penalty, which keeps the prediction near the window when examples are few.
_RIDGE_PENALTY = 0.05
#: Maps the deltas of (x1, y1, x2, y2) to those of the mirrored box.
_DELTA_MIRROR = [[0, 0, -1, 0], [0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]]


def _compute_extents(windows: Tensor) -> Tensor:
    """Return the distance [N, (x, y)] from each window's first pixel to its last."""
    return (windows[:, 2:] - windows[:, :2] - 1).clamp(min=1)


def _compute_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _compute_inputs(windows: Tensor, filter_boxes: Tensor) -> Tensor:
    """Return [N, 2F + 1]: each filter's normalized (x, y) offset from its window, then 1."""
    offsets = _compute_centers(filter_boxes) - _compute_centers(windows)[:, None]
    offsets = offsets / _compute_extents(windows)[:, None]
    return F.pad(offsets.flatten(1), (0, 1), value=1)


def predict_boxes(windows: Tensor, filter_boxes: Tensor, weights: Tensor) -> Tensor:
    """Predict each detection's box from the positions of its filters.

    Args:
        windows: [N, 4], the root boxes clipped to the image.
        filter_boxes: [N, F, 4], the unclipped boxes of the root and the parts.
        weights: [N, 2F + 1, 4], those of each detection's component.

    Returns:
        Unclipped boxes [N, 4].
    """
    deltas = (_compute_inputs(windows, filter_boxes)[:, :, None] * weights).sum(1)
    return windows + deltas * _compute_extents(windows).repeat(1, 2)


def fit_regression(
    windows: Tensor, filter_boxes: Tensor, target_boxes: Tensor, is_mirrored: Tensor
) -> Tensor:
    """Fit one ridge regression to the detections of both components of a mirrored pair.

    Args:
        windows: [N, 4], the root boxes clipped to the image.
        filter_boxes: [N, F, 4], the unclipped boxes of the root and the parts.
        target_boxes: [N, 4], the ground-truth boxes.
        is_mirrored: Bool [N], whether the detection is of the mirrored component.

    Returns:
        Weights [2, 2F + 1, 4], for the stored component and for its mirror image.
    """
    inputs = _compute_inputs(windows, filter_boxes).double()
    deltas = ((target_boxes - windows) / _compute_extents(windows).repeat(1, 2)).double()
    input_signs = inputs.new_ones(inputs.shape[1])
    input_signs[:-1:2] = -1  # mirroring negates the x offsets
    delta_mirror = deltas.new_tensor(_DELTA_MIRROR)
    inputs = torch.where(is_mirrored[:, None], inputs * input_signs, inputs)
    deltas = torch.where(is_mirrored[:, None], deltas @ delta_mirror, deltas)

    identity = torch.ones_like(input_signs).diag()
    weights = torch.linalg.solve(inputs.T @ inputs + _RIDGE_PENALTY * identity, inputs.T @ deltas)
    return torch.stack([weights, input_signs[:, None] * weights @ delta_mirror]).float()
