"""The feature maps that the detector scans: whole feature pyramids, or patches of them."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from clod_torch.detector.features import CellFeatures
from clod_torch.ops.batching import map_batches
from clod_torch.ops.chunking import get_chunk_numel, iter_padded_batches
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.dpm.roots import Window
from clod_torch.ops.features.packed_maps import PackedFeatureMaps
from clod_torch.ops.features.pyramid import CELL_SIZE, compute_padded_pyramid, get_level_scale
from clod_torch.ops.features.pyramid_plan import PyramidPlan, plan_pyramids
from clod_torch.ops.image_batch import ImageBatch
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.segments import upload
from clod_torch.structures import ImageSize

_BYTES_PER_RESIZED_PIXEL = 20
_BYTES_PER_CELL = 1100
_SCRATCH_ELEMENTS_PER_CELL = 700  # of a root map, while its level is scored


class PackedPyramids(TypedDict):
    """The M feature maps and L levels of one or more images, as flat tensors.

    A level is a map for the root filters plus a map of twice the resolution for the parts.

    The truncation feature, which is 1 outside the image and 0 inside, is stored minus 1, so that
    zero padding represents the outside. `Scanner` adds the difference to its biases.

    Attributes:
        cells: [N, C], the cells of each map in turn, in row-major order.
        sizes: [M, (rows, columns)].
        levels: [L, (root map, part map, image index, bias index, origin x, origin y)]; see
            `PyramidBatch`.
        cell_size: [L], the side of a root cell in pixels.
    """

    cells: Tensor
    sizes: Tensor
    levels: Tensor
    cell_size: Tensor


def count_pyramid_cells(size: ImageSize, interval: int, padding: int = 0) -> int:
    """Return the number of cells in an image's pyramid, with `padding` added to each side."""
    return int((plan_pyramids([size], interval).map_sizes + padding).prod(1).sum())


def estimate_pyramid_memory(size: ImageSize, interval: int) -> float:
    """Return the peak bytes that the Triton back end needs for one image's pyramid."""
    pixel_count = int(plan_pyramids([size], interval).image_sizes[interval:].prod(1).sum())
    cell_count = count_pyramid_cells(size, interval, padding=2)
    return _BYTES_PER_RESIZED_PIXEL * pixel_count + _BYTES_PER_CELL * cell_count


def _pack_pyramids(cells: Tensor, plan: PyramidPlan) -> PackedPyramids:
    interval = plan.interval
    # The first octave is for parts only.
    (root_maps,) = ((plan.level >= interval) & (plan.map_sizes.min(1) > 0)).nonzero()
    part_maps = root_maps - interval
    pyramid_levels = plan.level[root_maps]
    bias_index = pyramid_levels >= 2 * interval
    origins = np.zeros((len(root_maps), 2), np.int64)
    columns = [root_maps, part_maps, plan.image_index[root_maps], bias_index, origins]
    cell_sizes = CELL_SIZE / get_level_scale(pyramid_levels, interval)
    return {
        "cells": cells,
        "sizes": torch.from_numpy(plan.map_sizes.copy()),
        "levels": torch.from_numpy(np.column_stack(columns)),
        "cell_size": torch.from_numpy(cell_sizes.astype(np.float32)),
    }


def _compute_padded_cells(batch: ImageBatch, features: CellFeatures, interval: int) -> Tensor:
    """Pad the images to one size, compute their pyramids, and return the unpadded cells [N, C]."""
    pixels = batch.pixels.new_zeros(len(batch), batch.channels, *np.max(batch.sizes, 0))
    for padded, image in zip(pixels, batch.unpack(), strict=True):
        padded[:, : image.shape[1], : image.shape[2]] = image
    levels = compute_padded_pyramid(pixels, batch.sizes, interval, features)
    cells = torch.cat([maps.flatten(2).mT for maps, _ in levels], 1).flatten(0, 1)
    if len(set(batch.sizes)) == 1:
        return cells

    plan = plan_pyramids(batch.sizes, interval)
    map_sizes = np.zeros((len(levels), 2, len(batch), 1, 1), np.int64)
    map_sizes[plan.level, :, plan.image_index, 0, 0] = plan.map_sizes
    masks = []
    for (maps, _), (rows, columns) in zip(levels, upload(map_sizes, batch.device), strict=True):
        y, x = (torch.arange(side, device=batch.device) for side in maps.shape[2:])
        masks.append(((y[:, None] < rows) & (x < columns)).flatten(1))
    return cells[torch.cat(masks, 1).flatten()]


@full_precision
def compute_pyramids(batch: ImageBatch, features: CellFeatures, interval: int) -> PackedPyramids:
    """Return the pyramids of all images in `batch`, with `interval` levels per octave."""
    plan = plan_pyramids(batch.sizes, interval)
    if kernels := get_kernels(batch.device):
        cells = kernels.compute_pyramid_cells(batch, plan, with_lbp=features.with_lbp)
        cells = features.project(cells) if features.with_lbp else cells
    else:
        cells = _compute_padded_cells(batch, features, interval)
    cells[:, -1] = -1
    return _pack_pyramids(cells, plan)


