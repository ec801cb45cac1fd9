"""Dense color descriptors."""

from collections.abc import Sequence

import triton
import triton.language as tl

from clod_torch.ops.backends.triton.grids import PatchGeometry, plan_grids
from clod_torch.ops.backends.triton.image import get_areas
from clod_torch.ops.backends.triton.launch import get_tile, launch_tiles, load_layout
from clod_torch.ops.features.color import DEFAULT_STRIDE
from clod_torch.ops.features.patches import DescriptorTable
from clod_torch.ops.image_batch import ImageBatch


@triton.jit
def color_kernel(
    plan: tl.tensor,
    pixels: tl.tensor,
    descriptors: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write descriptors [M, 96]. Fields: `PatchGrids`."""
    fields, patch = get_tile(plan, tl.program_id(0), BLOCK)
    pixel_offset, height, width = load_layout(fields)
    offset, rows, columns = load_layout(fields + 3)
    stride, bin_size = tl.load(fields + 6).to(tl.int32), tl.load(fields + 7).to(tl.int32)
    patch, bin_index = patch[:, None], tl.arange(0, 16)[None]
    valid = patch < rows * columns
    top = (patch // columns) * stride + (bin_index // 4) * bin_size
    left = (patch % columns) * stride + (bin_index % 4) * bin_size
    corner = pixels + CHANNELS * pixel_offset + (top * width + left)
    channel_stride = height.to(tl.int64) * width * (CHANNELS // 3)
    target = descriptors + (offset + patch) * 96 + bin_index
    for channel in tl.static_range(3):
        total, square_total = tl.zeros([BLOCK, 16], tl.float32), tl.zeros([BLOCK, 16], tl.float32)
        for dy in range(bin_size):
            for dx in range(bin_size):
                sample = corner + (dy * width + dx)
                red = tl.load(sample, valid, 0)
                green = tl.load(sample + channel_stride, valid, 0)
                blue = tl.load(sample + 2 * channel_stride, valid, 0)
                if channel == 0:
                    value = (red + green + blue) * (1 / (6 * 255))
                elif channel == 1:
                    value = (red - green) * (1 / 255)
                else:
                    value = (0.5 * (red + green) - blue) * (1 / 255)
                total += value
                square_total += value * value
        mean = total / (bin_size * bin_size)
        variance = square_total / (bin_size * bin_size) - mean * mean
        tl.store(target + 16 * channel, mean, valid)
        tl.store(target + 48 + 16 * channel, tl.sqrt(tl.maximum(variance, 1e-8)), valid)


def describe_color(
    batch: ImageBatch, sizes: Sequence[int], stride: int = DEFAULT_STRIDE
) -> DescriptorTable:
    """Replace `dense_colour`."""
    geometries = [
        PatchGeometry(4 * bin_size, max(stride // bin_size, 1) * bin_size, bin_size, size)
        for size in sizes
        for bin_size in [size // 4]
    ]
    grids = plan_grids(batch, geometries)
    values, counts = batch.pixels.new_empty(len(grids.centers), 96), get_areas(grids.layouts)
    launch_tiles(color_kernel, counts, grids.fields, batch.pixels, values, CHANNELS=batch.channels)
    return DescriptorTable(values, grids.centers, grids.counts)
