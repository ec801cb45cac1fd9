"""Descriptors of patches on regular grids."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Descriptors(NamedTuple):
    """Dense descriptors, ordered by patch size, then row, then column.

    Attributes:
        values: Float32 [..., N, D].
        centres: Float32 [N, (x, y)], the center of each patch in pixels.
    """

    values: Tensor
    centres: Tensor


class DescriptorTable(NamedTuple):
    """The `Descriptors` of a batch: `values` [M, D], `centers` [M, 2] and each image's count."""

    values: Tensor
    centers: Tensor
    counts: list[int]


def make_grid_points(
    rows: int, columns: int, start: float, step: int, device: torch.device
) -> Tensor:
    """Return points [rows * columns, (x, y)], row-major, `step` apart from (start, start)."""
    x = start + step * torch.arange(columns, device=device).float()
    y = start + step * torch.arange(rows, device=device).float()
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).flatten(0, 1)


def concatenate_descriptors(
    grids: Sequence[Descriptors], images: Tensor, descriptor_length: int
) -> Descriptors:
    """Concatenate zero or more `grids` of values [B, N, D], with the leading shape of `images`."""
    batch_shape = images.shape[:-3]
    empty_values = images.new_zeros(batch_shape.numel(), 0, descriptor_length, dtype=torch.float32)
    values = torch.cat([empty_values, *(grid.values for grid in grids)], 1)
    centers = torch.cat([values.new_zeros(0, 2), *(grid.centres for grid in grids)])
    return Descriptors(values.view(*batch_shape, *values.shape[1:]), centers)
