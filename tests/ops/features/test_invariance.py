"""Properties that all feature ops have in common."""

import pytest
import torch
from helpers import make_random_image
from torch.testing import assert_close

from clod_torch import ops

FEATURE_OPS = {
    "hog": ops.hog,
    "lbp": ops.lbp,
    "dense_sift": lambda images: ops.dense_sift(images).values,
    "dense_lbp": lambda images: ops.dense_lbp(images).values,
    "dense_colour": lambda images: ops.dense_colour(images).values,
    "feature_pyramid": lambda images: ops.feature_pyramid(images, 3).levels[4],
}
pytestmark = pytest.mark.parametrize("op", FEATURE_OPS.values(), ids=FEATURE_OPS)


@pytest.fixture
def images():
    return torch.stack([make_random_image(64, 75, seed) for seed in range(2)])


def test_features_are_independent_of_dtype_autocast_and_batch(op, images):
    expected = op(images)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(op(images), expected)
    float_result = op((images / 255).requires_grad_())
    assert torch.equal(float_result, expected)
    assert not float_result.requires_grad
    assert_close(op(images[1]), expected[1])


def test_features_accept_single_row_images(op, images):
    assert op(images[:, :, :1]).numel() == (2 * 75 if op is ops.lbp else 0)
