"""The geometry of a batch's feature pyramids, computed on the host."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clod_torch.ops.features.hog import get_grid_size
from clod_torch.ops.features.pyramid import count_levels, get_cell_size, get_resize_factor
from clod_torch.ops.image import scale_size
from clod_torch.ops.segments import IntArray
from clod_torch.structures import ImageSize


class PyramidPlan(NamedTuple):
    """One row for each feature map, by image and then from the finest level to the coarsest.

    Attributes:
        interval: Levels per octave.
        image_index: [M], the map's image.
        level: [M], its level in that image's pyramid.
        cell_sizes: [M], the side of a cell in pixels of the resized image.
        image_sizes: [M, (height, width)] of the resized image.
        map_sizes: [M, (rows, columns)].
    """

    interval: int
    image_index: IntArray
    level: IntArray
    cell_sizes: IntArray
    image_sizes: IntArray
    map_sizes: IntArray


@lru_cache(maxsize=4096)
def _plan_levels(size: ImageSize, interval: int) -> IntArray:
    """Return [levels, (level, cell size, height, width, rows, columns)] for one image."""
    resized = [scale_size(size, get_resize_factor(step, interval)) for step in range(interval)]
    resized *= 2  # the first two octaves differ only in their cell size
    while len(resized) < count_levels(size, interval):
        resized.append(scale_size(resized[-interval], 0.5))
    rows = []
    for level, level_size in enumerate(resized):
        cell_size = get_cell_size(level, interval)
        rows.append((level, cell_size, *level_size, *get_grid_size(level_size, cell_size)))
    return np.array(rows, np.int64)


def plan_pyramids(sizes: Sequence[ImageSize], interval: int) -> PyramidPlan:
    """Return the levels that `feature_pyramid` gives for images of `sizes`."""
    tables = [_plan_levels(size, interval) for size in sizes]
    image_index = np.repeat(np.arange(len(sizes)), [len(table) for table in tables])
    table = np.concatenate(tables)
    return PyramidPlan(interval, image_index, table[:, 0], table[:, 1], table[:, 2:4], table[:, 4:])
