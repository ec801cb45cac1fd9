"""HOG cells, alone or joined with LBP histograms."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.histograms import compute_histograms
from clod_torch.ops.backends.triton.image import get_areas
from clod_torch.ops.backends.triton.launch import get_tile, launch_tiles, load_layout
from clod_torch.ops.backends.triton.lbp import compute_codes
from clod_torch.ops.features.hog import BIN_EDGES, HOG_CHANNELS, get_grid_size
from clod_torch.ops.features.lbp import LBP_BINS
from clod_torch.ops.image import get_image_size
from clod_torch.ops.image_batch import ImageBatch, get_layouts
from clod_torch.ops.segments import IntArray

_BIN_EDGES = tl.constexpr(tuple(BIN_EDGES))


@triton.jit
def gradient_kernel(
    plan: tl.tensor,
    pixels: tl.tensor,
    magnitudes: tl.tensor,
    bins: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each inner pixel's largest gradient and its orientation bin. Fields: the layout."""
    fields, pixel = get_tile(plan, tl.program_id(0), BLOCK)
    offset, height, width = load_layout(fields)
    y, x = pixel // width, pixel % width
    valid = (y >= 1) & (y < height - 1) & (x >= 1) & (x < width - 1)
    zeros = tl.zeros([BLOCK], tl.float32)
    dx, dy, energy = zeros, zeros, zeros
    center = pixels + CHANNELS * offset + pixel
    for _ in tl.static_range(CHANNELS):
        channel_dx = tl.load(center + 1, valid, 0) - tl.load(center - 1, valid, 0)
        channel_dy = tl.load(center + width, valid, 0) - tl.load(center - width, valid, 0)
        channel_energy = tl.fma(channel_dy, channel_dy, channel_dx * channel_dx)
        dx = tl.where(channel_energy > energy, channel_dx, dx)
        dy = tl.where(channel_energy > energy, channel_dy, dy)
        energy = tl.maximum(energy, channel_energy)
        center += height * width
    steps = tl.zeros([BLOCK], tl.int32)
    for edge in tl.static_range(4):
        steps = tl.where(tl.abs(dy) > _BIN_EDGES[edge] * tl.abs(dx), edge + 1, steps)
    orientation = tl.where((dy < 0) != (dx < 0), -steps, steps) + tl.where(dx < 0, 9, 0)
    orientation = tl.where(orientation < 0, orientation + 18, orientation)
    orientation = tl.where(dx == 0, tl.where(dy < 0, 13, 4), orientation)
    tl.store(magnitudes + offset + pixel, tl.sqrt(energy), valid)
    tl.store(bins + offset + pixel, orientation.to(tl.uint8), valid)


@triton.jit
def normalize_kernel(
    plan: tl.tensor,
    histograms: tl.tensor,
    energies: tl.tensor,
    lbp_histograms: tl.tensor,
    plane_size: tl.int64,
    cells: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write rows of `cells`. Fields: the histogram grid's offset, and the map's layout."""
    fields, cell = get_tile(plan, tl.program_id(0), BLOCK)
    offset, rows, columns = load_layout(fields + 1)
    valid, pitch = (cell < rows * columns)[None], columns + 2
    source = (tl.load(fields) + (cell // columns + 1) * pitch + cell % columns + 1)[None]
    target = cells + (offset + cell)[None] * CHANNELS
    channel = tl.arange(0, 32)[:, None]
    # Channels 18 to 26 are the sums of opposite orientations.
    plane = histograms + source + (channel % 18).to(tl.int64) * plane_size
    values = tl.load(plane, valid & (channel < 27), 0)
    values += tl.load(plane + 9 * plane_size, valid & (channel >= 18) & (channel < 27), 0)
    hog = tl.zeros([32, BLOCK], tl.float32)
    for block in tl.static_range(4):
        corner = energies + source - (block & 1) * pitch - (block >> 1)
        energy = tl.load(corner, valid, 0) + tl.load(corner + 1, valid, 0)
        energy += tl.load(corner + pitch, valid, 0) + tl.load(corner + pitch + 1, valid, 0)
        clipped = tl.minimum(values * tl.rsqrt(energy + 1e-4), 0.2)
        texture = 0.2357 * tl.sum(tl.where(channel < 18, clipped, 0.0), 0)
        hog += tl.where(channel == 27 + block, texture[None], 0.5 * clipped)
    if lbp_histograms is None:
        tl.store(target + channel, hog, valid)
    else:
        tl.store(target + channel, hog, valid & (channel < 31))
        lbp_bin = tl.arange(0, 64)[:, None]
        lbp_mask = valid & (31 + lbp_bin < CHANNELS)
        lbp = tl.load(lbp_histograms + source + lbp_bin.to(tl.int64) * plane_size, lbp_mask)
        tl.store(target + 31 + lbp_bin, lbp, lbp_mask)


def compute_cells(
    batch: ImageBatch,
    image_index: IntArray,
    cell_sizes: IntArray,
    map_sizes: IntArray,
    *,
    with_lbp: bool,
) -> Tensor:
    """Return the cells of M feature maps in turn: [N, 32] of HOG, or [N, 31 + 59] `with_lbp`.

    Args:
        batch: The images.
        image_index: [M], the image of each map.
        cell_sizes: [M].
        map_sizes: [M, (rows, columns)], from `get_grid_size`.
        with_lbp: Whether to compute `compute_hog_lbp_maps` in place of `compute_hog_maps`.
    """
    magnitudes = batch.pixels.new_empty(len(batch.pixels) // batch.channels)
    bins = torch.empty_like(magnitudes, dtype=torch.uint8)
    areas, arguments = get_areas(batch.layouts), (batch.pixels, magnitudes, bins)
    launch_tiles(gradient_kernel, areas, [batch.layouts], *arguments, CHANNELS=batch.channels)

    map_layouts = get_layouts(map_sizes)
    cell_counts = get_areas(map_layouts)
    grid_layouts = get_layouts((map_sizes + 2) * (cell_counts > 0)[:, None])
    windows = batch.layouts[image_index], grid_layouts, cell_sizes
    histograms = compute_histograms(bins, magnitudes, 18, *windows, bilinear=True)
    energies = (histograms[:9] + histograms[9:]).square_().sum(0)
    lbp_histograms, channels = None, HOG_CHANNELS
    if with_lbp:
        codes, channels = compute_codes(batch), HOG_CHANNELS - 1 + LBP_BINS
        lbp_histograms = compute_histograms(codes, None, LBP_BINS, *windows, bilinear=True)

    cells = magnitudes.new_empty(int(cell_counts.sum()), channels)
    fields = [grid_layouts[:, 0], map_layouts]
    inputs = histograms, energies, lbp_histograms, histograms.stride(0)
    launch_tiles(normalize_kernel, cell_counts, fields, *inputs, cells, CHANNELS=channels)
    return cells


def compute_hog(images: Tensor, cell_size: int) -> Tensor:
    """Replace `hog`."""
    batch = ImageBatch.from_stack(images)
    map_size = get_grid_size(get_image_size(images), cell_size)
    maps = np.arange(len(batch)), np.full(len(batch), cell_size), np.tile(map_size, (len(batch), 1))
    cells = compute_cells(batch, *maps, with_lbp=False)
    return cells.view(*images.shape[:-3], *map_size, HOG_CHANNELS).movedim(-1, -3).contiguous()
