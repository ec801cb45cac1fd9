"""Local color statistics (Clinchant, Renders and Csurka, 2007)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.features.patches import Descriptors, concatenate_descriptors, make_grid_points
from clod_torch.ops.image import get_image_size, to_pixels
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.validation import allow_empty_batch, check_range, check_tensors

DEFAULT_STRIDE = 8
_DESCRIPTOR_LENGTH = 96  # mean and standard deviation of 3 channels in 4 x 4 bins


def _to_opponent_channels(pixels: Tensor) -> Tensor:
    """Convert `pixels` [B, 1 or 3, H, W] in 0..255 to opponent color channels [B, 3, H, W]."""
    red, green, blue = (pixels / 255).expand(-1, 3, -1, -1).unbind(1)
    return torch.stack([(red + green + blue) / 6, red - green, (red + green) / 2 - blue], 1)


def _describe_patches(moments: Tensor, bin_size: int, stride: int) -> Descriptors:
    """Describe the patches of one size, given the channels and their squares [B, 6, H, W]."""
    mean, mean_square = F.avg_pool2d(moments, bin_size).chunk(2, 1)
    std = (mean_square - mean.square()).clamp_(min=1e-8).sqrt_()
    bins = torch.cat([mean, std], 1)
    bin_stride = max(stride // bin_size, 1)
    patches = bins.unfold(2, 4, bin_stride).unfold(3, 4, bin_stride).movedim(1, 3)
    rows, columns = patches.shape[1:3]
    centers = make_grid_points(rows, columns, 2 * bin_size, bin_stride * bin_size, bins.device)
    return Descriptors(patches.reshape(len(bins), -1, _DESCRIPTOR_LENGTH), centers)


@check_tensors(images="[..., C, H, W]")
@allow_empty_batch(item_ndim=3)
@full_precision
def dense_colour(
    images: Tensor, sizes: Sequence[int] = (16, 32), stride: int = DEFAULT_STRIDE
) -> Descriptors:
    """Compute color statistics of square patches on a regular grid.

    A patch has 4 x 4 bins of `size // 4` pixels a side. With R, G and B in 0..1, the channels are
    (R + G + B) / 6, R - G and (R + G) / 2 - B.

    Args:
        images: Tensor [..., 1 or 3, H, W], uint8 or float in 0..1.
        sizes: Patch sides in pixels. A size larger than the image gives no descriptors.
        stride: Pixels between patches, rounded down to whole bins, and at least one bin.

    Returns:
        Float32 values [..., N, 96] and patch centers [N, (x, y)]. The first 48 values are means
        and the rest standard deviations, each ordered by channel, bin row, then bin column.
    """
    check_range("dense_colour", 4, sizes=sizes)
    check_range("dense_colour", 1, stride=stride)
    if kernels := get_kernels(images.device):
        return kernels.describe_stack(kernels.describe_color, images, sizes, stride)
    pixels = to_pixels(images)
    channels = _to_opponent_channels(pixels.reshape(-1, *pixels.shape[-3:]))
    moments = torch.cat([channels, channels.square()], 1)
    min_side = min(get_image_size(pixels))
    grids = [_describe_patches(moments, size // 4, stride) for size in sizes if size <= min_side]
    return concatenate_descriptors(grids, images, _DESCRIPTOR_LENGTH)
