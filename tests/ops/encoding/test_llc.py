from itertools import product

import torch
from torch.testing import assert_close

from clod_torch import ops


def test_llc_encode_matches_naive_loop():
    descriptors, codebook = torch.randn(2, 20, 12), torch.randn(50, 12)
    descriptors[0, 0] = codebook[3]  # a singular covariance
    words, weights = ops.llc_encode(descriptors, codebook)
    for index in product(range(2), range(20)):
        expected_words = (codebook - descriptors[index]).norm(dim=1).argsort()[:5]
        residuals = (codebook[expected_words] - descriptors[index]).double()
        covariance = residuals @ residuals.T + 1e-4 * residuals.square().sum() * torch.eye(5)
        solution = torch.linalg.solve(covariance, torch.ones(5).double())
        assert torch.equal(words[index], expected_words)
        assert_close(weights[index], (solution / solution.sum()).float(), atol=1e-4, rtol=0)


def test_llc_encode_gives_uniform_weights_for_zero_residuals():
    codes = ops.llc_encode(torch.zeros(1, 4), torch.zeros(6, 4))
    assert_close(codes.weights, torch.full((1, 5), 0.2))
