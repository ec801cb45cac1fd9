import json
import shutil

import pytest
import torch
from helpers import (
    CLASSES,
    get_error_line,
    has_equal_state,
    load_samples,
    make_argv,
    make_noisy_detections,
    run_cli,
)
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

import clod_torch
from clod_torch import CLOD, ExternalDetector, VOCAveragePrecision, cli, read_image
from clod_torch.data.results import write_detections
from clod_torch.engine.tasks import DetectTask
from clod_torch.lightning import stages


@pytest.fixture
def rescorer_targets(monkeypatch):
    """The `targets` of each rescorer that is fitted."""
    calls = []
    fit_rescorer = stages.fit_rescorer

    def record_call(rescorer, candidates, targets, **options):
        calls.append(targets)
        return fit_rescorer(rescorer, candidates, targets, **options)

    monkeypatch.setattr(stages, "fit_rescorer", record_call)
    return calls


def read_json(path):
    return json.loads(path.read_text())


def write_results_file(path, samples, score_kind="probability"):
    detections = make_noisy_detections(samples)
    if score_kind == "margin":
        for record in detections:
            record["scores"] = record["scores"] * 3 - 5  # all below any DPM's threshold
    sizes = [sample.size for sample in samples]
    write_detections(
        path, "coco", samples, detections, sizes=sizes, classes=CLASSES, category_ids=[1, 2, 3]
    )
    return path


def write_class_directories(samples, root):
    """Write the crop of each object into the directory of its class."""
    for sample in samples:
        objects = zip(sample.target["boxes"].tolist(), sample.target["labels"], strict=True)
        for index, (box, label) in enumerate(objects):
            directory = root / CLASSES[label].title()
            directory.mkdir(parents=True, exist_ok=True)
            Image.open(sample.path).crop(box).save(directory / f"{sample.id}_{index}.png")


def test_fit_improves_on_the_detector_and_the_api_agrees(dataset_root, model, scores):
    samples = load_samples(dataset_root, "test")
    images = [read_image(sample.path) for sample in samples]
    targets = [sample.target for sample in samples]
    for module, expected in ((model, scores), (model.detector, scores["detector"])):
        actual = VOCAveragePrecision(CLASSES)(module(images), targets)
        assert float(actual["map"]) == pytest.approx(expected["map"], abs=1e-3)
    assert scores["map"] > scores["detector"]["map"]


@pytest.mark.parametrize(
    "stage, metric",
    [
        ("sift codebook", "inertia"),
        ("pca", "variance_kept"),
        ("part models", "objective"),
        ("linear svm", "gap"),
        ("rescorer", "cross_validated_map"),
    ],
)
def test_fit_logs_the_metrics_of_each_stage(run_directory, stage, metric):
    assert metric in (run_directory / "logs" / stage / "version_0" / "metrics.csv").read_text()


def test_fit_reports_an_invalid_image_before_any_stage(dataset_root, config_path, tmp_path, capsys):
    root = shutil.copytree(dataset_root, tmp_path / "voc")
    path = root / "JPEGImages" / "synthetic_0080.jpg"
    for corrupt_image in (
        lambda: Image.new("RGB", (50, 50)).save(path),
        lambda: path.write_text("?"),
        path.unlink,
    ):
        corrupt_image()
        assert run_cli("fit", config=config_path, data__root=root, out=tmp_path / "run") == 1
        assert path.name in get_error_line(capsys)
        assert not (tmp_path / "run").exists()


def test_fit_replaces_a_model_only_with_overwrite(
    dataset_root, config_path, run_directory, model, tmp_path, capsys
):
    run_directory = shutil.copytree(run_directory, tmp_path / "run")
    options = {"config": config_path, "data__root": dataset_root, "out": run_directory}
    assert run_cli("fit", **options) == 0
    assert run_cli("fit", **options, rescorer__C=[0.3]) == 1
    assert "--overwrite" in get_error_line(capsys)
    assert has_equal_state(CLOD.load(run_directory), model)
    assert run_cli("fit", **options, rescorer__C=[0.3], overwrite=True) == 0
    assert CLOD.load(run_directory).rescorer.settings.C == [0.3]


def test_fit_classifies_a_data_set_of_class_directories(dataset_root, config_path, tmp_path):
    root, run_directory = tmp_path / "crops", tmp_path / "run"
    write_class_directories(load_samples(dataset_root), root)
    options = {"config": config_path, "data__root": root, "task": "classification"}
    assert run_cli("fit", **options, out=run_directory) == 0
    assert run_cli("test", **options, model=run_directory, json=tmp_path / "scores.json") == 0
    scores = read_json(tmp_path / "scores.json")
    assert scores["map"] > 0.8
    assert scores["images"] == len((run_directory / "holdout.txt").read_text().split())

    image_path, results_path = next((root / "Vase").iterdir()), tmp_path / "results.json"
    assert (
        run_cli("predict", image_path, model=run_directory, out=results_path, config=config_path)
        == 0
    )
    (record,) = read_json(results_path)
    expected = CLOD.load(run_directory).classifier([read_image(image_path)])[0]
    assert_close(torch.tensor(list(record["scores"].values())), expected)


