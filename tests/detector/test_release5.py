"""The detector against the outputs of the original voc-release5 program."""

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torch.testing import assert_close

from clod_torch import ClodError, DeformablePartDetector, ops, read_image
from clod_torch.detector.pyramids import PyramidBatch, compute_image_pyramids
from clod_torch.detector.regression import predict_boxes

CLASSES = ["car", "bicycle", "person", "train", "bottle"]
IMAGE_IDS = ["000034", "000061", "000084"]
COMPONENTS_PER_CLASS = 6


@pytest.fixture(scope="module")
def reference_directory(reference_data):
    return reference_data / "release5-reference"


@pytest.fixture(scope="module")
def images(reference_directory):
    return [read_image(reference_directory / f"{image_id}.png") for image_id in IMAGE_IDS]


@pytest.fixture(scope="module")
def reference_detections(reference_directory):
    """Arrays `<image>_<class>_<stage>`, whose rows are (x1, y1, x2, y2, component, score)."""
    return np.load(reference_directory / "detections.npz")


@pytest.fixture(scope="module")
def detector(reference_data):
    return DeformablePartDetector.from_release5(
        reference_data / "release5", classes=CLASSES, score_threshold=-1.0, exhaustive=True
    )


def convert_boxes(rows):
    """Convert voc-release5's 1-based inclusive boxes to 0-based half-open ones."""
    return torch.tensor(rows[..., :4]).float() - torch.tensor([1, 1, 0, 0])


def convert_components(rows, label):
    """Convert 1-based components within a class to indices into the scanner's components."""
    return torch.tensor(COMPONENTS_PER_CLASS * label + rows[..., 4].astype(int) - 1)


def test_hog_and_resize_match_reference(reference_directory):
    expected = np.load(reference_directory / "features.npz")
    image = read_image(reference_directory / "000084.png")
    for cell_size in (4, 8):
        actual = ops.hog(image, cell_size).permute(1, 2, 0)
        assert_close(actual, torch.tensor(expected[f"hog{cell_size}"]), atol=1e-5, rtol=0)
    resized = ops.resize_area(torch.tensor(expected["crop"]).permute(2, 0, 1), 0.7)
    assert_close(resized.permute(1, 2, 0), torch.tensor(expected["crop_resized"]).float())


@pytest.mark.parametrize("image_id", IMAGE_IDS)
def test_pyramid_matches_reference(reference_directory, image_id):
    expected = np.load(reference_directory / "pyramid.npz")
    levels, scales = ops.feature_pyramid(read_image(reference_directory / f"{image_id}.png"))
    assert scales == pytest.approx(expected[f"{image_id}_scales"])
    assert [list(level.shape[1:]) for level in levels] == expected[f"{image_id}_sizes"].tolist()
    sums = [float(level.sum()) for level in levels]
    assert sums == pytest.approx(expected[f"{image_id}_channel_sums"].sum(1).tolist(), rel=1e-2)


def test_scores_before_nms_match_reference(images, reference_detections, detector):
    scanner, errors = detector.get_scanner(), []
    for image_id, image in zip(IMAGE_IDS, images, strict=True):
        pyramids = PyramidBatch(
            compute_image_pyramids([image], detector.features, 10), image.device
        )
        placements = scanner.search_exhaustive(pyramids, -1.2, 10**6)
        boxes = scanner.compute_root_boxes(pyramids, placements)
        for label, class_name in enumerate(CLASSES):
            for row in reference_detections[f"{image_id}_{class_name}_raw"]:
                is_match = (boxes - convert_boxes(row)).abs().amax(1) < 0.01
                is_match &= placements.component == convert_components(row, label)
                scores = placements.score[is_match]
                errors.append(abs(float(scores[0]) - row[5]) if len(scores) else np.inf)
    assert len(errors) == 629
    assert np.median(errors) < 0.002
    assert np.mean(np.array(errors) < 0.01) >= 0.95


def test_box_prediction_from_reference_parts_matches_reference(reference_detections, detector):
    box_count = 0
    for image_id in IMAGE_IDS:
        for label, class_name in enumerate(CLASSES):
            prefix = f"{image_id}_{class_name}"
            filter_boxes = convert_boxes(reference_detections[f"{prefix}_parts"])
            rows = reference_detections[f"{prefix}_nms"][: len(filter_boxes)]
            expected = convert_boxes(reference_detections[f"{prefix}_pred"][: len(filter_boxes)])
            weights = detector.regression.flatten(0, 1)[convert_components(rows, label)]
            actual = predict_boxes(convert_boxes(rows), filter_boxes, weights)
            assert_close(actual, expected, atol=0.01, rtol=0)
            box_count += len(rows)
    assert box_count > 30


@pytest.mark.parametrize("stage", ["nms", "bbox"])
def test_detections_match_reference(images, reference_detections, detector, stage, monkeypatch):
    monkeypatch.setattr(detector.settings, "box_prediction", stage == "bbox")
    box_errors, part_errors = [], []
    for image_id, actual in zip(IMAGE_IDS, detector(images, parts=True), strict=True):
        for label, class_name in enumerate(CLASSES):
            prefix = f"{image_id}_{class_name}"
            rows = reference_detections[f"{prefix}_{stage}"]
            class_mask = actual["labels"] == label
            assert actual["scores"][class_mask].tolist() == pytest.approx(rows[:, 5], abs=0.05)
            box_errors += (actual["boxes"][class_mask] - convert_boxes(rows)).abs().amax(1).tolist()
            if stage == "nms":
                expected_parts = convert_boxes(reference_detections[f"{prefix}_parts"])[:, 1:]
                differences = actual["parts"][class_mask][:5] - expected_parts
                part_errors += differences.abs().amax(2).flatten().tolist()
    # Resizing in float32 can swap two placements whose scores are nearly equal.
    assert np.mean(np.array(box_errors) < 0.01) > 0.9
    if stage == "nms":
        assert np.mean(np.array(part_errors) < 0.01) > 0.9


def test_pruning_recalls_high_scoring_detections(images, detector, monkeypatch):
    exhaustive_detections = detector(images)
    monkeypatch.setattr(detector.settings, "exhaustive", False)
    is_recalled = []
    for actual, expected in zip(detector(images), exhaustive_detections, strict=True):
        is_match = ops.box_iou(expected["boxes"][:, None], actual["boxes"]) >= 0.5
        is_match &= expected["labels"][:, None] == actual["labels"]
        is_recalled += is_match.any(1)[expected["scores"] > -0.95].tolist()
        assert_close(actual["scores"][0], expected["scores"][0], atol=1e-4, rtol=0)
    assert len(is_recalled) > 15
    assert np.mean(is_recalled) > 0.9


def test_from_release5_names_invalid_path(tmp_path):
    savemat(tmp_path / "other_final.mat", {"x": 1})
    (tmp_path / "text.mat").write_text("not a model")
    (tmp_path / "empty").mkdir()
    for name in ("other_final.mat", "text.mat", "absent.mat", "empty"):
        with pytest.raises(ClodError, match=name):
            DeformablePartDetector.from_release5(tmp_path / name)
