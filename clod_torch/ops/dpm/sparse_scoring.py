"""The values of `score_roots` and `score_parts` at N selected root positions.

In each function, `map_indices` [N] selects a map of `packed_maps`, `components` [N] a component,
and `corners` [N, (x, y)] the root's top-left cell.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.dpm.parts import MAX_DISPLACEMENT, Parts
from clod_torch.ops.dpm.roots import Roots
from clod_torch.ops.features.packed_maps import PackedFeatureMaps
from clod_torch.ops.numerics import full_precision, sum_tensors

_SEARCH_SIDE = 2 * MAX_DISPLACEMENT + 1  # a part's placements along one axis


def _get_first_placements(parts: Parts, components: Tensor, corners: Tensor) -> Tensor:
    """Return the top-left placement [N, P, (x, y)] of each part's search range."""
    return 2 * corners[:, None] + parts.anchors[components] - MAX_DISPLACEMENT


def _iter_part_responses(
    packed_maps: PackedFeatureMaps,
    parts: Parts,
    map_indices: Tensor,
    components: Tensor,
    first_placements: Tensor,
    side: int,
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk's responses [n, P, side, side], starting at `first_placements`."""
    height, width = parts.height + side - 1, parts.width + side - 1
    area = height * width
    row_cost = parts.part_count * area * packed_maps.table.shape[1]
    for chunk in iter_chunks(len(map_indices), row_cost, map_indices.device):
        patches = packed_maps.crop(map_indices[chunk, None], first_placements[chunk], height, width)
        filters = parts.filters.index_select(0, components[chunk])
        products = filters @ patches.flatten(2, 3).transpose(2, 3)
        # Each filter cell's products are read at that cell's offset from the placement.
        shifted = products.as_strided(
            (*products.shape[:2], parts.height, parts.width, (side - 1) * width + side),
            (*products.stride()[:2], parts.width * area + width, area + 1, 1),
        )
        column_sums = sum_tensors(shifted.unbind(2))
        yield chunk, sum_tensors(column_sums.unbind(2)).unfold(2, side, width)


@full_precision
def place_parts(
    packed_maps: PackedFeatureMaps,
    parts: Parts,
    map_indices: Tensor,
    components: Tensor,
    corners: Tensor,
) -> tuple[Tensor, Tensor]:
    """Find each part's best placement. The topmost, then the leftmost, wins a tie.

    Returns:
        The parts' top-left cells [N, P, (x, y)], and their summed scores [N].
    """
    first_placements = _get_first_placements(parts, components, corners)
    inputs = packed_maps, parts, map_indices, components, first_placements
    if kernels := get_kernels(map_indices.device):
        scores, argmax = kernels.find_best_placements(*inputs)
    else:
        shape = first_placements.shape[:2]
        scores, argmax = parts.placement_costs.new_empty(shape), first_placements.new_empty(shape)
        for chunk, responses in _iter_part_responses(*inputs, _SEARCH_SIDE):
            x_costs, y_costs = parts.placement_costs[components[chunk]].unbind(2)
            costs = x_costs[:, :, None] + y_costs[..., None]
            scores[chunk], argmax[chunk] = (responses - costs).flatten(2).max(2)
    offsets = torch.stack([argmax % _SEARCH_SIDE, argmax // _SEARCH_SIDE], 2)
    return first_placements + offsets, scores.sum(1)


@full_precision
def score_parts_at(
    packed_maps: PackedFeatureMaps,
    parts: Parts,
    map_indices: Tensor,
    components: Tensor,
    corners: Tensor,
    span: int,
) -> Tensor:
    """Return the summed part scores [N, span, span] of the root positions from each corner on."""
    scores = parts.placement_costs.new_empty(len(map_indices), span, span)
    first_placements = _get_first_placements(parts, components, corners)
    inputs = packed_maps, parts, map_indices, components, first_placements
    for chunk, responses in _iter_part_responses(*inputs, _SEARCH_SIDE + 2 * (span - 1)):
        x_costs, y_costs = parts.placement_costs[components[chunk]].unbind(2)
        y_maxima = (responses.unfold(2, _SEARCH_SIDE, 2).mT - y_costs[:, :, None, :, None]).amax(3)
        maxima = (y_maxima.unfold(3, _SEARCH_SIDE, 2) - x_costs[:, :, None, None]).amax(4)
        scores[chunk] = maxima.sum(1)
    return scores


@full_precision
def score_roots_at(
    packed_maps: PackedFeatureMaps,
    roots: Roots,
    map_indices: Tensor,
    components: Tensor,
    corners: Tensor,
    span: int,
) -> Tensor:
    """Return the root responses [N, span, span] at the positions from each corner on."""
    if span == 1 and (kernels := get_kernels(map_indices.device)):
        return kernels.score_roots_at(packed_maps, roots, map_indices, components, corners)
    scores = packed_maps.table.new_empty(len(map_indices), span, span)
    _, height, width, channel_count = roots.filters.shape
    patch_height, patch_width = height + span - 1, width + span - 1
    row_cost = 2 * patch_height * patch_width * channel_count
    for chunk in iter_chunks(len(map_indices), row_cost, map_indices.device):
        patches = packed_maps.crop(map_indices[chunk], corners[chunk], patch_height, patch_width)
        filters = roots.filters.index_select(0, components[chunk])
        for y, x in product(range(span), repeat=2):
            window = patches[:, y : y + height, x : x + width]
            scores[chunk, y, x] = (window * filters).sum((1, 2, 3))
    return scores.float()
