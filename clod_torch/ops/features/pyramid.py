"""Feature pyramids, with the scales of voc-release5."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from clod_torch.ops.features.hog import compute_hog_maps, get_grid_size
from clod_torch.ops.image import Sizes, get_image_size, resize_padded, to_pixels
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.validation import allow_empty_batch, check_range, check_tensors
from clod_torch.structures import ImageSize

CELL_SIZE = 8
_MIN_LEVEL_SIDE = 5 * CELL_SIZE  # in pixels of the resized image
#: Takes pixels [B, C, H, W] in 0..255, cell sizes and image sizes. Returns one map per cell size.
FeatureFunction = Callable[[Tensor, Sequence[int], Sizes], list[Tensor]]


class Pyramid(NamedTuple):
    """A feature pyramid, from the finest level to the coarsest.

    Attributes:
        levels: Feature maps [..., C, rows, columns].
        scales: The scale of each level. A cell's side is `8 / scale` pixels of the input image.
    """

    levels: list[Tensor]
    scales: list[float]


def count_levels(size: ImageSize, interval: int) -> int:
    """Return the number of levels for an image of `size`, which is at least two octaves."""
    step_count = math.log(min(size) / _MIN_LEVEL_SIDE) / math.log(2 ** (1 / interval))
    return interval + max(1 + math.floor(step_count), interval)


def get_level_scale(level: Any, interval: int) -> Any:
    """Return the scale of a level, or of an array of levels."""
    return 2 ** (1 - level / interval)


def get_cell_size(level: int, interval: int) -> int:
    """Return the cell side at `level`. The first octave halves it instead of upsampling."""
    return CELL_SIZE // 2 if level < interval else CELL_SIZE


def get_resize_factor(step: int, interval: int) -> float:
    """Return the image's scale `step` levels into an octave."""
    return 1 / (2 ** (1 / interval)) ** step


@full_precision
def compute_padded_pyramid(
    pixels: Tensor, sizes: Sizes, interval: int, features: FeatureFunction
) -> list[tuple[Tensor, list[tuple[int, int]]]]:
    """Compute the feature pyramid of a padded batch.

    Args:
        pixels: Float32 [B, C, H, W] in 0..255, padded below and to the right.
        sizes: The unpadded size of each image, or one size for all.
        interval: Levels per octave.
        features: Computes the feature maps of a resized batch.

    Returns:
        For each level of the deepest pyramid, the maps [B, C', rows, columns] and the unpadded
        (rows, columns) for each of `sizes`.
    """
    level_count = max(count_levels(size, interval) for size in sizes)
    outputs = {}
    for step in range(interval):
        resized, resized_sizes = resize_padded(pixels, sizes, get_resize_factor(step, interval))
        for level in range(step + interval, level_count, interval):
            if level == step + interval:
                levels = [level, step]  # the first two octaves use the same resized images
            else:
                levels = [level]
                resized, resized_sizes = resize_padded(resized, resized_sizes, 0.5)
            cell_sizes = [get_cell_size(index, interval) for index in levels]
            level_maps = features(resized, cell_sizes, resized_sizes)
            for index, cell_size, maps in zip(levels, cell_sizes, level_maps, strict=True):
                outputs[index] = maps, [get_grid_size(size, cell_size) for size in resized_sizes]
    return [outputs[level] for level in range(level_count)]


@check_tensors(images="[..., C, H, W]")
@allow_empty_batch(item_ndim=3)
@full_precision
def feature_pyramid(
    images: Tensor, interval: int = 10, features: FeatureFunction = compute_hog_maps
) -> Pyramid:
    """Compute features at geometrically spaced scales, down to a shorter side of 40 pixels.

    The first octave has 4-pixel cells and the others 8-pixel cells, so level `l - interval` has
    twice the resolution of level `l`. There are always at least two octaves.

    Args:
        images: Tensor [..., 1 or 3, H, W], uint8 or float in 0..1.
        interval: Levels per octave.
        features: Computes the feature maps of resized images. The default is `hog`.

    Returns:
        Unpadded feature maps [..., C, rows, columns], finest first, and their scales. Level `l`
        has scale `2 ** (1 - l / interval)`.
    """
    check_range("feature_pyramid", 1, interval=interval)
    pixels = to_pixels(images)
    pixels = pixels.reshape(-1, *pixels.shape[-3:])
    levels = compute_padded_pyramid(pixels, [get_image_size(pixels)], interval, features)
    return Pyramid(
        [maps.reshape(*images.shape[:-3], *maps.shape[1:]) for maps, _ in levels],
        [get_level_scale(level, interval) for level in range(len(levels))],
    )
