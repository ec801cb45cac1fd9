"""Pixel conventions and resizing."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.ops.chunking import cache_uniform_batches, iter_chunks
from clod_torch.ops.numerics import full_precision, gather_weighted_sum
from clod_torch.ops.validation import allow_empty_batch, check_tensors
from clod_torch.structures import ImageSize

#: The unpadded size of each image, in a batch that is padded below and to the right.
Sizes = Sequence[ImageSize]
_FLOAT_RANGE = (-0.5, 1.5)  # 0..1, plus the overshoot of bicubic or Lanczos resampling


def round_half_up(value: float) -> int:
    """Round as MATLAB does; Python rounds halves to even."""
    return math.floor(value + 0.5)


def get_image_size(images: Tensor) -> ImageSize:
    """Return the size of `images` [..., H, W]."""
    return ImageSize(images.shape[-2], images.shape[-1])


def scale_size(size: ImageSize, factor: float) -> ImageSize:
    """Return `size` times `factor`, with each side rounded half up, and at least 1."""
    return ImageSize(*(max(round_half_up(side * factor), 1) for side in size))


def get_shrink_factor(size: ImageSize, max_side: int) -> float:
    """Return the resize factor, at most 1, that limits both sides to `max_side`."""
    return min(max_side / max(size), 1)


def shrink_size(size: ImageSize, max_side: int) -> ImageSize:
    """Return the size of an image once both sides are limited to `max_side`."""
    return scale_size(size, get_shrink_factor(size, max_side))


def check_shape(images: Tensor) -> None:
    """Raise `ClodError` unless `images` is [..., 1 or 3, H, W] with positive H and W."""
    if images.ndim < 3 or images.shape[-3] not in (1, 3) or 0 in images.shape[-2:]:
        raise ClodError(f"an image must be [1 or 3, height, width], not {list(images.shape)}")


def to_pixels(images: Tensor) -> Tensor:
    """Convert images [..., 1 or 3, H, W], uint8 or float in 0..1, to float32 pixels in 0..255.

    Raises:
        ClodError: The shape or dtype is invalid, or a float is NaN or outside `_FLOAT_RANGE`.
    """
    check_shape(images)
    if images.dtype == torch.uint8:
        return images.to(torch.float32, memory_format=torch.contiguous_format)
    if not images.is_floating_point():
        raise ClodError(f"an image must be uint8, or float in 0..1, not {images.dtype}")
    minimum, maximum = torch.stack(images.aminmax()).tolist() if images.numel() else (0, 0)
    if not _FLOAT_RANGE[0] <= minimum <= maximum <= _FLOAT_RANGE[1]:
        raise ClodError(
            f"a float image must be in 0..1, but its values range from {minimum:g} to {maximum:g}"
        )
    return quantize_pixels(images)


def quantize_pixels(values: Tensor) -> Tensor:
    """Return floats in 0..1 as float32 in 0..255, rounded to 1/1024 so that x / 255 gives x."""
    return (values.float().contiguous() * (255 * 1024)).round_().div_(1024)


def map_pixels(function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply `function`, which takes pixels [B, C, H, W], to chunks of `images` [..., C, H, W]."""
    check_shape(images)
    batch = images.reshape(-1, *images.shape[-3:])
    chunks = iter_chunks(len(batch), 4 * batch.shape[1:].numel(), batch.device)
    results = torch.cat([function(to_pixels(batch[chunk])) for chunk in chunks])
    return results.view(*images.shape[:-3], *results.shape[1:])


