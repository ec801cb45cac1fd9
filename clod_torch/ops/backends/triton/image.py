"""Area resizing and luminance."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.launch import (
    IS_INTERPRETED,
    get_tile,
    launch_tiles,
    load_layout,
)
from clod_torch.ops.image_batch import ImageBatch, get_layouts
from clod_torch.ops.segments import IntArray
from clod_torch.structures import ImageSize

_EMULATE_FMA = tl.constexpr(IS_INTERPRETED)


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return a * b + c, rounded once as on a CPU. HOG's bins depend on a pixel's last bit."""
    if _EMULATE_FMA:  # the interpreter's tl.fma rounds twice
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def _locate_interval(
    index: tl.tensor, source_size: tl.tensor, target_size: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return a target pixel's first source pixel, and its offset in 1 / target_size of that."""
    start = index.to(tl.int64) * source_size
    first = start // target_size
    return first.to(tl.int32), (start - first * target_size).to(tl.int32)


@triton.jit
def _get_tap_weight(
    offset: tl.tensor, tap: tl.tensor, source_size: tl.tensor, target_size: tl.tensor
) -> tl.tensor:
    end = tl.minimum(offset + source_size, (tap + 1) * target_size)
    overlap = end - tl.maximum(offset, tap * target_size)
    weight = tl.div_rn(overlap.to(tl.float32), source_size.to(tl.float32))
    return tl.where(overlap > target_size // 1000, weight, 0.0)


@triton.jit(do_not_specialize=["mirror"])
def resize_kernel(
    plan: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    mirror: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Shrink planar images. Fields: the source's layout, and the target's."""
    fields, pixel = get_tile(plan, tl.program_id(0), BLOCK)
    source_offset, source_height, source_width = load_layout(fields)
    offset, height, width = load_layout(fields + 3)
    source, source_area = (
        sources + CHANNELS * source_offset,
        source_height.to(tl.int64) * source_width,
    )
    valid = pixel < height * width
    first_y, y_offset = _locate_interval(pixel // width, source_height, height)
    first_x, x_offset = _locate_interval(pixel % width, source_width, width)
    zeros = tl.zeros([BLOCK], tl.float32)
    red, green, blue = zeros, zeros, zeros
    for x_tap in range(tl.cdiv(source_width, width) + 1):
        x = tl.minimum(first_x + x_tap, source_width - 1)
        x = tl.where(mirror != 0, source_width - 1 - x, x)
        column_red, column_green, column_blue = zeros, zeros, zeros
        for y_tap in range(tl.cdiv(source_height, height) + 1):
            y = tl.minimum(first_y + y_tap, source_height - 1)
            sample = source + y.to(tl.int64) * source_width + x
            weight = _get_tap_weight(y_offset, y_tap, source_height, height)
            column_red = _multiply_add(weight, tl.load(sample), column_red)
            if CHANNELS == 3:
                column_green = _multiply_add(weight, tl.load(sample + source_area), column_green)
                column_blue = _multiply_add(weight, tl.load(sample + 2 * source_area), column_blue)
        x_weight = _get_tap_weight(x_offset, x_tap, source_width, width)
        red = _multiply_add(x_weight, column_red, red)
        green = _multiply_add(x_weight, column_green, green)
        blue = _multiply_add(x_weight, column_blue, blue)
    target, area = targets + CHANNELS * offset + pixel, height.to(tl.int64) * width
    tl.store(target, red, valid)
    if CHANNELS == 3:
        tl.store(target + area, green, valid)
        tl.store(target + 2 * area, blue, valid)


@triton.jit
def load_grey(
    pointer: tl.tensor, area: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Return `to_grayscale` at `pointer` in planes of `area` pixels; 0 where `mask` is false."""
    if CHANNELS == 1:
        grey = tl.load(pointer, mask, 0) + 0.5005
    else:
        thousandths = tl.fma(
            tl.load(pointer + area, mask, 0), 587.0, tl.load(pointer, mask, 0) * 299
        )
        thousandths = tl.fma(tl.load(pointer + 2 * area, mask, 0), 114.0, thousandths)
        grey = tl.div_rn(thousandths + 500.5, 1000.0)
    return tl.floor(grey)


def get_areas(layouts: IntArray) -> IntArray:
    """Return rows times columns of each of `layouts` [N, 3]."""
    return layouts[:, 1] * layouts[:, 2]


def resize_images(
    sources: Tensor,
    source_layouts: IntArray,
    targets: Tensor,
    target_layouts: IntArray,
    channels: int,
    mirror: bool = False,
) -> None:
    """Write each source image, area-resized to its target layout, into `targets`."""
    areas, fields = get_areas(target_layouts), [source_layouts, target_layouts]
    launch_tiles(resize_kernel, areas, fields, sources, targets, int(mirror), CHANNELS=channels)


def resize_batch(batch: ImageBatch, sizes: Sequence[ImageSize], mirror: bool) -> Tensor:
    """Replace `resize_area`: return the packed pixels of `batch` at `sizes`."""
    layouts = get_layouts(sizes)
    pixels = batch.pixels.new_empty(batch.channels * int(get_areas(layouts).sum()))
    resize_images(batch.pixels, batch.layouts, pixels, layouts, batch.channels, mirror)
    return pixels
