"""Dense local descriptors of a batch of images."""

from collections.abc import Callable
from typing import Any

import torch

from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.features.color import dense_colour
from clod_torch.ops.features.lbp import dense_lbp
from clod_torch.ops.features.patches import Descriptors, DescriptorTable
from clod_torch.ops.features.sift import dense_sift
from clod_torch.ops.image_batch import ImageBatch

DESCRIPTOR_FUNCTIONS: dict[str, Callable[..., Descriptors]] = {
    "sift": dense_sift,
    "lbp": dense_lbp,
    "colour": dense_colour,
}


def describe_batch(descriptor_type: str, batch: ImageBatch, **options: Any) -> DescriptorTable:
    """Return the dense descriptors of every image in `batch`, as one table.

    Args:
        descriptor_type: A key of `DESCRIPTOR_FUNCTIONS`.
        batch: The images.
        **options: That function's keyword arguments: `sizes`, and `stride` if it has one.
    """
    if kernels := get_kernels(batch.device):
        return kernels.DESCRIPTOR_FUNCTIONS[descriptor_type](batch, **options)
    describe = DESCRIPTOR_FUNCTIONS[descriptor_type]
    results = [describe(pixels / 255, **options) for pixels in batch.unpack()]
    values, centers = zip(*results, strict=True)
    all_values = torch.cat(values) if len(values) > 1 else values[0]
    return DescriptorTable(all_values, torch.cat(centers), [len(rows) for rows in centers])
