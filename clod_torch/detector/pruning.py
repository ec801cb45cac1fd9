"""Pruned search: scan a subset of the levels, then score the levels adjacent to the best peaks.

A score varies between adjacent levels in proportion to the norm of the component's weights. Peaks
are therefore compared by normalized margin, `(score - margin) / norm`, and no model needs
calibration.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from clod_torch.detector.placements import RootPlacements, ScoreMaps, concatenate_placements
from clod_torch.detector.pyramids import PyramidBatch
from clod_torch.detector.scanning import Scanner
from clod_torch.ops.segments import rank_in_group

#: With fewer levels per octave, adjacent levels differ too much to approximate each other.
MIN_INTERVAL = 8
#: The stride between scanned levels, by bias index. The finest octave is most of the work.
_LEVEL_STRIDES = 3, 2
#: A peak more than this many weight norms below the SVM's margin is discarded.
_PRUNING_MARGIN = 0.3
#: An image keeps one peak for this many placements, and at least `_MIN_PEAKS`.
_PLACEMENTS_PER_PEAK = 2400
_MIN_PEAKS = 100
#: A class needs this many non-peak placements above the margin to be scanned at every level.
_MIN_DENSE_POSITIONS = 4
_NO_CLASS = -1


def search_pruned(
    scanner: Scanner, pyramids: PyramidBatch, score_threshold: float, max_positions: int
) -> RootPlacements:
    """Return nearly all placements of the exhaustive search that NMS would keep.

    Args:
        scanner: The filters, usually in low precision.
        pyramids: Pyramids with at least `MIN_INTERVAL` levels per octave.
        score_threshold: A placement must score above this.
        max_positions: The maximum number of placements per class and image.
    """
    margin = max(score_threshold, -1.0)
    scanned_levels = _select_scanned_levels(pyramids)
    peak_thresholds = (margin - _PRUNING_MARGIN * scanner.weight_norms).clamp(max=score_threshold)
    peaks, non_peaks = _scan_levels(scanner, pyramids, scanned_levels, peak_thresholds, margin)

    # Where a class is dense, many NMS survivors are not peaks, so it is scanned at every level.
    densest_labels = _find_densest_class(scanner, pyramids, non_peaks)
    dense_placements = _scan_skipped_levels(
        scanner, pyramids, scanned_levels, densest_labels.tolist(), score_threshold, margin
    )

    peak_labels = scanner.labels[peaks.component]
    sparse_peaks = peaks.select(peak_labels != densest_labels[pyramids.image_index[peaks.level]])
    top_peaks = _select_top_peaks(scanner, pyramids, sparse_peaks, margin)
    adjacent_placements = _score_adjacent_levels(scanner, pyramids, top_peaks)

    placements = concatenate_placements(
        [adjacent_placements, peaks, non_peaks, *dense_placements], scanner.device
    )
    placements = placements.select(placements.score > score_threshold)
    return scanner.select_top_k(pyramids, placements, max_positions)


def _select_scanned_levels(pyramids: PyramidBatch) -> list[int]:
    """Return each image's levels at `_LEVEL_STRIDES`, starting from its second."""
    scanned_levels = []
    next_level, previous_image = 0, None
    for level, image_index in enumerate(pyramids.host_image_index):
        if image_index != previous_image:
            next_level, previous_image = level + 1, image_index
        if level == next_level:
            scanned_levels.append(level)
            next_level += _LEVEL_STRIDES[pyramids.host_bias_index[level]]
    return scanned_levels


def _is_peak(maps: ScoreMaps, indices: Tensor) -> Tensor:
    """Return whether each score at `indices` [N, 4] is the maximum of its 3 x 3 neighborhood."""
    scores = maps.scores.contiguous()
    _, height, width, component_count = scores.shape
    batch_index, y, x, component = indices[..., None].unbind(1)
    steps = torch.arange(-1, 2, device=indices.device)
    y = (y + steps).clamp(0, height - 1)
    x = (x + steps).clamp(0, width - 1)
    row_offsets = ((batch_index * height + y) * width * component_count + component)[..., None]
    neighborhoods = scores.take(row_offsets + x[:, None] * component_count).flatten(1)
    return neighborhoods.amax(1) == neighborhoods[:, 4]


