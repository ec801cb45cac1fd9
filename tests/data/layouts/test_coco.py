import pytest
from layout_fixtures import (
    CAT,
    DOG,
    ImageSpec,
    make_coco,
    open_dataset,
    read_objects,
    write_file,
    write_image,
)

from clod_torch import ClodError


@pytest.mark.parametrize("annotations", [{}, {"annotations": []}, {"annotations": None}])
def test_split_without_annotations_is_not_a_default(tmp_path, annotations):
    for split in ("train", "val", "test"):
        contents = make_coco([ImageSpec(f"{split}.jpg")])
        if split == "test":
            del contents["annotations"]
            contents |= annotations
        write_file(tmp_path / f"annotations/instances_{split}.json", contents)
    dataset_index = open_dataset(tmp_path)
    assert dataset_index.test_split == "val"
    with pytest.raises(ClodError, match=r"split test .* has no annotated images"):
        dataset_index.get_split("test")


def test_coco_url_names_the_image(tmp_path):
    contents = make_coco([ImageSpec("")])
    contents["images"][0]["coco_url"] = "file:///host/train2017/000009.jpg"
    write_file(tmp_path / "lvis_v1_val.json", contents)
    image_path = write_image(tmp_path / "train2017/000009.jpg")
    assert [entry.path for entry in open_dataset(tmp_path).entries] == [image_path]


def test_each_stale_directory_is_resolved(tmp_path, caplog):
    names = ["a.jpg", "C:\\old\\b.jpg", "/mnt/old/sub/c.jpg", "gone.jpg"]
    write_file(tmp_path / "annotations.json", make_coco(list(map(ImageSpec, names))))
    expected = [write_image(tmp_path / "images" / name) for name in ("a.jpg", "b.jpg", "sub/c.jpg")]
    dataset_index = open_dataset(tmp_path)
    read_objects(dataset_index)
    assert [entry.path for entry in dataset_index.entries[:3]] == expected
    assert f"1 annotated images do not exist: {tmp_path / 'images/gone.jpg'}" in caplog.text


def test_files_may_repeat_an_image_only_if_they_agree(tmp_path):
    images = [ImageSpec("a.jpg"), ImageSpec("b.jpg")]
    for image in images:
        write_image(tmp_path / image.name)
    write_file(tmp_path / "train.json", make_coco(images[:1]))
    write_file(tmp_path / "trainval.json", make_coco(images))
    assert list(read_objects(open_dataset(tmp_path), "trainval")) == ["a", "b"]
    write_file(tmp_path / "train.json", make_coco([ImageSpec("a.jpg", [CAT])]))
    with pytest.raises(ClodError, match=r"trainval\.json.*a\.jpg is listed twice.*train\.json"):
        open_dataset(tmp_path)


def test_annotation_without_bbox_is_reported_or_taken_from_its_polygon(tmp_path, caplog):
    contents = make_coco([ImageSpec("a.jpg", [CAT, DOG, DOG])])
    contents["annotations"][0] |= {"bbox": [], "segmentation": [[10, 20, 70, 30, 40, 80]]}
    contents["annotations"][2] |= {"bbox": [], "segmentation": []}
    path = write_file(tmp_path / "export.json", contents)
    assert read_objects(open_dataset(tmp_path)) == {"a": [CAT, DOG]}
    assert f"left out 1 empty boxes: {path} (annotation 3)" in caplog.text


def test_crowd_and_ignore_flags_reach_the_target(tmp_path):
    contents = make_coco([ImageSpec("a.jpg")])
    contents["annotations"][0]["iscrowd"] = contents["annotations"][1]["ignore"] = 1
    dataset_index = open_dataset(write_file(tmp_path / "a.json", contents))
    (sample,) = dataset_index.load([0], ["cat", "dog"]).samples
    assert sample.target["crowd"].tolist() == [True, False]
    assert sample.target["difficult"].tolist() == [False, True]


def test_category_id_is_the_one_that_annotations_use(tmp_path):
    contents = make_coco([ImageSpec("a.jpg")])
    contents["categories"].append({"id": 0, "name": "cat"})
    dataset_index = open_dataset(write_file(tmp_path / "a.json", contents))
    assert dataset_index.get_category_ids(["cat", "yak"]) == [10, 72]
