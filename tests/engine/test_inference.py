"""`test` and `predict` stream their images through the model, and resume from the cache."""

import json
import shutil
import signal
import weakref

import pytest
import torch
from helpers import CLASSES, load_samples, make_argv, make_noisy_detections, run_cli, spawn_cli
from PIL import Image

from clod_torch import CLOD, ClodError, DeformablePartDetector
from clod_torch.config import CacheConfig
from clod_torch.data.results import write_detections
from clod_torch.engine import inference, tasks
from clod_torch.engine.cache import Cache
from clod_torch.engine.inference import ClassificationTask, ImageRequest, InferenceTask
from clod_torch.io.images import read_image
from clod_torch.training.classifier_tasks import EncodeTask

KILL_AFTER_TEN_RESULTS = """
import os, signal, sys
from clod_torch.cli import main
from clod_torch.engine.cache import Cache

result_count, put = 0, Cache.put

def put_and_kill(self, key, record):
    global result_count
    put(self, key, record)
    result_count += "detections.scores" in record
    if result_count == 10:
        os.kill(os.getpid(), signal.SIGKILL)

Cache.put = put_and_kill
main(sys.argv[1:])
"""


@pytest.fixture
def decoded_paths(monkeypatch):
    """The paths that the engine has decoded so far."""
    paths = []

    def record_and_read(path, size):
        paths.append(path)
        return read_image(path, size)

    for module in inference, tasks:
        monkeypatch.setattr(module, "read_image", record_and_read)
    return paths


@pytest.fixture
def refining_model(model, tmp_path):
    model.rescorer.settings.refine = model.rescorer.settings.mirror = True
    model.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("command", ["test", "predict"])
def test_each_image_is_decoded_once(dataset_root, refining_model, tmp_path, decoded_paths, command):
    paths = [sample.path for sample in load_samples(dataset_root, "test")]
    inputs = paths if command == "predict" else ["--data.root", dataset_root]
    for name in "first.json", "cached.json":
        assert run_cli(command, *inputs, model=refining_model, out=tmp_path / name) == 0
        assert sorted(decoded_paths) == paths
    assert (tmp_path / "first.json").read_text() == (tmp_path / "cached.json").read_text()


def test_killed_test_command_resumes(dataset_root, run_directory, scores, tmp_path, decoded_paths):
    options = {"model": run_directory, "data__root": dataset_root, "cache__dir": tmp_path / "cache"}
    options |= {"json": tmp_path / "ap.json", "report": tmp_path / "report.html"}
    process = spawn_cli([KILL_AFTER_TEN_RESULTS, *make_argv("test", **options)], ["-c"])
    assert process.returncode == -signal.SIGKILL
    assert run_cli("test", **options) == 0
    assert len(decoded_paths) == scores["images"] - 10
    assert json.loads((tmp_path / "ap.json").read_text())["ap"] == pytest.approx(scores["ap"])


def test_another_model_reuses_the_candidates(
    dataset_root, run_directory, refining_model, tmp_path, monkeypatch
):
    path = load_samples(dataset_root)[0].path
    assert run_cli("predict", path, model=refining_model, out=tmp_path / "expected.json") == 0
    cache = {"cache__dir": tmp_path / "cache"}
    assert run_cli("predict", path, model=run_directory, out=tmp_path / "other.json", **cache) == 0
    monkeypatch.delattr(DeformablePartDetector, "detect_batch")
    assert (
        run_cli("predict", path, model=refining_model, out=tmp_path / "actual.json", **cache) == 0
    )
    actual, expected, other = (
        (tmp_path / f"{name}.json").read_text() for name in ("actual", "expected", "other")
    )
    assert actual == expected != other


def test_cache_keys_include_the_backend(model, kernel_device, tmp_path, monkeypatch):
    identities, cache = set(), Cache(CacheConfig(dir=tmp_path))
    for backend in "torch", "triton":
        monkeypatch.setenv("CLOD_BACKEND", backend)
        task = InferenceTask(model.to(kernel_device), cache)
        identities |= {task.identity, task.detect_task.identity}
        identities.add(EncodeTask(model.classifier, cache).identity)
    assert len(identities) == 6


def test_decoded_images_in_memory_are_bounded(dataset_root, run_directory, monkeypatch):
    references, live_counts = [], []

    def read_and_count(path, size):
        image = read_image(path, size)[:, :20, :20]
        references.append(weakref.ref(image))
        live_counts.append(sum(reference() is not None for reference in references))
        return image

    monkeypatch.setattr(inference, "read_image", read_and_count)
    requests = [ImageRequest(sample.path) for sample in load_samples(dataset_root)]
    task = InferenceTask(CLOD.load(run_directory), Cache(CacheConfig(max_gb=0)))
    assert len(list(task.run(requests, 8))) == len(live_counts) == 84
    assert max(live_counts) <= 3 * 8


def test_classification_task_returns_and_caches_scores(
    dataset_root, model, tmp_path, decoded_paths
):
    paths = [sample.path for sample in load_samples(dataset_root)[:3]]
    expected = model.classifier([read_image(path) for path in paths])
    task = ClassificationTask(CLOD(None, model.classifier, None), Cache(CacheConfig(dir=tmp_path)))
    requests = [ImageRequest(path) for path in [tmp_path / "missing.jpg", *paths]]
    for _ in range(2):
        error, *results = task.run(requests, 1)
        assert isinstance(error, ClodError) and "missing.jpg" in str(error)
        assert torch.equal(torch.stack([result.scores for result in results]), expected)
        assert sorted(decoded_paths) == paths


def test_relative_boxes_are_scaled_by_the_image_size(dataset_root, run_directory, tmp_path):
    samples = load_samples(dataset_root)[:3]
    detections = make_noisy_detections(samples)
    paths, sizes = [sample.path for sample in samples], [sample.size for sample in samples]
    options = {"sizes": sizes, "classes": CLASSES, "category_ids": [1, 2, 3]}

    def predict_coordinates(results_path, results_format):
        write_detections(results_path, results_format, samples, detections, **options)
        output_path = tmp_path / f"{results_format}.json"
        assert (
            run_cli(
                "predict", *paths, model=run_directory, detections=results_path, out=output_path
            )
            == 0
        )
        return [value for record in json.loads(output_path.read_text()) for value in record["bbox"]]

    expected = predict_coordinates(tmp_path / "boxes.json", "coco")
    assert expected
    assert predict_coordinates(tmp_path / "labels", "yolo") == pytest.approx(expected, abs=0.02)


def test_size_mismatch_is_reported_before_any_image_is_decoded(
    dataset_root, run_directory, tmp_path, capsys, decoded_paths
):
    root = shutil.copytree(dataset_root, tmp_path / "voc")
    Image.new("RGB", (50, 50)).save(path := load_samples(root, "test")[-1].path)
    assert (
        run_cli("test", model=run_directory, data__root=root, report=tmp_path / "report.html") == 1
    )
    assert f"{path}: it is 50 x 50, but annotated as" in capsys.readouterr().err
    assert not decoded_paths
