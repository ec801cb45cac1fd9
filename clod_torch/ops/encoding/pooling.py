"""Spatial pyramid pooling of sparse codes and of dense feature maps, over regions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.config import Pooling
from clod_torch.errors import ClodError
from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.encoding.llc import Codes
from clod_torch.ops.encoding.regions import compute_containment
from clod_torch.ops.numerics import compute_inner_products, full_precision
from clod_torch.ops.segments import get_index_in_segment
from clod_torch.ops.validation import check_range, check_tensors

#: The (rows, columns) of each level of the default spatial pyramid.
DEFAULT_GRIDS = ((1, 1), (1, 2), (2, 3))
#: Regions of a feature map are sampled on a lattice of this many points a side.
LATTICE_SIDE = 96


def count_grid_cells(grids: Sequence[tuple[int, int]]) -> int:
    """Return the total number of cells in `grids` of (rows, columns)."""
    return sum(rows * columns for rows, columns in grids)


class CellAssignment(NamedTuple):
    """The P (region, point) pairs of a chunk of regions.

    Attributes:
        chunk: The regions.
        point_index: [P], each pair's point.
        grid_cells: For each grid, each pair's cell [P]. Cells are numbered by region within the
            chunk, grid, row, then column.
    """

    chunk: slice
    point_index: Tensor
    grid_cells: list[Tensor]


def iter_cell_assignments(
    points: Tensor, boxes: Tensor, masks: Tensor | None, grids: Sequence[tuple[int, int]]
) -> Iterator[CellAssignment]:
    """Assign each region's points to grid cells, in chunks. Arguments are those of `spm_pool`."""
    boxes, points = boxes.float(), points.float()
    cell_count = count_grid_cells(grids)
    for chunk in iter_chunks(len(boxes), 4 * len(points), boxes.device):
        chunk_masks = compute_containment(boxes[chunk], points) if masks is None else masks[chunk]
        region_index, point_index = chunk_masks.nonzero(as_tuple=True)
        top_left, bottom_right = boxes[chunk].index_select(0, region_index).split(2, 1)
        x, y = (points.index_select(0, point_index) - top_left).unbind(1)
        width, height = (bottom_right - top_left).clamp_(min=1e-6).unbind(1)
        first_cell = region_index * cell_count
        grid_cells = []
        for rows, columns in grids:
            row = (y * rows / height).clamp_(0, rows - 1).long()
            column = (x * columns / width).clamp_(0, columns - 1).long()
            grid_cells.append(first_cell + row * columns + column)
            first_cell += rows * columns
        yield CellAssignment(chunk, point_index, grid_cells)


@check_tensors(points="[M, 2]", boxes="[R, 4]", masks="bool [R, M]")
@full_precision
def spm_pool(
    codes: Codes,
    points: Tensor,
    boxes: Tensor,
    word_count: int,
    masks: Tensor | None = None,
    grids: Sequence[tuple[int, int]] = DEFAULT_GRIDS,
    pooling: Pooling = "max",
) -> Tensor:
    """Pool one image's codes into a spatial pyramid matching (SPM) vector for each region.

    Args:
        codes: Words and weights [M, k], from `llc_encode`. Negative weights count as 0.
        points: [M, (x, y)], the descriptors' centers.
        boxes: [R, 4], the box on which each region's grids lie.
        word_count: The size of the codebook.
        masks: Bool [R, M], the points of each region, or None for those in its box. A point
            outside the box is assigned to the nearest cell.
        grids: The (rows, columns) of each level of the spatial pyramid.
        pooling: "max" for each word's largest weight in a cell, or "log" for log(1 + their sum).

    Returns:
        Float32 [R, cells * word_count], ordered by grid, row, column, then word. Each vector has
        unit L2 norm, or is zero if its region is empty.
    """
    check_range("spm_pool", 1, word_count=word_count)
    if not isinstance(codes, Codes) or len(codes.words) != len(points):
        raise ClodError(f"spm_pool: codes must be llc_encode's Codes for the {len(points)} points")
    if not (reduction := {"max": "amax", "log": "sum"}.get(pooling)):
        raise ClodError(f"spm_pool: pooling must be max or log, not {pooling}")
    if kernels := get_kernels(points.device):
        return kernels.pool_spm(codes, points, boxes, word_count, masks, grids, pooling)
    weights = codes.weights.float().clamp(min=0)
    pooled = weights.new_zeros(len(boxes), count_grid_cells(grids) * word_count)
    for chunk, point_index, grid_cells in iter_cell_assignments(points, boxes, masks, grids):
        vectors = pooled[chunk]
        words = codes.words.index_select(0, point_index).long()
        values = weights.index_select(0, point_index).flatten()
        for cells in grid_cells:
            indices = words + (cells * word_count)[:, None]
            vectors.view(-1).scatter_reduce_(0, indices.flatten(), values, reduction)
        if pooling == "log":
            vectors.log1p_()
        vectors /= torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp(min=1e-12)
    return pooled


def _make_lattice_coordinates(device: torch.device) -> Tensor:
    """Return the centers of `LATTICE_SIDE` equal intervals of 0..1."""
    return (torch.arange(LATTICE_SIDE, device=device) + 0.5) / LATTICE_SIDE


def make_lattice_points(image_extent: Tensor) -> Tensor:
    """Return the lattice [..., LATTICE_SIDE ** 2, (x, y)] of each image, row-major.

    Args:
        image_extent: [..., (x, y)], each image's bottom-right corner.
    """
    coordinates = _make_lattice_coordinates(image_extent.device)
    return torch.cartesian_prod(coordinates, coordinates).flip(1) * image_extent[..., None, :]


