"""Exhaustive DPM scores: every component at every position of every level."""

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.correlation import (
    FILTER_SIDE,
    PADDING,
    Responses,
    correlate,
    pack_filters,
    pad_maps,
)
from clod_torch.ops.backends.triton.launch import (
    get_options,
    get_tile,
    launch,
    load_layout,
    plan_tiles,
)
from clod_torch.ops.backends.triton.parts import (
    ANCHOR_PADDING,
    compute_distance_transform,
    pack_costs,
)
from clod_torch.ops.dpm.parts import Parts
from clod_torch.ops.dpm.roots import Roots
from clod_torch.ops.features.packed_maps import PackedFeatureMaps
from clod_torch.ops.image_batch import get_layouts
from clod_torch.ops.segments import IntArray, upload


@triton.jit
def _add_shifted_planes(
    totals: tl.tensor,
    planes: tl.tensor,
    plane_size: tl.tensor,
    shifts: tl.tensor,
    layout: tl.tensor,
    component: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Add the component's COUNT planes, each read at its shift from (y, x); 0 beyond the map."""
    offset, rows, columns = load_layout(layout)
    for index in tl.static_range(COUNT):
        plane = tl.cast(component * COUNT + index, tl.int64)
        plane_x, plane_y = x + tl.load(shifts + 2 * plane), y + tl.load(shifts + 2 * plane + 1)
        inside = (plane_x >= 0) & (plane_x < columns) & (plane_y >= 0) & (plane_y < rows)
        pointer = planes + (plane * plane_size + offset) + (plane_y * columns + plane_x)
        totals += tl.load(pointer, inside, 0).to(tl.float32)
    return totals


@triton.jit(do_not_specialize=["component_count", "left", "top"])
def score_kernel(
    plan: tl.tensor,
    root_planes: tl.tensor,
    root_plane_size: tl.int64,
    root_shifts: tl.tensor,
    part_planes: tl.tensor,
    part_plane_size: tl.int64,
    part_shifts: tl.tensor,
    biases: tl.tensor,
    first_corners: tl.tensor,
    last_corners: tl.tensor,
    class_starts: tl.tensor,
    scores: tl.tensor,
    components: tl.tensor,
    component_count: tl.int32,
    left: tl.int32,
    top: tl.int32,
    ROOT_TILES: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one class's best score and component at each position; -inf where none is allowed.

    Fields: the level, its row of `biases`, the window's width, and the layouts of the root planes
    and the part planes.
    """
    fields, position = get_tile(plan, tl.program_id(0), BLOCK)
    level, bias_row, width = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2).to(tl.int32)
    y, x, label = position // width + top, position % width + left, tl.program_id(1)
    best, best_component = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for component in range(tl.load(class_starts + label), tl.load(class_starts + label + 1)):
        bias = tl.load(biases + bias_row * component_count + component)
        totals = tl.zeros([BLOCK], tl.float32) + bias
        totals = _add_shifted_planes(
            totals,
            root_planes,
            root_plane_size,
            root_shifts,
            fields + 3,
            component,
            y,
            x,
            ROOT_TILES,
        )
        totals = _add_shifted_planes(
            totals, part_planes, part_plane_size, part_shifts, fields + 6, component, y, x, PARTS
        )
        first = first_corners + 2 * component
        last = last_corners + 2 * (level * component_count + component)
        better = (totals > best) & (x >= tl.load(first)) & (y >= tl.load(first + 1))
        better &= (x <= tl.load(last)) & (y <= tl.load(last + 1))
        best = tl.where(better, totals, best)
        best_component = tl.where(better, component, best_component)
    tile = label.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    tl.store(scores + tile * BLOCK + tl.arange(0, BLOCK), best)
    tl.store(components + tile * BLOCK + tl.arange(0, BLOCK), best_component)


def supports_dense_scoring(parts: Parts | None) -> bool:
    return parts is None or parts.height == parts.width == FILTER_SIDE


def _split_roots(roots: Roots, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return 6 x 6 tiles [K, T, 6, 6, C] of the roots, and their corners [K, T, (x, y)].

    A root with fewer than T tiles is completed with zero tiles.
    """
    filters = F.pad(roots.filters, (0, 0, 0, FILTER_SIDE, 0, FILTER_SIDE))
    _, height, width, _ = roots.filters.shape
    counts = (sizes + FILTER_SIDE - 1) // FILTER_SIDE
    tile = torch.arange(int(counts.prod(1).max()), device=sizes.device)
    is_used = tile < counts.prod(1, keepdim=True)
    x = (tile % counts[:, :1] * FILTER_SIDE).where(is_used, width)
    y = (tile // counts[:, :1] * FILTER_SIDE).where(is_used, height)
    windows = filters.unfold(1, FILTER_SIDE, 1).unfold(2, FILTER_SIDE, 1).movedim(3, 5)
    component = torch.arange(len(filters), device=sizes.device)[:, None]
    return windows[component, y, x], torch.stack([x, y], 2)


class DenseScorer:
    """Replaces `score_roots` and `score_parts`, and the maximum over each class's components.

    A root is split into 6 x 6 tiles, which are scored as parts that cannot move.

    Args:
        roots: The float32 roots of K components.
        parts: Their float32 parts, if any.
        sizes: [K, (width, height)] of the roots.
        labels: [K], ascending.
        biases: [2, K], for roots in their finest octave and in the others.
        first_corners: [K, (x, y)], each root's lowest allowed position.
        overhangs: [K, (x, y)]; a root's position is at most the map's size plus this.
    """

    def __init__(
        self,
        roots: Roots,
        parts: Parts | None,
        sizes: Tensor,
        labels: Tensor,
        biases: Tensor,
        first_corners: Tensor,
        overhangs: Tensor,
    ) -> None:
        tiles, corners = _split_roots(roots, sizes)
        self.root_filters = pack_filters(tiles.flatten(0, 1))
        self.root_shifts = (corners + PADDING).int().contiguous()
        self.part_shifts, self.has_parts = self.root_shifts[:, :0], parts is not None
        if parts is not None:
            self.costs = pack_costs(parts)
            filters = parts.filters.flatten(0, 1).unflatten(1, (FILTER_SIDE, FILTER_SIDE))
            self.part_filters = pack_filters(filters, self.costs.shape[2])
            self.part_shifts = (parts.anchors // 2 + ANCHOR_PADDING).int().contiguous()
            biases = biases + parts.score_offsets
        self.biases, self.first_corners = biases.contiguous(), first_corners.int().contiguous()
        classes = torch.arange(int(labels[-1]) + 2, device=labels.device)
        self.class_starts = torch.searchsorted(labels, classes, out_int32=True)
        self.origin = first_corners.amin(0)
        self.left, self.top = self.origin.tolist()
        self.window_padding = np.array((overhangs.amax(0) + 1 - self.origin).tolist()[::-1])

    def _compute_planes(
        self, packed_maps: PackedFeatureMaps, level_maps: IntArray
    ) -> tuple[Responses, Responses]:
        """Return the responses of the root tiles, and the distance transforms of the parts."""
        maps, (coarse, fine) = (
            pad_maps(packed_maps.table, get_layouts(packed_maps.shapes)),
            level_maps.T,
        )
        tile_count = self.root_shifts.shape[:2].numel()
        roots = correlate(maps, coarse, self.root_filters, tile_count, planar=True)
        if not self.has_parts:
            return roots, roots
        responses = correlate(maps, fine, self.part_filters, self.costs.shape[2], planar=False)
        return roots, compute_distance_transform(responses, self.costs)

    def find_placements(
        self,
        packed_maps: PackedFeatureMaps,
        level_maps: IntArray,
        bias_rows: IntArray,
        last_corners: Tensor,
        threshold: float,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each class's best component wherever its score exceeds `threshold`.

        Args:
            packed_maps: The feature maps.
            level_maps: [L, 2], each level's map for the roots and for the parts.
            bias_rows: [L], 0 in the roots' finest octave and 1 in the others.
            last_corners: [L, K, (x, y)], each root's highest allowed position.
            threshold: The score to exceed.

        Returns:
            The level [N], component [N], root position [N, (x, y)] and score [N] of each.
        """
        roots, parts = self._compute_planes(packed_maps, level_maps)
        device, block = packed_maps.table.device, get_options(score_kernel)["BLOCK"]
        heights, widths = (roots.layouts[:, 1:] - PADDING + self.window_padding).T
        fields = [np.arange(len(level_maps)), bias_rows, widths, roots.layouts, parts.layouts]
        plan = plan_tiles(score_kernel, heights * widths, fields, device)
        class_count = len(self.class_starts) - 1
        scores = packed_maps.table.new_empty(class_count, plan.tile_count * block)
        components = torch.empty_like(scores, dtype=torch.int32)
        launch(
            score_kernel,
            (plan.tile_count, class_count),
            plan.table,
            *(roots.values, roots.values.shape[1], self.root_shifts),
            *(parts.values, parts.values.shape[1], self.part_shifts),
            *(self.biases, self.first_corners, last_corners.int().contiguous(), self.class_starts),
            *(scores, components, len(self.first_corners), self.left, self.top),
            ROOT_TILES=self.root_shifts.shape[1],
            PARTS=self.part_shifts.shape[1],
        )
        label, position = (scores > threshold).nonzero(as_tuple=True)
        level_starts, window_widths = upload([plan.first_tiles * block, widths], device)
        level = torch.searchsorted(level_starts, position.contiguous(), right=True) - 1
        index, width = position - level_starts[level], window_widths[level]
        corners = torch.stack([index % width, index // width], 1) + self.origin
        return level, components[label, position].long(), corners, scores[label, position]
