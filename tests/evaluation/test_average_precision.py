import json
import math
import tarfile
from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import make_random_boxes, run_cli
from torchvision.ops import box_iou

from clod_torch import VOCAveragePrecision
from clod_torch.evaluation.average_precision import (
    compare_rankings,
    compute_gain_intervals,
    rank_detections,
    rank_images,
    summarize_rankings,
)
from clod_torch.evaluation.coco import compute_coco_ap
from clod_torch.ops.average_precision import draw_bootstrap_counts


def make_random_images(image_count):
    """Return detections, which have tied scores, and targets, for 3 classes."""
    detections, targets = [], []
    for _ in range(image_count):
        boxes, labels = make_random_boxes(5, 40), torch.randint(3, (5,))
        rows = torch.randint(5, (12,))
        record = {
            "boxes": boxes[rows] + torch.randint(3, (12, 1)) * torch.tensor([0, 0, 3, 3]),
            "scores": torch.randint(20, (12,)).float(),
            "labels": torch.where(torch.rand(12) < 0.8, labels[rows], 0),
        }
        detections.append(record)
        targets.append({"boxes": boxes, "labels": labels, "difficult": torch.rand(5) < 0.2})
    return detections, targets


def randomize_scores(detections):
    return [record | {"scores": torch.rand(len(record["scores"]))} for record in detections]


def make_one_image(boxes, target_boxes, crowd=None):
    """Return the detections, by descending score, and the targets of one image of one class."""

    def make_record(rows):
        labels = torch.zeros(len(rows)).long()
        return {"boxes": torch.tensor(rows).float().view(-1, 4), "labels": labels}

    no_flags = [False] * len(target_boxes)
    flags = {"difficult": torch.tensor(no_flags), "crowd": torch.tensor(crowd or no_flags)}
    scores = -torch.arange(len(boxes)).float()
    return [make_record(boxes) | {"scores": scores}], [make_record(target_boxes) | flags]


def compute_reference_ap(detections, targets, label, all_points):
    """Compute one class's AP by the VOC devkit's greedy loop."""
    object_count = sum(
        int(((target["labels"] == label) & ~target["difficult"]).sum()) for target in targets
    )
    if not object_count:
        return math.nan
    ranking = sorted(
        (-float(record["scores"][row]), image_index, row)
        for image_index, record in enumerate(detections)
        for row in (record["labels"] == label).nonzero()[:, 0].tolist()
    )
    matched_objects, curve = set(), []
    for _, image_index, row in ranking:
        target = targets[image_index]
        ious = box_iou(detections[image_index]["boxes"][row, None], target["boxes"])[0]
        best_iou, target_row = (ious * (target["labels"] == label)).max(0)
        if best_iou >= 0.5:
            if target["difficult"][target_row]:
                continue
            matched_objects.add((image_index, int(target_row)))
        match_count = len(matched_objects)
        curve.append((Fraction(match_count, object_count), match_count / (len(curve) + 1)))
    if all_points:
        levels = [Fraction(count + 1, object_count) for count in range(object_count)]
    else:
        levels = [Fraction(tenths, 10) for tenths in range(11)]
    precisions = [
        max((precision for recall, precision in curve if recall >= level), default=0)
        for level in levels
    ]
    return sum(precisions) / len(precisions)


def compute_resampled_reference_ap(detections, targets, image_counts, label, all_points):
    """Compute `compute_reference_ap` on a data set with `image_counts[i]` copies of image i."""
    indices = torch.repeat_interleave(image_counts).tolist()
    repeated_detections = [detections[index] for index in indices]
    repeated_targets = [targets[index] for index in indices]
    return compute_reference_ap(repeated_detections, repeated_targets, label, all_points)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("all_points", [False, True])
def test_detection_ap_matches_the_devkit_loop(seed, all_points):
    torch.manual_seed(seed)
    detections, targets = make_random_images(15)
    metric = VOCAveragePrecision(4, all_points=all_points)
    metric.update(detections[:6], targets[:6])
    metric.update(detections[6:], targets[6:])
    actual = metric.compute()
    expected = [compute_reference_ap(detections, targets, label, all_points) for label in range(3)]
    assert actual["ap"].tolist() == pytest.approx([*expected, math.nan], nan_ok=True)
    assert float(actual["map"]) == pytest.approx(sum(expected) / 3)


def test_iou_of_exactly_the_threshold_matches():
    target_boxes = [[0, 0, 10, 10]]
    assert VOCAveragePrecision(1)(*make_one_image([[0, 0, 10, 5]], target_boxes))["map"] == 1
    assert VOCAveragePrecision(1)(*make_one_image([], target_boxes))["map"] == 0


