"""What the region kernels share: their rows, and which points belong to a row.

A row is one grid cell of one region, for one of its labels. A block of rows may span images, so
a program visits the codes of each image from its first row's to its last row's.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.boxes import load_boxes
from clod_torch.ops.encoding.pooling import count_grid_cells
from clod_torch.ops.encoding.region_scores import Grids
from clod_torch.ops.encoding.regions import CodeTable, Regions
from clod_torch.ops.segments import upload

#: The integer parameters of a region kernel, whose values must not cause a compilation.
RUNTIME_INTEGERS = ["row_count", "label_count", "cell_count", "word_count", "mask_stride"]


@triton.jit
def load_rows(
    boxes: tl.tensor,
    image_index: tl.tensor,
    labels: tl.tensor,
    grid_cells: tl.tensor,
    row_count: tl.tensor,
    label_count: tl.tensor,
    cell_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[Any, ...]:
    """Return the block's rows [BLOCK, 1], and their image, label, cell and geometry."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    valid_row = tl.minimum(row, row_count - 1)
    pair, cell = valid_row // cell_count, valid_row % cell_count
    region = pair // label_count
    geometry = region, load_boxes(boxes, region), load_boxes(grid_cells, cell)
    return row, tl.load(image_index + region).to(tl.int32), tl.load(labels + pair), cell, geometry


@triton.jit
def _is_in_cell(
    position: tl.tensor, start: tl.tensor, end: tl.tensor, cells: tl.tensor, cell: tl.tensor
) -> tl.tensor:
    """Return whether `position` is in part `cell` of start..end. The outer parts are open-ended."""
    extent, scaled = tl.maximum(end - start, 1e-6), (position - start) * cells
    lower = tl.where(cell == 0, -float("inf"), cell * extent)
    upper = tl.where(cell == cells - 1, float("inf"), (cell + 1) * extent)
    return (scaled >= lower) & (scaled < upper)


@triton.jit
def get_membership(
    geometry: tl.tensor,
    is_row_active: tl.tensor,
    points: tl.tensor,
    point: tl.tensor,
    is_point_valid: tl.tensor,
    first_point: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
) -> tl.tensor:
    """Return [rows, n]: whether each `point` [1, n] is in each row's region and cell."""
    region, box, grid_cell = geometry
    x1, y1, x2, y2 = box
    columns, rows, column, row = grid_cell
    x = tl.load(points + 2 * point, is_point_valid, 0)
    y = tl.load(points + 2 * point + 1, is_point_valid, 0)
    is_member = is_row_active & is_point_valid
    is_member &= _is_in_cell(x, x1, x2, columns, column) & _is_in_cell(y, y1, y2, rows, row)
    if masks is None:
        is_member &= (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
    else:
        mask = masks + region.to(tl.int64) * mask_stride + (point - first_point)
        is_member = tl.load(mask, is_member, 0) != 0
    return is_member


@cache
def _get_grid_cells(grids: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    cells = [
        (columns, rows, column, row)
        for rows, columns in grids
        for row in range(rows)
        for column in range(columns)
    ]
    return upload(np.array(cells, np.float32), device)


def get_region_arguments(
    codes: CodeTable, regions: Regions, masks: Tensor | None, grids: Grids
) -> dict[str, Any]:
    """Return the arguments that every region kernel takes."""
    grid_key = tuple((rows, columns) for rows, columns in grids)
    return {
        "points": codes.points.float().contiguous(),
        "point_starts": codes.starts,
        "order": codes.word_index.order,
        "word_starts": codes.word_index.starts,
        "boxes": regions.boxes.float().contiguous(),
        "image_index": regions.image_index.contiguous(),
        "labels": regions.labels.contiguous(),
        "grid_cells": _get_grid_cells(grid_key, regions.boxes.device),
        "masks": None if masks is None else masks.bool().contiguous().view(torch.uint8),
        "mask_stride": 0 if masks is None else masks.shape[1],
        "row_count": regions.labels.numel() * count_grid_cells(grids),
        "label_count": regions.labels.shape[1],
        "cell_count": count_grid_cells(grids),
        "word_count": codes.word_count,
    }
