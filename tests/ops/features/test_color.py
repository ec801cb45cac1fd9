from itertools import product

import torch
from helpers import make_random_image
from torch.testing import assert_close

from clod_torch import ops


def compute_reference_descriptor(patch):
    red, green, blue = patch.double() / 255
    channels = torch.stack([(red + green + blue) / 6, red - green, (red + green) / 2 - blue])
    bin_size = patch.shape[-1] // 4
    bins = channels.view(3, 4, bin_size, 4, bin_size)
    return torch.cat([bins.mean((2, 4)), bins.std((2, 4), correction=0)]).flatten().float()


def test_dense_colour_matches_naive_loop():
    images = torch.stack([make_random_image(37, 50), make_random_image(37, 50).flip(2)])
    descriptors, centers = ops.dense_colour(images, sizes=[16, 32, 64])
    patches = [(16, y, x) for y, x in product((0, 8, 16), range(0, 33, 8))]
    patches += [(32, 0, x) for x in (0, 8, 16)]
    assert centers.tolist() == [[x + size / 2, y + size / 2] for size, y, x in patches]
    for image, image_descriptors in zip(images, descriptors, strict=True):
        for (size, y, x), actual in zip(patches, image_descriptors, strict=True):
            expected = compute_reference_descriptor(image[:, y : y + size, x : x + size])
            assert_close(actual, expected, atol=5e-4, rtol=0)
    assert_close(ops.dense_colour(images / 255, [16, 32]).values, descriptors)
    assert ops.dense_colour(images[0, :1, :9]).values.shape == (0, 96)
