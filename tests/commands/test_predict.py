import io
import json
import re
import shutil
import sys

import pandas as pd
import pytest
from helpers import get_error_line, load_samples, run_cli
from PIL import Image
from torch.testing import assert_close

from clod_torch import CLOD, ClodError, draw_detections, predict
from clod_torch.config import PredictConfig
from clod_torch.structures import select_rows


@pytest.fixture
def image_path(dataset_root):
    return dataset_root / "JPEGImages" / "synthetic_0001.jpg"


@pytest.fixture
def model_options(run_directory, config_path):
    return {"model": run_directory, "config": config_path}


@pytest.mark.parametrize(
    "output_name, results_format",
    [
        ("results.json", None),
        ("results.csv", None),
        ("results", "csv"),
        ("results", None),
        ("results", "yolo"),
    ],
)
def test_predict_then_evaluate_matches_test(
    dataset_root, config_path, run_directory, scores, tmp_path, output_name, results_format
):
    image_paths = [sample.path for sample in load_samples(dataset_root, "test")]
    results_path, scores_path = tmp_path / output_name, tmp_path / "ap.json"
    options = {
        "model": run_directory,
        "out": results_path,
        "format": results_format,
        "config": config_path,
    }
    assert run_cli("predict", *image_paths, **options) == 0
    assert (
        run_cli("evaluate", detections=results_path, data__root=dataset_root, json=scores_path) == 0
    )
    assert json.loads(scores_path.read_text())["ap"] == pytest.approx(scores["ap"], abs=1e-3)


def test_predict_reports_a_truncated_image_and_writes_the_others(
    dataset_root, config_path, run_directory, tmp_path, capsys
):
    image_directory, drawing_directory = tmp_path / "mes photos", tmp_path / "drawings"
    image_directory.mkdir()
    image = Image.open(dataset_root / "JPEGImages" / "synthetic_0001.jpg")
    sizes = {"original": image.size, "pixel": (1, 1), "row": (10_000, 1), "large": (5600, 4200)}
    for name, size in sizes.items():
        image.resize(size).save(image_directory / f"{name}.JPEG", quality=95)
    contents = (image_directory / "original.JPEG").read_bytes()
    (image_directory / "partial.jpg").write_bytes(contents[:3000])
    options = {"model": run_directory, "out": tmp_path / "results.json", "config": config_path}

    status = run_cli("predict", image_directory, **options, draw=drawing_directory, draw_parts=True)
    assert status == 1
    assert re.search(r"partial\.jpg.*truncated(.|\n)*1 of 5 images", capsys.readouterr().err)
    assert {path.stem for path in drawing_directory.glob("*.jpg")} == sizes.keys()
    records = json.loads((tmp_path / "results.json").read_text())
    large_image_boxes = [record["bbox"] for record in records if record["image_id"] == "large"]
    assert 4000 < max(left + width for left, _, width, _ in large_image_boxes) <= 5600.01
    assert any(record["image_id"] == "original" for record in records)

    assert run_cli("predict", image_directory, **options, draw=image_directory) == 1
    assert "contains the input images" in get_error_line(capsys)


@pytest.mark.parametrize("options, threshold", [({}, 0.5), ({"min_score": 0.0}, 0)])
def test_predict_without_outputs_prints_the_detections(
    image_path, model, model_options, capsys, options, threshold
):
    assert run_cli("predict", image_path, **model_options, **options) == 0
    heading, _, *rows, summary = capsys.readouterr().out.splitlines()
    (record,) = model([image_path])
    expected = select_rows(record, record["scores"] >= threshold)
    assert heading.startswith(f"{image_path}: {len(rows)} detection")
    assert summary.startswith(f"1 image: {len(rows)} detection")
    assert len(rows) == len(expected["scores"]) > 0
    for index, (name, score, *box) in enumerate(map(str.split, rows)):
        assert name == model.classes[expected["labels"][index]]
        assert float(score) == pytest.approx(expected["scores"][index].item(), abs=1e-3)
        assert [*map(int, box)] == expected["boxes"][index].round().tolist()


