import logging

import pytest
from layout_fixtures import (
    CAT,
    DOG,
    ImageSpec,
    open_dataset,
    write_file,
    write_voc,
    write_xml_pair,
    write_yolo,
    write_yolo_pair,
)

from clod_torch import CLODDataModule, ClodError
from clod_torch.config import DataConfig


def test_split_directories_may_reuse_file_names(tmp_path):
    images = [ImageSpec(f"{index}.jpg", [DOG, CAT], "train") for index in range(6)]
    write_yolo(tmp_path, images + [ImageSpec(f"{index}.jpg", [DOG]) for index in range(4)])
    data_module = CLODDataModule(DataConfig(root=tmp_path), batch_size=3, num_workers=1)
    assert data_module.classes == ["cat", "dog"]
    assert len(data_module.train_dataloader().dataset) == 6
    images, targets = next(iter(data_module.test_dataloader()))
    assert images[1].shape == (3, 120, 160) and len(data_module.test_dataloader()) == 2
    assert targets[1]["boxes"].tolist() == [DOG[1]]


def test_holdout_is_a_seeded_fraction_of_the_annotated_images(tmp_path, caplog):
    for index in range(21):
        write_xml_pair(tmp_path, f"{index:02}")
    (tmp_path / "00.xml").unlink()
    dataset_index = open_dataset(tmp_path)
    train_indices, held_out = dataset_index.split_train_holdout(seed=0)
    dataset_index.load(train_indices, ["cat"])
    assert "left out 1 images with no annotation" in caplog.text
    assert 0 < len(held_out) < 10 and sorted(train_indices + held_out) == list(range(1, 21))
    assert dataset_index.split_train_holdout(0)[1] == held_out
    assert dataset_index.split_train_holdout(1)[1] != held_out
    assert min(dataset_index.split_train_holdout(0, excluded=range(11))[1]) > 10


def test_identical_default_splits_get_a_holdout(tmp_path):
    for index in range(20):
        write_yolo_pair(tmp_path, f"all/{index}")
    write_file(tmp_path / "data.yaml", "train: images/all\nval: images/all\nnames: [cat]")
    train_indices, held_out = open_dataset(tmp_path).split_train_holdout(0)
    assert 0 < len(held_out) < 10 and sorted(train_indices + held_out) == list(range(20))
    assert open_dataset(tmp_path, train_split="train").split_train_holdout(0)[1] == []


def test_data_set_with_only_a_test_split_cannot_be_fitted(tmp_path):
    write_xml_pair(tmp_path, "test/a")
    with pytest.raises(ClodError, match=r"--data.train_split"):
        open_dataset(tmp_path).split_train_holdout(0)
    with pytest.raises(ClodError, match="its splits are test, all"):
        open_dataset(tmp_path).get_split("tset")


def test_classification_reads_voc_class_lists(tmp_path):
    write_voc(tmp_path, [ImageSpec("a.jpg"), ImageSpec("b.jpg", [CAT])])
    write_file(tmp_path / "ImageSets/Main/dog_val.txt", "a  0\nb 1")
    dataset_index = open_dataset(tmp_path, "classification")
    samples = dataset_index.load(dataset_index.get_split("val"), ["cat", "dog"], "val").samples
    assert [sample.presence.tolist() for sample in samples] == [[1, 0], [1, 1]]


def test_summary_precedes_warnings_which_are_logged_once(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    write_xml_pair(tmp_path, "val/a", [CAT, DOG, ("cat", [4, 4, 5, 5])])
    dataset_index = open_dataset(tmp_path)
    dataset_index.log_summary(dataset_index.get_split("val"), "val")
    dataset_index.load([0], ["cat"])
    assert caplog.messages == [
        f"read {tmp_path}: flat XML layout, split val, 1 image, 2 boxes, 2 classes (cat, dog)",
        f"left out 1 empty boxes: {tmp_path / 'val/a.xml'} (line 4)",
    ]


def test_synthetic_data_is_not_written_among_other_files(tmp_path):
    write_file(tmp_path / "photo.jpg")
    with pytest.raises(ClodError, match="holds other files"):
        open_dataset(tmp_path, synthetic=30)
