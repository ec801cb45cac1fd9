"""Dense SIFT, with the geometry and layout of VLFeat's `dsift`."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.features.patches import Descriptors, make_grid_points
from clod_torch.ops.image import get_image_size, round_half_up, to_grayscale, to_pixels
from clod_torch.ops.numerics import full_precision, gather_weighted_sum
from clod_torch.ops.validation import allow_empty_batch, check_range, check_tensors

_DESCRIPTOR_LENGTH = 128  # 8 orientations in 4 x 4 bins


def get_bin_sizes(patch_sizes: Sequence[int]) -> list[int]:
    """Return the side, in pixels, of a spatial bin for each SIFT patch size."""
    return [max(round_half_up(size / 4), 1) for size in patch_sizes]


def _count_patches(length: int, bin_size: int, stride: int) -> int:
    return len(range(0, length - 3 * bin_size, stride))


@lru_cache(maxsize=4096)
def _compute_bin_taps(
    length: int, bin_size: int, stride: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the pixel indices and weights [4 * patches, taps] of each bin along one axis."""
    bin_offsets = torch.arange(1 - bin_size, bin_size, device=device)
    patch_offsets = torch.arange(4, device=device)[:, None] * bin_size + bin_offsets
    gaussian_window = torch.exp(-0.5 * ((patch_offsets - 1.5 * bin_size) / (2 * bin_size)) ** 2)
    weights = gaussian_window * (1 - bin_offsets.abs() / bin_size)
    starts = torch.arange(0, length - 3 * bin_size, stride, device=device)
    indices = (starts[:, None, None] + patch_offsets).clamp(0, length - 1)
    return indices.flatten(0, 1), weights.repeat(len(starts), 1)


def _compute_orientation_planes(gray: Tensor) -> Tensor:
    """Return gradient magnitudes [W, B, H, 8], split between the two nearest orientations."""
    gray = gray.permute(2, 0, 1).contiguous()
    dy, dx = torch.gradient(gray, dim=(2, 0))
    magnitude = torch.hypot(dx, dy)[..., None]
    orientation = torch.atan2(dy, dx)[..., None] * (4 / math.pi)
    lower_bin = orientation.floor()
    upper_vote = (orientation - lower_bin) * magnitude
    planes = gray.new_zeros(*gray.shape, 8)
    planes.scatter_(3, lower_bin.long() & 7, magnitude - upper_vote)
    return planes.scatter_(3, (lower_bin.long() + 1) & 7, upper_vote)


def _normalize_in_place(vectors: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors.mul_(norms.clamp_(min=1e-6).reciprocal_())


def _describe_patches(planes: Tensor, bin_size: int, stride: int, out: Tensor) -> None:
    """Write the descriptors of one patch size to `out` [B, rows, columns, 128]."""
    width, batch_size, height, _ = planes.shape
    _, rows, columns, _ = out.shape
    y_indices, y_weights = _compute_bin_taps(height, bin_size, stride, planes.device)
    x_indices, x_weights = _compute_bin_taps(width, bin_size, stride, planes.device)
    for chunk in iter_chunks(columns, 256 * batch_size * max(height, 4 * rows), planes.device):
        bin_columns = slice(4 * chunk.start, 4 * chunk.stop)
        bins = gather_weighted_sum(planes, 0, x_indices[bin_columns], x_weights[bin_columns])
        bins = bins.unflatten(0, (-1, 4)).permute(3, 2, 0, 1, 4)  # [H, B, columns, 4, 8]
        bins = gather_weighted_sum(bins, 0, y_indices, y_weights)
        bins = bins.unflatten(0, (rows, 4)).permute(2, 0, 3, 1, 4, 5)  # [B, rows, columns, 4, 4, 8]
        descriptors = out[:, :, chunk]
        descriptors.view(bins.shape).copy_(bins)
        _normalize_in_place(descriptors).clamp_(max=0.2)
        _normalize_in_place(descriptors)


@check_tensors(images="[..., C, H, W]")
@allow_empty_batch(item_ndim=3)
@full_precision
def dense_sift(
    images: Tensor, sizes: Sequence[int] = (8, 16, 25, 36), stride: int = 4
) -> Descriptors:
    """Compute SIFT descriptors of the grayscale image on a regular grid, as VLFeat's `dsift` does.

    A patch has 4 x 4 bins of `round(size / 4)` pixels a side, under a Gaussian window. The first
    bin of the first patch is centered on the first pixel.

    Args:
        images: Tensor [..., 1 or 3, H, W], uint8 or float in 0..1.
        sizes: Patch sides in pixels. A size gives no descriptors unless all of a patch's bin
            centers fit in the image.
        stride: Pixels between patches.

    Returns:
        Float32 values [..., N, 128] and patch centers [N, (x, y)]. Values are ordered by bin row,
        bin column, then orientation. They are L2-normalized, clipped at 0.2 and normalized again.
        A constant patch gives zeros.
    """
    check_range("dense_sift", 2, sizes=sizes)
    check_range("dense_sift", 1, stride=stride)
    if kernels := get_kernels(images.device):
        return kernels.describe_stack(kernels.describe_sift, images, sizes, stride)
    gray = to_grayscale(to_pixels(images))
    image_size = get_image_size(gray)
    gray = gray.reshape(-1, *image_size)
    bin_sizes = [size for size in get_bin_sizes(sizes) if 3 * size < min(image_size)]
    grid_sizes = [
        [_count_patches(length, bin_size, stride) for length in image_size]
        for bin_size in bin_sizes
    ]
    counts = [rows * columns for rows, columns in grid_sizes]
    values = gray.new_empty(len(gray), sum(counts), _DESCRIPTOR_LENGTH)
    centers = [gray.new_zeros(0, 2)]
    if bin_sizes:
        planes = _compute_orientation_planes(gray)
        outputs = values.split(counts, 1)
        for bin_size, (rows, columns), out in zip(bin_sizes, grid_sizes, outputs, strict=True):
            _describe_patches(planes, bin_size, stride, out.unflatten(1, (rows, columns)))
            first_center = 1.5 * bin_size + 0.5
            centers.append(make_grid_points(rows, columns, first_center, stride, gray.device))
    return Descriptors(values.view(*images.shape[:-3], *values.shape[1:]), torch.cat(centers))
