"""Block sizes, and kernel launches over ragged batches.

A ragged batch is a list of segments, such as the levels of all its images. The host divides each
segment into tiles and uploads a plan, from which a program finds its segment's fields. Sizes are
therefore run-time data, and a new image size compiles nothing.

A layout is the three fields (offset, rows, columns) of a grid in a flat buffer. Offsets are int64;
indices within one grid are int32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import ArrayLike
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.ops.segments import IntArray, get_offsets, upload

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
_MAX_SEGMENT_SIZE = 2**31 - 2**16

#: Each kernel's compile-time options. BLOCK is the number of items in a tile.
LAUNCH_OPTIONS: dict[str, dict[str, int]] = {
    "resize_kernel": {"BLOCK": 256},
    "gradient_kernel": {"BLOCK": 512},
    "lbp_kernel": {"BLOCK": 512},
    "histogram_kernel": {"BLOCK": 128},
    "normalize_kernel": {"BLOCK": 32},
    "pad_kernel": {"BLOCK": 64},
    "correlate_kernel": {
        "BLOCK": 256,
        "BLOCK_N": 128,
        "BLOCK_K": 32,
        "num_warps": 8,
        "num_stages": 4,
    },
    "distance_transform_kernel": {"BLOCK": 16, "BLOCK_N": 64},
    "score_kernel": {"BLOCK": 256},
    "placement_kernel": {"BLOCK": 4096},
    "nms_kernel": {"BLOCK": 32, "BLOCK_N": 1024},
    "centers_kernel": {"BLOCK": 512},
    "orientation_kernel": {"BLOCK": 256},
    "sift_kernel": {"BLOCK": 16},
    "color_kernel": {"BLOCK": 16},
    "knn_kernel": {"BLOCK": 64, "BLOCK_N": 32, "BLOCK_K": 16, "num_stages": 2},
    "covariance_kernel": {"BLOCK": 16, "BLOCK_K": 32},
    "fisher_kernel": {"BLOCK": 16, "BLOCK_K": 32},
    "spm_kernel": {"BLOCK": 4, "BLOCK_N": 16, "BLOCK_K": 8},
}
#: Overrides for Triton's interpreter, whose time depends on the number of programs, not their size.
INTERPRETER_OPTIONS: dict[str, dict[str, int]] = {
    "resize_kernel": {"BLOCK": 8192},
    "gradient_kernel": {"BLOCK": 8192},
    "lbp_kernel": {"BLOCK": 8192},
    "histogram_kernel": {"BLOCK": 512},
    "normalize_kernel": {"BLOCK": 512},
    "pad_kernel": {"BLOCK": 1024},
    "correlate_kernel": {"BLOCK": 512, "BLOCK_N": 256},
    "distance_transform_kernel": {"BLOCK_N": 256},
    "score_kernel": {"BLOCK": 2048},
    "placement_kernel": {"BLOCK": 32768},
    "orientation_kernel": {"BLOCK": 8192},
    "sift_kernel": {"BLOCK": 256},
    "color_kernel": {"BLOCK": 256},
    "knn_kernel": {"BLOCK": 1024, "BLOCK_N": 256, "BLOCK_K": 128},
    "covariance_kernel": {"BLOCK": 512, "BLOCK_K": 128},
    "fisher_kernel": {"BLOCK": 512, "BLOCK_K": 128},
    "spm_kernel": {"BLOCK": 128, "BLOCK_N": 256},
}


class TilePlan(NamedTuple):
    """The tiles of a launch.

    Attributes:
        table: Int64, on the device. Entry t is the position in this table of tile t's segment
            record, which is the segment's first tile followed by its fields.
        tile_count: The number of tiles.
        first_tiles: Each segment's first tile, on the host.
    """

    table: Tensor
    tile_count: int
    first_tiles: IntArray


def get_options(kernel: Any) -> dict[str, int]:
    """Return the block sizes and compiler options of `kernel`."""
    name = kernel.fn.__name__
    return LAUNCH_OPTIONS[name] | (INTERPRETER_OPTIONS.get(name, {}) if IS_INTERPRETED else {})


def divide_up(value: Any, divisor: int) -> Any:
    """Return the ceiling of `value / divisor`, for an integer or an integer array."""
    return -(-value // divisor)


def round_up(value: Any, multiple: int) -> Any:
    return divide_up(value, multiple) * multiple


def plan_tiles(
    kernel: Any, item_counts: IntArray, fields: Sequence[ArrayLike], device: torch.device
) -> TilePlan:
    """Divide segments of `item_counts` [S] into `kernel`'s tiles. `fields` are [S] or [S, n]."""
    if (largest := item_counts.max(initial=0)) > _MAX_SEGMENT_SIZE:
        raise ClodError(f"an image of {largest} pixels exceeds the limit of {_MAX_SEGMENT_SIZE}")
    tile_counts = divide_up(item_counts, get_options(kernel)["BLOCK"])
    first_tiles, tile_count = get_offsets(tile_counts)
    records = np.column_stack([first_tiles, *fields])
    positions = tile_count + records.shape[1] * np.arange(len(records))
    table = np.concatenate([positions.repeat(tile_counts), records.ravel()], dtype=np.int64)
    return TilePlan(upload(table, device), tile_count, first_tiles)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current one."""
    if all(grid):
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants, **get_options(kernel), enable_fp_fusion=True)


def launch_tiles(
    kernel: Any, item_counts: IntArray, fields: Sequence[ArrayLike], *args: Any, **constants: Any
) -> None:
    """Plan tiles, and run one program for each. `kernel` takes the plan, then `args`."""
    plan = plan_tiles(kernel, item_counts, fields, args[0].device)
    launch(kernel, (plan.tile_count,), plan.table, *args, **constants)


@triton.jit
def get_tile(plan: tl.tensor, tile: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return a pointer to the fields of the tile's segment, and the tile's item indices in it."""
    record = plan + tl.load(plan + tile)
    first_item = (tile - tl.load(record).to(tl.int32)) * BLOCK
    return record + 1, first_item + tl.arange(0, BLOCK)


@triton.jit
def load_layout(fields: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the offset, rows and columns at `fields`."""
    return tl.load(fields), tl.load(fields + 1).to(tl.int32), tl.load(fields + 2).to(tl.int32)
