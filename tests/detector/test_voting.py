"""Box voting, against a naive loop."""

import math

import pytest
import torch
from helpers import load_samples, make_random_boxes
from torch.testing import assert_close

from clod_torch import CLOD, DeformablePartDetector, ops, read_image
from clod_torch.detector import voting


def vote_naively(box, window_index, windows, scores, group_ids):
    box_sum, box_weight_sum, score_weight_sum = torch.zeros(4), 0, 0
    for window, score, group_id in zip(windows, scores, group_ids, strict=True):
        if group_id == group_ids[window_index] and ops.box_iou(box, window) > 0.4:
            score_delta = min(float(score - scores[window_index]), 0)
            box_sum += math.exp(score_delta / 0.2) * window
            box_weight_sum += math.exp(score_delta / 0.2)
            score_weight_sum += math.exp(score_delta / 0.025)
    mean_box = box_sum / box_weight_sum if box_weight_sum else box
    return 0.3 * box + 0.7 * mean_box, 0.025 * math.log(max(score_weight_sum, 1))


@pytest.mark.parametrize("chunk_numel", [40, 10**6])
@pytest.mark.parametrize("seed", range(3))
def test_vote_boxes_matches_naive_loop(seed, chunk_numel, monkeypatch):
    monkeypatch.setattr(voting, "get_chunk_numel", lambda _: chunk_numel)
    torch.manual_seed(seed)
    windows = (make_random_boxes(4)[:, None] + 3 * torch.rand(4, 20, 4)).flatten(0, 1)
    scores = torch.rand(80) / 5
    group_ids = torch.randint(3, (80,)) * 7
    window_index = torch.randperm(80)[:12]
    boxes = windows[window_index] + torch.rand(12, 4)
    boxes[0] += 1000  # this box has no voters

    actual_boxes, gains = voting.vote_boxes(boxes, window_index, windows, scores, group_ids)
    expected = [
        vote_naively(box, index, windows, scores, group_ids)
        for box, index in zip(boxes, window_index, strict=True)
    ]
    assert_close(actual_boxes, torch.stack([box for box, _ in expected]))
    assert_close(gains, torch.tensor([gain for _, gain in expected]))
    assert gains[0] == 0
    assert gains.max() > 0.01


def test_vote_boxes_accepts_empty_input():
    no_boxes, no_indices = torch.zeros(0, 4), torch.zeros(0, dtype=torch.long)
    boxes, gains = voting.vote_boxes(no_boxes, no_indices, no_boxes, torch.zeros(0), no_indices)
    assert boxes.shape == (0, 4)
    assert gains.shape == (0,)


def test_trained_detector_votes_by_default_and_raises_top_score(run_directory, dataset_root):
    image = read_image(load_samples(dataset_root)[0].path)
    (voted,) = CLOD.load(run_directory).detector([image])
    (unvoted,) = DeformablePartDetector.load(run_directory, voting=False)([image])
    assert 0 < voted["scores"][0] - unvoted["scores"][0] < 0.2
    assert 0.5 < ops.box_iou(voted["boxes"][0], unvoted["boxes"][0]) < 1
