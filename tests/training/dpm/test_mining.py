"""Latent positives and hard negatives."""

import pytest
import torch
from torch.testing import assert_close

from clod_torch.detector.pyramids import PyramidBatch
from clod_torch.ops.boxes import box_iou, clip_boxes
from clod_torch.structures import ImageSize
from clod_torch.training.dpm import mining
from clod_torch.training.dpm.examples import GroundTruthObjects
from clod_torch.training.dpm.linear_model import build_scanner


def test_patches_give_same_positives_as_whole_pyramid(make_random_model, make_random_pyramid):
    model, features = make_random_model()
    scanner, pyramids = build_scanner([model], features), make_random_pyramid(features, 5)
    boxes = torch.tensor([[50, 40, 95, 75], [0, 0, 40, 70], [90, 60, 150, 120], [3, 3, 9, 9.0]])
    bounds = boxes.new_tensor(ImageSize(120, 150).bounds).expand(4, 4)
    packed_patches = mining.crop_patches(pyramids, boxes, bounds[0], model.root_sizes)
    patches = PyramidBatch([packed_patches], boxes.device, [4])

    actual = mining.find_latent_positives(scanner, patches, boxes, bounds)
    assert patches.image_index[actual.level].tolist() == [0, 1, 2]  # the last box is too small
    for index, window in enumerate(scanner.compute_root_boxes(patches, actual)):
        expected = mining.find_latent_positives(scanner, pyramids, boxes[index, None], bounds)
        assert_close(window, scanner.compute_root_boxes(pyramids, expected)[0])
        assert actual.score[index] == pytest.approx(float(expected.score), abs=1e-3)
        assert box_iou(clip_boxes(window, bounds[0]), boxes[index]) >= 0.7


def test_hard_negatives_favor_high_scores_and_avoid_objects(make_random_model, make_random_pyramid):
    model, features = make_random_model()
    scanner, pyramids = build_scanner([model], features), make_random_pyramid(features)
    expected = scanner.search_exhaustive(pyramids, -1, 10**6).score

    def sample_negatives(boxes, max_count):
        objects = GroundTruthObjects(boxes, torch.zeros(len(boxes), dtype=torch.bool))
        score_maps = scanner.iter_score_maps(pyramids)
        return mining.sample_hard_negatives(
            scanner, pyramids, score_maps, objects, score_threshold=-1, max_count=max_count, seed=0
        )

    no_boxes = torch.zeros(0, 4)
    all_negatives, _, loss = sample_negatives(no_boxes, 10**6)
    assert_close(all_negatives.score.sort().values, expected.sort().values)
    assert loss == pytest.approx(float((expected + 1).sum()), rel=1e-4)

    subset = sample_negatives(no_boxes, 200).placements
    assert expected.mean() < subset.score.mean() < expected.topk(200).values.mean()

    box = scanner.compute_root_boxes(pyramids, subset)[0]
    background = sample_negatives(box[None], 50).placements
    assert len(background.score) == 50
    assert box_iou(scanner.compute_root_boxes(pyramids, background), box).max() < 0.3