def _compute_axis_weights(
    spans: Tensor, cell_count: int, map_lengths: Tensor, padded_length: int, *, extend_edges: bool
) -> Tensor:
    """Return the weight of each map entry in each grid cell, per lattice interval, on one axis.

    The weight is the fraction of the interval that is in the cell, times the entry's linear
    interpolation weight at the interval's center.

    Args:
        spans: [R, (start, end)] of each box, in 0..1.
        cell_count: The number of equal cells into which a span is divided.
        map_lengths: [R], the unpadded length of each region's map.
        padded_length: The length of the padded maps.
        extend_edges: Extend the first and last cells to the image's borders.

    Returns:
        Tensor [R, cell_count * padded_length, LATTICE_SIDE].
    """
    device = spans.device
    edge_fractions = torch.linspace(0, 1, cell_count + 1, device=device)
    edges = torch.lerp(spans[:, :1], spans[:, 1:], edge_fractions)
    if extend_edges:
        edges[:, 0], edges[:, -1] = 0, 1
    interval_starts = torch.arange(LATTICE_SIDE, device=device)
    coverage = (edges[..., None] * LATTICE_SIDE - interval_starts).clamp(0, 1).diff(dim=1)
    map_lengths = map_lengths[:, None, None]
    positions = _make_lattice_coordinates(device) * map_lengths - 0.5
    positions = positions.clamp(min=0).minimum(map_lengths - 1)
    entries = torch.arange(padded_length, device=device)[:, None]
    interpolation_weights = (1 - (positions - entries).abs()).clamp(min=0)
    return (coverage[:, :, None] * interpolation_weights[:, None]).flatten(1, 2)


def _multiply_by_image(weights: Tensor, features: Tensor, image_index: Tensor) -> Tensor:
    """Return `weights[r] @ features[image_index[r]]`, for ascending `image_index` [R]."""
    if len(features) == 1 or not len(weights):
        products = compute_inner_products(weights.flatten(0, 1), features[0].float().T)
        return products.unflatten(0, weights.shape[:2])
    used_images, batch_index = image_index.unique_consecutive(return_inverse=True)
    slots = get_index_in_segment(batch_index)
    padded = weights.new_zeros(len(used_images), int(slots.max()) + 1, *weights.shape[1:])
    padded[batch_index, slots] = weights
    products = padded.flatten(1, 2) @ features[used_images].float()
    return products.unflatten(1, padded.shape[1:3])[batch_index, slots]


@full_precision
def pool_feature_maps(
    features: Tensor,
    map_sizes: Tensor,
    relative_boxes: Tensor,
    image_index: Tensor,
    masks: Tensor | None,
    grids: Sequence[tuple[int, int]],
) -> Tensor:
    """Return `map_pool` of regions in a batch of images, [R, cells * C].

    Args:
        features: [B, h, w, C], zero-padded below and to the right.
        map_sizes: [B, (rows, columns)] without the padding.
        relative_boxes: [R, 4], as fractions of the image's width and height.
        image_index: [R], ascending.
        masks: Bool [R, LATTICE_SIDE ** 2], or None for whole boxes.
        grids: The (rows, columns) of each level of the spatial pyramid.
    """
    _, height, width, _ = features.shape
    region_count = len(relative_boxes)
    x_spans, y_spans = relative_boxes.view(-1, 2, 2).unbind(2)
    heights, widths = map_sizes[image_index].unbind(1)
    is_masked = masks is not None
    grid_weights = []
    for rows, columns in grids:
        y_weights = _compute_axis_weights(y_spans, rows, heights, height, extend_edges=is_masked)
        x_weights = _compute_axis_weights(x_spans, columns, widths, width, extend_edges=is_masked)
        if masks is None:
            weights = y_weights.sum(2, keepdim=True) * x_weights.mT.sum(1, keepdim=True)
        else:
            weights = y_weights @ masks.view(-1, LATTICE_SIDE, LATTICE_SIDE).float() @ x_weights.mT
        weights = weights.view(region_count, rows, height, columns, width).transpose(2, 3)
        grid_weights.append(weights.reshape(region_count, rows * columns, height * width))
    averaging_weights = F.normalize(torch.cat(grid_weights, 1), p=1, dim=2)
    pooled = _multiply_by_image(averaging_weights, features.flatten(1, 2), image_index)
    return F.normalize(pooled.flatten(1), dim=1)


@check_tensors(features="[h, w, C]", image_extent="[2]", boxes="[R, 4]", masks="bool [R, 9216]")
def map_pool(
    features: Tensor,
    image_extent: Tensor,
    boxes: Tensor,
    masks: Tensor | None = None,
    grids: Sequence[tuple[int, int]] = DEFAULT_GRIDS,
) -> Tensor:
    """Average-pool one image's feature map over a spatial pyramid for each region.

    The map is interpolated bilinearly at the 96 x 96 points of `make_lattice_points`.

    Args:
        features: [h, w, C], a map that covers the whole image.
        image_extent: [(x, y)], the image's bottom-right corner: its width, then its height.
        boxes: [R, 4], the box on which each region's grids lie.
        masks: Bool [R, 96 * 96], the lattice points of each region, or None for its whole box. A
            point outside the box is assigned to the nearest cell.
        grids: The (rows, columns) of each level of the spatial pyramid.

    Returns:
        Float32 [R, cells * C], ordered by grid, row, column, then channel. An empty cell is zero,
        and the vector of a non-empty region has unit L2 norm.
    """
    map_sizes = torch.tensor([features.shape[:2]], device=features.device)
    relative_boxes = boxes.float() / image_extent.repeat(2)
    image_index = map_sizes.new_zeros(len(boxes))
    return pool_feature_maps(features[None], map_sizes, relative_boxes, image_index, masks, grids)