def test_detections_inside_a_crowd_are_ignored():
    detections, targets = make_one_image(
        [[50, 50, 55, 55], [0, 0, 10, 10]], [[0, 0, 10, 10], [0, 0, 99, 99]], crowd=[False, True]
    )
    assert VOCAveragePrecision(1)(detections, targets)["map"] == 1
    assert compute_coco_ap(detections, targets, 1)["ap"] == pytest.approx(1)


def test_coco_ap_averages_thresholds_and_accepts_empty_results():
    actual = compute_coco_ap(*make_one_image([[0, 0, 100, 72]], [[0, 0, 100, 100]]), 1)
    assert actual == pytest.approx({"ap": 0.5, "ap50": 1, "ap75": 0})
    assert compute_coco_ap(*make_one_image([], [[0, 0, 9, 9]]), 1)["ap"] == 0


def test_classification_ap_ignores_difficult_images():
    scores, labels = torch.tensor([[5.0], [4], [3], [2]]), torch.tensor([[0], [1], [-1], [1]])
    actual = VOCAveragePrecision(1, task="classification")(scores, labels)
    assert float(actual["map"]) == pytest.approx((6 + 5 * 2 / 3) / 11)


@pytest.mark.parametrize("all_points", [False, True])
def test_bootstrap_ap_equals_ap_of_repeated_images(all_points):
    detections, targets = make_random_images(8)
    detections = randomize_scores(detections)
    draw_counts = torch.randint(3, (5, 8))
    ranking = rank_detections(detections, targets, 3)[0]
    expected = [
        compute_resampled_reference_ap(detections, targets, counts, 0, all_points)
        for counts in draw_counts
    ]
    assert ranking.compute_bootstrap_ap(draw_counts, all_points).tolist() == pytest.approx(expected)


def test_bootstrap_counts_are_multinomial():
    counts = draw_bootstrap_counts(5, 4000, 0, torch.device("cpu")).double()
    assert (counts.sum(1) == 5).all()
    assert counts.mean(0).tolist() == pytest.approx([1] * 5, abs=0.05)
    assert counts.var(0).tolist() == pytest.approx([0.8] * 5, abs=0.08)


@pytest.mark.parametrize("all_points", [False, True])
def test_gain_intervals_match_a_naive_paired_bootstrap(all_points):
    detections, targets = make_random_images(6)
    for record in detections[1:] + targets[1:]:  # so that some resamples have no object of class 2
        record["labels"] = record["labels"].clamp(max=1)
    targets[0]["difficult"][:] = False
    before, after = randomize_scores(detections), randomize_scores(detections)

    gains = np.empty((25, 3))
    for index, counts in enumerate(draw_bootstrap_counts(6, 25, 0, torch.device("cpu"))):
        for label in range(3):
            baseline_ap, ap = (
                compute_resampled_reference_ap(records, targets, counts, label, all_points)
                for records in (before, after)
            )
            gains[index, label] = ap - baseline_ap
    assert 0 < np.isnan(gains[:, 2]).sum() < 25
    gains = np.column_stack([gains, np.nanmean(gains, 1)])
    expected = np.nanpercentile(gains, [2.5, 97.5], axis=0).T
    assert expected[-1, 1] > expected[-1, 0] + 0.01

    rankings = [rank_detections(records, targets, 3) for records in (before, after)]
    actual = compute_gain_intervals(*rankings, all_points, resample_count=25)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("all_points, interpolation", [(False, "11-point"), (True, "all-point")])
def test_summaries_state_the_protocol_once(all_points, interpolation):
    rankings = rank_detections(*make_random_images(4), 3, iou_threshold=0.75)
    rankings = [ranking.to(torch.device("cpu")) for ranking in rankings]
    comparison = compare_rankings(rankings, rankings, ["a", "b", "c"], all_points)
    assert comparison["protocol"] == {"interpolation": interpolation, "iou_threshold": 0.75}
    assert comparison["detector"].keys() == {"map", "ap"}

    image_rankings = rank_images(torch.rand(2, 1), torch.tensor([[1], [-1]]))
    summary = summarize_rankings(image_rankings, ["a"], all_points)
    assert summary["protocol"] == {"interpolation": interpolation}


def test_evaluate_reproduces_published_rcnn_results_without_images(reference_data, tmp_path):
    with tarfile.open(reference_data / "voc2007-annotations.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    results_path, scores_path = reference_data / "rcnn-results", tmp_path / "scores.json"
    assert run_cli("evaluate", detections=results_path, data__root=tmp_path, json=scores_path) == 0
    actual = json.loads(scores_path.read_text())
    expected = {"aeroplane": 0.6810, "cat": 0.6760, "dog": 0.6117, "sofa": 0.5107}
    assert actual["ap"] == pytest.approx(expected, abs=1e-4)
    assert actual["protocol"] == {"interpolation": "11-point", "iou_threshold": 0.5}
