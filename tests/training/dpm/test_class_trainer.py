"""DPM training from end to end, through `clod fit`."""

import shutil

import torch
from helpers import get_error_line, load_samples, run_cli
from PIL import Image

from clod_torch import CLOD, read_image
from clod_torch.io.voc import write_annotation
from clod_torch.ops import box_iou


def test_trained_detector_finds_objects_and_has_filter_images(run_directory, scores):
    assert scores["detector"]["map"] > 0.35
    for name in scores["ap"]:
        assert (
            Image.open(run_directory / "filters" / f"{name}.png").convert("L").getextrema()[1]
            == 255
        )


def copy_with_edge_case_classes(dataset, directory):
    """Copy `dataset` with a class in every image, one of tiny boxes, and one with a single box."""
    shutil.copytree(dataset, directory)
    for index, sample in enumerate(load_samples(dataset)):
        boxes = sample.target["boxes"].tolist() or [[80, 50, 140, 110]]
        objects = [*(("thing", box) for box in boxes), ("speck", [0, 0, 9, 9])]
        if index == 50:
            objects.append(("rare", [9, 9, 70, 70]))
        write_annotation(directory / "Annotations" / f"{sample.id}.xml", objects, sample.size)
    return directory


def test_fit_trains_class_in_every_image_and_names_untrainable_classes(
    dataset_root, config_path, tmp_path, capsys
):
    root = copy_with_edge_case_classes(dataset_root, tmp_path / "voc")
    options = {"config": config_path, "data__root": root, "out": tmp_path / "run"}
    assert run_cli("fit", **options, data__classes=["thing", "rare"]) == 1
    assert "too few or too small boxes of rare" in get_error_line(capsys)
    assert run_cli("fit", **options, detector__features="hog") == 0
    assert "too few or too small boxes of rare, speck" in capsys.readouterr().err

    model = CLOD.load(tmp_path / "run")
    assert model.classes == ["thing"]
    assert all(values.isfinite().all() for values in model.state_dict().values())
    samples = [
        sample for sample in load_samples(dataset_root, "test") if len(sample.target["boxes"])
    ]
    detections = model([read_image(sample.path) for sample in samples])
    best_ious = [
        box_iou(image_detections["boxes"][:3, None], sample.target["boxes"]).max()
        for image_detections, sample in zip(detections, samples, strict=True)
    ]
    assert torch.tensor(best_ious).median() > 0.5
