import pytest
from layout_fixtures import (
    ImageSpec,
    open_dataset,
    read_objects,
    write_coco,
    write_file,
    write_image,
    write_voc,
    write_xml_pair,
)

from clod_torch import ClodError

IMAGES = [ImageSpec("a.jpg", split="train"), ImageSpec("b.jpg")]


def test_data_set_one_level_down_keeps_its_splits(tmp_path):
    write_voc(tmp_path / "BCCD", IMAGES)
    write_image(tmp_path / "example.jpg")
    write_file(tmp_path / "test.csv", "filename,xmin")
    write_file(tmp_path / "results.json", [])
    assert list(read_objects(open_dataset(tmp_path), "val")) == ["b"]


def test_deeper_data_set_is_suggested(tmp_path):
    write_voc(tmp_path / "archive/BCCD", IMAGES)
    with pytest.raises(ClodError, match=r"pass .*archive/BCCD as --data.root"):
        open_dataset(tmp_path)


def test_several_data_sets_are_listed(tmp_path):
    write_voc(tmp_path / "first", IMAGES)
    write_coco(tmp_path / "second", IMAGES)
    with pytest.raises(ClodError, match=r"several data sets.*first.*second"):
        open_dataset(tmp_path)


def test_labels_that_match_no_image_are_named(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    write_file(tmp_path / "labels/0f3c-a.txt", "0 0.5 0.5 0.2 0.2")
    write_file(tmp_path / "classes.txt", "cat")
    write_file(tmp_path / "notes.json", {"categories": []})
    with pytest.raises(ClodError, match=r"1 YOLO label files have no image.*0f3c-a\.txt"):
        open_dataset(tmp_path)


def test_batches_of_xml_files_are_one_data_set(tmp_path):
    write_xml_pair(tmp_path, "monday/a")
    write_xml_pair(tmp_path, "tuesday/night/a")
    assert list(read_objects(open_dataset(tmp_path))) == ["monday/a.jpg", "night/a.jpg"]


@pytest.mark.parametrize(
    "name, contents, expected",
    [
        ("a.json", {"shapes": [], "imagePath": "a.jpg"}, "LabelMe JSON"),
        ("deep/er/a.json", {"shapes": [], "imagePath": "a.jpg"}, "LabelMe JSON"),
        ("project.json", [{"data": {}, "annotations": []}], "Label Studio JSON"),
        ("_annotations.json", [{"image": "a.jpg", "annotations": []}], "Create ML JSON"),
        ("via.json", {"a.jpg9": {"filename": "a.jpg", "regions": []}}, "VGG Image Annotator"),
        ("annotations.xml", "<annotations><image/></annotations>", "CVAT XML"),
        ("a.xml", "<annotation><object><polygon><pt/></polygon></object></annotation>", "LabelMe"),
        ("a.txt", "Car" + " 0.00" * 14, "KITTI"),
        ("_annotations.csv", "filename,xmin", "CSV"),
    ],
)
def test_unsupported_format_is_named(tmp_path, name, contents, expected):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / name, contents)
    with pytest.raises(ClodError, match=f"{name}.* is {expected}.*not supported"):
        read_objects(open_dataset(tmp_path))


@pytest.mark.parametrize("prefix", ["", "val/"])
def test_class_directories_are_searched_recursively(tmp_path, prefix):
    for name in ("Bus/a", "Bus/night/b", "train/c"):
        write_image(tmp_path / f"{prefix}{name}.jpg")
    objects = read_objects(open_dataset(tmp_path, "classification"), prefix[:-1] or "all")
    actual = {image_id: name for image_id, ((name, _),) in objects.items()}
    assert actual == {"a": "bus", "b": "bus", "c": "train"}
    with pytest.raises(ClodError, match=r"found no VOC XML.*3 images"):
        open_dataset(tmp_path)