def iter_neighbor_chunks(
    pixels: Tensor, offsets: Sequence[tuple[int, int]], out: Tensor, temporary_count: int
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Iterate over the interior pixels and their neighbors, in contiguous row-major chunks.

    Args:
        pixels: Tensor [..., H, W].
        offsets: The (dy, dx) of each neighbor, in -1..1.
        out: Contiguous output buffer [..., H - 2, W]. Chunks wrap around the ends of rows, so the
            caller must discard its last two columns.
        temporary_count: The number of chunk-sized temporaries that the caller allocates.

    Yields:
        A view [..., M] of `out`, and for each offset a view [..., M] of `pixels`.
    """
    height, width = get_image_size(pixels)
    flat_pixels, flat_out = pixels.flatten(-2), out.flatten(-2)
    shifts = [(1 + dy) * width + 1 + dx for dy, dx in offsets]
    numel_per_pixel = temporary_count * pixels.shape[:-2].numel()
    for chunk in iter_chunks((height - 2) * width - 2, numel_per_pixel, pixels.device):
        length = chunk.stop - chunk.start
        neighbors = [flat_pixels.narrow(-1, chunk.start + shift, length) for shift in shifts]
        yield flat_out[..., chunk], neighbors


def to_grayscale(pixels: Tensor) -> Tensor:
    """Return the BT.601 luma [..., H, W] of `pixels` [..., 1 or 3, H, W], rounded half up."""
    if pixels.shape[-3] == 1:
        return (pixels[..., 0, :, :] + 0.5005).floor_()
    red, green, blue = pixels.unbind(-3)
    thousandths = (red * 299).add_(green, alpha=587).add_(blue, alpha=114)
    return thousandths.add_(500.5).div_(1000).floor_()


@cache_uniform_batches
def _compute_area_taps(
    lengths: Sequence[tuple[int, int]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the input indices and weights [B, output length, taps] of a resize along one axis.

    Args:
        lengths: The (input length, output length) of each image.
        device: Where to create the tensors.
    """
    input_length, output_length = torch.tensor(lengths, device=device).T[..., None, None]
    max_output_length = max(target for _, target in lengths)
    tap_count = max(math.ceil(source / target) for source, target in lengths) + 1
    # Positions are integers, in units of 1 / output_length input pixels.
    starts = torch.arange(max_output_length, device=device)[:, None] * input_length
    indices = starts // output_length + torch.arange(tap_count, device=device)
    overlap_starts = torch.maximum(starts, indices * output_length)
    overlap_ends = torch.minimum(starts + input_length, (indices + 1) * output_length)
    overlaps = overlap_ends - overlap_starts
    weights = overlaps * (overlaps * 1000 > output_length) / input_length
    return indices.minimum(input_length - 1), weights


def resize_padded(pixels: Tensor, sizes: Sizes, factor: float) -> tuple[Tensor, Sizes]:
    """Return `resize_area` of a padded float batch [B, ..., H, W], and its images' new sizes."""
    new_sizes = [scale_size(size, factor) for size in sizes]
    for axis in (-2, -1):
        lengths = [(old[axis], new[axis]) for old, new in zip(sizes, new_sizes, strict=True)]
        if any(old != new for old, new in lengths):
            pixels = gather_weighted_sum(pixels, axis, *_compute_area_taps(lengths, pixels.device))
    return pixels.contiguous(), new_sizes


@check_tensors(images="[..., H, W]")
@allow_empty_batch(item_ndim=2)
@full_precision
def resize_area(images: Tensor, factor: float) -> Tensor:
    """Downsample by area averaging.

    Each input pixel is weighted by its overlap with the output pixel. Along each axis, overlaps of
    at most 0.001 pixels are ignored.

    Args:
        images: Tensor [..., H, W] of any real dtype. Its value range is preserved.
        factor: The scale factor, in (0, 1].

    Returns:
        Float32 [..., H * factor, W * factor], with each side rounded half up, and at least 1.

    Raises:
        ClodError: `factor` is out of range.
    """
    if not 0 < factor <= 1:
        raise ClodError(f"the resize factor must be above 0 and at most 1, not {factor}")
    resized, _ = resize_padded(images.float(), [get_image_size(images)], factor)
    return resized


def shrink_image(image: Tensor, max_side: int) -> tuple[Tensor, Tensor]:
    """Area-resize an image if it has a side over `max_side`.

    Args:
        image: Tensor [1 or 3, H, W], uint8 or float in 0..1.
        max_side: The largest height or width in the result.

    Returns:
        The resized image as float32 in 0..1, or else `image` itself; and original pixels per
        resized pixel, float32 [(x, y)].
    """
    size = get_image_size(image)
    if (factor := get_shrink_factor(size, max_side)) < 1:
        image = resize_area(to_pixels(image), factor) / 255
    new_size = get_image_size(image)
    scale_factors = [size.width / new_size.width, size.height / new_size.height]
    return image, torch.tensor(scale_factors, device=image.device)
