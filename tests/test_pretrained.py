"""The shipped model, on photographs that are not from VOC."""

import json
from dataclasses import asdict

import pytest
import torch
from helpers import get_error_line, run_cli
from PIL import Image
from skimage import data

from clod_torch import CLOD, DeformablePartDetector, cli, ops, read_image
from clod_torch.config import DRAW_THRESHOLD
from clod_torch.io.checkpoint import PRETRAINED_DIRECTORY


@pytest.fixture
def photo_directory(tmp_path):
    """A YOLO data set of one photograph, whose only class is one of the model's."""
    directory = tmp_path / "photos"
    directory.mkdir()
    Image.fromarray(data.astronaut()).resize((256, 256)).save(directory / "a.jpg")
    (directory / "a.txt").write_text("0 0.376 0.515 0.674 0.97\n")
    (directory / "classes.txt").write_text("person\n")
    return directory


@pytest.mark.parametrize(
    "read_photo, expected_class, expected_box",
    [
        (data.astronaut, "person", [20, 15, 365, 512]),
        (data.camera, "person", [0, 60, 330, 512]),
        (lambda: data.stereo_motorcycle()[0], "motorbike", [115, 70, 690, 455]),
    ],
)
def test_top_detection_is_the_main_object(read_photo, expected_class, expected_box):
    image = torch.atleast_3d(torch.tensor(read_photo())).permute(2, 0, 1)
    model = CLOD.pretrained()
    (detections,) = model([image])
    assert model.classes[detections["labels"][0]] == expected_class
    assert ops.box_iou(detections["boxes"][0], torch.tensor(expected_box).float()) > 0.6
    assert 1 <= (detections["scores"] >= DRAW_THRESHOLD).sum() <= 2


def test_shipped_configs_describe_the_pretrained_model():
    argv = ["fit", "--out=run", "--config=voc2007", "--config=handcrafted"]
    _, config = cli.parse_arguments(argv)
    model = CLOD.pretrained()
    assert config.rescorer == model.rescorer.settings
    # JSON makes the saved lists comparable with the parsed tuples.
    expected = json.dumps(asdict(model.classifier.settings))
    assert json.dumps(asdict(config.classifier.resolve_defaults())) == expected


def test_commands_default_to_the_pretrained_model_and_write_nothing_there(
    photo_directory, tmp_path
):
    package_files = sorted(PRETRAINED_DIRECTORY.iterdir())
    assert run_cli("predict", photo_directory / "a.jpg", draw=tmp_path / "drawings") == 0
    drawing = read_image(tmp_path / "drawings" / "a.jpg")
    assert (drawing.int() - read_image(photo_directory / "a.jpg")).abs().max() > 100
    options = {"data__root": photo_directory, "data__split": "all", "json": tmp_path / "ap.json"}
    assert run_cli("test", **options) == 0
    assert json.loads((tmp_path / "ap.json").read_text())["ap"]["person"] == pytest.approx(1)
    assert run_cli("test", **options, model="pretrained", report=tmp_path / "report.html") == 0
    assert "person" in (tmp_path / "report.html").read_text()
    assert sorted(PRETRAINED_DIRECTORY.iterdir()) == package_files


def test_external_detections_are_refused(photo_directory, tmp_path, capsys):
    detections_path = tmp_path / "boxes.json"
    detections_path.write_text("[]")
    options = {"detections": detections_path, "out": tmp_path / "results.json"}
    assert run_cli("predict", photo_directory, **options) == 1
    assert "only its own detector" in get_error_line(capsys)


def test_package_data_is_under_30_mb():
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.iterdir()) < 30e6


def test_local_directory_called_pretrained_takes_precedence(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pretrained").mkdir()
    assert len(DeformablePartDetector.load("pretrained").classes) == 20
    model.save("pretrained")
    assert DeformablePartDetector.load("pretrained").classes == model.classes
