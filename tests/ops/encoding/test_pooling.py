from itertools import product

import pytest
import torch
import torch.nn.functional as F
from helpers import make_random_boxes
from torch.testing import assert_close

from clod_torch import ops
from clod_torch.ops.encoding.pooling import LATTICE_SIDE, make_lattice_points


@pytest.mark.parametrize("pooling", ["max", "log"])
@pytest.mark.parametrize("masked", [False, True])
def test_spm_pool_matches_naive_loop(masked, pooling):
    boxes, points = make_random_boxes(6), torch.randint(100, (300, 2)).float()
    boxes[0] = torch.tensor([200, 200, 210, 210])  # an empty region
    codes = ops.Codes(torch.randint(11, (300, 3)), torch.randn(300, 3))
    masks = (torch.rand(6, 300) < 0.1) & (torch.arange(6) > 0)[:, None] if masked else None
    reduce = max if pooling == "max" else sum
    expected = torch.zeros(6, 9, 11)
    for region, point in product(range(len(boxes)), range(len(points))):
        x1, y1, x2, y2 = boxes[region].tolist()
        x, y = points[point].tolist()
        if masks[region, point] if masked else x1 <= x < x2 and y1 <= y < y2:
            for first_cell, rows, columns in ((0, 1, 1), (1, 1, 2), (3, 2, 3)):
                row = min(max(int((y - y1) * rows / (y2 - y1)), 0), rows - 1)
                column = min(max(int((x - x1) * columns / (x2 - x1)), 0), columns - 1)
                cell = expected[region, first_cell + row * columns + column]
                for word, weight in zip(codes.words[point], codes.weights[point], strict=True):
                    cell[word] = reduce([cell[word], max(weight, 0)])
    if pooling == "log":
        expected = expected.log1p()
    actual = ops.spm_pool(codes, points, boxes, 11, masks, pooling=pooling)
    assert_close(actual, F.normalize(expected.flatten(1)))
    assert not actual[0].any()


@pytest.mark.parametrize("masked", [False, True])
def test_map_pool_matches_naive_loop(masked):
    features = torch.randn(5, 7, 3)
    image_extent = torch.tensor([2 * LATTICE_SIDE, LATTICE_SIDE])
    corners = torch.randint(40, (6, 2))
    boxes = torch.cat([corners, corners + 6 * torch.randint(1, 9, (6, 2))], 1)
    boxes = boxes * torch.tensor([2.0, 1, 2, 1])  # every cell edge lies between lattice points
    scores, labels = torch.rand(6), torch.zeros(6).long()
    points = make_lattice_points(image_extent)
    masks = ops.supporting_regions(boxes, scores, labels, points, 0.2) if masked else None
    upsampled = F.interpolate(features.permute(2, 0, 1)[None], LATTICE_SIDE, mode="bilinear")
    point_features = upsampled[0].flatten(1).T
    x, y = points.T
    for region, actual in enumerate(ops.map_pool(features, image_extent, boxes, masks)):
        x1, y1, x2, y2 = boxes[region]
        region_mask = masks[region] if masked else (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
        cell_means = []
        for rows, columns in (1, 1), (1, 2), (2, 3):
            row = ((y - y1) / (y2 - y1) * rows).clamp(0, rows - 1).long()
            column = ((x - x1) / (x2 - x1) * columns).clamp(0, columns - 1).long()
            for cell in range(rows * columns):
                cell_mask = region_mask & (row * columns + column == cell)
                cell_means.append(point_features[cell_mask].mean(0).nan_to_num())
        assert_close(actual, F.normalize(torch.cat(cell_means), dim=0), atol=1e-4, rtol=0)
