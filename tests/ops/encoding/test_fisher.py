from itertools import product

import pytest
import torch
import torch.nn.functional as F
from helpers import make_random_boxes
from torch.testing import assert_close

from clod_torch import ops


def test_fisher_gradients_matches_autograd():
    descriptor, mean, std = torch.randn(3), torch.randn(3), torch.rand(3) + 0.5
    gaussian = torch.distributions.Normal(mean.requires_grad_(), std.requires_grad_())
    log_likelihood = gaussian.log_prob(descriptor).sum()
    mean_gradient, std_gradient = torch.autograd.grad(log_likelihood, (mean, std))
    # Each is divided by the square root of its Fisher information, at a mixture weight of 0.25.
    expected = 2 * torch.cat([mean_gradient * std, std_gradient * std / 2**0.5])
    residual = ((descriptor - mean) / std).detach()
    actual = ops.fisher_gradients(residual[None], torch.tensor([0.25]))
    assert_close(actual[0], expected.detach())


@pytest.mark.parametrize("masked", [False, True])
def test_fisher_pool_matches_naive_loop(masked):
    points = torch.rand(150, 2) * 100
    words = torch.randint(5, (150,))
    gradients = torch.randn(150, 4)
    boxes = torch.cat([make_random_boxes(5, 100), torch.tensor([[200.0, 200, 210, 210]])])
    masks = (torch.rand(6, 150) < 0.4) & (torch.arange(6) < 5)[:, None] if masked else None
    sums = torch.zeros(6, 7, 5, 4)
    for region, point in product(range(len(boxes)), range(len(points))):
        x1, y1, x2, y2 = boxes[region]
        x, y = points[point]
        if masks[region, point] if masked else x1 <= x < x2 and y1 <= y < y2:
            row = int((2 * (y - y1) / (y2 - y1)).clamp(0, 1))
            column = int((3 * (x - x1) / (x2 - x1)).clamp(0, 2))
            sums[region, [0, 1 + 3 * row + column], words[point]] += gradients[point]
    expected = F.normalize((sums.sign() * sums.abs().sqrt()).flatten(2), dim=2) / 7**0.5
    actual = ops.fisher_pool(gradients, words, points, boxes, 5, masks, [(1, 1), (2, 3)])
    assert_close(actual, expected.flatten(1), atol=1e-4, rtol=0)
    assert not actual[5].any()
