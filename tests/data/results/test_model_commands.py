"""`test` and `predict` match results files to the right images and classes, or refuse them."""

import json
import shutil

import pytest
from helpers import (
    CLASSES,
    get_error_line,
    load_samples,
    make_noisy_detections,
    run_cli,
    write_coco_data_set,
)

from clod_torch.io import coco


@pytest.fixture
def coco_root(dataset_root, tmp_path):
    """A COCO data set, and `boxes.json`: its ground-truth boxes, identified by ids alone."""
    write_coco_data_set(load_samples(dataset_root)[:4], tmp_path / "photos")
    annotations = json.loads((tmp_path / "photos" / "annotations.json").read_text())["annotations"]
    records = [annotation | {"score": -0.5} for annotation in annotations]
    (tmp_path / "boxes.json").write_text(json.dumps(records))
    return tmp_path / "photos"


def read_boxes(path):
    records = json.loads(path.read_text())
    return sorted(
        (record["file_name"], record["category_name"], record["bbox"]) for record in records
    )


def get_expected_boxes(tmp_path):
    return sorted(
        (
            f"frame_{record['image_id'] - 1}.jpg",
            CLASSES[record["category_id"] // 10 - 1],
            record["bbox"],
        )
        for record in json.loads((tmp_path / "boxes.json").read_text())
    )


def test_predict_matches_ids_through_the_annotation_file(
    coco_root, run_directory, tmp_path, capsys
):
    options = {
        "model": run_directory,
        "detections": tmp_path / "boxes.json",
        "out": tmp_path / "r.json",
    }
    assert run_cli("predict", coco_root, **options) == 0
    assert read_boxes(tmp_path / "r.json") == get_expected_boxes(tmp_path)

    (tmp_path / "r.json").unlink()
    (tmp_path / "elsewhere").mkdir()
    annotation_path = shutil.move(coco_root / "annotations.json", tmp_path / "elsewhere")
    assert run_cli("predict", coco_root, **options) == 1
    assert "integer image_id" in get_error_line(capsys)
    assert run_cli("predict", coco_root, **options, detection_classes=annotation_path) == 0
    assert read_boxes(tmp_path / "r.json") == get_expected_boxes(tmp_path)


def test_predict_uses_the_models_category_ids(coco_root, model, tmp_path):
    model.category_ids = [10, 20, 30]
    model.save(tmp_path / "model")
    records = json.loads((tmp_path / "boxes.json").read_text())
    named = [record | {"file_name": f"frame_{record['image_id'] - 1}.jpg"} for record in records]
    (tmp_path / "named.json").write_text(json.dumps(named))
    options = {"detections": tmp_path / "named.json", "out": tmp_path / "r.json"}
    assert run_cli("predict", coco_root, model=tmp_path / "model", **options) == 0
    assert read_boxes(tmp_path / "r.json") == get_expected_boxes(tmp_path)


def write_results(path, samples, score_offset):
    records = [
        record | {"category_name": CLASSES[record["category_id"]]}
        for sample, detections in zip(samples, make_noisy_detections(samples), strict=True)
        for shifted in [detections | {"scores": detections["scores"] + score_offset}]
        for record in coco.make_box_records(sample.id, shifted, [0, 1, 2])
    ]
    coco.write_records(path, records)
    return path


def test_results_for_other_images_are_refused(dataset_root, run_directory, tmp_path, capsys):
    path = write_results(tmp_path / "boxes.json", load_samples(dataset_root, "trainval"), -1)
    image = load_samples(dataset_root, "test")[0].path
    for argv in ["test", "--data.root", dataset_root], ["predict", image]:
        assert run_cli(*argv, model=run_directory, detections=path, out=tmp_path / "r.json") == 1
        assert "none of its detections" in get_error_line(capsys)


@pytest.mark.parametrize("image_count, exit_status", [(2, 0), (21, 1)])
def test_a_model_of_margins_refuses_probabilities(
    dataset_root, run_directory, tmp_path, capsys, image_count, exit_status
):
    samples = load_samples(dataset_root)[:image_count]
    options = {
        "detections": write_results(tmp_path / "boxes.json", samples, 0),
        "model": run_directory,
    }
    assert run_cli("predict", samples[0].path, **options, out=tmp_path / "r.json") == exit_status
    assert ("fitted on margins" in capsys.readouterr().err) == bool(exit_status)
