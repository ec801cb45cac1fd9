"""`CLOD`: saving, loading, inference and rescoring."""

import json
import shutil
from functools import partial

import pytest
import torch
from helpers import CLASSES, has_equal_state, make_random_boxes, make_random_image, run_cli
from torch import nn
from torch.testing import assert_close

from clod_torch import CLOD, ClodError, DeformablePartDetector, read_image, relabel
from clod_torch.ops.chunking import limit_threads, map_in_threads


@pytest.fixture
def image(dataset_root):
    return read_image(dataset_root / "JPEGImages" / "synthetic_0001.jpg")


def upscale_image(image, factor):
    return image.repeat_interleave(factor, 1).repeat_interleave(factor, 2)


def test_save_and_load_preserve_the_model(model, image, tmp_path):
    model.save(tmp_path)
    loaded = CLOD.load(tmp_path)
    assert has_equal_state(loaded, model)
    assert loaded.classes == CLASSES
    assert_close(loaded([image]), model([image]), atol=0, rtol=0)
    with pytest.raises(ClodError, match="already holds a model"):
        model.save(tmp_path)
    with pytest.raises(ClodError, match="not fitted on a backbone module"):
        CLOD.load(tmp_path, backbone=nn.AvgPool2d(32))


def test_saved_model_records_the_resolved_defaults(run_directory):
    settings = json.loads((run_directory / "model.json").read_text())["classifier"]
    assert settings["encoder"] == "bag_of_words"
    assert settings["pyramid"] == [[1, 1], [1, 2], [2, 3]]


def test_detector_saves_alone_and_loads_a_subset_of_classes(model, run_directory, image, tmp_path):
    model.detector.save(tmp_path)
    for directory in (tmp_path, run_directory):
        loaded = DeformablePartDetector.load(directory)
        assert has_equal_state(loaded, model.detector)
        assert loaded.settings == model.detector.settings
    load_detector = partial(DeformablePartDetector.load, tmp_path, voting=False)
    vase_detector = load_detector(classes=["vase"], score_threshold=-1.0)
    (actual,) = vase_detector([image])
    (reference,) = load_detector()([image])
    expected_scores = reference["scores"][(reference["labels"] == 2) & (reference["scores"] > -1)]
    assert len(expected_scores)
    assert actual["labels"].tolist() == [0] * len(expected_scores)
    assert_close(actual["scores"], expected_scores)
    with pytest.raises(ClodError, match="no model for cat"):
        DeformablePartDetector.load(tmp_path, classes=["cat"])
    with pytest.raises(ClodError, match="only a detector"):
        CLOD.load(tmp_path)
    with pytest.raises(ClodError, match="already holds"):
        vase_detector.save(tmp_path)


def test_fit_on_a_saved_detector_gives_the_same_model(
    dataset_root, config_path, run_directory, model, tmp_path
):
    options = {"detector__model": run_directory, "detector__training__parts": 1, "out": tmp_path}
    assert run_cli("fit", config=config_path, data__root=dataset_root, **options) == 0
    assert has_equal_state(CLOD.load(tmp_path), model)
    empty_list_path = tmp_path / "empty.txt"
    empty_list_path.touch()
    options |= {"detector_images": empty_list_path, "out": tmp_path / "out_of_sample"}
    assert run_cli("fit", config=config_path, data__root=dataset_root, **options) == 0
    assert not has_equal_state(CLOD.load(options["out"]).rescorer, model.rescorer)


def test_load_error_names_the_corruption(run_directory, tmp_path):
    description = json.loads((run_directory / "model.json").read_text())

    def encode_description(**changes):
        return json.dumps(description | changes).encode()

    corruptions = [
        (
            "model.safetensors",
            (run_directory / "model.safetensors").read_bytes()[:-1] + b"?",
            "damaged",
        ),
        ("model.json", b"{", "model.json"),
        ("model.json", encode_description(format_version=99), "newer"),
        ("model.json", encode_description(classes=["a"]), "do not fit"),
        ("model.json", encode_description(detector={"x": 1}), "'x'"),
        ("model.json", encode_description(classifier=None), "cannot read the model"),
    ]
    for name, contents, message in corruptions:
        shutil.copytree(run_directory, tmp_path, dirs_exist_ok=True)
        (tmp_path / name).write_bytes(contents)
        with pytest.raises(ClodError, match=message):
            CLOD.load(tmp_path)
    with pytest.raises(ClodError, match="absent"):
        CLOD.load(tmp_path / "absent")


def test_detections_do_not_depend_on_dtype_autocast_or_batch(model, image):
    (expected,) = model([image])
    assert (expected["scores"].diff() <= 0).all()
    assert expected["scores"].min() > 0 and expected["scores"].max() < 1
    with torch.autocast("cpu", torch.bfloat16):
        _, actual, empty = model([make_random_image(50, 300), image / 255, make_random_image(5, 5)])
    assert_close(actual, expected)
    assert empty["boxes"].shape == (0, 4)
    assert model([]) == []


def test_threaded_detection_preserves_image_order(model, image):
    images = [make_random_image(300 + 20 * seed, 400, seed) for seed in range(3)] + [image]
    with limit_threads(1):
        expected = model.detector(images)
    with limit_threads(3):
        assert_close(model.detector(images), expected)
        assert map_in_threads(lambda _: torch.get_num_threads(), "abc", image.device) == [1, 1, 1]
        assert torch.get_num_threads() == 3


def test_boxes_of_a_downscaled_image_are_in_its_original_coordinates(model, image):
    model.detector.settings.max_side = model.classifier.settings.max_side = 224
    (expected,) = model([image])
    (actual,) = model([upscale_image(image, 4)])
    assert_close(actual, expected | {"boxes": 4 * expected["boxes"]}, atol=1e-3, rtol=0)


def test_boxes_of_a_24_megapixel_image_are_in_its_original_coordinates(model, image):
    small_image = image[:, :160, :224]
    large_image = upscale_image(small_image, 26)
    assert large_image[0].numel() > 24e6
    model.detector.settings.max_side = model.classifier.settings.max_side = 224
    (expected,) = model([small_image])
    (actual,) = model([large_image])
    assert len(expected["boxes"])
    assert_close(actual["boxes"][:1] / 26, expected["boxes"][:1], atol=0.5, rtol=0)


def test_rescore_keeps_thousands_of_candidates_and_validates_labels(model, image):
    candidates = {
        "boxes": make_random_boxes(5000, 300) - 40,
        "scores": torch.randn(5000),
        "labels": torch.randint(3, (5000,)),
    }
    (actual,) = model.rescore([image], [candidates | {"index": torch.arange(5000)}])
    assert torch.equal(actual["boxes"], candidates["boxes"][actual["index"]])
    assert actual["index"].sort().values.tolist() == list(range(5000))
    with pytest.raises(ClodError, match="label 3"):
        model.rescore([image], [candidates | {"labels": candidates["labels"] + 1}])
    (relabeled,) = relabel([candidates], ["Vase", "car", "fish"], model.classes)
    expected_labels = [2 - label for label in candidates["labels"].tolist() if label != 1]
    assert relabeled["labels"].tolist() == expected_labels
