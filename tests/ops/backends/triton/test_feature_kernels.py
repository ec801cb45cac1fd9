"""Resizing, HOG, LBP, pyramids and dense descriptors, against plain torch."""

import pytest
import torch
from helpers import make_random_image

from clod_torch import ops
from clod_torch.detector.features import CellFeatures
from clod_torch.detector.pyramids import compute_pyramids
from clod_torch.ops.features.descriptors import describe_batch
from clod_torch.ops.image_batch import ImageBatch, shrink_batch

IMAGES = {
    "rgb": make_random_image(31, 45),
    "grey": make_random_image(38, 27, 1)[:1],
    "float": make_random_image(26, 29, 2) / 255 * 0.9,
    "stack": torch.stack([make_random_image(24, 24, seed) for seed in range(4)]).unflatten(
        0, (2, 2)
    ),
    "flat": torch.full((3, 25, 25), 77, dtype=torch.uint8),
    "transposed": make_random_image(25, 33, 3).mT,
}
RAGGED_BATCH = [
    make_random_image(33, 41),
    make_random_image(1, 1),
    make_random_image(45, 18, 1)[:1],
    make_random_image(3, 50, 2) / 255,
]


def pack(images):
    return ImageBatch.pack(images, images[0].device)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("max_side", [7, 30, 44, 100])
@pytest.mark.parametrize("channels", [1, 3])
def test_resize(compare_backends, channels, max_side, mirror):
    def resize(images):
        batch, scale_factors = shrink_batch(pack(images), max_side, mirror=mirror)
        return batch.unpack(), scale_factors

    images = [image[:channels] for image in RAGGED_BATCH]
    # Pixels are rounded to 1/1024, and a CPU without FMA may round the other way.
    compare_backends(resize, images, atol=1 / 1024, launches_kernels=mirror or max_side < 50)


@pytest.mark.parametrize(
    "name, cell_size", [*((name, 4) for name in IMAGES), ("rgb", 1), ("rgb", 3), ("rgb", 8)]
)
def test_hog(compare_backends, name, cell_size):
    compare_backends(lambda images: ops.hog(images, cell_size), IMAGES[name], atol=1e-5)


def test_hog_bins_match_for_noise_with_every_slope(compare_backends):
    image = torch.randint(256, (1, 60, 60), dtype=torch.uint8)
    image[:, :30] //= 64  # small integer gradients, many of them horizontal or vertical
    compare_backends(lambda image: ops.hog(image, 2), image, atol=1e-5)


@pytest.mark.parametrize("name", IMAGES)
def test_lbp(compare_backends, name):
    compare_backends(ops.lbp, IMAGES[name])


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 2, 9), (3, 9, 1)])
def test_tiny_images(compare_backends, shape):
    functions = ops.hog, ops.lbp, ops.dense_sift, ops.dense_lbp, ops.dense_colour
    image = torch.randint(256, shape, dtype=torch.uint8)
    compare_backends(lambda image: [function(image) for function in functions], image)


@pytest.mark.parametrize("name", ["grey", "float", "stack", "flat"])
@pytest.mark.parametrize(
    "function, atol", [(ops.dense_sift, 1e-5), (ops.dense_lbp, 1e-6), (ops.dense_colour, 3e-4)]
)
def test_dense_descriptors(compare_backends, function, atol, name):
    compare_backends(lambda images: function(images, [12]), IMAGES[name], atol=atol)


@pytest.mark.parametrize(
    "descriptor_type, options, atol",
    [
        ("sift", {"sizes": [4, 9, 25, 80], "stride": 5}, 1e-5),
        ("lbp", {"sizes": [4, 9, 18, 80]}, 1e-6),
        ("colour", {"sizes": [6, 19, 32, 80]}, 3e-4),
    ],
)
def test_descriptors_of_a_ragged_batch(compare_backends, descriptor_type, options, atol):
    def describe(images):
        return describe_batch(descriptor_type, pack(images), **options)

    assert compare_backends(describe, RAGGED_BATCH, atol=atol).counts[1] == 0


@pytest.mark.parametrize("interval, pca_dimensions", [(1, None), (2, 47), (3, 90)])
def test_pyramids(run_on_both_backends, interval, pca_dimensions):
    features = CellFeatures()
    if pca_dimensions:
        features.fit(torch.rand(300, 90), pca_dimensions, 0.8)
    images = [make_random_image(85, 97), make_random_image(2, 50), make_random_image(41, 30, 1)[:1]]
    actual, expected = run_on_both_backends(
        lambda images, features: compute_pyramids(pack(images), features, interval),
        images,
        features,
    )
    errors = (actual.pop("cells") - expected.pop("cells")).abs().amax(1)
    # A last-bit difference in a resized pixel can move one gradient to the next bin.
    assert errors.quantile(0.98) < 1e-5 and errors.max() < 0.2
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
