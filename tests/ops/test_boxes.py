from itertools import product

import pytest
import torch
from helpers import make_random_boxes
from torch.testing import assert_close

from clod_torch import ops
from clod_torch.ops.boxes import box_area, box_intersection, clip_boxes


def get_pixel_set(box):
    x1, y1, x2, y2 = box.long().tolist()
    return set(product(range(x1, x2), range(y1, y2)))


def compute_reference_ioa(box, other_box):
    """Return the fraction of `box` that is inside `other_box`."""
    x1, y1, x2, y2 = box
    width = max(min(x2, other_box[2]) - max(x1, other_box[0]), 0)
    height = max(min(y2, other_box[3]) - max(y1, other_box[1]), 0)
    return width * height / ((x2 - x1) * (y2 - y1))


def apply_reference_nms(boxes, scores, group_ids, ioa_threshold):
    kept = []
    for index in sorted(range(len(boxes)), key=lambda index: (group_ids[index], -scores[index])):
        kept_boxes = (boxes[other] for other in kept if group_ids[other] == group_ids[index])
        if all(compute_reference_ioa(boxes[index], box) <= ioa_threshold for box in kept_boxes):
            kept.append(index)
    return kept


def test_area_intersection_and_iou_match_pixel_counts():
    boxes1, boxes2 = make_random_boxes(12, 30), make_random_boxes(9, 30)
    pixel_sets1, pixel_sets2 = ([get_pixel_set(box) for box in boxes] for boxes in (boxes1, boxes2))
    intersections = torch.tensor([[len(a & b) for b in pixel_sets2] for a in pixel_sets1]).float()
    unions = torch.tensor([[len(a | b) for b in pixel_sets2] for a in pixel_sets1])
    assert intersections.any() and not intersections.all()
    assert box_area(boxes1).tolist() == [len(pixels) for pixels in pixel_sets1]
    assert torch.equal(box_intersection(boxes1[:, None], boxes2), intersections)
    assert_close(ops.box_iou(boxes1[:, None], boxes2), intersections / unions)


def test_box_iou_of_empty_boxes_is_zero():
    box = torch.tensor([3.0, 4, 3, 9])
    assert ops.box_iou(box, box) == 0


def test_clip_boxes_matches_naive_loop():
    boxes = make_random_boxes(50) - 20
    expected = [
        [min(max(value, 0), limit) for value, limit in zip(box, (60, 35, 60, 35), strict=True)]
        for box in boxes.tolist()
    ]
    assert clip_boxes(boxes, torch.tensor([60.0, 35, 60, 35])).tolist() == expected


@pytest.mark.parametrize("box_count", [0, 1, 40, 900])
@pytest.mark.parametrize("options", [{}, {"ioa_threshold": 0.75}])
def test_batched_nms_ioa_matches_naive_loop(box_count, options):
    boxes = make_random_boxes(box_count, 300)
    scores, group_ids = torch.randint(50, (box_count,)).float(), torch.randint(2, (box_count,))
    expected = apply_reference_nms(
        boxes.tolist(), scores.tolist(), group_ids.tolist(), options.get("ioa_threshold", 0.5)
    )
    assert ops.batched_nms_ioa(boxes, scores, group_ids, **options).tolist() == expected
