import math
from itertools import product

import pytest
import torch
from helpers import make_random_image
from torch.testing import assert_close

from clod_torch import CLOD, ClodError, ops


def make_resize_matrix(input_length, factor):
    output_length = math.floor(input_length * factor + 0.5)
    step = input_length / output_length
    matrix = torch.zeros(output_length, input_length)
    for target, source in product(range(output_length), range(input_length)):
        overlap = min((target + 1) * step, source + 1) - max(target * step, source)
        matrix[target, source] = max(overlap, 0) / step
    return matrix


@pytest.mark.parametrize("factor", [0.5, 0.7, 0.93, 0.13, 1.0])
def test_resize_area_matches_dense_matrices(factor):
    images = torch.rand(2, 3, 45, 31)
    expected = make_resize_matrix(45, factor) @ images @ make_resize_matrix(31, factor).T
    assert_close(ops.resize_area(images, factor), expected)


@pytest.mark.parametrize(
    "image", [torch.zeros(8, 8), torch.zeros(9, 9, 3), torch.ones(3, 9, 9).int()]
)
def test_invalid_image_shape_or_dtype_raises(image):
    with pytest.raises(ClodError, match=r"(an image|images) must be"):
        ops.hog(image)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 255.0, -2.1])
def test_out_of_range_float_image_raises(value):
    image = make_random_image(32, 32) / 255
    image[1, 5, 5] = value
    with pytest.raises(ClodError, match=r"must be in 0\.\.1"):
        ops.hog(image)
    with pytest.raises(ClodError, match=r"must be in 0\.\.1"):
        CLOD.pretrained()([make_random_image(32, 32), image])
