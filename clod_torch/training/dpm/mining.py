"""Finds training examples in feature maps: latent positives and hard negatives."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.detector.placements import RootPlacements, ScoreMaps, concatenate_placements
from clod_torch.detector.pyramids import PackedPyramids, PyramidBatch
from clod_torch.detector.scanning import Scanner
from clod_torch.ops.boxes import box_area, box_intersection, box_iou, clip_boxes
from clod_torch.ops.dpm.parts import MAX_DISPLACEMENT
from clod_torch.ops.dpm.roots import Window
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.segments import argmax_by_group
from clod_torch.training.dpm.examples import GroundTruthObjects

#: A positive's root has at least this IoU with its ground-truth box.
POSITIVE_IOU_THRESHOLD = 0.7
#: A negative's root has less than this IoU with every object of the class.
NEGATIVE_IOU_THRESHOLD = 0.3
#: A positive's root has at most this many times the area of its part inside the image.
_MAX_TRUNCATION_RATIO = 3
#: How far a part can extend beyond its root, in root cells.
_PATCH_MARGIN = MAX_DISPLACEMENT // 2 + 1


def _is_valid_positive(windows: Tensor, boxes: Tensor, image_bounds: Tensor) -> Tensor:
    """Return whether root `windows` are valid positives for `boxes`. All are [..., 4].

    A window is clipped first, so that truncated objects count, unless the box fills the image.
    """
    clipped = clip_boxes(windows, image_bounds)
    image_area = image_bounds[..., 0] * image_bounds[..., 1]
    fills_image = box_area(boxes) >= POSITIVE_IOU_THRESHOLD * image_area
    ious = box_iou(torch.where(fills_image[..., None], windows, clipped), boxes)
    is_visible = _MAX_TRUNCATION_RATIO * box_area(clipped) >= box_area(windows)
    return (ious >= POSITIVE_IOU_THRESHOLD) & is_visible


def _find_patch_extent(
    pyramids: PyramidBatch, level: int, box: Tensor, image_bounds: Tensor, root_sizes: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Return the start and end (x, y), in root cells, of all positives for `box` on `level`."""
    cell_size = float(pyramids.cell_size[level])
    max_width, max_height = root_sizes.amax(0).tolist()
    x1, y1, x2, y2 = (int(edge / cell_size) for edge in box.tolist())
    search_window = Window(
        y1 - max_height, x1 - max_width, y2 - y1 + max_height, x2 - x1 + max_width
    )
    windows = pyramids.compute_grid_boxes(root_sizes.new_tensor([level]), search_window, root_sizes)
    windows = windows[_is_valid_positive(windows, box, image_bounds)]
    if not len(windows):
        return None
    start = (windows[:, :2].amin(0) / cell_size).round().long() - 1 - _PATCH_MARGIN
    end = (windows[:, 2:].amax(0) / cell_size).round().long() - 1 + _PATCH_MARGIN
    return start.clamp(min=0), end


@full_precision
def crop_patches(
    pyramids: PyramidBatch, boxes: Tensor, image_bounds: Tensor, root_sizes: Tensor
) -> PackedPyramids:
    """Crop the cells that any valid positive for one image's `boxes` can read.

    The patches do not depend on the weights, so relabeling never recomputes a pyramid.

    Args:
        pyramids: The pyramid of one image.
        boxes: [N, 4], its ground-truth boxes.
        image_bounds: [4], its (width, height, width, height).
        root_sizes: [K, (width, height)] in cells.

    Returns:
        Float16 patches, in which each box counts as one image.
    """
    packed_maps = pyramids.packed_maps
    root_areas = root_sizes.prod(1) * pyramids.cell_size[:, None] ** 2
    area_ratios = root_areas / box_area(boxes)[:, None, None]
    max_ratio = _MAX_TRUNCATION_RATIO / POSITIVE_IOU_THRESHOLD
    is_feasible = ((area_ratios >= POSITIVE_IOU_THRESHOLD) & (area_ratios <= max_ratio)).any(2)

    cells = [packed_maps.table[:0]]
    map_sizes: list[tuple[int, int]] = []
    level_rows, source_levels = [], []
    for box_index, level in is_feasible.nonzero().tolist():
        extent = _find_patch_extent(pyramids, level, boxes[box_index], image_bounds, root_sizes)
        if extent is None:
            continue
        origin, end = extent
        root_map, bias_index = len(map_sizes), pyramids.host_bias_index[level]
        level_rows.append((root_map, root_map + 1, box_index, bias_index, *origin.tolist()))
        source_levels.append(level)
        for resolution, source_map in enumerate(pyramids.host_maps[level], start=1):
            map_start = origin * resolution
            map_end = (end * resolution).minimum(packed_maps.sizes[source_map].flip(0))
            width, height = (map_end - map_start).clamp(min=1).tolist()
            patch = packed_maps.crop(root_sizes.new_tensor(source_map), map_start, height, width)
            cells.append(patch.flatten(0, 1))
            map_sizes.append((height, width))
    return {
        "cells": torch.cat(cells).half(),
        "sizes": root_sizes.new_tensor(map_sizes).view(-1, 2),
        "levels": root_sizes.new_tensor(level_rows).view(-1, 6),
        "cell_size": pyramids.cell_size[root_sizes.new_tensor(source_levels)],
    }


