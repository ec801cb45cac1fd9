"""Histograms of oriented gradients (Felzenszwalb, Girshick, McAllester and Ramanan, 2010)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.chunking import cache_uniform_batches, iter_chunks
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.image import (
    Sizes,
    get_image_size,
    iter_neighbor_chunks,
    map_pixels,
    round_half_up,
)
from clod_torch.ops.numerics import full_precision, gather_weighted_sum
from clod_torch.ops.validation import allow_empty_batch, check_range, check_tensors
from clod_torch.structures import ImageSize

HOG_CHANNELS = 32
#: Channel k of a mirrored image's features is channel `HOG_MIRROR[k]` of the original's.
HOG_MIRROR = (
    *((9 - k) % 18 for k in range(18)),
    *(18 + (9 - k) % 9 for k in range(9)),
    *(29, 30, 27, 28, 31),
)

# The published models were trained with unit vectors rounded to four decimals.
_DIRECTIONS = [
    (round(math.cos(k * math.pi / 9), 4), round(math.sin(k * math.pi / 9), 4)) for k in range(5)
]
#: The slopes |dy / dx| that separate the orientation bins of one quadrant.
BIN_EDGES = [(u0 - u1) / (v1 - v0) for (u0, v0), (u1, v1) in pairwise(_DIRECTIONS)]
_GRADIENT_OFFSETS = (0, -1), (0, 1), (-1, 0), (1, 0)
_ORIENTATION_COUNT = 18


class _CellWeights(NamedTuple):
    """The bilinear weights between interior pixels and cells along one axis, in two sparse forms.

    Attributes:
        weights_by_pixel: [2, B, 1, pixels], each pixel's weight in its two nearest cells.
        cells_by_pixel: [2, B, 1, pixels], the indices of those cells.
        weights_by_cell: [B, cells, taps], the weights of the pixels that vote in each cell.
        pixels_by_cell: [B, cells, taps], the indices of those pixels.
    """

    weights_by_pixel: Tensor
    cells_by_pixel: Tensor
    weights_by_cell: Tensor
    pixels_by_cell: Tensor


def _select_dominant_channel(channel_dx: Tensor, channel_dy: Tensor) -> tuple[Tensor, ...]:
    """Return dx, dy and squared magnitude [B, M] of the largest of the gradients [B, C, M].

    The inputs are overwritten.
    """
    channel_energy = (channel_dx * channel_dx).addcmul_(channel_dy, channel_dy)
    dx, dy, energy = channel_dx[:, 0], channel_dy[:, 0], channel_energy[:, 0]
    # Comparisons are written to a float mask and blended: torch does not vectorize bool masks.
    mask = torch.empty_like(dx)
    for channel in range(1, channel_dx.shape[1]):
        torch.gt(channel_energy[:, channel], energy, out=mask)
        dx.lerp_(channel_dx[:, channel], mask)
        dy.lerp_(channel_dy[:, channel], mask)
        energy.clamp_(min=channel_energy[:, channel])
    return dx, dy, energy


def _quantize_orientations(dx: Tensor, dy: Tensor, out: Tensor) -> None:
    """Write each gradient's orientation bin, a float in 0..17, to `out`. `dx` is overwritten."""
    slope = (dy / dx.add_(0.0)).nan_to_num_(0.0, 1e9, 1e9)  # adding 0.0 turns -0.0 into 0.0
    abs_slope = slope.abs()
    bins = torch.zeros_like(slope)
    mask = torch.empty_like(slope)
    for edge in BIN_EDGES:
        bins += torch.gt(abs_slope, edge, out=mask)
    # A vertical gradient ties bins 4 and 5 and takes 4, or 13 if it points up.
    is_leftward = torch.lt(dx.add_(dy, alpha=1e-20), 0, out=mask)
    bins.copysign_(slope).add_(is_leftward, alpha=9)
    torch.add(bins, torch.lt(bins, 0, out=mask), alpha=_ORIENTATION_COUNT, out=out)


