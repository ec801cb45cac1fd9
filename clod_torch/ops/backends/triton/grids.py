"""The regular grids of patches on which dense descriptors are computed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.image import get_areas
from clod_torch.ops.backends.triton.launch import get_tile, launch_tiles, load_layout
from clod_torch.ops.features.patches import Descriptors, DescriptorTable
from clod_torch.ops.image_batch import ImageBatch, get_layouts
from clod_torch.ops.segments import IntArray


class PatchGrids(NamedTuple):
    """One grid for each image and patch size, in that order.

    Attributes:
        image_layouts: [G, 3], the grid's image.
        layouts: [G, 3], its rows of the descriptor table.
        strides: [G], the pixels between patches.
        bin_sizes: [G], the side of a spatial bin.
        centers: [M, (x, y)] of all patches.
        counts: The number of patches of each image.
    """

    image_layouts: IntArray
    layouts: IntArray
    strides: IntArray
    bin_sizes: IntArray
    centers: Tensor
    counts: list[int]

    @property
    def fields(self) -> list[IntArray]:
        return [self.image_layouts, self.layouts, self.strides, self.bin_sizes]


class PatchGeometry(NamedTuple):
    """A patch covers `extent` pixels a side, and is omitted in images smaller than `min_side`."""

    extent: int
    stride: int
    bin_size: int
    min_side: int


@triton.jit
def centers_kernel(plan: tl.tensor, centers: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Fields: the grid's layout, its stride, and the patches' extent."""
    fields, patch = get_tile(plan, tl.program_id(0), BLOCK)
    offset, rows, columns = load_layout(fields)
    stride, first = tl.load(fields + 3).to(tl.int32), tl.load(fields + 4).to(tl.float32) / 2
    target, valid = centers + 2 * (offset + patch), patch < rows * columns
    tl.store(target, first + (patch % columns) * stride, valid)
    tl.store(target + 1, first + (patch // columns) * stride, valid)


def plan_grids(batch: ImageBatch, geometries: Sequence[PatchGeometry]) -> PatchGrids:
    """Return every position at which each of `geometries` fits in each image."""
    table = np.tile(np.array(geometries, np.int64).reshape(-1, 4), (len(batch), 1))
    extents, strides, bin_sizes, min_sides = table.T
    image_layouts = batch.layouts.repeat(len(geometries), 0)
    sizes = image_layouts[:, 1:]
    shapes = (sizes - extents[:, None]) // strides[:, None] + 1
    layouts = get_layouts(shapes * (sizes.min(1) >= min_sides)[:, None])
    patch_counts = get_areas(layouts)
    centers = batch.pixels.new_empty(int(patch_counts.sum()), 2)
    launch_tiles(centers_kernel, patch_counts, [layouts, strides, extents], centers)
    counts = patch_counts.reshape(len(batch), len(geometries)).sum(1).tolist()
    return PatchGrids(image_layouts, layouts, strides, bin_sizes, centers, counts)


def describe_stack(
    describe: Callable[..., DescriptorTable], images: Tensor, *options: Any
) -> Descriptors:
    """Apply `describe` to images [..., C, H, W], which all have the same patch centers."""
    values, centers, counts = describe(ImageBatch.from_stack(images), *options)
    count = max(counts, default=0)
    return Descriptors(values.view(*images.shape[:-3], count, values.shape[1]), centers[:count])
