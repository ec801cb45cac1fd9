"""Everything runs on its input's device: a fake CUDA device, and a real one if there is one."""

import copy
import json
from collections import deque
from functools import partial
from itertools import starmap

import pytest
import torch
from fake_cuda import FAKE_CUDA_DEVICE, fake_cuda
from helpers import make_random_boxes, make_random_image, run_cli, to_device
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from clod_torch import (
    RBFSVM,
    BackboneClassifier,
    FisherClassifier,
    LinearSVM,
    VOCAveragePrecision,
    ops,
    read_image,
)
from clod_torch.engine import runner
from clod_torch.lightning import stages
from clod_torch.training import context


@pytest.fixture(params=["fake", "real"])
def gpu(request, monkeypatch):
    if request.param == "real":
        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")
        yield torch.device("cuda", 0)
        return
    monkeypatch.setenv("CLOD_BACKEND", "torch")
    # Lightning would ask the driver about the device.
    monkeypatch.setattr(runner, "_select_devices", lambda config: [FAKE_CUDA_DEVICE])
    monkeypatch.setattr(stages.Stage, "device", FAKE_CUDA_DEVICE)
    monkeypatch.setattr(
        context.TrainingContext, "run_stage", lambda self, name, stage: deque(stage.iter_steps())
    )
    with fake_cuda():
        yield FAKE_CUDA_DEVICE


def make_cases():
    """Return each case's function, followed by its CPU inputs."""
    image, boxes = make_random_image(70, 90), make_random_boxes(30)
    x, points = torch.randn(600, 8), torch.rand(600, 2) * 99
    y = x[:, 0] + torch.randn(600) > 0
    scores, labels = torch.rand(30), torch.randint(3, (30,))
    part_filters, anchors = torch.randn(2, 3, 4, 6, 6), torch.randint(5, (2, 3, 2))
    parts = part_filters, anchors, torch.rand(2, 3, 4), torch.eye(4), torch.tensor([10, 12])
    codes = ops.Codes(torch.randint(9, (600, 5)), torch.rand(600, 5))

    def compute_level_means(image):
        return [level.mean() for level in ops.feature_pyramid(image, 2).levels[:3]]

    def score_parts(features, *arguments):
        return ops.score_parts(features, ops.Parts(*arguments))

    def fit_and_score(svm, x, y):
        return svm.fit(x, y)(x)

    return {
        "hog": (ops.hog, image),
        "lbp": (ops.lbp, image),
        "dense_lbp": (ops.dense_lbp, image),
        "dense_colour": (ops.dense_colour, image),
        "dense_sift": (ops.dense_sift, image),
        "resize_area": (ops.resize_area, image, 0.7),
        "feature_pyramid": (compute_level_means, image),
        "distance_transform": (ops.distance_transform, torch.randn(3, 9, 9), torch.rand(3, 4)),
        "score_parts": (score_parts, torch.randn(2, 4, 9, 11), *parts),
        "nms": (ops.batched_nms_ioa, boxes, scores, labels),
        "kmeans": (lambda x: ops.kmeans(x, 5, 3).centres, x),
        "llc_encode": (ops.llc_encode, x[:50], x[50:]),
        "supporting_regions": (ops.supporting_regions, boxes, scores, labels, points, 0.1),
        "spm_pool": (ops.spm_pool, codes, points, boxes, 9),
        "log_pool": (partial(ops.spm_pool, pooling="log"), codes, points, boxes, 9),
        "fisher_pool": (ops.fisher_pool, x, codes.words[:, 0], points, boxes, 9),
        "map_pool": (ops.map_pool, x.view(20, 30, 8), torch.tensor([130, 130]), boxes),
        "LinearSVM": (fit_and_score, LinearSVM(tol=1e-7), x, y),
        "LinearSVM on a Gram matrix": (fit_and_score, LinearSVM(tol=1e-7), x[:12], y[:12]),
        "RBFSVM": (fit_and_score, RBFSVM(tol=1e-6), x, y),
    }


@pytest.mark.parametrize("name", make_cases())
def test_op_on_gpu_matches_cpu(gpu, name):
    function, *inputs = make_cases()[name]
    actual = function(*to_device(gpu, inputs))
    assert all(value.is_cuda for value in tree_leaves(actual))
    assert_close(to_device("cpu", actual), function(*inputs), atol=5e-3, rtol=0)


