"""The bounded distance transform of part responses, at every second anchor."""

import numpy as np
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.correlation import Responses
from clod_torch.ops.backends.triton.image import get_areas
from clod_torch.ops.backends.triton.launch import (
    get_options,
    get_tile,
    launch,
    load_layout,
    plan_tiles,
    round_up,
)
from clod_torch.ops.dpm.parts import Parts
from clod_torch.ops.image_batch import get_layouts

#: Along each axis, position i of the transform is the anchor 2 * (i - ANCHOR_PADDING), plus the
#: parity of the part's anchor. Its ten taps are the responses from 2 * i - 9 to 2 * i.
ANCHOR_PADDING = 5


@triton.jit
def _maximize_row(
    responses: tl.tensor,
    costs: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    FILTERS: tl.constexpr,
) -> tl.tensor:
    """Return the maximum of response minus cost over the ten columns from `x` of row `y`."""
    pointer = responses + (y * columns + x).to(tl.int64) * FILTERS
    row_valid = (y >= 0) & (y < rows)
    best = tl.load(pointer, row_valid & (x >= 0) & (x < columns), 0) - tl.load(costs)
    for tap in tl.static_range(1, 10):
        valid = row_valid & (x + tap >= 0) & (x + tap < columns)
        values = tl.load(pointer + tap * FILTERS, valid, 0) - tl.load(costs + tap * FILTERS)
        best = tl.maximum(best, values).to(tl.float16)
    return best


@triton.jit
def _add_rows(
    best: tl.tensor,
    upper: tl.tensor,
    lower: tl.tensor,
    costs: tl.tensor,
    TAP: tl.constexpr,
    FILTERS: tl.constexpr,
) -> tl.tensor:
    """Return the running maximum `best` after two more rows, which are taps TAP and TAP + 1."""
    upper -= tl.load(costs + TAP * FILTERS)
    lower -= tl.load(costs + (TAP + 1) * FILTERS)
    return tl.maximum(best, tl.maximum(upper, lower)).to(tl.float16)


@triton.jit
def distance_transform_kernel(
    plan: tl.tensor,
    responses: tl.tensor,
    costs: tl.tensor,
    planes: tl.tensor,
    plane_size: tl.int64,
    FILTERS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Fields: the layouts of the responses and of the result. An item is a column of the result.

    A program walks down a strip of columns, and keeps its four incomplete rows in registers.
    """
    FILTER_BLOCKS: tl.constexpr = FILTERS // BLOCK_N
    fields, column = get_tile(plan, tl.program_id(0) // FILTER_BLOCKS, BLOCK)
    source_offset, rows, columns = load_layout(fields)
    offset, target_rows, pitch = load_layout(fields + 3)
    offset, pitch = tl.multiple_of(offset, BLOCK), tl.multiple_of(pitch, BLOCK)
    filter_index = (tl.program_id(0) % FILTER_BLOCKS) * BLOCK_N + tl.arange(0, BLOCK_N)[None]
    source, x = responses + source_offset * FILTERS + filter_index, 2 * column[:, None] - 9
    target = planes + filter_index.to(tl.int64) * plane_size + offset + column[:, None]
    x_costs, y_costs = costs + filter_index, costs + 10 * FILTERS + filter_index
    # Above the map every response is zero, and so is the lowest cost of a horizontal move.
    zeros = tl.zeros([BLOCK, BLOCK_N], tl.float16)
    empty = tl.full([BLOCK, BLOCK_N], -float("inf"), tl.float16)
    fourth = _add_rows(empty, zeros, zeros, y_costs, 0, FILTERS)
    third = _add_rows(fourth, zeros, zeros, y_costs, 2, FILTERS)
    second = _add_rows(third, zeros, zeros, y_costs, 4, FILTERS)
    first = _add_rows(second, zeros, zeros, y_costs, 6, FILTERS)
    for y in range(target_rows):
        upper = _maximize_row(source, x_costs, 2 * y - 1, x, rows, columns, FILTERS)
        lower = _maximize_row(source, x_costs, 2 * y, x, rows, columns, FILTERS)
        tl.store(target + y * pitch, _add_rows(first, upper, lower, y_costs, 8, FILTERS))
        first = _add_rows(second, upper, lower, y_costs, 6, FILTERS)
        second = _add_rows(third, upper, lower, y_costs, 4, FILTERS)
        third = _add_rows(fourth, upper, lower, y_costs, 2, FILTERS)
        fourth = _add_rows(empty, upper, lower, y_costs, 0, FILTERS)


def pack_costs(parts: Parts) -> Tensor:
    """Return `parts.strided_costs` as float16 [(x, y), 10 taps, filters], padded to blocks."""
    costs = parts.strided_costs.transpose(2, 3).flatten(2)
    padding = -costs.shape[2] % get_options(distance_transform_kernel)["BLOCK_N"]
    return F.pad(costs, (0, padding)).half().contiguous()


def compute_distance_transform(responses: Responses, costs: Tensor) -> Responses:
    """Return planar part scores from `responses` [positions, filters] and `pack_costs`."""
    options, filter_count = get_options(distance_transform_kernel), costs.shape[2]
    rows, columns = (responses.layouts[:, 1:].T + 8) // 2 + 1  # all whose taps touch the map
    layouts = get_layouts(np.column_stack([rows, round_up(columns, options["BLOCK"])]))
    planes = costs.new_empty(filter_count, int(get_areas(layouts).sum()))
    plan = plan_tiles(
        distance_transform_kernel, columns, [responses.layouts, layouts], costs.device
    )
    grid = (plan.tile_count * (filter_count // options["BLOCK_N"]),)
    arguments = plan.table, responses.values, costs, planes, planes.shape[1]
    launch(distance_transform_kernel, grid, *arguments, FILTERS=filter_count)
    return Responses(planes, layouts)
