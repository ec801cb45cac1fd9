"""Dense DPM scores, part placement and NMS, against plain torch."""

import pytest
import torch
from helpers import make_random_boxes, make_random_detector

from clod_torch import ops
from clod_torch.detector.pyramids import PyramidBatch
from clod_torch.detector.scanning import RootPlacements

MAP_SIZES = torch.tensor([[5, 7], [12, 16], [1, 2], [3, 5], [2, 15], [7, 33]])


def make_levels(cells):
    """Return three levels of two images, on maps of `MAP_SIZES`."""
    levels = torch.tensor([[0, 1, 0, 0, 0, 0], [2, 3, 0, 1, 0, 0], [4, 5, 1, 0, 0, 0]])
    record = {"cells": cells, "sizes": MAP_SIZES, "levels": levels, "cell_size": torch.ones(3)}
    return PyramidBatch([record], cells.device, [2])


def make_cells(channels):
    return torch.rand(int(MAP_SIZES.prod(1).sum()), channels) / 3


@pytest.mark.parametrize(
    "channels, class_count, component_count, part_count",
    [(32, 1, 1, 0), (48, 2, 1, 3), (2, 3, 3, 8), (91, 1, 2, 1)],
)
def test_dense_scores(compare_backends, channels, class_count, component_count, part_count):
    def score_every_position(detector, cells):
        scanner = detector.get_scanner()
        level, component, corner, score = scanner.search_exhaustive(make_levels(cells), -1e9, 10**6)
        keys = torch.cat([torch.stack([level, scanner.labels[component]], 1), corner], 1)
        sorted_keys, rank = keys.unique(dim=0, return_inverse=True)
        return sorted_keys, score[rank.argsort()]

    detector = make_random_detector(channels, class_count, component_count, part_count)
    compare_backends(score_every_position, detector, make_cells(channels), atol=4e-3)


@pytest.mark.parametrize("threshold, max_positions", [(-1e9, 4), (1e9, 4)])
def test_dense_scores_keep_the_best_positions(compare_backends, threshold, max_positions):
    def search(detector, cells):
        levels, scanner = make_levels(cells), detector.get_scanner()
        placements = scanner.search_exhaustive(levels, threshold, max_positions)
        return scanner.rescore_exact(levels, placements)[0].score.sort().values

    scores = compare_backends(search, make_random_detector(8, 2, 2, 2), make_cells(8), atol=4e-3)
    assert len(scores) == (16 if threshold < 0 else 0)


def test_parts_of_another_size_use_plain_torch(compare_backends):
    def search(detector, cells):
        return (
            detector.get_scanner()
            .search_exhaustive(make_levels(cells), -1e9, 5)
            .score.sort()
            .values
        )

    detector = make_random_detector(8, 1, 1, 2, part_size=(7, 4))
    compare_backends(search, detector, make_cells(8), atol=1e-4, launches_kernels=False)


@pytest.mark.parametrize("channels, part_size", [(32, (6, 6)), (5, (6, 6)), (8, (3, 7))])
def test_part_placement_and_root_scores(compare_backends, channels, part_size):
    def place(detector, cells, *placements):
        return detector.get_scanner().rescore_exact(make_levels(cells), RootPlacements(*placements))

    detector = make_random_detector(channels, 2, 1, 2, part_size=part_size)
    corners = torch.randint(-3, 3, (6, 2))
    placements = torch.arange(6) % 3, torch.arange(6) % 4, corners, torch.zeros(6)
    compare_backends(place, detector, make_cells(channels), *placements, atol=1e-5)


@pytest.mark.parametrize("threshold", [0, 0.5])
@pytest.mark.parametrize("count, group_count", [(1, 1), (33, 1), (150, 4), (100, 90), (2300, 1)])
def test_nms(compare_backends, count, group_count, threshold):
    boxes, scores = make_random_boxes(count, 40), torch.randint(50, (count,)).float()
    groups = 1000 * torch.randint(group_count, (count,)) - 5
    compare_backends(lambda *inputs: ops.batched_nms_ioa(*inputs, threshold), boxes, scores, groups)


@pytest.mark.parametrize("count, dtype", [(0, torch.float32), (20, torch.float64)])
def test_nms_without_a_launch(compare_backends, count, dtype):
    inputs = make_random_boxes(count).to(dtype), torch.rand(count), torch.zeros(count).long()
    compare_backends(ops.batched_nms_ioa, *inputs, launches_kernels=False)
