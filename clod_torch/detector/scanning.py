"""Scores DPM components on a batch of pyramids, densely or at given placements."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from clod_torch.detector.placements import RootPlacements, ScoreMaps, concatenate_placements
from clod_torch.detector.pyramids import PyramidBatch
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.dpm.parts import Parts, score_parts
from clod_torch.ops.dpm.roots import Roots, Window, score_roots
from clod_torch.ops.dpm.sparse_scoring import place_parts, score_parts_at, score_roots_at
from clod_torch.ops.numerics import full_precision, get_floating_dtype
from clod_torch.ops.segments import argmax_by_group, rank_in_group


class ComponentPairs(NamedTuple):
    """The parameters of K mirrored pairs of components, as in `DeformablePartDetector`."""

    roots: Tensor
    sizes: Tensor
    parts: Tensor
    anchors: Tensor
    deformation: Tensor
    biases: Tensor
    labels: Tensor


def _compute_weight_norms(pairs: ComponentPairs) -> Tensor:
    """Return the L2 norm [K] of each pair's filters, without the truncation channel."""
    root_squares = pairs.roots[:, :-1].square().sum((1, 2, 3))
    part_squares = pairs.parts[:, :, :-1].square().sum((1, 2, 3, 4))
    return (root_squares + part_squares).sqrt().clamp(min=1e-6)


def _compute_biases(pairs: ComponentPairs) -> Tensor:
    """Return the biases [K, 2] for maps whose truncation feature is stored minus 1."""
    # In float32, the sum would depend on how much padding other classes' roots add to this one.
    root_sums = pairs.roots[:, -1].double().sum((1, 2))
    part_sums = pairs.parts[:, :, -1].double().sum((1, 2, 3))
    return pairs.biases + (root_sums + part_sums)[:, None].float()