def test_average_precision_on_gpu_matches_worked_example(gpu):
    objects = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]])
    target = {"boxes": objects, "labels": torch.tensor([0, 0, 0, 1])}
    # Class 0: a true positive, its duplicate, an IoU of 1/3, and a true positive at an IoU of 2/3.
    # Class 1: an object of another class, then a true positive.
    offsets = torch.tensor([0.0, 1, 5, 2, 0, 0])[:, None] * torch.tensor([1, 0, 1, 0])
    detections = {
        "boxes": objects[[0, 0, 1, 2, 0, 3]] + offsets,
        "scores": torch.tensor([0.9, 0.8, 0.7, 0.6, 0.5, 0.4]),
        "labels": torch.tensor([0, 0, 0, 0, 1, 1]),
    }
    actual = VOCAveragePrecision(3).to(gpu)(*to_device(gpu, ([detections], [target])))
    expected = torch.tensor([(4 * 1 + 3 * 0.5) / 11, 0.5, torch.nan])
    assert actual["ap"].is_cuda
    assert_close(actual["ap"].cpu(), expected, equal_nan=True)


def test_mixing_devices_is_an_error(gpu):
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(3, device=gpu) + torch.arange(3)


def get_match_mask(detections, others):
    """Return whether each of `detections` has the label, box and score of one of `others`."""
    is_match = detections["labels"][:, None] == others["labels"]
    is_match &= ops.box_iou(detections["boxes"][:, None], others["boxes"]) > 0.9
    is_match &= (detections["scores"][:, None] - others["scores"]).abs() < 0.05
    return is_match.any(1)


def test_model_on_gpu_matches_cpu(dataset_root, model, gpu):
    settings = model.detector.settings
    settings.max_positions, settings.interval, settings.exhaustive = 100, 8, True
    model.rescorer.settings.refine = model.rescorer.settings.mirror = True
    images = [read_image(path) for path in sorted((dataset_root / "JPEGImages").iterdir())[:6]]
    images.append(images[0][:, 9:, 5:])
    actual = copy.deepcopy(model).to(gpu)(images, parts=True)
    assert all(values.is_cuda for values in tree_leaves(actual))
    pairs = list(zip(to_device("cpu", actual), model(images), strict=True))
    assert sum(int((expected["scores"] > 0.3).sum()) for _, expected in pairs) >= 5
    # Reduced precision may change which of two similar boxes NMS keeps.
    for masks in (starmap(get_match_mask, pairs), (get_match_mask(b, a) for a, b in pairs)):
        is_matched = torch.cat(list(masks))
        assert len(is_matched) > 30 and is_matched.float().mean() >= 0.95


def test_backbone_on_gpu_matches_cpu(gpu):
    images, labels = [make_random_image(70, 90, seed) for seed in range(4)], torch.arange(4) % 2
    classifier = BackboneClassifier(["a", "b"], torch.nn.AvgPool2d(8), backbone_side=64)
    candidates = [
        {"boxes": make_random_boxes(4, 70), "scores": torch.rand(4), "labels": labels}
    ] * 4
    expected = classifier.fit(images, labels).score_regions(images, candidates)
    assert_close(
        to_device("cpu", classifier.to(gpu).score_regions(images, candidates)),
        expected,
        atol=0.01,
        rtol=0,
    )


def test_fisher_vectors_are_fitted_on_a_gpu(gpu):
    images, labels = [make_random_image(70, 90, seed) for seed in range(4)], torch.arange(4) % 2
    classifier = FisherClassifier(["a", "b"], fisher_words=4, codebook_samples=400).to(gpu)
    actual = classifier.fit(images, labels)(images).cpu()
    assert torch.equal(actual.argmax(1), labels)
    assert_close(actual, classifier.to("cpu")(images), atol=0.02, rtol=0)


@pytest.mark.parametrize("task", ["detection", "classification"])
def test_fit_and_test_on_a_gpu(dataset_root, config_path, tmp_path, gpu, task):
    options = {"trainer__accelerator": "gpu", "trainer__devices": 1, "task": task, "test": True}
    options |= {"cache__dir": tmp_path / "cache", "data__root": dataset_root, "out": tmp_path}
    options |= {"data__classes": ["fish", "vase"], "detector__max_positions": 100}
    options |= {"rescorer__refine": True}
    assert run_cli("fit", config=config_path, **options) == 0
    assert json.loads((tmp_path / "scores.json").read_text())["map"] > 0.5
