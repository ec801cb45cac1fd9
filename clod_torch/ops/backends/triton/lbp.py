"""Uniform local binary patterns, and dense LBP descriptors."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.grids import PatchGeometry, plan_grids
from clod_torch.ops.backends.triton.histograms import compute_histograms
from clod_torch.ops.backends.triton.image import get_areas, load_grey
from clod_torch.ops.backends.triton.launch import get_tile, launch_tiles, load_layout
from clod_torch.ops.features.lbp import LBP_BINS, SIDE_WEIGHT, get_pattern_bins
from clod_torch.ops.features.patches import DescriptorTable
from clod_torch.ops.image_batch import ImageBatch

_SIDE_WEIGHT = tl.constexpr(SIDE_WEIGHT)


@triton.jit
def _compare_diagonal(corner: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Return 1 where the interpolation of three differences from the center is at least 0."""
    return (corner + _SIDE_WEIGHT * (first + second) >= 0).to(tl.int32)


@triton.jit
def lbp_kernel(
    plan: tl.tensor,
    pixels: tl.tensor,
    pattern_bins: tl.tensor,
    codes: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each pixel's bin. Fields: the image's layout."""
    fields, pixel = get_tile(plan, tl.program_id(0), BLOCK)
    offset, height, width = load_layout(fields)
    area, y, x = height.to(tl.int64) * width, pixel // width, pixel % width
    valid = y < height
    has_left, has_right = valid & (x > 0), valid & (x < width - 1)
    has_above, has_below = valid & (y > 0), y < height - 1
    middle = pixels + CHANNELS * offset + pixel
    above, below = middle - width, middle + width
    center = load_grey(middle, area, valid, CHANNELS)
    east = load_grey(middle + 1, area, has_right, CHANNELS) - center
    north = load_grey(above, area, has_above, CHANNELS) - center
    west = load_grey(middle - 1, area, has_left, CHANNELS) - center
    south = load_grey(below, area, has_below, CHANNELS) - center
    northeast = load_grey(above + 1, area, has_above & has_right, CHANNELS) - center
    northwest = load_grey(above - 1, area, has_above & has_left, CHANNELS) - center
    southwest = load_grey(below - 1, area, has_below & has_left, CHANNELS) - center
    southeast = load_grey(below + 1, area, has_below & has_right, CHANNELS) - center
    pattern = tl.where(east >= 0, 1, 0) + 2 * _compare_diagonal(northeast, east, north)
    pattern += tl.where(north >= 0, 4, 0) + 8 * _compare_diagonal(northwest, north, west)
    pattern += tl.where(west >= 0, 16, 0) + 32 * _compare_diagonal(southwest, west, south)
    pattern += tl.where(south >= 0, 64, 0) + 128 * _compare_diagonal(southeast, south, east)
    tl.store(codes + offset + pixel, tl.load(pattern_bins + pattern), valid)


def compute_codes(batch: ImageBatch) -> Tensor:
    """Return each pixel's LBP bin, uint8, in `batch.layouts`."""
    codes = batch.pixels.new_empty(len(batch.pixels) // batch.channels, dtype=torch.uint8)
    arguments = batch.pixels, get_pattern_bins(batch.device), codes
    areas = get_areas(batch.layouts)
    launch_tiles(lbp_kernel, areas, [batch.layouts], *arguments, CHANNELS=batch.channels)
    return codes


def compute_lbp(images: Tensor) -> Tensor:
    """Replace `lbp`."""
    return compute_codes(ImageBatch.from_stack(images)).view(*images.shape[:-3], *images.shape[-2:])


def describe_lbp(batch: ImageBatch, sizes: Sequence[int]) -> DescriptorTable:
    """Replace `dense_lbp`."""
    geometries = [PatchGeometry(size // 2 * 2, size // 2, size, size) for size in sizes]
    grids = plan_grids(batch, geometries)
    windows = grids.image_layouts, grids.layouts, grids.strides
    histograms = compute_histograms(compute_codes(batch), None, LBP_BINS, *windows, bilinear=False)
    return DescriptorTable(histograms.T.contiguous(), grids.centers, grids.counts)
