"""Bounding-box prediction."""

import torch
from helpers import make_random_boxes
from torch.testing import assert_close

from clod_torch.detector.regression import fit_regression, predict_boxes


def mirror_boxes(boxes):
    return boxes[..., [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])


def test_fit_regression_learns_both_components_from_mirrored_examples():
    windows = make_random_boxes(400) + torch.tensor([0, 0, 30, 30])
    part_shifts = 10 * torch.randn(400, 1)
    filter_boxes = torch.stack([windows, windows + part_shifts * torch.tensor([1, 0, 1, 0])], 1)
    targets = windows.clone()
    targets[:, 0] += 0.5 * part_shifts[:, 0] + 0.1 * (windows[:, 2] - windows[:, 0])

    mirrored_inputs = map(mirror_boxes, (windows, filter_boxes, targets))
    weights = fit_regression(*mirrored_inputs, is_mirrored=torch.ones(400, dtype=torch.bool))
    for component, transform in enumerate((torch.clone, mirror_boxes)):
        component_weights = weights[component].expand(400, -1, -1)
        actual = predict_boxes(transform(windows), transform(filter_boxes), component_weights)
        assert_close(actual, transform(targets), atol=0.3, rtol=0)
