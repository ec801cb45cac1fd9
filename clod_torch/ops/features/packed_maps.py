"""Feature maps of different sizes, packed into one tensor."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from clod_torch.ops.segments import upload


class PackedFeatureMaps:
    """M feature maps of any sizes, which read as zero outside their bounds.

    Args:
        cells: Tensors [N, C] whose concatenation is each map's cells in turn, row-major.
        sizes: Integer tensor [M, (rows, columns)].

    Attributes:
        table: [cell count + 1, C], all cells and then one row of zeros.
        sizes: [M, (rows, columns)], on the device of `table`.
        shapes: `sizes` as a list, on the host.
        starts: [M], each map's first row in `table`.
    """

    def __init__(self, cells: Sequence[Tensor], sizes: Tensor) -> None:
        zero_row = cells[0].new_zeros(1, cells[0].shape[1])
        self.table = torch.cat([*cells, zero_row]).float()
        self.shapes: list[list[int]] = sizes.tolist()
        self.sizes = upload(sizes, self.table.device)
        areas = self.sizes.prod(1)
        self.starts = areas.cumsum(0) - areas

    def to(self, dtype: torch.dtype) -> PackedFeatureMaps:
        """Return a shallow copy whose `table` has `dtype`."""
        converted = copy.copy(self)
        converted.table = self.table.to(dtype)
        return converted

    def crop(self, map_index: Tensor, corners: Tensor, height: int, width: int) -> Tensor:
        """Return windows [..., height, width, C], with zeros outside their maps.

        Args:
            map_index: Integer tensor [...], each window's map.
            corners: Integer tensor [..., (x, y)], its top-left cell. Broadcasts with `map_index`.
            height: The number of rows of a window.
            width: The number of columns of a window.
        """
        device = map_index.device
        x = corners[..., 0, None, None] + torch.arange(width, device=device)
        y = corners[..., 1, None, None] + torch.arange(height, device=device)[:, None]
        rows, columns = self.sizes[map_index][..., None, None, :].unbind(-1)
        is_inside = ((y >= 0) & (y < rows)) & ((x >= 0) & (x < columns))
        cell_index = self.starts[map_index][..., None, None] + y * columns + x
        cell_index = cell_index.where(is_inside, len(self.table) - 1)
        return self.table.index_select(0, cell_index.flatten()).unflatten(0, cell_index.shape)

    def stack(self, map_indices: Sequence[int]) -> Tensor:
        """Return whole maps as a batch [B, C, rows, columns], zero-padded below and right."""
        height = max(self.shapes[index][0] for index in map_indices)
        width = max(self.shapes[index][1] for index in map_indices)
        map_index = self.sizes.new_tensor(map_indices)
        return self.crop(map_index, map_index.new_zeros(2), height, width).permute(0, 3, 1, 2)
