"""Images of different sizes, packed into one tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.image import (
    get_image_size,
    get_shrink_factor,
    quantize_pixels,
    resize_area,
    scale_size,
    to_pixels,
)
from clod_torch.ops.segments import IntArray, get_offsets, upload
from clod_torch.structures import ImageSize


def get_layouts(sizes: Sequence[Sequence[int]] | IntArray) -> IntArray:
    """Return (offset, height, width) [N, 3] of grids of `sizes` that are stored consecutively."""
    shapes = np.asarray(sizes, np.int64).reshape(-1, 2)
    return np.column_stack([get_offsets(shapes.prod(1))[0], shapes])


def _convert_to_pixels(values: Tensor) -> Tensor:
    return to_pixels(values.view(1, 1, -1)).view(-1)


@dataclass(frozen=True)
class ImageBatch:
    """A non-empty batch of images.

    Attributes:
        pixels: Float32 in 0..255, flat: each image's [channels, height, width] values in turn.
        sizes: The size of each image.
        channels: 1 if every image is grayscale, otherwise 3.
    """

    pixels: Tensor
    sizes: Sequence[ImageSize]
    channels: int

    @classmethod
    def pack(cls, images: Sequence[Tensor], device: torch.device) -> Self:
        """Pack images [1 or 3, H, W], uint8 or float in 0..1, and move them to `device`."""
        channels = max(image.shape[0] for image in images)
        planes = [image.reshape(-1) for image in images for _ in range(channels // image.shape[0])]
        if len({(image.dtype, image.device) for image in images}) == 1:
            # Concatenating into pinned memory saves `upload` a copy.
            needs_upload = planes[0].is_cpu and device.type == "cuda"
            values = planes[0].new_empty(sum(map(len, planes)), pin_memory=needs_upload)
            pixels = _convert_to_pixels(upload(torch.cat(planes, out=values), device))
        else:
            pixels = torch.cat([_convert_to_pixels(upload(plane, device)) for plane in planes])
        return cls(pixels, [get_image_size(image) for image in images], channels)

    @classmethod
    def from_stack(cls, images: Tensor) -> Self:
        """Pack images [..., 1 or 3, H, W] of one size."""
        pixels = to_pixels(images).flatten()
        return cls(pixels, [get_image_size(images)] * images.shape[:-3].numel(), images.shape[-3])

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def device(self) -> torch.device:
        return self.pixels.device

    @cached_property
    def layouts(self) -> IntArray:
        """Each image's (offset, height, width). The offset counts pixels, not values."""
        return get_layouts(self.sizes)

    @cached_property
    def bounds(self) -> Tensor:
        """Each image's largest box coordinates (width, height, width, height), float32 [B, 4]."""
        return upload(self.layouts[:, [2, 1, 2, 1]].astype(np.float32), self.device)

    def unpack(self) -> list[Tensor]:
        """Return a view [channels, H, W] of each image's pixels."""
        flat_images = self.pixels.split([self.channels * size.area for size in self.sizes])
        pairs = zip(flat_images, self.sizes, strict=True)
        return [values.view(self.channels, *size) for values, size in pairs]


def shrink_batch(
    batch: ImageBatch, max_side: int, *, mirror: bool = False
) -> tuple[ImageBatch, Tensor]:
    """Area-resize the images that have a side over `max_side`.

    Args:
        batch: The images.
        max_side: The largest height or width in the result.
        mirror: Flip each image horizontally first.

    Returns:
        The resized batch, and original pixels per resized pixel, float32 [B, (x, y)].
    """
    factors = [get_shrink_factor(size, max_side) for size in batch.sizes]
    sizes = [scale_size(*pair) for pair in zip(batch.sizes, factors, strict=True)]
    scale_factors = np.divide(batch.sizes, sizes)[:, ::-1].astype(np.float32)
    if sizes != batch.sizes or mirror:
        if kernels := get_kernels(batch.device):
            pixels = kernels.resize_batch(batch, sizes, mirror)
        else:
            images = [image.flip(-1) if mirror else image for image in batch.unpack()]
            pairs = zip(images, factors, strict=True)
            pixels = torch.cat([resize_area(image, factor).flatten() for image, factor in pairs])
        batch = ImageBatch(quantize_pixels(pixels.div_(255)), sizes, batch.channels)
    return batch, upload(scale_factors, batch.device)
