"""Refinement: the classifier adjusts each high-probability box by scoring proposals around it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from clod_torch.ops.boxes import clip_boxes
from clod_torch.ops.encoding.regions import Regions
from clod_torch.ops.segments import upload
from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates

#: Returns the classifier's scores [R, 1] of whole boxes.
BoxScorer = Callable[[Regions], Tensor]
#: `refine_boxes` with all but its last argument bound.
BoxRefiner = Callable[[Regions], tuple[Tensor, Tensor]]

_REFINEMENT_SCORE_THRESHOLD = 0.05
_SIDE_STEP = 0.2  # the offset of one side, as a fraction of the box's width or height
_SIZE_STEP = 0.12  # the same, where all four sides move
_TEMPERATURE = 0.1  # of the softmax over the proposals' scores
_BOX_UPDATE_RATE = 0.7  # the interpolation weight of the proposals' weighted mean


@cache
def _get_proposal_steps(device: torch.device) -> Tensor:
    """Return offsets [11, 4]: zero, each side in each direction, then all sides out and in."""
    sides = _SIDE_STEP * np.eye(4)
    outward = _SIZE_STEP * np.array([[-1, -1, 1, 1]])
    steps = np.concatenate([np.zeros((1, 4)), sides, -sides, outward, -outward], dtype=np.float32)
    return upload(steps, device)


def _mirror_boxes(boxes: Tensor, image_widths: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([image_widths - x2, y1, image_widths - x1, y2], -1)


def refine_boxes(
    score_boxes: BoxScorer, image_bounds: Tensor, mirror: bool, regions: Regions
) -> tuple[Tensor, Tensor]:
    """Move each box toward the softmax-weighted mean of the proposals around it.

    Args:
        score_boxes: Scores boxes in the images or, with `mirror`, in their mirror images.
        image_bounds: `ImageBatch.bounds`.
        mirror: Whether `score_boxes` expects mirrored coordinates.
        regions: The boxes to refine, with one label each.

    Returns:
        The refined boxes [R, 4], and the scores [R] of the original ones.
    """
    boxes, image_index, labels = regions
    bounds = image_bounds[image_index]
    steps = _get_proposal_steps(boxes.device)
    extents = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    proposals = clip_boxes(boxes[:, None] + steps * extents[:, None], bounds[:, None])
    proposal_regions = Regions(
        (_mirror_boxes(proposals, bounds[:, :1]) if mirror else proposals).flatten(0, 1),
        image_index.repeat_interleave(len(steps), 0),
        labels.repeat_interleave(len(steps), 0),
    )
    scores = score_boxes(proposal_regions).view(-1, len(steps))
    weights = (scores / _TEMPERATURE).softmax(1)
    mean_boxes = (weights[..., None] * proposals).sum(1)
    return clip_boxes(boxes.lerp(mean_boxes, _BOX_UPDATE_RATE), bounds), scores[:, 0]


def refine_candidates(
    rescorer: Rescorer, candidates: ScoredCandidates, image_count: int, refine: BoxRefiner
) -> ScoredCandidates:
    """Refine the high-probability candidates of the classes that are rescored and refinable.

    Args:
        rescorer: A fitted rescorer, which gives the probabilities.
        candidates: The candidates of a batch.
        image_count: The number of images in the batch.
        refine: Called once, or not at all if no candidate's probability exceeds the threshold.

    Returns:
        The same rows. A refined one has its new box, and the mean of its region score and its
        original whole box's score.
    """
    probabilities = rescorer.compute_probabilities(candidates, image_count)
    is_refinable = (rescorer.rescored & rescorer.refinable)[candidates.labels]
    mask = is_refinable & (probabilities > _REFINEMENT_SCORE_THRESHOLD)
    (rows,) = mask.nonzero(as_tuple=True)
    if not len(rows):
        return candidates
    boxes, region_scores = candidates.boxes, candidates.region_scores
    regions = Regions(
        boxes[rows].float(), candidates.image_index[rows], candidates.labels[rows, None]
    )
    refined_boxes, box_scores = refine(regions)
    return replace(
        candidates,
        boxes=boxes.index_copy(0, rows, refined_boxes.to(boxes.dtype)),
        region_scores=region_scores.index_copy(0, rows, (region_scores[rows] + box_scores) / 2),
    )
