import json
import math

import pytest
import torch
from helpers import load_samples, make_random_boxes, make_random_image, run_cli
from torch.testing import assert_close

from clod_torch import CLOD, VOCAveragePrecision, ops, read_image
from clod_torch.ops.encoding.regions import Regions
from clod_torch.rescoring.refinement import refine_boxes
from clod_torch.structures import ImageSize

BOUNDS = ImageSize(130, 120).bounds
OBJECT_BOXES = torch.tensor([[20.0, 30, 70, 90], [60, 10, 110, 50]])  # one for each class
MIRRORED_OBJECT_BOXES = torch.tensor([[50.0, 30, 100, 90], [10, 10, 60, 50]])


def refine_in_one_image(boxes, labels, mirror=False):
    """Refine with an oracle classifier, whose score is the IoU with the class's object."""
    object_boxes = MIRRORED_OBJECT_BOXES if mirror else OBJECT_BOXES

    def score_boxes(regions):
        return ops.box_iou(regions.boxes, object_boxes[regions.labels[:, 0]])[:, None]

    regions = Regions(boxes, torch.zeros_like(labels), labels[:, None])
    return refine_boxes(score_boxes, torch.tensor([BOUNDS]).float(), mirror, regions)


def refine_box_reference(box, label):
    extents = torch.tensor([box[2] - box[0], box[3] - box[1]] * 2)
    steps = [[0] * 4]
    for side in range(4):
        steps += [[step * (index == side) for index in range(4)] for step in (0.2, -0.2)]
    steps += [[-step, -step, step, step] for step in (0.12, -0.12)]
    weighted_sum, total_weight = 0, 0
    for step in steps:
        proposal = (box + torch.tensor(step) * extents).clamp(min=0).minimum(torch.tensor(BOUNDS))
        weight = math.exp(ops.box_iou(proposal, OBJECT_BOXES[label]).item() / 0.1)
        weighted_sum += weight * proposal
        total_weight += weight
    return 0.3 * box + 0.7 * weighted_sum / total_weight


@pytest.mark.parametrize("mirror", [False, True])
def test_refine_boxes_matches_a_naive_loop(mirror):
    boxes = make_random_boxes(30).minimum(torch.tensor(BOUNDS))
    labels = torch.arange(30) % 2
    expected_boxes = [refine_box_reference(*pair) for pair in zip(boxes, labels, strict=True)]
    actual_boxes, actual_scores = refine_in_one_image(boxes, labels, mirror)
    assert_close(actual_boxes, torch.stack(expected_boxes))
    assert_close(actual_scores, ops.box_iou(boxes, OBJECT_BOXES[labels]))


def test_refine_boxes_raises_iou_and_stays_in_the_image():
    labels = torch.arange(200) % 2
    object_boxes = OBJECT_BOXES[labels]
    boxes = object_boxes + 30 * torch.rand(200, 4) - 15
    refined, _ = refine_in_one_image(boxes, labels)
    initial_iou = ops.box_iou(boxes, object_boxes).mean()
    assert ops.box_iou(refined, object_boxes).mean() > initial_iou + 0.03
    assert refined.min() >= 0
    assert (refined <= torch.tensor(BOUNDS)).all()
    assert (refined[:, 2:] > refined[:, :2]).all()


def test_class_that_is_not_rescored_keeps_its_boxes(model, dataset_root):
    model.rescorer.settings.refine = True
    model.rescorer.rescored[0] = False
    images = [read_image(sample.path) for sample in load_samples(dataset_root, "test")[:6]]
    refined_labels = set()
    for candidates, detections in zip(model.detector(images), model(images), strict=True):
        assert len(detections["boxes"]) == len(candidates["boxes"])
        assert (detections["scores"].diff() <= 0).all()
        is_unchanged = (detections["boxes"][:, None] == candidates["boxes"]).all(2).any(1)
        refined_labels.update(detections["labels"][~is_unchanged].tolist())
    assert refined_labels == {1, 2}


def test_image_without_candidates_does_not_affect_the_batch(model, dataset_root):
    model.rescorer.settings.refine = model.rescorer.settings.mirror = True
    tiny_image, image = make_random_image(5, 5), read_image(load_samples(dataset_root)[0].path)
    no_detections, detections = model([tiny_image, image])
    assert no_detections["boxes"].shape == model([tiny_image])[0]["boxes"].shape == (0, 4)
    assert_close(detections, model([image])[0], atol=1e-3, rtol=0)
    assert model([]) == []


@pytest.mark.parametrize("mirror", [False, True])
def test_commands_refine_as_the_model_does(
    dataset_root, config_path, run_directory, scores, tmp_path, mirror
):
    options = {
        "detector__model": run_directory,
        "rescorer__refine": True,
        "rescorer__mirror": mirror,
    }
    assert run_cli("fit", config=config_path, data__root=dataset_root, out=tmp_path, **options) == 0
    model = CLOD.load(tmp_path)
    model.rescorer.refinable[:] = True  # on so few images, fit measures no significant gain
    model.save(tmp_path, overwrite=True)
    samples = load_samples(dataset_root, "test")
    detections = model([read_image(sample.path) for sample in samples])
    targets = [sample.target for sample in samples]

    scores_path = tmp_path / "scores.json"
    assert (
        run_cli(
            "test", config=config_path, model=tmp_path, data__root=dataset_root, json=scores_path
        )
        == 0
    )
    actual = json.loads(scores_path.read_text())
    expected = VOCAveragePrecision(model.classes)(detections, targets)
    assert actual["map"] == pytest.approx(float(expected["map"]), abs=1e-5)
    assert actual["detector"] == scores["detector"]
    assert actual["map"] > scores["detector"]["map"]

    results_path = tmp_path / "results.json"
    assert (
        run_cli("predict", samples[0].path, config=config_path, model=tmp_path, out=results_path)
        == 0
    )
    x, y, width, height = json.loads(results_path.read_text())[0]["bbox"]
    expected_box = detections[0]["boxes"][0].tolist()
    assert [x, y, x + width, y + height] == pytest.approx(expected_box, abs=0.02)