@full_precision
def find_latent_positives(
    scanner: Scanner,
    pyramids: PyramidBatch,
    boxes: Tensor,
    image_bounds: Tensor,
    pair_index: Tensor | None = None,
) -> RootPlacements:
    """Return the highest-scoring valid positive of each box that has one, in box order.

    Args:
        scanner: One class's filters.
        pyramids: N images, or the patches of N boxes.
        boxes: [N, 4], one ground-truth box for each.
        image_bounds: [N, 4], the (width, height, width, height) of each box's image.
        pair_index: [N], the only mirrored pair that each box may use. Default: any.
    """
    batches = []
    for maps in scanner.iter_score_maps(pyramids):
        box_index = pyramids.image_index[maps.level][:, None, None, None]
        windows = scanner.compute_grid_boxes(pyramids, maps)
        is_valid = _is_valid_positive(windows, boxes[box_index], image_bounds[box_index])
        if pair_index is not None:
            components = torch.arange(scanner.component_count, device=scanner.device)
            is_valid &= components // 2 == pair_index[box_index]
        batches.append(maps.get_placements((is_valid & maps.scores.isfinite()).nonzero()))
    positives = concatenate_placements(batches, scanner.device)
    return positives.select(argmax_by_group(positives.score, pyramids.image_index[positives.level]))


class NegativeSample(NamedTuple):
    """A sample of one image's hard negatives.

    Attributes:
        placements: The sampled placements.
        priorities: Their sampling priorities [N], descending.
        loss: The hinge loss of all the image's positions, sampled or not.
    """

    placements: RootPlacements
    priorities: Tensor
    loss: float


def _mask_objects(scores: Tensor, windows: Tensor, objects: GroundTruthObjects) -> None:
    """Set `scores` [...] to -inf where `windows` [..., 4] overlap one of `objects`."""
    for box, is_crowd in zip(objects.boxes, objects.is_crowd.tolist(), strict=True):
        if is_crowd:  # its members could be anywhere in the box, so IoA replaces IoU
            overlaps = box_intersection(windows, box) / box_area(windows)
        else:
            overlaps = box_iou(windows, box)
        scores.masked_fill_(overlaps >= NEGATIVE_IOU_THRESHOLD, -torch.inf)


@full_precision
def sample_hard_negatives(
    scanner: Scanner,
    pyramids: PyramidBatch,
    score_maps: Iterable[ScoreMaps],
    objects: GroundTruthObjects,
    score_threshold: float,
    max_count: int,
    seed: int,
) -> NegativeSample:
    """Sample one image's positions above `score_threshold` that overlap none of its `objects`.

    This is priority sampling, weighted by each score's excess over the threshold. The top scores
    alone would be near-duplicates, and each round would correct only one kind of false positive.

    Args:
        scanner: One class's filters.
        pyramids: The pyramid of one image.
        score_maps: The class's scores on it. They are modified in place.
        objects: The class's objects, in the pyramid's pixels.
        score_threshold: At most -1.
        max_count: The maximum size of the sample.
        seed: Seeds the sampling.
    """
    generator = torch.Generator().manual_seed(seed)
    loss = torch.zeros((), device=scanner.device)
    batches, priorities = [], [loss.new_empty(0)]

    def draw_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device="cpu").to(loss)

    for maps in score_maps:
        if len(objects.boxes):
            _mask_objects(maps.scores, scanner.compute_grid_boxes(pyramids, maps), objects)
        best_scores = maps.scores.amax(3)
        positions = (best_scores > score_threshold).nonzero()
        if not len(positions):
            continue
        best_scores = best_scores[positions.unbind(1)]
        loss += (best_scores + 1).clamp(min=0).sum()

        all_priorities = (best_scores - score_threshold) / (1 - draw_uniform(len(positions)))
        top_priorities, top_indices = all_priorities.topk(min(max_count, len(positions)))
        positions = positions[top_indices]
        component_scores = maps.scores[positions.unbind(1)]
        tie_breakers = 1e-6 * draw_uniform(*component_scores.shape)
        components = (component_scores + tie_breakers).argmax(1, keepdim=True)
        batches.append(maps.get_placements(torch.cat([positions, components], 1)))
        priorities.append(top_priorities)

    sorted_priorities, order = torch.cat(priorities).sort(descending=True, stable=True)
    placements = concatenate_placements(batches, scanner.device).select(order[:max_count])
    return NegativeSample(placements, sorted_priorities[:max_count], float(loss))


def encode_position_keys(placements: RootPlacements) -> Tensor:
    """Return a key [N] for each root position in one image: 8 bits of level, 13 of y, 13 of x."""
    x, y = (placements.corner + 512).unbind(1)  # corners can be negative
    return placements.level << 26 | y << 13 | x


def add_image_index(keys: Tensor, image_index: int) -> Tensor:
    """Return the `keys` of `encode_position_keys`, made unique across images."""
    return keys | image_index << 34
