from itertools import product

import pytest
import torch
from helpers import make_random_boxes

from clod_torch import ops


def contains_point(box, point):
    return box[0] <= point[0] < box[2] and box[1] <= point[1] < box[3]


def extend_box(box, margin):
    x1, y1, x2, y2 = box
    dx, dy = margin * (x2 - x1), margin * (y2 - y1)
    return x1 - dx, y1 - dy, x2 + dx, y2 + dy


@pytest.mark.parametrize("margin", [0, 0.25])
def test_supporting_regions_matches_naive_loop(margin):
    boxes, points = make_random_boxes(25), torch.randint(110, (400, 2)).float()
    scores, labels = torch.randint(5, (25,)).float(), torch.randint(3, (25,))
    actual = ops.supporting_regions(boxes, scores, labels, points, margin).tolist()
    boxes, scores, labels = boxes.tolist(), scores.tolist(), labels.tolist()
    for (region, box), (point_index, point) in product(
        enumerate(boxes), enumerate(points.tolist())
    ):
        containing_indices = [
            index
            for index in range(len(boxes))
            if labels[index] == labels[region] and contains_point(boxes[index], point)
        ]
        if containing_indices:
            expected = region == max(containing_indices, key=lambda index: (scores[index], -index))
        else:
            expected = contains_point(extend_box(box, margin), point)
        assert actual[region][point_index] == expected
