"""Dense SIFT."""

from collections.abc import Sequence

import triton
import triton.language as tl

from clod_torch.ops.backends.triton.grids import PatchGeometry, plan_grids
from clod_torch.ops.backends.triton.image import get_areas, load_grey
from clod_torch.ops.backends.triton.launch import get_tile, launch_tiles, load_layout
from clod_torch.ops.features.patches import DescriptorTable
from clod_torch.ops.features.sift import get_bin_sizes
from clod_torch.ops.image_batch import ImageBatch


@triton.jit
def _get_angle(dy: tl.tensor, dx: tl.tensor) -> tl.tensor:
    """Return atan2 in eighths of a turn, 0..8. The interpreter has no libdevice."""
    larger = tl.maximum(tl.maximum(tl.abs(dx), tl.abs(dy)), 1e-20)
    ratio = tl.minimum(tl.abs(dx), tl.abs(dy)) / larger
    square = ratio * ratio
    # A minimax polynomial for atan on 0..1, accurate to float32's rounding.
    series = 0.0429096138 + square * (-0.0161657367 + square * 0.0028662257)
    series = -0.1420889944 + square * (0.1065626393 + square * (-0.07528964 + square * series))
    series = 1 + square * (-0.3333314528 + square * (0.1999355085 + square * series))
    angle = 1.2732395447 * ratio * series
    angle = tl.where(tl.abs(dy) > tl.abs(dx), 2 - angle, angle)
    angle = tl.where(dx < 0, 4 - angle, angle)
    return tl.where(dy < 0, 8 - angle, angle)


@triton.jit
def orientation_kernel(
    plan: tl.tensor,
    pixels: tl.tensor,
    planes: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Split each gradient between its two nearest of 8 orientations. Fields: the layout."""
    fields, pixel = get_tile(plan, tl.program_id(0), BLOCK)
    offset, height, width = load_layout(fields)
    area, y, x = height.to(tl.int64) * width, pixel // width, pixel % width
    valid, center = y < height, pixels + CHANNELS * offset + pixel
    # Differences are one-sided at the border.
    left, right = (x > 0).to(tl.int32), (x < width - 1).to(tl.int32)
    up, down = (y > 0).to(tl.int32), (y < height - 1).to(tl.int32)
    dx = load_grey(center + right, area, valid, CHANNELS)
    dx -= load_grey(center - left, area, valid, CHANNELS)
    dy = load_grey(center + down * width, area, valid, CHANNELS)
    dy -= load_grey(center - up * width, area, valid, CHANNELS)
    dx, dy = tl.where(left + right == 2, 0.5 * dx, dx), tl.where(up + down == 2, 0.5 * dy, dy)
    orientation = tl.arange(0, 8)[None]
    distance = tl.abs(_get_angle(dy, dx)[:, None] - orientation)
    weights = tl.maximum(1 - tl.minimum(distance, 8 - distance), 0.0)
    magnitude = tl.sqrt(dx * dx + dy * dy)[:, None]
    tl.store(
        planes + (offset + pixel)[:, None] * 8 + orientation, weights * magnitude, valid[:, None]
    )


@triton.jit
def _get_tap_weight(bin_start: tl.tensor, step: tl.tensor, bin_size: tl.tensor) -> tl.tensor:
    """Return the Gaussian window times the bilinear weight, `step` pixels from a bin's center."""
    inverse_size = 1 / bin_size.to(tl.float32)
    distance = 0.5 * (bin_start + step) * inverse_size - 0.75
    return tl.exp(-0.5 * distance * distance) * (1 - tl.abs(step * inverse_size))


@triton.jit
def _normalize_rows(values: tl.tensor) -> tl.tensor:
    return values / tl.maximum(tl.sqrt(tl.sum(values * values, 1)), 1e-6)[:, None]


@triton.jit
def sift_kernel(
    plan: tl.tensor, planes: tl.tensor, descriptors: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Write descriptors [M, 128] from orientation `planes` [pixels, 8]. Fields: `PatchGrids`."""
    fields, patch = get_tile(plan, tl.program_id(0), BLOCK)
    pixel_offset, height, width = load_layout(fields)
    offset, rows, columns = load_layout(fields + 3)
    stride, bin_size = tl.load(fields + 6).to(tl.int32), tl.load(fields + 7).to(tl.int32)
    patch, element = patch[:, None], tl.arange(0, 128)[None]
    bin_y, bin_x = (element // 32) * bin_size, (element // 8 % 4) * bin_size
    top, left = (patch // columns) * stride + bin_y, (patch % columns) * stride + bin_x
    source = planes + pixel_offset * 8 + element % 8
    totals = tl.zeros([BLOCK, 128], tl.float32)
    for dy in range(1 - bin_size, bin_size):
        y = tl.minimum(tl.maximum(top + dy, 0), height - 1)
        row = source + (y * width).to(tl.int64) * 8
        row_totals = tl.zeros([BLOCK, 128], tl.float32)
        for dx in range(1 - bin_size, bin_size):
            x = tl.minimum(tl.maximum(left + dx, 0), width - 1)
            row_totals += _get_tap_weight(bin_x, dx, bin_size) * tl.load(row + x * 8)
        totals += _get_tap_weight(bin_y, dy, bin_size) * row_totals
    totals = _normalize_rows(tl.minimum(_normalize_rows(totals), 0.2))
    tl.store(descriptors + (offset + patch) * 128 + element, totals, patch < rows * columns)


def describe_sift(batch: ImageBatch, sizes: Sequence[int], stride: int) -> DescriptorTable:
    """Replace `dense_sift`."""
    planes = batch.pixels.new_empty(len(batch.pixels) // batch.channels, 8)
    areas, fields = get_areas(batch.layouts), [batch.layouts]
    launch_tiles(orientation_kernel, areas, fields, batch.pixels, planes, CHANNELS=batch.channels)
    geometries = [
        PatchGeometry(3 * bin_size + 1, stride, bin_size, 3 * bin_size + 1)
        for bin_size in get_bin_sizes(sizes)
    ]
    grids = plan_grids(batch, geometries)
    values = planes.new_empty(len(grids.centers), 128)
    launch_tiles(sift_kernel, get_areas(grids.layouts), grids.fields, planes, values)
    return DescriptorTable(values, grids.centers, grids.counts)
