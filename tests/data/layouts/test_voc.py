import pytest
from layout_fixtures import (
    CAT,
    DOG,
    format_xml,
    open_dataset,
    read_objects,
    write_file,
    write_image,
    write_xml_pair,
)


def write_tree(root, names):
    for name in names:
        write_image(root / "JPEGImages" / f"{name}.jpg")
        write_file(root / "Annotations" / f"{name}.xml", format_xml())


@pytest.mark.parametrize("root", [".", "VOCdevkit", "VOCdevkit/VOC2007"])
def test_tree_is_found_from_its_parents(tmp_path, root):
    write_tree(tmp_path / "VOCdevkit/VOC2007", "abc")
    write_file(tmp_path / "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt", "c\na")
    assert list(read_objects(open_dataset(tmp_path / root), "trainval")) == ["c", "a"]


def test_lists_by_class_define_splits_and_do_not_leak(tmp_path, caplog):
    write_tree(tmp_path, "abcd")
    lists = {"cat_train": "ab", "cat_val": "c", "dog_train": "bc", "dog_val": "d"}
    for name, ids in lists.items():
        lines = "\n".join(f"{image_id}.jpg 1" for image_id in ids)
        write_file(tmp_path / f"ImageSets/Main/{name}.txt", lines)
    dataset_index = open_dataset(tmp_path)
    assert dataset_index.split_train_holdout(0) == ([0, 1], [])
    assert list(read_objects(dataset_index, dataset_index.test_split)) == ["c", "d"]
    assert list(read_objects(dataset_index, "dog_val")) == ["d"]
    assert "left out 1 training images that are test images: c" in caplog.text


def test_list_takes_precedence_over_directory_names(tmp_path):
    write_tree(tmp_path, ["train/a", "train/b", "val/c"])
    write_file(tmp_path / "ImageSets/Main/val.txt", "JPEGImages/train/b.jpg Annotations/b.xml")
    assert list(read_objects(open_dataset(tmp_path), "val")) == ["b"]


def test_each_split_may_be_a_tree(tmp_path):
    write_tree(tmp_path / "Training", "ab")
    write_tree(tmp_path / "test", "c")
    assert list(read_objects(open_dataset(tmp_path), "train")) == ["a", "b"]


def test_annotations_need_no_images(tmp_path):
    write_file(tmp_path / "Annotations/a.xml", format_xml())
    assert read_objects(open_dataset(tmp_path)) == {"a": [CAT, DOG]}


def test_unpaired_files_are_counted_and_named(tmp_path, caplog):
    write_image(tmp_path / "a.JPG")
    for name in ("a.XML", "gone.xml", "phone.xml"):
        write_file(tmp_path / name, format_xml())
    write_file(tmp_path / "phone.heic")
    write_image(tmp_path / "deep/plain.jpg")
    assert read_objects(open_dataset(tmp_path)) == {"a": [CAT, DOG]}
    assert f"2 annotation files with no image: {tmp_path / 'gone.xml'}" in caplog.text
    assert f"1 files with no supported image suffix: {tmp_path / 'phone.heic'}" in caplog.text
    assert "1 images with no annotation file: plain" in caplog.text


def test_invalid_boxes_are_counted_and_named(tmp_path, caplog):
    empty, outside = ("cat", [49, 20, 50, 80]), ("cat", [160, 0, 200, 50])
    inverted, truncated = ("dog", [69, 79, 11, 21]), ("dog", [150, -5, 170, 30])
    write_xml_pair(tmp_path, "a", [empty, outside, inverted, truncated])
    write_image(tmp_path / "sizeless.jpg")
    write_file(tmp_path / "sizeless.xml", format_xml([CAT, outside], width=0, height=0))
    expected = {"a": [("dog", CAT[1]), truncated], "sizeless": [CAT]}
    assert read_objects(open_dataset(tmp_path)) == expected
    path = tmp_path / "a.xml"
    assert f"left out 1 empty boxes: {path} (line 2)" in caplog.text
    assert f"left out 2 boxes outside their image: {path} (line 3)" in caplog.text
    assert f"1 inverted boxes: {path} (line 4)" in caplog.text
