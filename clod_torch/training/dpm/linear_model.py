"""One class's DPM as a linear function of each placement's feature vector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.detector.dpm import DeformablePartDetector
from clod_torch.detector.features import CellFeatures
from clod_torch.detector.placements import RootPlacements
from clod_torch.detector.pyramids import PyramidBatch
from clod_torch.detector.scanning import Scanner
from clod_torch.ops.numerics import full_precision
from clod_torch.structures import Mixture

#: The side of a part filter, in cells.
PART_SIZE = 6
_OCTAVE_FEATURE_COUNT = 2
_INITIAL_DEFORMATION = [0.01, 0, 0.01, 0]


@dataclass(frozen=True)
class LatentLinearModel:
    """K mirrored pairs of components. Pair k scores `weights[k] @ vector + offsets[k]`.

    A feature vector concatenates:

    1. the cells under each of the P parts;
    2. each part's deformation features (-dx^2, -dx, -dy^2, -dy);
    3. an indicator for the roots' finest octave, and one for the other octaves;
    4. the cells under the root, zero-padded to the length of the largest root.

    The vector of a mirrored component is mirrored back, so both components share their weights.

    Attributes:
        channels: The number of channels in a cell.
        root_sizes: [K, (width, height)] in cells.
        anchors: [K, P, (x, y)], in part cells from the root's corner.
        weights: [K, D].
        offsets: [K].
    """

    channels: int
    root_sizes: Tensor
    anchors: Tensor
    weights: Tensor
    offsets: Tensor

    @classmethod
    def from_root_sizes(cls, channels: int, root_sizes: Tensor) -> LatentLinearModel:
        """Return a root-only model whose weights are zero."""
        pair_count = len(root_sizes)
        dimensions = _OCTAVE_FEATURE_COUNT + channels * int(root_sizes.prod(1).max())
        weights = torch.zeros(pair_count, dimensions, device=root_sizes.device)
        anchors = root_sizes.new_empty(pair_count, 0, 2)
        return cls(channels, root_sizes, anchors, weights, weights.new_zeros(pair_count))

    @property
    def pair_count(self) -> int:
        return len(self.root_sizes)

    @property
    def part_count(self) -> int:
        return self.anchors.shape[1]

    @property
    def part_columns(self) -> slice:
        return slice(0, self.part_count * PART_SIZE**2 * self.channels)

    @property
    def deformation_columns(self) -> slice:
        start = self.part_columns.stop
        return slice(start, start + 4 * self.part_count)

    @property
    def octave_columns(self) -> slice:
        start = self.deformation_columns.stop
        return slice(start, start + _OCTAVE_FEATURE_COUNT)

    def _get_root_columns(self, width: int, height: int) -> slice:
        start = self.octave_columns.stop
        return slice(start, start + height * width * self.channels)

    def with_parts(self, filters: Tensor, anchors: Tensor) -> LatentLinearModel:
        """Return this root-only model plus parts, whose deformation costs start near zero.

        Args:
            filters: [K, P, C, PART_SIZE, PART_SIZE].
            anchors: [K, P, (x, y)].
        """
        part_weights = filters.permute(0, 1, 3, 4, 2).flatten(1)
        deformation = filters.new_tensor(_INITIAL_DEFORMATION).repeat(*filters.shape[:2])
        weights = torch.cat([part_weights, deformation, self.weights], 1)
        return replace(self, anchors=anchors, weights=weights)

    def get_mixture(self, regression: Tensor | None = None) -> Mixture:
        """Return the weights as filters. The default `regression` leaves boxes unchanged."""
        shape = self.pair_count, self.part_count
        roots = []
        for weights, (width, height) in zip(self.weights, self.root_sizes.tolist(), strict=True):
            root = weights[self._get_root_columns(width, height)].view(height, width, -1)
            roots.append(root.permute(2, 0, 1))
        part_weights = self.weights[:, self.part_columns]
        parts = part_weights.reshape(*shape, PART_SIZE, PART_SIZE, self.channels)
        if regression is None:
            regression = self.weights.new_zeros(self.pair_count, 2, 2 * self.part_count + 3, 4)
        return Mixture(
            roots=roots,
            parts=parts.permute(0, 1, 4, 2, 3),
            anchors=self.anchors,
            deformation=self.weights[:, self.deformation_columns].reshape(*shape, 4),
            biases=self.weights[:, self.octave_columns] + self.offsets[:, None],
            regression=regression,
        )

    def make_root_vectors(self, cells: Tensor) -> Tensor:
        """Return a root-only model's vectors [N, D] for `cells` [N, h, w, C], with no octave."""
        root_features = cells.flatten(1)
        padding = self.weights.shape[1] - _OCTAVE_FEATURE_COUNT - root_features.shape[1]
        return F.pad(root_features, (_OCTAVE_FEATURE_COUNT, padding))

    @full_precision
    def extract_vectors(
        self,
        scanner: Scanner,
        pyramids: PyramidBatch,
        placements: RootPlacements,
        part_corners: Tensor,
    ) -> Tensor:
        """Return the float16 feature vectors [N, D] of `placements`.

        Args:
            scanner: This model's scanner.
            pyramids: The feature maps.
            placements: N root placements.
            part_corners: [N, P, (x, y)], from `Scanner.place_parts`.
        """
        level, component, corner, _ = placements
        pair_index, is_mirrored = component // 2, component % 2 == 1
        vectors = self.weights.new_zeros(len(level), self.weights.shape[1], dtype=torch.float16)

        def crop_cells(
            maps: Tensor, corners: Tensor, height: int, width: int, mirror_mask: Tensor
        ) -> Tensor:
            cells = pyramids.packed_maps.crop(maps, corners, height, width)
            cells[..., -1] += 1  # the truncation feature is stored minus 1
            cells[mirror_mask] = cells[mirror_mask].flip(-2) @ scanner.mirror_matrix
            return cells.flatten(1).half()

        for pair, (width, height) in enumerate(self.root_sizes.tolist()):
            (rows,) = (pair_index == pair).nonzero(as_tuple=True)
            vectors[rows, self._get_root_columns(width, height)] = crop_cells(
                pyramids.root_map[level[rows]], corner[rows], height, width, is_mirrored[rows]
            )
        bias_index = pyramids.bias_index[level]
        vectors[:, self.octave_columns] = F.one_hot(bias_index, _OCTAVE_FEATURE_COUNT)
        if scanner.parts:
            vectors[:, self.part_columns] = crop_cells(
                pyramids.part_map[level, None], part_corners, PART_SIZE, PART_SIZE, is_mirrored
            )
            displacements = 2 * corner[:, None] + scanner.parts.anchors[component] - part_corners
            displacements[is_mirrored, :, 0] *= -1
            deformation_features = -torch.stack([displacements**2, displacements], 3)
            vectors[:, self.deformation_columns] = deformation_features.flatten(1)
        return vectors


def build_scanner(
    models: Sequence[LatentLinearModel], features: CellFeatures, *, approximate: bool = False
) -> Scanner:
    """Return one scanner for `models` of equal `part_count`, with their components in order."""
    mixtures = {str(label): model.get_mixture() for label, model in enumerate(models)}
    detector = DeformablePartDetector.from_mixtures(mixtures, features)
    return detector.get_scanner(approximate=approximate)
