"""Uniform local binary patterns (LBP), numbered as scikit-image's `nri_uniform`."""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.features.hog import compute_cell_histograms, get_grid_size
from clod_torch.ops.features.patches import Descriptors, concatenate_descriptors, make_grid_points
from clod_torch.ops.image import (
    Sizes,
    get_image_size,
    iter_neighbor_chunks,
    map_pixels,
    to_grayscale,
)
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.validation import allow_empty_batch, check_range, check_tensors

LBP_BINS = 59
_NONUNIFORM_BIN = 58
# (dy, dx), counterclockwise from the right.
_NEIGHBOR_OFFSETS = ((0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1))
_DIAGONAL_OFFSET = 0.70711
#: The weight of the two adjacent pixels, relative to the corner pixel, in a diagonal neighbor.
SIDE_WEIGHT = (1 - _DIAGONAL_OFFSET) / _DIAGONAL_OFFSET


def _build_pattern_bins() -> list[int]:
    bins = [0, *[_NONUNIFORM_BIN] * 254, 57]
    for set_bit_count in range(1, 8):
        for rotation in range(8):
            pattern = sum(1 << (bit - rotation) % 8 for bit in range(set_bit_count))
            bins[pattern] = 1 + 8 * (set_bit_count - 1) + rotation
    return bins


def _build_mirror_permutation() -> tuple[int, ...]:
    bins = _build_pattern_bins()
    permutation = [0] * LBP_BINS
    for pattern in range(256):
        mirrored_pattern = sum((pattern >> bit & 1) << (4 - bit) % 8 for bit in range(8))
        permutation[bins[pattern]] = bins[mirrored_pattern]
    return tuple(permutation)


#: Bin k of an image is bin `LBP_MIRROR[k]` of its mirror image.
LBP_MIRROR = _build_mirror_permutation()


@cache
def get_pattern_bins(device: torch.device) -> Tensor:
    """Return the bin of each 8-bit pattern, uint8 [256]."""
    return torch.tensor(_build_pattern_bins(), dtype=torch.uint8, device=device)


def _compute_patterns(center: Tensor, neighbors: Sequence[Tensor]) -> Tensor:
    """Return the 8-bit pattern of each pixel in `center`, as a float."""
    differences = [neighbor - center for neighbor in neighbors]
    patterns, buffer = torch.zeros_like(differences[0]), torch.empty_like(differences[0])
    for bit, difference in enumerate(differences):
        if bit % 2:  # bilinear interpolation on the unit circle, up to a positive factor
            adjacent_sum = torch.add(differences[bit - 1], differences[(bit + 1) % 8], out=buffer)
            difference.add_(adjacent_sum, alpha=SIDE_WEIGHT)
        patterns.add_(torch.ge(difference, 0, out=buffer), alpha=1 << bit)
    return patterns


def _compute_interior_codes(gray: Tensor) -> Tensor:
    """Return `lbp` of the interior pixels of `gray` [B, H, W], uint8 [B, H - 2, W - 2]."""
    batch_size, height, width = gray.shape
    codes = gray.new_empty(batch_size, height - 2, width, dtype=torch.uint8)
    chunks = iter_neighbor_chunks(gray, ((0, 0), *_NEIGHBOR_OFFSETS), codes, temporary_count=12)
    for out, (center, *neighbors) in chunks:
        patterns = _compute_patterns(center, neighbors)
        bins = get_pattern_bins(gray.device).index_select(0, patterns.int().flatten())
        out.copy_(bins.view_as(out))
    return codes[..., :-2]


def compute_lbp_maps(
    pixels: Tensor, cell_sizes: Sequence[int], sizes: Sizes | None = None
) -> list[Tensor]:
    """Compute LBP histograms on the cell grids of `compute_hog_maps`, with the same arguments.

    Returns:
        For each cell size, the square root of each bin's relative frequency,
        [B, 59, rows, columns].
    """
    maps = []
    codes = None
    for cell_size in cell_sizes:
        grid_size = get_grid_size(get_image_size(pixels), cell_size)
        if 0 in grid_size:
            maps.append(pixels.new_zeros(len(pixels), LBP_BINS, *grid_size))
            continue
        if codes is None:
            codes = _compute_interior_codes(to_grayscale(pixels)).float()
        votes = torch.full_like(codes, cell_size**-2)
        histograms = compute_cell_histograms(codes, votes, LBP_BINS, cell_size, sizes)
        # `sqrt` is seven times slower on zeros.
        maps.append(histograms.clamp_(min=1e-20).sqrt_()[..., 1:-1, 1:-1])
    return maps


@check_tensors(images="[..., C, H, W]")
@allow_empty_batch(item_ndim=3)
@full_precision
def lbp(images: Tensor) -> Tensor:
    """Compute the uniform local binary pattern of each pixel of the grayscale image.

    Each of eight bits is set if its point on the unit circle is at least as bright as the center.
    Pixels outside the image are 0.

    Args:
        images: Tensor [..., 1 or 3, H, W], uint8 or float in 0..1.

    Returns:
        Codes, uint8 [..., H, W] in 0..58, as scikit-image's `nri_uniform` numbers them. Every
        pattern with more than two bit transitions has code 58.
    """
    if kernels := get_kernels(images.device):
        return kernels.compute_lbp(images)
    return map_pixels(
        lambda pixels: _compute_interior_codes(F.pad(to_grayscale(pixels), (1, 1, 1, 1))), images
    )


def _describe_patches(codes: Tensor, block_size: int) -> Descriptors:
    """Describe the patches of 2 x 2 blocks, one block apart, given int64 `codes` [B, H, W]."""
    batch_size, height, width = codes.shape
    rows, columns = height // block_size, width // block_size
    block_offsets = torch.arange(columns * block_size, device=codes.device) // block_size * LBP_BINS
    indices = codes[:, : rows * block_size, : columns * block_size] + block_offsets
    indices = indices.view(batch_size, rows, -1)
    one = torch.ones((), device=codes.device)
    counts = one.new_zeros(batch_size, rows, columns * LBP_BINS)
    counts = counts.scatter_add_(2, indices, one.expand_as(indices)).unflatten(2, (columns, -1))
    counts = counts[:, 1:] + counts[:, :-1]
    counts = counts[:, :, 1:] + counts[:, :, :-1]
    values = counts.div_(4 * block_size**2).sqrt_().flatten(1, 2)
    centers = make_grid_points(rows - 1, columns - 1, block_size, block_size, codes.device)
    return Descriptors(values, centers)


@check_tensors(images="[..., C, H, W]")
@allow_empty_batch(item_ndim=3)
@full_precision
def dense_lbp(images: Tensor, sizes: Sequence[int] = (12, 16, 20, 24)) -> Descriptors:
    """Compute `lbp` histograms of square patches, with a stride of half the patch size.

    Args:
        images: Tensor [..., 1 or 3, H, W], uint8 or float in 0..1.
        sizes: Even patch sides in pixels. A size larger than the image gives no descriptors.

    Returns:
        Float32 values [..., N, 59] and patch centers [N, (x, y)]. Each value is the square root of
        a bin's relative frequency, so a descriptor has unit L2 norm.
    """
    check_range("dense_lbp", 2, sizes=sizes)
    if kernels := get_kernels(images.device):
        return kernels.describe_stack(kernels.describe_lbp, images, sizes)
    codes = lbp(images)
    image_size = get_image_size(codes)
    codes = codes.reshape(-1, *image_size).long()
    grids = [_describe_patches(codes, size // 2) for size in sizes if size <= min(image_size)]
    return concatenate_descriptors(grids, images, LBP_BINS)
