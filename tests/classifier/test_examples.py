"""The selection and labeling of the classifier's training examples."""

import shutil

import pytest
import torch
from helpers import CLASSES, load_samples, run_cli
from PIL import Image

from clod_torch import CLOD, read_image
from clod_torch.classifier.examples import select_image_examples, select_region_examples
from clod_torch.structures import ImageSize, Sample

#: Ten disjoint boxes in a row.
BOXES = torch.arange(10.0)[:, None] * torch.tensor([10, 0, 10, 0]) + torch.tensor([0, 0, 9, 9])


@pytest.mark.parametrize(
    "source, max_examples, expected_signs",
    [
        ("boxes", 9, [[1, -1], [-1, 1]]),
        ("false_alarms", 9, [[1, 0], [0, 1], [-1, 0], [0, -1], [-1, 0]]),
        ("both", 4, [[1, -1], [-1, 1], [-1, -1], [-1, -1]]),
        ("both", 9, [[1, -1], [-1, 1], [-1, 0], [-1, -1], [-1, -1]]),
    ],
)
def test_region_examples_have_the_expected_signs(source, max_examples, expected_signs):
    target = {
        "boxes": BOXES[:3],
        "labels": torch.tensor([0, 1, 0]),
        "difficult": torch.tensor([False, False, True]),
        "crowd": torch.zeros(3).bool(),
    }
    sample = Sample("", None, target, torch.ones(2))
    candidates = {
        "boxes": BOXES[:5],
        "scores": torch.arange(5.0),
        "labels": torch.tensor([0, 0, 0, 1, 0]),
    }
    examples = select_region_examples([sample], [candidates], source, max_examples, seed=0)
    assert examples.signs.tolist() == expected_signs


def test_image_examples_are_whole_images_balanced_by_class():
    presences = torch.tensor([[1, -1], [1, -1], [1, -1], [-1, 1]])
    images = [
        (Sample("", None, None, presence), ImageSize(10 + index, 20))
        for index, presence in enumerate(presences)
    ]
    examples = select_image_examples(images, max_examples=2, seed=0)
    assert examples.signs.tolist() == [[1, -1], [-1, 1]]
    for index, regions in enumerate(examples.regions):
        expected = [[0, 0, 20, 10 + index]] if index in examples.image_index else []
        assert regions.boxes.tolist() == expected


def test_image_examples_balance_images_with_no_class_as_another_class():
    presences = torch.tensor([[-1, -1]] * 20 + [[1, -1], [-1, 1]])
    images = [(Sample("", None, None, presence), ImageSize(10, 20)) for presence in presences]
    examples = select_image_examples(images, max_examples=3, seed=0)
    assert examples.signs.tolist() == [[-1, -1], [1, -1], [-1, 1]]


def write_object_crops(samples, root):
    """Write each object into its class's directory under `root`, and return their number."""
    crop_count = 0
    for sample in samples:
        boxes, labels = sample.target["boxes"].tolist(), sample.target["labels"].tolist()
        for box, label in zip(boxes, labels, strict=True):
            crop_count += 1
            directory = root / CLASSES[label]
            directory.mkdir(parents=True, exist_ok=True)
            Image.open(sample.path).crop(box).save(directory / f"{crop_count}.png")
    return crop_count


def compute_box_accuracy(classifier, samples):
    is_correct = []
    for sample in samples:
        encoding = classifier.join_encodings(classifier.encode([read_image(sample.path)]))
        for vectors in classifier.pool_boxes(encoding, 0, sample.target["boxes"]):
            is_correct.append(classifier.svm(vectors).argmax(1) == sample.target["labels"])
    return torch.cat(is_correct).float().mean()


def test_weakly_labeled_images_improve_the_classifier(
    dataset_root, config_path, detections_path, tmp_path, capsys
):
    train_samples, test_samples = (
        load_samples(dataset_root, "trainval"),
        load_samples(dataset_root, "test"),
    )
    tagged_root = tmp_path / "tagged"
    crop_count = write_object_crops(train_samples[4:], tagged_root)
    for duplicate in train_samples[0], test_samples[0]:
        shutil.copy(duplicate.path, tagged_root / CLASSES[0])
    split_path = tmp_path / "split.txt"
    split_path.write_text("\n".join(sample.id for sample in train_samples[:4]))
    options = {"config": config_path, "data__root": dataset_root, "data__train_split": split_path}
    options |= {"detections": detections_path}
    assert run_cli("fit", out=tmp_path / "baseline", **options) == 0
    assert run_cli("fit", out=tmp_path / "extended", tagged__root=tagged_root, **options) == 0
    assert f"adding {crop_count} tagged images, and leaving out 2" in capsys.readouterr().err
    baseline_accuracy, extended_accuracy = (
        compute_box_accuracy(CLOD.load(tmp_path / name).classifier, test_samples)
        for name in ("baseline", "extended")
    )
    assert extended_accuracy > baseline_accuracy + 0.05
