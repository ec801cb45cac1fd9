"""Histograms of per-pixel bins over overlapping square windows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.image import get_areas
from clod_torch.ops.backends.triton.launch import get_tile, launch_tiles, load_layout, round_up
from clod_torch.ops.segments import IntArray


@triton.jit
def histogram_kernel(
    plan: tl.tensor,
    bins: tl.tensor,
    votes: tl.tensor,
    histograms: tl.tensor,
    plane_size: tl.int64,
    BINS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BILINEAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fields: the image's layout, the grid's layout, and the step between windows.

    Each window gathers its pixels, so there are no atomics and the result is deterministic.
    """
    fields, window = get_tile(plan, tl.program_id(0), BLOCK)
    pixel_offset, height, width = load_layout(fields)
    offset, rows, columns = load_layout(fields + 3)
    step = tl.load(fields + 6).to(tl.int32)
    valid = window < rows * columns
    overhang = step // 2 if BILINEAR else 0
    top, left = (window // columns) * step - overhang, (window % columns) * step - overhang
    bin_index = tl.arange(0, BLOCK_BINS)[:, None]
    totals = tl.zeros([BLOCK_BINS, BLOCK], tl.float32)
    for dy in range(2 * step):
        for dx in range(2 * step):
            y, x, inside = top + dy, left + dx, valid
            if BILINEAR:
                inside &= (y >= 1) & (y < rows * step - 1) & (x >= 1) & (x < columns * step - 1)
                y, x = tl.minimum(y, height - 2), tl.minimum(x, width - 2)
                y_weight = tl.maximum(1 - tl.abs((dy - overhang + 0.5) / step - 0.5), 0.0)
                x_weight = tl.maximum(1 - tl.abs((dx - overhang + 0.5) / step - 0.5), 0.0)
                weight = tl.where(inside, y_weight * x_weight, 0.0)
            else:
                weight = tl.where(inside, 0.25, 0.0)
            pixel = pixel_offset + (y * width + x)
            if votes is not None:
                weight *= tl.load(votes + pixel, inside, 0)
            pixel_bin = tl.load(bins + pixel, inside, 0).to(tl.int32)
            totals = tl.where(bin_index == pixel_bin[None], totals + weight[None], totals)
    if votes is None:
        totals = tl.sqrt(totals / (step * step))
    target = histograms + offset + window[None] + bin_index.to(tl.int64) * plane_size
    tl.store(target, totals, valid[None] & (bin_index < BINS))


def compute_histograms(
    bins: Tensor,
    votes: Tensor | None,
    bin_count: int,
    image_layouts: IntArray,
    grid_layouts: IntArray,
    steps: IntArray,
    *,
    bilinear: bool,
) -> Tensor:
    """Return histograms [bin_count, windows] of windows with a side of two `steps`.

    Args:
        bins: Each pixel's bin, in `image_layouts`.
        votes: Each pixel's weight. With None, the result is the square root of each bin's fraction.
        bin_count: The number of bins.
        image_layouts: [G, 3], the image under each grid.
        grid_layouts: [G, 3], each grid of windows in the result.
        steps: [G], the pixels between windows.
        bilinear: Weight the pixels as `compute_cell_histograms` does. Otherwise they count
            equally, and the first window starts at the first pixel.
    """
    window_counts = get_areas(grid_layouts)
    window_count = int(window_counts.sum())
    plane_size = round_up(window_count, 16)  # Triton compiles a variant for each alignment
    histograms = bins.new_empty(bin_count, plane_size, dtype=torch.float32)
    launch_tiles(
        histogram_kernel,
        window_counts,
        [image_layouts, grid_layouts, steps],
        bins,
        votes,
        histograms,
        plane_size,
        BINS=bin_count,
        BLOCK_BINS=triton.next_power_of_2(bin_count),
        BILINEAR=bilinear,
    )
    return histograms[:, :window_count]