def test_predict_prints_escaped_names_despite_an_unreadable_image(
    image_path, model_options, tmp_path, monkeypatch
):
    (image_directory := tmp_path / "images").mkdir()
    shutil.copy(image_path, image_directory / "猫\n.jpg")
    (image_directory / "empty.jpg").touch()
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run_cli("predict", image_directory, **model_options, min_score=1) == 1
    assert rb"\u732b\n.jpg: 0 detections" in stream.buffer.getvalue()


def test_filters_apply_to_written_and_drawn_detections(
    image_path, model, model_options, tmp_path, capsys
):
    (record,) = model([image_path])
    label = int(record["labels"].mode().values)
    class_scores = record["scores"][record["labels"] == label]
    min_score = float(class_scores[-2:].mean())
    assert len(record["scores"]) > len(class_scores) > 1 and min_score < 0.5
    expected = select_rows(record, (record["labels"] == label) & (record["scores"] >= min_score))
    out, draw = tmp_path / "results.csv", tmp_path / "drawings"
    filters = {"min_score": min_score, "classes": model.classes[label].upper()}

    assert run_cli("predict", image_path, **model_options, **filters, out=out, draw=draw) == 0
    table = pd.read_csv(out)
    assert set(table.class_name) == {model.classes[label]}
    assert table.score.tolist() == pytest.approx(expected["scores"].tolist())
    *_, written_line, drawn_line = capsys.readouterr().out.splitlines()
    assert re.fullmatch(rf"wrote {len(table)} detections? to {re.escape(str(out))}", written_line)
    assert drawn_line == f"drew 1 image into {draw}"
    drawing = draw_detections(image_path, expected, model.classes, min_score=None)
    drawing.save(reference := io.BytesIO(), "JPEG", quality=90)
    assert (draw / image_path.name).read_bytes() == reference.getvalue()

    assert run_cli("predict", image_path, **model_options, out=out) == 0
    assert len(pd.read_csv(out)) == len(record["scores"])
    assert run_cli("predict", image_path, **model_options, classes="fish,cat") == 1
    assert "no class named cat; its classes are fish, house, vase" in get_error_line(capsys)


def test_predict_returns_the_models_detections(image_path, model, run_directory, tmp_path, capsys):
    actual = predict(PredictConfig(images=[str(image_path)], model=str(run_directory)))
    assert (actual.paths, actual.classes) == ([image_path], model.classes)
    assert_close(actual.detections, model([image_path]))
    assert capsys.readouterr().out == ""
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(ClodError, match="1 of 2 images") as error:
        predict(PredictConfig(images=[tmp_path / "empty.jpg", image_path], model=run_directory))
    assert error.value.predictions.paths == [image_path]


def test_predict_prints_and_writes_class_scores(image_path, model, tmp_path, capsys):
    CLOD(None, model.classifier, None).save(tmp_path / "model")
    expected = dict(zip(model.classes, model.classifier([image_path])[0].tolist(), strict=True))
    options = {"model": tmp_path / "model"}
    assert run_cli("predict", image_path, **options) == 0
    _, _, *rows, summary = capsys.readouterr().out.splitlines()
    names = sorted(expected, key=expected.get, reverse=True)
    assert [row.split() for row in rows] == [[name, f"{expected[name]:.3f}"] for name in names]
    assert summary == f"classified 1 image (1 {names[0]})"

    out = tmp_path / "scores.csv"
    assert run_cli("predict", image_path, **options, classes=["vase", "fish"], out=out) == 0
    del expected["house"]
    assert pd.read_csv(out, index_col="class_name").score.to_dict() == pytest.approx(expected)
    assert run_cli("predict", image_path, **options, min_score=0.5) == 1
    assert "min_score=0.5 filters detections" in get_error_line(capsys)


def test_csv_from_test_evaluates_to_the_same_scores(dataset_root, model_options, scores, tmp_path):
    out, scores_path = tmp_path / "results.csv", tmp_path / "ap.json"
    options = {"data__root": dataset_root, "out": out, "report": tmp_path / "report.html"}
    assert run_cli("test", **model_options, **options) == 0
    assert run_cli("evaluate", detections=out, data__root=dataset_root, json=scores_path) == 0
    assert json.loads(scores_path.read_text())["ap"] == scores["ap"]
