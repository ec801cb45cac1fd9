"""Supporting regions, and the other inputs of region scoring: a batch's boxes and codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.segments import get_offsets, get_segment_ids, upload
from clod_torch.ops.validation import check_tensors


class Regions(NamedTuple):
    """Boxes to score, in ascending order of image.

    Attributes:
        boxes: Float32 [R, 4].
        image_index: [R].
        labels: [R, L], the classes for which each region is scored.
    """

    boxes: Tensor
    image_index: Tensor
    labels: Tensor


class WordIndex(NamedTuple):
    """The entries of `CodeTable.words.flatten()`, grouped by image and then by word.

    Word w of image i has the entries `order[starts[k] : starts[k + 1]]`, k = i * word_count + w.
    """

    order: Tensor
    starts: Tensor


@dataclass(frozen=True)
class CodeTable:
    """The encoded descriptors of a batch of images.

    Attributes:
        words: [M] or [M, k], each descriptor's nearest words.
        values: Its LLC weights [M, k], or its quantized residuals [M, D].
        points: Float32 [M, (x, y)], its center.
        counts: The number of rows of each image.
        word_count: The size of the codebook.
    """

    words: Tensor
    values: Tensor
    points: Tensor
    counts: Sequence[int]
    word_count: int

    @cached_property
    def starts(self) -> Tensor:
        """The first row of each image, [B]."""
        return upload(get_offsets(self.counts)[0], self.points.device)

    @cached_property
    def word_index(self) -> WordIndex:
        """The inverted index from (image, word) to entries of `words`."""
        device = self.words.device
        entries_per_row = self.words.shape[1:].numel()
        image_index = get_segment_ids([count * entries_per_row for count in self.counts], device)
        keys = torch.add(self.words.flatten(), image_index, alpha=self.word_count).int()
        sorted_keys, order = keys.sort(stable=True)
        key_count = len(self.counts) * self.word_count
        all_keys = torch.arange(key_count + 1, dtype=torch.int32, device=device)
        return WordIndex(order, torch.searchsorted(sorted_keys, all_keys))

    def pad_points(self) -> Tensor:
        """Return `points` as [B, max(counts), 2]. Rows past an image's count are arbitrary."""
        row_offsets = torch.arange(int(np.max(self.counts)), device=self.points.device)
        return self.points[(self.starts[:, None] + row_offsets).clamp_(max=len(self.points) - 1)]


def compute_containment(boxes: Tensor, points: Tensor) -> Tensor:
    """Return [R, M]: whether each half-open box [R, 4] contains `points` [M, 2] or [R, M, 2]."""
    x, y = points.movedim(-1, 0).contiguous()
    x1, y1, x2, y2 = boxes.to(x.dtype).T[..., None]
    return (x >= x1).logical_and_(x < x2).logical_and_(y >= y1).logical_and_(y < y2)


@full_precision
def compute_support_masks(
    regions: Regions, scores: Tensor, points: Tensor, margin: float
) -> Tensor:
    """Return `supporting_regions` of a batch, as masks [R, M] over each image's points.

    Args:
        regions: The candidates, with one label each.
        scores: [R], the detector's scores.
        points: [B, M, (x, y)].
        margin: The fraction of a box's width and height by which it is extended on each side.
    """
    boxes, image_index, labels = regions
    region_count, point_count = len(boxes), points.shape[1]
    ranks = scores.argsort(descending=True, stable=True).argsort()
    priorities = region_count - ranks[:, None].float()  # 0 is reserved for uncovered points
    group_ids = torch.add(image_index, labels[:, 0], alpha=len(points))
    # Each (image, class) group is reduced into one row below `region_count`, with no host sync.
    group_rows = torch.searchsorted(group_ids.sort().values, group_ids)
    point_rows = image_index[:1] if len(points) == 1 else image_index  # one row broadcasts
    masks = torch.empty(region_count, point_count, dtype=torch.bool, device=boxes.device)
    for chunk in iter_chunks(point_count, 4 * region_count, boxes.device):
        chunk_points = points[point_rows, chunk]
        point_priorities = compute_containment(boxes, chunk_points) * priorities
        group_maxima = torch.zeros_like(point_priorities)
        group_maxima.scatter_reduce_(
            0, group_rows[:, None].expand_as(point_priorities), point_priorities, "amax"
        )
        max_priorities = group_maxima[group_rows]
        masks[:, chunk] = max_priorities == priorities
        if margin:
            extended_boxes = boxes + margin * (boxes - boxes.roll(2, 1))
            is_uncovered = max_priorities == 0
            masks[:, chunk] |= compute_containment(extended_boxes, chunk_points) & is_uncovered
    return masks


@check_tensors(boxes="[R, 4]", scores="[R]", labels="integer [R]", points="[M, 2]")
@full_precision
def supporting_regions(
    boxes: Tensor, scores: Tensor, labels: Tensor, points: Tensor, margin: float = 0.0
) -> Tensor:
    """Compute the supporting region of each candidate in one image.

    A candidate's supporting region is its box minus every higher-scoring box of the same class.

    Args:
        boxes: [R, 4], the candidates.
        scores: [R], the detector's scores. Of two equal scores, the earlier ranks higher.
        labels: Integer tensor [R], the classes.
        points: Float [M, (x, y)], where to evaluate the regions.
        margin: Extends each box by this fraction of its width and height on each side. The
            extension adds only the points that are in no box of the candidate's class.

    Returns:
        Bool [R, M], whether each point is in each candidate's supporting region.
    """
    regions = Regions(boxes, torch.zeros_like(labels), labels[:, None])
    return compute_support_masks(regions, scores, points[None], margin)
