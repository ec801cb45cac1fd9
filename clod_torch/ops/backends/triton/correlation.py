"""Correlation of feature maps with 6 x 6 filters, as a float16 matrix product.

Each map is stored with five zero cells before each row, and five zero rows above and below. A row
of a filter then meets a contiguous run of values, and no load needs a mask.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.image import get_areas
from clod_torch.ops.backends.triton.launch import (
    divide_up,
    get_options,
    get_tile,
    launch,
    launch_tiles,
    load_layout,
    plan_tiles,
    round_up,
)
from clod_torch.ops.segments import IntArray, get_offsets

FILTER_SIDE = 6
PADDING = FILTER_SIDE - 1
_SIDE, _PADDING = tl.constexpr(FILTER_SIDE), tl.constexpr(PADDING)
_CHANNEL_MULTIPLE = 16  # so that BLOCK_K divides a filter row


class PaddedMaps(NamedTuple):
    """Float16 `cells` [N, C], and the `layouts` of the responses at each map's padded offset."""

    cells: Tensor
    layouts: IntArray


class Responses(NamedTuple):
    """Float16 filter responses, and each map's layout in them.

    Position (y, x) of a map is the filter whose top-left cell is (y - PADDING, x - PADDING).
    """

    values: Tensor
    layouts: IntArray


@triton.jit
def pad_kernel(
    plan: tl.tensor,
    cells: tl.tensor,
    padded_cells: tl.tensor,
    CHANNELS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fields: the map's layout, its padded offset, and its padded size."""
    fields, cell = get_tile(plan, tl.program_id(0), BLOCK)
    offset, rows, columns = load_layout(fields)
    cell, channel = cell[:, None], tl.arange(0, BLOCK_CHANNELS)[None]
    y, x = cell // (columns + _PADDING) - _PADDING, cell % (columns + _PADDING) - _PADDING
    inside = (y >= 0) & (y < rows) & (x >= 0) & (channel < CHANNELS)
    values = tl.load(cells + (offset + y * columns + x) * CHANNELS + channel, inside, 0)
    target = padded_cells + (tl.load(fields + 3) + cell) * PADDED_CHANNELS + channel
    valid = (cell < tl.load(fields + 4)) & (channel < PADDED_CHANNELS)
    tl.store(target, values.to(tl.float16), valid)


@triton.jit
def correlate_kernel(
    plan: tl.tensor,
    cells: tl.tensor,
    filters: tl.tensor,
    responses: tl.tensor,
    position_count: tl.int64,
    FILTERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Fields: the layout of the map's responses, at the map's offset in `cells`."""
    FILTER_BLOCKS: tl.constexpr = (FILTERS + BLOCK_N - 1) // BLOCK_N
    ROW_LENGTH: tl.constexpr = _SIDE * CHANNELS
    ROW_STEPS: tl.constexpr = ROW_LENGTH // BLOCK_K
    tl.static_assert(ROW_STEPS * BLOCK_K == ROW_LENGTH, "BLOCK_K must divide a filter row")
    tile = tl.program_id(0) // FILTER_BLOCKS
    fields, position = get_tile(plan, tile, BLOCK)
    offset, _, pitch = load_layout(fields)
    k = tl.arange(0, BLOCK_K)
    filter_index = (tl.program_id(0) % FILTER_BLOCKS) * BLOCK_N + tl.arange(0, BLOCK_N)[None]
    inputs = cells + (offset + position[:, None]) * CHANNELS + k[None]
    weights = filters + filter_index * (_SIDE * ROW_LENGTH) + k[:, None]
    totals = tl.zeros([BLOCK, BLOCK_N], tl.float32)
    for step in range(_SIDE * ROW_STEPS):
        input_offset = (step // ROW_STEPS) * (pitch - _SIDE) * CHANNELS + step * BLOCK_K
        totals = tl.dot(tl.load(inputs + input_offset), tl.load(weights + step * BLOCK_K), totals)
    row = tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    if PLANAR:
        target = responses + row + filter_index.to(tl.int64) * position_count
    else:
        target = responses + row * FILTERS + filter_index
    tl.store(target, totals.to(tl.float16), filter_index < FILTERS)


def pack_filters(filters: Tensor, min_count: int = 0) -> Tensor:
    """Return filters [F, 6, 6, C] as float16 rows, padded with zero channels and zero filters."""
    count, _, _, channels = filters.shape
    padded_count = round_up(max(count, min_count), get_options(correlate_kernel)["BLOCK_N"])
    padding = (0, -channels % _CHANNEL_MULTIPLE, 0, 0, 0, 0, 0, padded_count - count)
    return F.pad(filters, padding).flatten(1).half().contiguous()


def pad_maps(cells: Tensor, layouts: IntArray) -> PaddedMaps:
    """Return the maps with `layouts` in `cells` [N, C], padded for `correlate`."""
    channels = cells.shape[1]
    padded_channels = round_up(channels, _CHANNEL_MULTIPLE)
    response_shapes = layouts[:, 1:] + PADDING
    sizes = (response_shapes[:, 0] + PADDING) * response_shapes[:, 1] + PADDING
    sizes[-1] += get_options(correlate_kernel)["BLOCK"]  # the last tile reads past its map
    offsets, cell_count = get_offsets(sizes)
    padded_cells = cells.new_empty(cell_count, padded_channels, dtype=torch.float16)
    launch_tiles(
        pad_kernel,
        sizes,
        [layouts, offsets, sizes],
        cells,
        padded_cells,
        CHANNELS=channels,
        PADDED_CHANNELS=padded_channels,
        BLOCK_CHANNELS=triton.next_power_of_2(padded_channels),
    )
    return PaddedMaps(padded_cells, np.column_stack([offsets, response_shapes]))


def correlate(
    maps: PaddedMaps, map_indices: IntArray, filters: Tensor, filter_count: int, *, planar: bool
) -> Responses:
    """Correlate the maps `map_indices` with the first `filter_count` of the packed `filters`.

    The values are [filter_count, positions] if `planar`, otherwise [positions, filter_count].
    """
    options, layouts = get_options(correlate_kernel), maps.layouts[map_indices]
    plan = plan_tiles(correlate_kernel, get_areas(layouts), [layouts], filters.device)
    position_count = plan.tile_count * options["BLOCK"]
    shape = (filter_count, position_count) if planar else (position_count, filter_count)
    values = filters.new_empty(shape)
    launch(
        correlate_kernel,
        (plan.tile_count * divide_up(filter_count, options["BLOCK_N"]),),
        plan.table,
        maps.cells,
        filters,
        values,
        position_count,
        FILTERS=filter_count,
        CHANNELS=maps.cells.shape[1],
        PLANAR=planar,
    )
    return Responses(values, np.column_stack([plan.first_tiles * options["BLOCK"], layouts[:, 1:]]))