def _scan_levels(
    scanner: Scanner, pyramids: PyramidBatch, levels: list[int], thresholds: Tensor, margin: float
) -> tuple[RootPlacements, RootPlacements]:
    """Return the peaks above `thresholds` [components], and the non-peaks above `margin`."""
    peaks, non_peaks = [], []
    for maps in scanner.iter_score_maps(pyramids, levels):
        indices = (maps.scores > thresholds).nonzero()
        placements = maps.get_placements(indices)
        is_peak = _is_peak(maps, indices)
        peaks.append(placements.select(is_peak))
        non_peaks.append(placements.select(~is_peak & (placements.score > margin)))
    device = scanner.device
    return concatenate_placements(peaks, device), concatenate_placements(non_peaks, device)


def _find_densest_class(
    scanner: Scanner, pyramids: PyramidBatch, non_peaks: RootPlacements
) -> Tensor:
    """Return each image's label with the most `non_peaks`, or `_NO_CLASS` if it has too few."""
    group_ids = scanner.compute_group_ids(pyramids, non_peaks)
    counts = group_ids.bincount(minlength=pyramids.image_count * scanner.component_count)
    max_counts, labels = counts.view(-1, scanner.component_count).max(1)
    return labels.where(max_counts >= _MIN_DENSE_POSITIONS, _NO_CLASS)


def _scan_skipped_levels(
    scanner: Scanner,
    pyramids: PyramidBatch,
    scanned_levels: list[int],
    image_labels: list[int],
    score_threshold: float,
    margin: float,
) -> list[RootPlacements]:
    """Scan the levels not in `scanned_levels` for each image's class in `image_labels`."""
    skipped_levels = sorted(set(range(pyramids.level_count)) - set(scanned_levels))
    level_labels = [image_labels[image_index] for image_index in pyramids.host_image_index]
    results = []
    for label in set(image_labels) - {_NO_CLASS}:
        class_scanner, first_component = scanner.select_class(label)
        levels = [level for level in skipped_levels if level_labels[level] == label]
        threshold = scanner.weight_norms.new_tensor(score_threshold)
        for placements in _scan_levels(class_scanner, pyramids, levels, threshold, margin):
            results.append(placements._replace(component=placements.component + first_component))
    return results


def _select_top_peaks(
    scanner: Scanner, pyramids: PyramidBatch, peaks: RootPlacements, margin: float
) -> RootPlacements:
    """Return each image's best peaks by normalized margin, in proportion to its area."""
    level_areas = pyramids.packed_maps.sizes[pyramids.root_map].prod(1)
    position_counts = level_areas.new_zeros(pyramids.image_count)
    position_counts.index_add_(0, pyramids.image_index, level_areas)
    placement_counts = position_counts * scanner.component_count
    quotas = (placement_counts // _PLACEMENTS_PER_PEAK).clamp(min=_MIN_PEAKS)
    normalized_margins = (peaks.score - margin) / scanner.weight_norms[peaks.component]
    image_index = pyramids.image_index[peaks.level]
    return peaks.select(rank_in_group(normalized_margins, image_index) < quotas[image_index])


def _score_adjacent_levels(
    scanner: Scanner, pyramids: PyramidBatch, peaks: RootPlacements
) -> RootPlacements:
    """Score the 2 x 2 positions nearest to each peak's center on the two adjacent levels."""
    adjacent_levels = peaks.level[:, None] + peaks.level.new_tensor([-1, 1])
    # The padding serves as the image index of both level -1 and level L.
    image_index = F.pad(pyramids.image_index, (0, 1), value=-1)
    is_same_image = image_index[adjacent_levels] == image_index[peaks.level, None]
    peak_index, direction = is_same_image.nonzero(as_tuple=True)
    peaks = peaks.select(peak_index)
    level = adjacent_levels[peak_index, direction]

    center_offsets = scanner.root_sizes[peaks.component] / 2 + 1
    scale_factors = pyramids.cell_size[peaks.level] / pyramids.cell_size[level]
    centers = (peaks.corner + center_offsets) * scale_factors[:, None]
    corner = (centers - center_offsets).floor().long()
    return scanner.score_neighborhood(pyramids, peaks._replace(level=level, corner=corner), side=2)
