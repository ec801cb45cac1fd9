"""`VOCAveragePrecision` as torchmetrics users call it."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import make_random_boxes, spawn_cli
from torchmetrics import MetricCollection

from clod_torch import ClodError, VOCAveragePrecision
from clod_torch.ops import matching
from clod_torch.structures import DetectionTable

TARGET = {"boxes": torch.tensor([[0.0, 0, 10, 10]]), "labels": torch.tensor([0])}
DETECTION = TARGET | {"boxes": torch.tensor([[0.0, 0, 10, 6]]), "scores": torch.ones(1)}
ONE_RANK_WITHOUT_UPDATES = """
import sys, torch, torch.distributed as dist
from clod_torch import VOCAveragePrecision
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
metric = VOCAveragePrecision(1)
record = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.tensor([0])}
record["scores"] = torch.ones(1)
if dist.get_rank():
    metric.update([record], [record])
print(float(metric.compute()["map"]))
dist.destroy_process_group()
"""


def test_metric_collection_keeps_separate_states_for_iou_thresholds():
    metrics = {"50": VOCAveragePrecision(1), "75": VOCAveragePrecision(1, iou_threshold=0.75)}
    collection = MetricCollection(metrics)
    collection.update([DETECTION | {"boxes": TARGET["boxes"]}], [TARGET])  # a match for both
    collection.update([DETECTION], [TARGET])
    results = collection.compute()
    assert (results["50_map"], results["75_map"]) == pytest.approx((1, 6 / 11))


@pytest.mark.parametrize(
    "labels, expected", [([0, 0, 1], 1 / 3), ([False, False, True], 1 / 3), ([-1, 0, 1], 1 / 2)]
)
def test_label_zero_is_a_negative_unless_any_label_is_minus_one(labels, expected):
    metric = VOCAveragePrecision(1, task="classification")
    for score, label in zip([3.0, 2.0, 1.0], labels, strict=True):
        metric.update(torch.tensor([[score]]), torch.tensor([[label]]))
    assert metric.compute()["map"] == pytest.approx(expected)


def test_iscrowd_marks_a_region_to_ignore():
    target = {
        "boxes": torch.tensor([[0.0, 0, 10, 10], [50, 50, 99, 99]]),
        "labels": torch.tensor([0, 0]),
        "iscrowd": torch.tensor([0, 1]),
    }
    assert VOCAveragePrecision(1)([DETECTION], [target])["map"] == 1


@pytest.mark.parametrize("label", [-1, 2])
def test_target_labels_are_checked(label):
    with pytest.raises(ClodError, match=f"invalid target: label {label}"):
        VOCAveragePrecision(2).update([DETECTION], [TARGET | {"labels": torch.tensor([label])}])
    with pytest.raises(ClodError, match="1, 0 or -1"):
        VOCAveragePrecision(1, task="classification").update(torch.ones(1, 1), torch.tensor([[2]]))


def test_ap_has_a_class_dimension_with_one_class():
    metric = copy.deepcopy(VOCAveragePrecision(1))
    assert metric([DETECTION], [TARGET])["ap"].shape == metric.compute()["ap"].shape == (1,)


def test_rank_without_updates_synchronizes(tmp_path):
    def run_rank(rank):
        argv = [ONE_RANK_WITHOUT_UPDATES, str(tmp_path / "store"), rank]
        return spawn_cli(argv, ["-c"], timeout=120, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    with ThreadPoolExecutor(2) as pool:
        for process in pool.map(run_rank, "01"):
            assert process.stdout.strip() == "1.0", process.stderr


def test_match_detections_works_in_bounded_chunks(monkeypatch):
    def make_record(box_count):
        return {
            "labels": torch.randint(2, (box_count,)),
            "boxes": make_random_boxes(box_count, 30),
            "scores": torch.rand(box_count),
            "crowd": torch.rand(box_count) < 0.1,
            "difficult": torch.rand(box_count) < 0.1,
        }

    detections = DetectionTable.from_list([make_record(60) for _ in range(9)], torch.device("cpu"))
    targets = matching.concatenate_targets([make_record(30) for _ in range(9)])
    expected = matching.match_detections(detections, targets)
    assert len(expected.unique()) == 3

    pair_counts = []
    box_iou = matching.box_iou

    def count_pairs(boxes, target_boxes):
        pair_counts.append(len(boxes))
        return box_iou(boxes, target_boxes)

    monkeypatch.setattr(matching, "get_chunk_numel", lambda device: 800)
    monkeypatch.setattr(matching, "box_iou", count_pairs)
    assert torch.equal(matching.match_detections(detections, targets), expected)
    assert max(pair_counts) <= 100 < sum(pair_counts)


def test_metric_ranks_equal_scores_by_image_index():
    false_positive = DETECTION | {"boxes": DETECTION["boxes"] + 20}
    for image_indices, expected in (([0, 1], 6 / 11), ([1, 0], 3 / 11)):
        metric = VOCAveragePrecision(1)
        for detection, index in zip((DETECTION, false_positive), image_indices, strict=True):
            metric.update([detection], [TARGET], torch.tensor([index]))
        assert float(metric.compute()["map"]) == pytest.approx(expected)
    with pytest.raises(ClodError, match=r"image_indices must be \[1\]"):
        metric.update([DETECTION], [TARGET], torch.arange(2))