class Scanner:
    """The filters of K mirrored pairs of components, prepared for scoring.

    Component 2k is pair k as stored, and component 2k + 1 is its mirror image.

    Args:
        pairs: The parameters, in float32.
        mirror_matrix: [C, C], from `CellFeatures.get_mirror_matrix`.
        compute_dtype: A low-precision dtype for faster, approximate scores. None is exact.

    Attributes:
        labels: [2K], each component's class, ascending.
        root_sizes: [2K, (width, height)] in cells.
        weight_norms: [2K], the L2 norm of each component's filters.
        biases: [2, 2K], indexed by `PyramidBatch.bias_index` and component.
        roots: The root filters.
        parts: The part filters, or None for a root-only model.
    """

    @full_precision
    def __init__(
        self, pairs: ComponentPairs, mirror_matrix: Tensor, compute_dtype: torch.dtype | None
    ) -> None:
        self.mirror_matrix = mirror_matrix
        self._pairs = pairs
        self._compute_dtype = compute_dtype
        self._class_scanners: dict[int, tuple[Scanner, int]] = {}
        self._dense_scorer: Any = None

        dtype = compute_dtype or torch.float32
        self._feature_dtype = get_floating_dtype(dtype, pairs.roots.device)
        self.roots = Roots(pairs.roots, pairs.sizes, mirror_matrix, dtype)
        self.labels = pairs.labels.repeat_interleave(2)
        self.root_sizes = pairs.sizes.repeat_interleave(2, 0)
        self.weight_norms = _compute_weight_norms(pairs).repeat_interleave(2)
        self.biases = _compute_biases(pairs).repeat_interleave(2, 0).T
        part_count, _, part_height, part_width = pairs.parts.shape[1:]
        self._part_size = pairs.sizes.new_tensor([part_width, part_height])

        # As in voc-release5, a map is padded by the size of the class's largest root, plus one.
        # Every filter must lie inside the padded map.
        is_same_class = self.labels[:, None, None] == self.labels[:, None]
        self._padding = (self.root_sizes * is_same_class).amax(1) + 1
        self._min_corners = -self._padding
        self.parts: Parts | None = None
        if part_count:
            # Maps lack their outer ring of cells, so root cell x lies on part cell 2x + 1.
            anchors, mirror_spans = pairs.anchors + 1, 2 * pairs.sizes[:, 0] + 2
            self.parts = Parts(
                pairs.parts, anchors, pairs.deformation, mirror_matrix, mirror_spans, compute_dtype
            )
            min_anchors, max_anchors = self.parts.anchors.aminmax(dim=1)
            self._min_corners = self._min_corners.maximum(-((self._padding + min_anchors) // 2))
            self._part_overhangs = self._padding - self._part_size - max_anchors

    @property
    def device(self) -> torch.device:
        return self.labels.device

    @property
    def component_count(self) -> int:
        """2K, which also exceeds every label."""
        return len(self.labels)

    def select_class(self, label: int) -> tuple[Scanner, int]:
        """Return a scanner for the class `label`, and its first component's index in this one."""
        if label not in self._class_scanners:
            (pair_indices,) = (self._pairs.labels == label).nonzero(as_tuple=True)
            pairs = ComponentPairs(*(field[pair_indices] for field in self._pairs))
            scanner = Scanner(pairs, self.mirror_matrix, self._compute_dtype)
            self._class_scanners[label] = scanner, 2 * int(pair_indices[0])
        return self._class_scanners[label]

    def _compute_max_corners(self, pyramids: PyramidBatch) -> Tensor:
        """Return the highest valid root position [levels, components, (x, y)]."""
        map_sizes = pyramids.packed_maps.sizes.flip(1)[:, None]
        corners = map_sizes[pyramids.root_map] + self._padding - self.root_sizes
        if self.parts:
            corners = corners.minimum((map_sizes[pyramids.part_map] + self._part_overhangs) // 2)
        return corners

    @full_precision
    def iter_score_maps(
        self, pyramids: PyramidBatch, levels: Sequence[int] | None = None
    ) -> Iterator[ScoreMaps]:
        """Yield the dense scores of `levels` (default: all), in batches of similar size."""
        max_corners = self._compute_max_corners(pyramids)
        limits = torch.cat([self._min_corners.amin(0, keepdim=True), max_corners.amax(1)])
        (left, top), *level_limits = limits.tolist()
        for batch in pyramids.iter_level_batches(levels):
            right = max(level_limits[level][0] for level in batch) + 1
            bottom = max(level_limits[level][1] for level in batch) + 1
            if right > left and bottom > top:
                window = Window(top, left, bottom - top, right - left)
                yield self._score_levels(pyramids, batch, window, max_corners)

    def _score_levels(
        self, pyramids: PyramidBatch, levels: list[int], window: Window, max_corners: Tensor
    ) -> ScoreMaps:
        root_maps, part_maps = zip(*(pyramids.host_maps[level] for level in levels), strict=True)
        scores = score_roots(pyramids.packed_maps.stack(root_maps), self.roots, window)
        if self.parts:
            scores += score_parts(pyramids.packed_maps.stack(part_maps), self.parts, window)
        scores = scores.permute(0, 2, 3, 1)

        level = torch.tensor(levels, device=self.device)
        x = torch.arange(window.left, window.left + window.width, device=self.device)[:, None]
        y = torch.arange(window.top, window.top + window.height, device=self.device)[:, None]
        is_valid_x = (x >= self._min_corners[:, 0]) & (x <= max_corners[level, None, :, 0])
        is_valid_y = (y >= self._min_corners[:, 1]) & (y <= max_corners[level, None, :, 1])
        biases = self.biases[pyramids.bias_index[level, None]]
        scores += biases.where(is_valid_x, -torch.inf)[:, None]
        scores += is_valid_y.float().log()[:, :, None]
        return ScoreMaps(level, window, scores)

    @full_precision
    def score_neighborhood(
        self, pyramids: PyramidBatch, origins: RootPlacements, side: int
    ) -> RootPlacements:
        """Return the valid placements in a `side` x `side` square at each of `origins`.

        The corner of an origin is the square's top-left position; its score is ignored.
        """
        level, component, corner, _ = origins
        maps = pyramids.packed_maps.to(self._feature_dtype)
        squares = component, corner, side
        scores = score_roots_at(maps, self.roots, pyramids.root_map[level], *squares)
        if self.parts:
            scores += score_parts_at(maps, self.parts, pyramids.part_map[level], *squares)
        scores = scores.flatten(1) + self.biases[pyramids.bias_index[level], component, None]

        steps = torch.arange(side, device=level.device)
        corners = corner[:, None] + torch.cartesian_prod(steps, steps).flip(1)
        min_corners = self._min_corners[component, None]
        max_corners = self._compute_max_corners(pyramids)[level, component, None]
        is_valid = ((corners >= min_corners) & (corners <= max_corners)).all(2)
        row, column = is_valid.nonzero(as_tuple=True)
        return RootPlacements(level[row], component[row], corners[row, column], scores[row, column])

    def _get_dense_scorer(self) -> Any:
        """Return the Triton back end's scorer for these filters, or None if it does not apply."""
        kernels = get_kernels(self.device)
        if not kernels or self._compute_dtype or not kernels.supports_dense_scoring(self.parts):
            return None
        if self._dense_scorer is None:
            self._dense_scorer = kernels.DenseScorer(
                self.roots,
                self.parts,
                self.root_sizes,
                self.labels,
                self.biases,
                self._min_corners,
                self._padding - self.root_sizes,
            )
        return self._dense_scorer

    def search_exhaustive(
        self, pyramids: PyramidBatch, score_threshold: float, max_positions: int
    ) -> RootPlacements:
        """Score every position of every level, and return each class's best component there.

        Args:
            pyramids: The levels to search.
            score_threshold: A placement must score above this.
            max_positions: The maximum number of placements per class and image.
        """
        if pyramids.level_count and (scorer := self._get_dense_scorer()):
            fields = scorer.find_placements(
                pyramids.packed_maps,
                np.array(pyramids.host_maps),
                np.array(pyramids.host_bias_index),
                self._compute_max_corners(pyramids),
                score_threshold,
            )
            placements = RootPlacements(*fields)
        else:
            batches = [
                self._select_best_components(maps, score_threshold)
                for maps in self.iter_score_maps(pyramids)
            ]
            placements = concatenate_placements(batches, self.device)
        return self.select_top_k(pyramids, placements, max_positions)

    def _select_best_components(self, maps: ScoreMaps, score_threshold: float) -> RootPlacements:
        indices = (maps.scores > score_threshold).nonzero()
        placements = maps.get_placements(indices)
        batch_index, y, x, component = indices.unbind(1)
        position = (batch_index * maps.window.height + y) * maps.window.width + x
        group_ids = position * self.component_count + self.labels[component]
        return placements.select(argmax_by_group(placements.score, group_ids))

    def compute_group_ids(self, pyramids: PyramidBatch, placements: RootPlacements) -> Tensor:
        """Return `image index * component_count + label` [N] for each placement."""
        image_index = pyramids.image_index[placements.level]
        return image_index * self.component_count + self.labels[placements.component]

    def select_top_k(
        self, pyramids: PyramidBatch, placements: RootPlacements, k: int
    ) -> RootPlacements:
        """Return the `k` highest-scoring placements per class and image, in their input order."""
        group_ids = self.compute_group_ids(pyramids, placements)
        return placements.select(rank_in_group(placements.score, group_ids) < k)

    def place_parts(
        self, pyramids: PyramidBatch, placements: RootPlacements
    ) -> tuple[Tensor, Tensor]:
        """Find the optimal position of each part, given its root.

        Returns:
            Each part's top-left cell [N, P, (x, y)] in the part map, and the parts' total score
            [N] after deformation costs.
        """
        level, component, corner, score = placements
        if not self.parts:
            return corner[:, None][:, :0], torch.zeros_like(score)
        part_map = pyramids.part_map[level]
        return place_parts(pyramids.packed_maps, self.parts, part_map, component, corner)

    def rescore_exact(
        self, pyramids: PyramidBatch, placements: RootPlacements
    ) -> tuple[RootPlacements, Tensor]:
        """Recompute the scores of `placements`, which an approximate search may have produced.

        Returns:
            The placements with this scanner's scores, and the part corners of `place_parts`.
        """
        level, component, corner, _ = placements
        part_corners, scores = self.place_parts(pyramids, placements)
        root_scores = score_roots_at(
            pyramids.packed_maps, self.roots, pyramids.root_map[level], component, corner, 1
        )
        scores += root_scores.flatten() + self.biases[pyramids.bias_index[level], component]
        return placements._replace(score=scores), part_corners

    def compute_grid_boxes(self, pyramids: PyramidBatch, maps: ScoreMaps) -> Tensor:
        """Return the unclipped root box [B, height, width, 2K, 4] of each of `maps.scores`."""
        return pyramids.compute_grid_boxes(maps.level, maps.window, self.root_sizes)

    def compute_root_boxes(self, pyramids: PyramidBatch, placements: RootPlacements) -> Tensor:
        """Return the unclipped root boxes [N, 4], in pixels."""
        sizes = self.root_sizes[placements.component]
        return pyramids.compute_boxes(placements.level, placements.corner, sizes)

    def compute_filter_boxes(
        self, pyramids: PyramidBatch, placements: RootPlacements, part_corners: Tensor
    ) -> Tensor:
        """Return the unclipped boxes [N, 1 + P, 4] of each root, then its parts, in pixels."""
        root_boxes = self.compute_root_boxes(pyramids, placements)
        part_boxes = pyramids.compute_boxes(
            placements.level[:, None], part_corners, self._part_size, in_part_map=True
        )
        return torch.cat([root_boxes[:, None], part_boxes], 1)
