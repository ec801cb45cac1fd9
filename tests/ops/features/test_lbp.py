import warnings

import numpy as np
import torch
from helpers import make_random_image
from skimage.feature import local_binary_pattern
from torch.testing import assert_close

from clod_torch import ops
from clod_torch.ops.image import to_grayscale


def test_lbp_matches_scikit_image_on_noise():
    image = torch.randint(256, (1, 60, 70), dtype=torch.uint8)
    expected = local_binary_pattern(image[0].numpy(), 8, 1, "nri_uniform")
    assert np.array_equal(ops.lbp(image).numpy(), expected)


def test_lbp_matches_scikit_image_on_smooth_image():
    image = make_random_image(80, 90)
    with warnings.catch_warnings(action="ignore"):
        expected = local_binary_pattern(to_grayscale(image.float()).numpy(), 8, 1, "nri_uniform")
    # Where a diagonal sample equals the center, scikit-image's rounding error sets the bit.
    assert (ops.lbp(image).numpy() == expected).mean() > 0.995


def test_dense_lbp_matches_patch_histograms():
    image = make_random_image(40, 55)
    codes = ops.lbp(image)
    descriptors, centers = ops.dense_lbp(image, [12])
    assert len(descriptors) == 5 * 8
    for actual, (x, y) in zip(descriptors, centers.long().tolist(), strict=True):
        counts = codes[y - 6 : y + 6, x - 6 : x + 6].flatten().bincount(minlength=59)
        assert_close(actual, (counts / 144).sqrt())