def compute_image_pyramids(
    images: Sequence[Tensor], features: CellFeatures, interval: int
) -> list[PackedPyramids]:
    """Return a separate pyramid for each image [C, H, W], with `interval` levels per octave."""

    def compute_batch(batch: ImageBatch, _: list[int]) -> list[PackedPyramids]:
        cell_counts = [count_pyramid_cells(size, interval) for size in batch.sizes]
        image_cells = compute_pyramids(batch, features, interval)["cells"].split(cell_counts)
        return [
            _pack_pyramids(cells, plan_pyramids([size], interval))
            for cells, size in zip(image_cells, batch.sizes, strict=True)
        ]

    return map_batches(
        compute_batch, images, features.device, lambda size: estimate_pyramid_memory(size, interval)
    )


class PyramidBatch:
    """The L levels of several `PackedPyramids` on one device, with images numbered consecutively.

    Args:
        pyramids: The pyramids to concatenate.
        device: The device of every tensor attribute.
        image_counts: The number of images in each of `pyramids`. Default: one each.

    Attributes:
        packed_maps: All feature maps.
        image_count: The total number of images.
        root_map: [L], each level's index into `packed_maps` for the root filters.
        part_map: [L], its index for the part filters.
        image_index: [L], ascending.
        bias_index: [L], 0 in the roots' finest octave and 1 in the others.
        origin: [L, (x, y)], a patch's offset in the whole root map, in cells.
        cell_size: [L], the side of a root cell in pixels.
        host_maps: Each level's `root_map` and `part_map`, readable without a host sync.
        host_image_index: `image_index`, likewise.
        host_bias_index: `bias_index`, likewise.
    """

    def __init__(
        self,
        pyramids: Sequence[PackedPyramids],
        device: torch.device,
        image_counts: Sequence[int] | None = None,
    ) -> None:
        self.packed_maps = PackedFeatureMaps(
            [pyramid["cells"].to(device) for pyramid in pyramids],
            torch.cat([pyramid["sizes"] for pyramid in pyramids]),
        )
        level_tables = []
        map_count = self.image_count = 0
        for pyramid, count in zip(pyramids, image_counts or [1] * len(pyramids), strict=True):
            offsets = [map_count, map_count, self.image_count, 0, 0, 0]
            level_tables.append(pyramid["levels"] + pyramid["levels"].new_tensor(offsets))
            map_count += len(pyramid["sizes"])
            self.image_count += count
        levels = torch.cat(level_tables)

        rows: list[list[int]] = levels.tolist()
        self.host_maps = [row[:2] for row in rows]
        self.host_image_index = [row[2] for row in rows]
        self.host_bias_index = [row[3] for row in rows]

        levels = upload(levels, device)
        self.root_map, self.part_map, self.image_index, self.bias_index = levels[:, :4].unbind(1)
        self.origin = levels[:, 4:]
        self.cell_size = upload(torch.cat([pyramid["cell_size"] for pyramid in pyramids]), device)

    @property
    def level_count(self) -> int:
        return len(self.host_maps)

    def compute_boxes(
        self, level: Tensor, corner: Tensor, size: Tensor, *, in_part_map: bool = False
    ) -> Tensor:
        """Return the unclipped pixel boxes [..., 4] of placed filters. The arguments broadcast.

        Args:
            level: [...], the level of each filter.
            corner: [..., (x, y)], its top-left cell.
            size: [..., (width, height)] in cells.
            in_part_map: Whether cells are those of the level's part map instead of its root map.
        """
        resolution = 2 if in_part_map else 1
        # A map lacks the image's outer ring of cells.
        top_left = corner + self.origin[level] * resolution + 1
        cell_boxes = torch.cat(torch.broadcast_tensors(top_left, top_left + size), -1)
        return cell_boxes * (self.cell_size[level][..., None] / resolution)

    def compute_grid_boxes(self, level: Tensor, window: Window, root_sizes: Tensor) -> Tensor:
        """Return the boxes [B, height, width, K, 4] of roots at every position of `window`.

        Args:
            level: [B].
            window: The range of top-left cells.
            root_sizes: [K, (width, height)] in cells.
        """
        x = torch.arange(window.left, window.left + window.width, device=level.device)
        y = torch.arange(window.top, window.top + window.height, device=level.device)
        corners = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)
        return self.compute_boxes(level[:, None, None, None], corners[:, :, None], root_sizes)

    def iter_level_batches(self, levels: Sequence[int] | None = None) -> Iterator[list[int]]:
        """Yield `levels` (default: all) in batches of similar size, to amortize call overhead."""
        device = self.packed_maps.table.device
        max_cells = get_chunk_numel(device) // _SCRATCH_ELEMENTS_PER_CELL
        max_padding_cells = max_cells // (30 if device.type == "cpu" else 8)
        levels = range(self.level_count) if levels is None else levels
        root_shapes = (self.packed_maps.shapes[self.host_maps[level][0]] for level in levels)
        padded_shapes = [[side + 4 for side in shape] for shape in root_shapes]
        for indices in iter_padded_batches(padded_shapes, max_cells, lambda _: max_padding_cells):
            yield [levels[index] for index in indices]
