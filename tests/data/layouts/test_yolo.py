import pytest
from layout_fixtures import (
    CAT,
    CAT_ROW,
    DOG,
    DOG_ROW,
    open_dataset,
    read_objects,
    write_file,
    write_image,
    write_yolo_pair,
)

from clod_torch import ClodError


@pytest.mark.parametrize(
    "name", ["classes.txt", "labels/labels.txt", "labels/val/_darknet.labels", "pets.names"]
)
def test_names_file_is_found(tmp_path, caplog, name):
    write_yolo_pair(tmp_path, "val/a", DOG_ROW)
    write_file(tmp_path / name, "cat\r\nDog\r\n")
    assert read_objects(open_dataset(tmp_path)) == {"a": [DOG]}
    assert "left out" not in caplog.text


def test_images_may_be_named_like_metadata_files(tmp_path):
    for name in ("labels", "train"):
        write_image(tmp_path / f"{name}.jpg")
        write_file(tmp_path / f"{name}.txt", CAT_ROW)
    write_file(tmp_path / "pets.names", "cat")
    dataset_index = open_dataset(tmp_path)
    assert read_objects(dataset_index) == {"labels": [CAT], "train": [CAT]}
    assert dataset_index.train_split is None


def test_conflicting_names_files_are_refused(tmp_path):
    for split, names in {"train": "cat\ndog", "val": "dog\ncat"}.items():
        write_yolo_pair(tmp_path, f"{split}/a")
        write_file(tmp_path / "labels" / split / "classes.txt", names)
    with pytest.raises(ClodError, match="number the classes differently"):
        open_dataset(tmp_path)


def test_unpaired_files_are_counted_and_named(tmp_path, caplog):
    write_file(tmp_path / "classes.txt", "cat")
    write_yolo_pair(tmp_path, "sky", None)
    write_yolo_pair(tmp_path, "été", None)
    write_file(tmp_path / "labels/%C3%A9t%C3%A9.txt", CAT_ROW)
    write_file(tmp_path / "labels/README.txt", "Exported on Monday")
    orphan_path = write_file(tmp_path / "labels/old/gone.txt", CAT_ROW)
    write_file(tmp_path / "images/phone.heic")
    assert read_objects(open_dataset(tmp_path)) == {"sky": [], "été": [CAT]}
    assert f"left out 1 label files with no image: {orphan_path}" in caplog.text
    assert "1 images have no label file, and count as background" in caplog.text
    assert "phone.heic" in caplog.text and "%C3%A9t%C3%A9.txt" in caplog.text


def test_directory_without_labels_is_not_background_in_a_flat_layout(tmp_path):
    write_file(tmp_path / "classes.txt", "cat")
    write_image(tmp_path / "batch/a.jpg")
    write_file(tmp_path / "batch/a.txt", CAT_ROW)
    write_image(tmp_path / "todo/b.jpg")
    assert read_objects(open_dataset(tmp_path)) == {"a": [CAT]}


def test_unlabeled_split_is_not_a_default(tmp_path):
    write_yolo_pair(tmp_path, "val/a")
    write_yolo_pair(tmp_path, "test/b", None)
    write_file(tmp_path / "data.yaml", "val: images/val\ntest: images/test\nnames: [cat]")
    assert open_dataset(tmp_path).test_split == "val"


@pytest.mark.parametrize(
    "yaml_name, paths",
    [
        ("cfg/pets.yaml", "path: ../datasets/pets\nval: images/x"),
        ("pets.yaml", "path: pets\nval: images/x"),
        ("cfg/pets.yaml", "path: {root}\nval: [images/x]\ntest:"),
        ("cfg/pets.yaml", "val: datasets/pets/images/x"),
        ("datasets/pets/a.yml", "path: /content/gone\nval: images/x"),
        ("datasets/pets/a.yml", "val: D:\\work\\pets\\images\\x"),
        ("datasets/pets/a.yml", "validation: ../images/x\ntest: ../test/images"),
    ],
)
def test_yaml_paths_are_resolved(tmp_path, yaml_name, paths):
    root = tmp_path / "datasets/pets"
    write_yolo_pair(root, "x/a")
    write_yolo_pair(root, "test/b")
    marker_path = tmp_path / "downloaded"
    text = f"{paths.format(root=root)}\nnames: [cat]\ndownload: touch {marker_path}"
    dataset_index = open_dataset(write_file(tmp_path / yaml_name, text))
    assert read_objects(dataset_index, dataset_index.test_split) == {"a": [CAT]}
    assert not marker_path.exists()


def test_yaml_splits_take_precedence_over_directory_names(tmp_path, caplog):
    for name in ("train/a", "train/deep/b", "extra/c", "val/d", "test/e", "unused/f"):
        write_yolo_pair(tmp_path, name)
    text = "train: [images/train, images/extra, images/val]\nval: images/test\nnc: 1"
    write_file(tmp_path / "config.yaml", text)
    write_file(tmp_path / "hyperparameters.yaml", "lr: 0.1")
    dataset_index = open_dataset(tmp_path)
    assert list(read_objects(dataset_index, "train")) == ["a", "b", "c", "d"]
    assert read_objects(dataset_index, "valid") == {"e": [("class_0", CAT[1])]}
    assert "1 annotated images are in no split: f" in caplog.text


def test_missing_listed_images_are_named(tmp_path, caplog):
    write_yolo_pair(tmp_path, "a")
    write_file(tmp_path / "v.txt", "./images/a.jpg\n./images/gone.jpg")
    write_file(tmp_path / "data.yaml", "val: v.txt\ntest: t.txt\nnames: [cat]")
    empty_path = write_file(tmp_path / "t.txt")
    assert list(read_objects(open_dataset(tmp_path), "val")) == ["a"]
    assert "1 listed images that are missing or unsupported: ./images/gone.jpg" in caplog.text
    assert f"1 declared paths hold no images: {empty_path}" in caplog.text


def test_several_yaml_files_are_refused(tmp_path):
    write_yolo_pair(tmp_path, "a")
    paths = [write_file(tmp_path / name, "names: [cat]") for name in ("a.yaml", "b.yaml")]
    with pytest.raises(ClodError, match=r"a\.yaml, b\.yaml: pass one"):
        open_dataset(tmp_path)
    assert read_objects(open_dataset(paths[1])) == {"a": [CAT]}


def test_darknet_paths_are_relative_to_its_working_directory(tmp_path):
    write_image(tmp_path / "data/obj/a.jpg")
    write_file(tmp_path / "data/obj/a.txt", CAT_ROW)
    write_file(tmp_path / "data/subset.txt", "data/obj/a.jpg")
    write_file(tmp_path / "data/pets.list", "cat")
    text = "# valid = gone.txt\nclasses=1\nvalid  = data/subset.txt\nnames=data/pets.list"
    dataset_index = open_dataset(write_file(tmp_path / "cfg/pets.data", text))
    assert read_objects(dataset_index, dataset_index.test_split) == {"a": [CAT]}
