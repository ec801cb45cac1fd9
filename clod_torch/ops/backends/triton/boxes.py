"""Greedy NMS by intersection over the lower-scoring box's area."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from clod_torch.ops.backends.triton.launch import divide_up, get_options, launch


@triton.jit
def load_boxes(boxes: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return x1, y1, x2 and y2 of the rows `index` of `boxes` [N, 4]."""
    box = boxes + 4 * index.to(tl.int64)
    return tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)


@triton.jit(do_not_specialize=["box_count"])
def nms_kernel(
    boxes: tl.tensor,
    group_ends: tl.tensor,
    keep: tl.tensor,
    box_count: tl.int32,
    ioa_threshold: tl.float32,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Clear `keep` for suppressed boxes, in every group that starts in this block of rows."""
    block_start = tl.program_id(0) * BLOCK
    current = tl.load(group_ends + block_start - 1, block_start > 0, 0)
    last_end = tl.load(group_ends + tl.minimum(block_start + BLOCK, box_count) - 1)
    while current < last_end:
        x1, y1, x2, y2 = load_boxes(boxes, current)
        end = tl.load(group_ends + current)
        next_kept = end
        for start in range(current + 1, end, BLOCK_N):
            index = start + tl.arange(0, BLOCK_N)
            is_kept = tl.load(keep + index, index < end, 0) != 0
            left, top, right, bottom = load_boxes(boxes, tl.minimum(index, end - 1))
            width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
            height = tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
            suppressed = width * height > ioa_threshold * ((right - left) * (bottom - top))
            tl.store(keep + index, tl.zeros([BLOCK_N], tl.int8), is_kept & suppressed)
            next_kept = tl.minimum(next_kept, tl.min(tl.where(is_kept & ~suppressed, index, end)))
        tl.debug_barrier()  # other threads read these flags in the next iteration
        current = next_kept


def compute_nms_mask(boxes: Tensor, group_ids: Tensor, ioa_threshold: float) -> Tensor:
    """Replace `batched_nms_ioa` for float32 boxes [N, 4] in `argsort_by_group` order."""
    group_ends = torch.searchsorted(group_ids, group_ids, right=True, out_int32=True)
    keep = torch.ones_like(group_ids, dtype=torch.int8)
    grid = (divide_up(len(boxes), get_options(nms_kernel)["BLOCK"]),)
    launch(nms_kernel, grid, boxes.contiguous(), group_ends, keep, len(boxes), float(ioa_threshold))
    return keep.view(torch.bool)
