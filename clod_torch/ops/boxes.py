"""Box geometry. Boxes are `x1, y1, x2, y2`, 0-based and half-open."""

import torch
from torch import Tensor

from clod_torch.ops.chunking import iter_chunks
from clod_torch.ops.dispatch import get_kernels
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.segments import argsort_by_group
from clod_torch.ops.validation import check_tensors

# Boxes whose pairwise IoA is computed at once in NMS.
_CPU_BLOCK_SIZE = 256
_GPU_BLOCK_SIZE = 8192


def box_area(boxes: Tensor) -> Tensor:
    """Return the areas [...] of `boxes` [..., 4]."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def box_intersection(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the intersection areas [...] of two tensors of boxes [..., 4], which broadcast."""
    width = boxes1[..., 2].minimum(boxes2[..., 2]) - boxes1[..., 0].maximum(boxes2[..., 0])
    height = boxes1[..., 3].minimum(boxes2[..., 3]) - boxes1[..., 1].maximum(boxes2[..., 1])
    return width.clamp_(min=0) * height.clamp_(min=0)


@check_tensors(boxes1="[..., 4]", boxes2="[..., 4]")
def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the elementwise intersection over union (IoU) of two tensors of boxes.

    Unlike `torchvision.ops.box_iou`, this broadcasts: `box_iou(boxes1[:, None], boxes2)` is the
    pairwise matrix.

    Args:
        boxes1: Tensor [..., 4].
        boxes2: Tensor [..., 4], which broadcasts against `boxes1`.

    Returns:
        Tensor [...] in 0..1. The IoU of two empty boxes is 0.
    """
    intersection = box_intersection(boxes1, boxes2)
    union = box_area(boxes1) + box_area(boxes2) - intersection
    return intersection / union.clamp(min=1e-12)


def clip_boxes(boxes: Tensor, bounds: Tensor) -> Tensor:
    """Clip `boxes` [..., 4] to images with `bounds` [..., (width, height, width, height)]."""
    return boxes.clamp(min=0).minimum(bounds)


def _resolve_suppression(suppresses: Tensor) -> Tensor:
    """Return the keep mask [N] of greedy NMS.

    Args:
        suppresses: Bool [N, N], whether box i suppresses box j if i is kept. Boxes are sorted by
            descending score. The lower triangle and the diagonal are overwritten.
    """
    suppresses = suppresses.triu_(1).float()
    keep = suppresses.new_ones(len(suppresses))
    # Iteration i is correct for the first i boxes, and any fixed point is the greedy result.
    while not torch.equal(keep, updated_keep := (keep @ suppresses == 0).float()):
        keep = updated_keep
    return keep.bool()


@check_tensors(boxes="[N, 4]", scores="[N]", group_ids="integer [N]")
@full_precision
def batched_nms_ioa(
    boxes: Tensor, scores: Tensor, group_ids: Tensor, ioa_threshold: float = 0.5
) -> Tensor:
    """Apply greedy non-maximum suppression (NMS) by intersection over area, within each group.

    The intersection over area (IoA) divides by the area of the lower-scoring box, as voc-release5
    does. `torchvision.ops.batched_nms` divides by the union, and gives different results.

    Args:
        boxes: Tensor [N, 4].
        scores: Tensor [N]. Of two equal scores, the earlier ranks higher.
        group_ids: Integer tensor [N]. Boxes of different groups do not suppress each other.
        ioa_threshold: A box is suppressed if its IoA with a kept box is strictly greater.

    Returns:
        The indices of the kept boxes, int64 [K], by ascending group and then descending score.
    """
    pending = argsort_by_group(scores, group_ids)
    if (kernels := get_kernels(boxes.device)) and boxes.dtype == torch.float32:
        return pending[kernels.compute_nms_mask(boxes[pending], group_ids[pending], ioa_threshold)]

    def compute_suppression(higher: Tensor, lower: Tensor) -> Tensor:
        intersection = box_intersection(boxes[higher, None], boxes[lower])
        exceeds_threshold = intersection > ioa_threshold * box_area(boxes[lower])
        return exceeds_threshold & (group_ids[higher, None] == group_ids[lower])

    def drop_suppressed(kept: Tensor, remaining: Tensor) -> Tensor:
        # Both are sorted by group, so only the last group of `kept` continues in `remaining`.
        last_group_id = group_ids[kept[-1]]
        kept = kept[group_ids[kept] == last_group_id]
        same_group_count = int((group_ids[remaining] == last_group_id).sum())
        unsuppressed = []
        for chunk in iter_chunks(same_group_count, len(kept), boxes.device):
            is_suppressed = compute_suppression(kept, remaining[chunk]).any(0)
            unsuppressed.append(remaining[chunk][~is_suppressed])
        return torch.cat([*unsuppressed, remaining[same_group_count:]])

    block_size = _CPU_BLOCK_SIZE if boxes.device.type == "cpu" else _GPU_BLOCK_SIZE
    kept_blocks = [pending[:0]]
    while len(pending):
        block = pending[:block_size]
        kept_blocks.append(block[_resolve_suppression(compute_suppression(block, block))])
        pending = drop_suppressed(kept_blocks[-1], pending[block_size:])
    return torch.cat(kept_blocks)