@pytest.mark.parametrize("score_kind", ["probability", "margin"])
def test_fit_rescores_an_external_detector(dataset_root, config_path, tmp_path, score_kind, capsys):
    samples, run_directory = load_samples(dataset_root), tmp_path / "run"
    detections_path = write_results_file(tmp_path / "detections.json", samples, score_kind)
    options = {"config": config_path, "detections": detections_path}
    dpm_options = {"rescorer__min_score": -1.0, "rescorer__refine": True}  # must have no effect
    fit_options = {"data__root": dataset_root, "out": run_directory, "test": True}
    assert run_cli("fit", **options, **dpm_options, **fit_options) == 0
    scores, model = read_json(run_directory / "scores.json"), CLOD.load(run_directory)
    assert scores["map"] > scores["detector"]["map"] + 0.15
    assert model.detector is None
    assert model.rescorer.score_kind == score_kind
    assert not model.rescorer.settings.refine

    image_paths = [sample.path for sample in samples[:21]]
    results_path, scores_path = tmp_path / "results.json", tmp_path / "scores.json"
    assert run_cli("predict", *image_paths, **options, model=run_directory, out=results_path) == 0
    assert (
        run_cli("evaluate", detections=results_path, data__root=dataset_root, json=scores_path) == 0
    )
    assert read_json(scores_path)["map"] == pytest.approx(scores["map"], abs=1e-3)

    assert run_cli("test", model=run_directory, data__root=dataset_root, config=config_path) == 1
    assert "--detections" in get_error_line(capsys)


def test_fit_excludes_detector_images_from_the_rescorer_and_the_holdout(
    dataset_root, config_path, tmp_path, rescorer_targets
):
    root = shutil.copytree(
        dataset_root, tmp_path / "voc", ignore=shutil.ignore_patterns("ImageSets")
    )
    samples = load_samples(dataset_root)
    list_path = tmp_path / "detector_images.txt"
    list_path.write_text("\n".join(sample.path.name for sample in samples[:34]))
    options = {
        "config": config_path,
        "data__root": root,
        "detections": write_results_file(tmp_path / "detections.json", samples),
        "detector_images": list_path,
    }
    assert run_cli("fit", **options, out=tmp_path / "run") == 0
    holdout_ids = (tmp_path / "run" / "holdout.txt").read_text().split()
    assert 3 < len(holdout_ids) < 20
    assert min(holdout_ids) > samples[33].id
    assert run_cli("fit", **options, out=tmp_path / "subset", rescorer_images=25) == 0
    assert [len(targets) for targets in rescorer_targets] == [50 - len(holdout_ids), 25]


def test_fit_detects_only_in_the_rescorer_images(
    dataset_root, config_path, run_directory, tmp_path, monkeypatch, rescorer_targets
):
    detected_paths = []
    load_input = DetectTask.load_input

    def record_path(task, record):
        detected_paths.append(record.path)
        return load_input(task, record)

    monkeypatch.setattr(DetectTask, "load_input", record_path)
    options = {"config": config_path, "data__root": dataset_root, "detector__model": run_directory}
    options |= {"classifier__examples": "boxes"}
    assert run_cli("fit", **options, rescorer_images=40, out=tmp_path / "subset") == 0
    targets = {sample.path: sample.target for sample in load_samples(dataset_root)}
    assert len(detected_paths) == 40
    assert_close(rescorer_targets[0], [targets[path] for path in sorted(detected_paths)])

    assert run_cli("fit", **options, rescorer_images=1000, out=tmp_path / "all") == 0
    assert len(detected_paths) == 40 + 63
    assert len(rescorer_targets[1]) == 63
    assert has_equal_state(*(CLOD.load(tmp_path / name).classifier for name in ("subset", "all")))


def test_fit_accepts_a_torchvision_detector(dataset_root, config_path, tmp_path):
    backbone = nn.Conv2d(3, 4, 16, 16)
    backbone.out_channels = 4
    anchors = AnchorGenerator(((40,),), ((1.0,),))
    network = FasterRCNN(
        backbone, 4, 100, 150, rpn_anchor_generator=anchors, rpn_post_nms_top_n_test=5
    )
    names = ["__background__", "vase", "car", "Fish"]
    detector = ExternalDetector(network, names, ["fish", "vase"])
    argv = make_argv("fit", config=config_path, data__root=dataset_root, out=tmp_path, test=True)
    model = clod_torch.fit(cli.parse_arguments(argv)[1], detector)
    assert model.classes == ["fish", "vase"]

    image = read_image(dataset_root / "JPEGImages" / "synthetic_0000.jpg")
    (network_output,) = network([image / 255])
    (rescored,) = model.rescore([image], detector([image]))
    expected = network_output["boxes"][network_output["labels"] == names.index("Fish")]
    actual = rescored["boxes"][rescored["labels"] == 0]
    assert len(expected)
    assert sorted(actual.tolist()) == sorted(expected.tolist())
