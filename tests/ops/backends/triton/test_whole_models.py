"""Whole models on the Triton back end: their results, and their launches and host syncs."""

import copy
from unittest.mock import patch

import pytest
import torch
from fake_cuda import FAKE_CUDA_DEVICE, fake_cuda
from helpers import ROOT, make_random_boxes, make_random_image
from measuring import Launches
from skimage import data
from torch.testing import assert_close

from clod_torch import CLOD, BagOfWordsClassifier, FisherClassifier, ops, read_image
from clod_torch.detector import voting


@pytest.mark.parametrize("name", ["format-1-fisher", "format-4"])
def test_a_saved_model_gives_the_same_detections(run_on_both_backends, name):
    directory = ROOT / "tests" / "saved" / name
    model, image = CLOD.load(directory), read_image(directory / "image.png")
    model.detector.settings.interval = 2
    model.rescorer.calibration[:, 1, 1] += 2  # makes some boxes likely enough to be refined
    model.detector.settings.max_side = model.classifier.settings.max_side = 150
    for vocabulary in model.classifier.vocabularies.values():
        if hasattr(vocabulary, "centres"):  # plain torch may search shortlists in 16 bits
            vocabulary.centres = vocabulary.centres[:0]
    actual, expected = run_on_both_backends(
        lambda model, images: model(images, parts=True), model, [image, make_random_image(2, 3)[:1]]
    )
    assert len(expected[0]["scores"]) > 1 and expected[0]["scores"][0] > 0.1
    assert_close(actual[1], expected[1])
    for key, tolerance in {"scores": 0.01, "boxes": 0.5, "parts": 1e-3, "labels": 0}.items():
        assert_close(actual[0][key][:2], expected[0][key][:2], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "classifier",
    [
        FisherClassifier("ab", fisher_words=3, fisher_sizes=[12], margin=0.2, whole_share=0.3),
        BagOfWordsClassifier("ab", 20, sift_sizes=[8], lbp_sizes=[8], margin=0.2, lbp_weight=0.5),
    ],
    ids=["fisher", "bag of words"],
)
def test_a_classifier_scores_regions_and_images(run_on_both_backends, classifier):
    images = [
        make_random_image(40, 52),
        make_random_image(5, 5),
        make_random_image(47, 36, 1)[:1],
        make_random_image(40, 40, 2) / 255,
    ]
    classifier.fit(images, torch.arange(4) % 2)
    candidates = [
        {
            "boxes": make_random_boxes(n, 40),
            "scores": torch.rand(n),
            "labels": torch.randint(2, (n,)),
        }
        for n in (5, 2, 0, 3)
    ]
    actual, expected = run_on_both_backends(
        lambda module, images: (module.score_regions(images, candidates), module(images)),
        *(classifier, images),
    )
    assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["format-1-fisher", "format-4"])
def test_a_batch_without_cells_or_descriptors(run_on_both_backends, name):
    candidates = {"boxes": torch.tensor([[0.0, 0, 2, 2]]), "scores": torch.ones(1)}
    candidates["labels"] = torch.zeros(1).long()
    actual, expected = run_on_both_backends(
        lambda model, images: (model(images), model.rescore(images, [candidates])),
        *(CLOD.load(ROOT / "tests" / "saved" / name), [make_random_image(3, 3)]),
    )
    assert_close(actual, expected, atol=1e-4, rtol=0)


def select_classes(model, count):
    """Return the model with only the DPMs of its last `count` classes."""
    model = copy.deepcopy(model)
    mask = model.detector.labels >= len(model.classes) - count
    for name, buffer in model.detector.named_buffers(recurse=False):
        setattr(model.detector, name, buffer[mask])
    return model


@pytest.fixture
def gpu_chunks(monkeypatch):
    """Use the Triton back end, with the chunk size of a GPU that has 8 GB free."""
    monkeypatch.setenv("CLOD_BACKEND", "triton")
    for module in ops.chunking, voting:
        monkeypatch.setattr(module, "get_chunk_numel", lambda device: 1 << 26)


def test_launches_and_syncs_do_not_grow_with_the_batch(kernel_device, gpu_chunks):
    model = CLOD.pretrained().to(kernel_device)
    # Few levels and candidates keep the interpreter fast, and every stage still has work.
    model.detector.settings.interval, model.detector.settings.max_positions = 1, 1
    model.detector.settings.score_threshold, model.rescorer.settings.min_score = -2.0, None
    model.rescorer.settings.budget = 1
    model.rescorer.calibration[:, 1, 1] += 20
    portrait = ops.resize_area(torch.tensor(data.astronaut()).permute(2, 0, 1), 0.09).byte()
    images = [image.contiguous() for image in (portrait, portrait[:, :40], portrait[:, :, 9:])]

    def count_launches(model, images):
        model.detector.get_scanner()._get_dense_scorer()
        with Launches() as counts:
            results = model(images)
        assert all(len(result["scores"]) for result in results)
        return counts.kernels, counts.triton_kernels, counts.syncs

    two_classes = select_classes(model, 2)
    count_launches(two_classes, images[:1])  # fills the caches of constants
    launch_count, triton_count, sync_count = counts = count_launches(model, images[:1])
    assert count_launches(two_classes, images) == counts
    assert launch_count <= 1200 and triton_count >= 25 and sync_count <= 20


def test_every_kernel_argument_is_on_the_gpu(gpu_chunks):
    """Under the interpreter, a tensor that was left on the host would otherwise go unnoticed."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if torch.cuda.is_available():
        pytest.skip("the other tests check this on a real GPU")
    run_kernel, directory = interpreter.GridExecutor.__call__, ROOT / "tests" / "saved" / "format-4"

    def check_and_run(executor, *args, **kwargs):
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        assert all(
            tensor.is_cuda and tensor.stride(-1) == 1 for tensor in tensors if tensor.numel() > 1
        )
        with torch._C.DisableTorchFunction():
            return run_kernel(executor, *args, **kwargs)

    model, image = CLOD.load(directory), read_image(directory / "image.png")
    model.detector.settings.interval, model.rescorer.settings.budget = 1, 2
    model.detector.settings.max_side = model.classifier.settings.max_side = 100
    model.detector.settings.max_positions, model.detector.settings.score_threshold = 1, -2.0
    with fake_cuda(), patch.object(interpreter.GridExecutor, "__call__", check_and_run):
        results = model.to(FAKE_CUDA_DEVICE)([image, make_random_image(30, 30)])
    assert len(results[0]["scores"]) and results[0]["scores"].is_cuda