def _compute_gradients(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient magnitude and orientation bin [B, H - 2, W - 2] of interior pixels."""
    batch_size, _, height, width = pixels.shape
    buffer = pixels.new_empty(2, batch_size, height - 2, width)
    chunks = iter_neighbor_chunks(pixels, _GRADIENT_OFFSETS, buffer, temporary_count=4)
    for (magnitudes, bins), (left, right, above, below) in chunks:
        dx, dy, energy = _select_dominant_channel(right - left, below - above)
        _quantize_orientations(dx, dy, out=bins)
        torch.sqrt(energy, out=magnitudes)
    return buffer[0, ..., :-2], buffer[1, ..., :-2]


@cache_uniform_batches
def _compute_cell_weights(
    lengths: Sequence[int], cell_size: int, device: torch.device
) -> _CellWeights:
    """Return the weights along an axis on which the images have `lengths` pixels."""
    interior_length = max(lengths) - 2
    max_cell_count = round_half_up(max(lengths) / cell_size)
    length = torch.tensor(lengths, device=device)[:, None, None]
    cell_count = (2 * length + cell_size) // (2 * cell_size)  # rounded half up
    cells = torch.arange(max_cell_count, device=device)
    positions = torch.arange(1, max_cell_count * cell_size - 1, device=device)[:, None]
    weights = (1 - ((positions + 0.5) / cell_size - 0.5 - cells).abs()).clamp(min=0)
    weights = weights * ((positions < cell_count * cell_size - 1) & (cells < cell_count))
    # Where the cells extend past the image, the last interior pixel is repeated.
    pixels = (positions.minimum(length - 2) - 1).clamp(min=0).expand_as(weights)
    dense_weights = weights.new_zeros(len(lengths), interior_length, max_cell_count)
    dense_weights.scatter_add_(1, pixels, weights)
    by_pixel = dense_weights.topk(2, dim=2)
    by_cell = dense_weights.mT.topk(min(2 * cell_size, interior_length), dim=2)
    return _CellWeights(
        weights_by_pixel=by_pixel.values.permute(2, 0, 1)[:, :, None].contiguous(),
        cells_by_pixel=by_pixel.indices.permute(2, 0, 1)[:, :, None].contiguous(),
        weights_by_cell=by_cell.values.contiguous(),
        pixels_by_cell=by_cell.indices.contiguous(),
    )


def compute_cell_histograms(
    bins: Tensor, votes: Tensor, bin_count: int, cell_size: int, sizes: Sizes | None
) -> Tensor:
    """Accumulate the interior pixels' votes in cell histograms, with bilinear spatial weights.

    Args:
        bins: Float [B, H - 2, W - 2], each pixel's bin.
        votes: Float [B, H - 2, W - 2], each pixel's weight.
        bin_count: The length of a histogram.
        cell_size: The side of a cell in pixels.
        sizes: The unpadded size of each image, or None if all are H x W.

    Returns:
        Tensor [B, bin_count, round(H / cell_size), round(W / cell_size)].
    """
    batch_size, rows, columns = bins.shape
    heights, widths = zip(*(sizes or [ImageSize(rows + 2, columns + 2)]), strict=True)
    horizontal = _compute_cell_weights(widths, cell_size, bins.device)
    vertical = _compute_cell_weights(heights, cell_size, bins.device)
    cell_columns = round_half_up((columns + 2) / cell_size)
    row_histograms = votes.new_zeros(batch_size, rows, bin_count * cell_columns)
    taps = list(zip(horizontal.cells_by_pixel, horizontal.weights_by_pixel, strict=True))
    for chunk in iter_chunks(rows, 8 * batch_size * columns, bins.device):
        bin_offsets = (bins[:, chunk] * cell_columns).long()
        for cells, weights in taps:
            row_histograms[:, chunk].scatter_add_(2, bin_offsets + cells, votes[:, chunk] * weights)
    histograms = gather_weighted_sum(
        row_histograms, 1, vertical.pixels_by_cell, vertical.weights_by_cell
    )
    return histograms.unflatten(2, (bin_count, cell_columns)).transpose(1, 2)


def _normalize_histograms(signed: Tensor) -> Tensor:
    """Convert histograms [B, 18, rows, columns] to features [B, 32, rows - 2, columns - 2]."""
    unsigned = signed[:, :9] + signed[:, 9:]
    energy = unsigned.square().sum(1, keepdim=True)
    scale = F.avg_pool2d(energy, 2, stride=1, divisor_override=1).add_(1e-4).rsqrt_()
    # Each interior cell is normalized by each of the four 2 x 2 blocks that contain it.
    scales = [scale[..., 1:, 1:], scale[..., :-1, 1:], scale[..., 1:, :-1], scale[..., :-1, :-1]]
    interior = torch.cat([signed[..., 1:-1, 1:-1], unsigned[..., 1:-1, 1:-1]], 1)
    clipped = (interior[:, None] * torch.stack(scales, 1)).clamp_(max=0.2)
    orientations = clipped.sum(1).mul_(0.5)
    texture = clipped[:, :, :_ORIENTATION_COUNT].sum(2).mul_(0.2357)  # 1 / sqrt(18)
    truncation = torch.zeros_like(texture[:, :1])
    return torch.cat([orientations, texture, truncation], 1)


def get_grid_size(size: ImageSize, cell_size: int) -> tuple[int, int]:
    """Return the (rows, columns) of an image's feature map, which omits the border cells."""
    rows, columns = (max(round_half_up(side / cell_size) - 2, 0) for side in size)
    return rows, columns


def compute_hog_maps(
    pixels: Tensor, cell_sizes: Sequence[int], sizes: Sizes | None = None
) -> list[Tensor]:
    """Compute `hog` at several cell sizes, from one gradient pass.

    Args:
        pixels: Float32 [B, C, H, W] in 0..255.
        cell_sizes: Cell sides in pixels.
        sizes: The unpadded size of each image, or None if all are H x W.

    Returns:
        One tensor [B, 32, rows, columns] for each cell size.
    """
    maps = []
    gradients = None
    for cell_size in cell_sizes:
        grid_size = get_grid_size(get_image_size(pixels), cell_size)
        if 0 in grid_size:
            maps.append(pixels.new_zeros(len(pixels), HOG_CHANNELS, *grid_size))
            continue
        if gradients is None:
            gradients = _compute_gradients(pixels)
        magnitudes, bins = gradients
        histograms = compute_cell_histograms(bins, magnitudes, _ORIENTATION_COUNT, cell_size, sizes)
        maps.append(_normalize_histograms(histograms))
    return maps


@check_tensors(images="[..., C, H, W]")
@allow_empty_batch(item_ndim=3)
@full_precision
def hog(images: Tensor, cell_size: int = 8) -> Tensor:
    """Compute the HOG features of voc-release5.

    Each pixel votes with the gradient of its color channel of largest magnitude. Ties go to the
    first color channel and to the lower orientation bin.

    Args:
        images: Tensor [..., 1 or 3, H, W], uint8 or float in 0..1.
        cell_size: The side of a cell in pixels.

    Returns:
        Float32 [..., 32, round(H / cell_size) - 2, round(W / cell_size) - 2], rounded half up, and
        empty if the image is too small. Channels 0-17 are signed orientations, 18-26 unsigned
        orientations and 27-30 gradient energies. Channel 31 is the truncation feature, which marks
        cells outside the image, so it is 0.
    """
    check_range("hog", 1, cell_size=cell_size)
    if kernels := get_kernels(images.device):
        return kernels.compute_hog(images, cell_size)
    return map_pixels(lambda pixels: compute_hog_maps(pixels, [cell_size])[0], images)
