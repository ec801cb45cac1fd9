"""Box voting: the windows that NMS discards adjust the boxes and scores that it keeps."""

import torch
from torch import Tensor

from clod_torch.ops.boxes import box_iou
from clod_torch.ops.chunking import get_chunk_numel
from clod_torch.ops.segments import iter_pairs, sum_segments

_VOTER_IOU_THRESHOLD = 0.4
_ORIGINAL_BOX_WEIGHT = 0.3  # the voters' mean has the remaining weight
#: A voter's weight is `exp(score delta / temperature)`.
_BOX_TEMPERATURE = 0.2
_SCORE_TEMPERATURE = 0.025
_MIN_EXPONENT = -60  # avoids denormal numbers, which are slow on a CPU
_ELEMENTS_PER_PAIR = 4  # of a box and a window, in the largest common temporary


def vote_boxes(
    boxes: Tensor, window_index: Tensor, windows: Tensor, scores: Tensor, group_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Move each box toward the weighted mean of its voters, and raise its score.

    A box's voters are the windows of its group whose IoU with it exceeds 0.4. Their scores are
    capped at the box's score, and its new score is their log-sum-exp. A box with no voters is
    unchanged.

    Args:
        boxes: [N, 4], the boxes that NMS kept.
        window_index: [N], the window that gives each box its score and group.
        windows: [M, 4], all boxes before NMS.
        scores: [M].
        group_ids: Integer [M].

    Returns:
        The moved boxes [N, 4], and the non-negative gain [N] in each score.
    """
    sorted_group_ids, window_order = group_ids.sort(stable=True)
    box_scores = scores[window_index]
    max_pairs = get_chunk_numel(boxes.device) // _ELEMENTS_PER_PAIR
    pair_chunks = iter_pairs(group_ids[window_index], sorted_group_ids, max_pairs)
    sums = boxes.new_zeros(6, len(boxes))
    for chunk, pair_counts, box_index, sorted_index in pair_chunks:
        voter_index = window_order[sorted_index]
        voter_boxes = windows.index_select(0, voter_index)
        ious = box_iou(boxes[chunk].index_select(0, box_index), voter_boxes)
        is_voter = ious > _VOTER_IOU_THRESHOLD
        score_deltas = (scores[voter_index] - box_scores[chunk][box_index]).clamp_(max=0)
        box_weights = (score_deltas / _BOX_TEMPERATURE).exp_().mul_(is_voter)
        exponents = (score_deltas / _SCORE_TEMPERATURE).clamp_(min=_MIN_EXPONENT)
        score_weights = exponents.exp_().mul_(is_voter)
        votes = torch.cat([box_weights * voter_boxes.T, box_weights[None], score_weights[None]])
        sums[:, chunk] = sum_segments(votes, pair_counts)

    box_sums, box_weight_sums, score_weight_sums = sums.T.split([4, 1, 1], 1)
    mean_boxes = torch.where(box_weight_sums > 0, box_sums / box_weight_sums, boxes)
    moved_boxes = mean_boxes.lerp(boxes, _ORIGINAL_BOX_WEIGHT).contiguous()
    return moved_boxes, _SCORE_TEMPERATURE * score_weight_sums[:, 0].clamp(min=1).log()
