"""Float32 root scores and part placements at selected positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.launch import launch
from clod_torch.ops.dpm.parts import Parts
from clod_torch.ops.dpm.roots import Roots
from clod_torch.ops.features.packed_maps import PackedFeatureMaps


@triton.jit
def placement_kernel(
    cells: tl.tensor,
    map_offsets: tl.tensor,
    map_sizes: tl.tensor,
    maps: tl.tensor,
    components: tl.tensor,
    corners: tl.tensor,
    filters: tl.tensor,
    costs: tl.tensor,
    scores: tl.tensor,
    placements: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK_PLACEMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the best of the SIDE x SIDE placements of one filter of one candidate."""
    ROW_LENGTH: tl.constexpr = WIDTH * CHANNELS
    BLOCK_K: tl.constexpr = min(BLOCK // BLOCK_PLACEMENTS, 512)
    candidate, filter_count = tl.program_id(0).to(tl.int64), tl.num_programs(1)
    output = candidate * filter_count + tl.program_id(1)
    filter_index = tl.load(components + candidate) * filter_count + tl.program_id(1)
    map_index = tl.load(maps + candidate)
    rows = tl.load(map_sizes + 2 * map_index).to(tl.int32)
    pitch = tl.load(map_sizes + 2 * map_index + 1).to(tl.int32) * CHANNELS
    placement = tl.arange(0, BLOCK_PLACEMENTS)
    is_placement, dx, dy = placement < SIDE * SIDE, placement % SIDE, placement // SIDE
    left = (tl.load(corners + 2 * output).to(tl.int32) + dx)[:, None] * CHANNELS
    top = (tl.load(corners + 2 * output + 1).to(tl.int32) + dy)[:, None]
    source = cells + tl.load(map_offsets + map_index) * CHANNELS
    weights = filters + filter_index * (HEIGHT * ROW_LENGTH)
    products = tl.zeros([BLOCK_PLACEMENTS, BLOCK_K], tl.float32)
    for row in range(HEIGHT):
        y = top + row
        row_valid = is_placement[:, None] & (y >= 0) & (y < rows)
        for start in range(0, ROW_LENGTH, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)[None]
            inside = row_valid & (left + k >= 0) & (left + k < pitch)
            values = tl.load(source + y.to(tl.int64) * pitch + (left + k), inside, 0)
            products += values * tl.load(weights + row * ROW_LENGTH + k, k < ROW_LENGTH, 0)
    totals = tl.sum(products, 1)
    if costs is not None:
        x_costs = costs + filter_index * (2 * SIDE)
        totals -= tl.load(x_costs + dx) + tl.load(x_costs + SIDE + dy, is_placement, float("inf"))
    best, best_placement = tl.max(totals, 0, return_indices=True)
    tl.store(scores + output, best)
    tl.store(placements + output, best_placement)


def _place_filters(
    packed_maps: PackedFeatureMaps,
    filters: Tensor,
    costs: Tensor | None,
    maps: Tensor,
    components: Tensor,
    corners: Tensor,
) -> tuple[Tensor, Tensor]:
    """Place `filters` [K, P, h, w, C] from `corners` [N, P, 2], at `costs` [K, P, 2, side]."""
    _, filter_count, height, width, channels = filters.shape
    side = 1 if costs is None else costs.shape[3]
    scores = packed_maps.table.new_empty(len(maps), filter_count)
    placements = torch.empty_like(scores, dtype=torch.long)
    inputs = (
        packed_maps.table,
        packed_maps.starts,
        packed_maps.sizes,
        maps,
        components,
        corners,
        filters,
    )
    launch(
        placement_kernel,
        (len(maps), filter_count),
        *(tensor.contiguous() for tensor in inputs),
        None if costs is None else costs.contiguous(),
        scores,
        placements,
        HEIGHT=height,
        WIDTH=width,
        CHANNELS=channels,
        SIDE=side,
        BLOCK_PLACEMENTS=triton.next_power_of_2(side * side),
    )
    return scores, placements


def find_best_placements(
    packed_maps: PackedFeatureMaps,
    parts: Parts,
    maps: Tensor,
    components: Tensor,
    first_corners: Tensor,
) -> tuple[Tensor, Tensor]:
    """Replace `place_parts`: return each part's best score, and its row-major placement [N, P]."""
    filters = parts.filters.unflatten(2, (parts.height, parts.width))
    return _place_filters(
        packed_maps, filters, parts.placement_costs, maps, components, first_corners
    )


def score_roots_at(
    packed_maps: PackedFeatureMaps, roots: Roots, maps: Tensor, components: Tensor, corners: Tensor
) -> Tensor:
    """Replace `score_roots_at` for a span of 1."""
    scores, _ = _place_filters(packed_maps, roots.filters[:, None], None, maps, components, corners)
    return scores[:, :, None]
