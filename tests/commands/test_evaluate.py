"""`evaluate` matches results to the right images and classes, or refuses them."""

import json
import random

import pytest
from helpers import CLASSES, get_error_line, load_samples, make_noisy_detections, run_cli
from layout_fixtures import (
    CAT,
    CAT_ROW,
    CLASS_NAMES,
    DOG,
    DOG_ROW,
    ImageSpec,
    make_coco,
    make_detection,
    make_random_images,
    open_dataset,
    write_file,
    write_roboflow_coco,
    write_xml_pair,
    write_yolo_pair,
)
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import clod_torch
from clod_torch import ClodError, VOCAveragePrecision
from clod_torch.config import DataConfig, EvaluateConfig
from clod_torch.data.results import write_detections


def evaluate(path, root, split=None, **settings):
    data = DataConfig(root=root, split=split and str(split))
    return clod_torch.evaluate(EvaluateConfig(detections=path, data=data, **settings))


def write_results(path, results_format, samples, classes=CLASSES):
    options = {"sizes": [sample.size for sample in samples], "category_ids": [1, 2, 3]}
    detections = make_noisy_detections(samples)
    write_detections(path, results_format, samples, detections, classes=classes, **options)
    return path


@pytest.fixture(scope="module")
def samples(dataset_root):
    return load_samples(dataset_root, "test")


@pytest.fixture
def yolo_root(tmp_path):
    """One image of a cat and a dog, with a third class that it does not show."""
    write_yolo_pair(tmp_path / "data", "val/a", f"{CAT_ROW}\n{DOG_ROW}")
    write_file(tmp_path / "data/data.yaml", "names: [cat, dog, bird]\n")
    return tmp_path / "data"


@pytest.mark.parametrize(
    "results_format, name", [("coco", "r.json"), ("devkit", "r"), ("yolo", "r")]
)
def test_results_survive_an_editor(dataset_root, samples, tmp_path, results_format, name):
    metric = VOCAveragePrecision(CLASSES)
    reference = metric(make_noisy_detections(samples), [sample.target for sample in samples])
    expected = pytest.approx(dict(zip(CLASSES, reference["ap"].tolist(), strict=True)))
    path = write_results(tmp_path / name, results_format, samples)
    assert evaluate(path, dataset_root)["ap"] == expected
    for file in list(path.glob("*.txt")) if path.is_dir() else [path]:
        text = file.read_text().replace("\n", " \r\n\r\n").replace(" 0.", "\t0.")
        file.write_text(text, "utf-8-sig", newline="")
        file.with_name(f"._{file.name}").write_bytes(b"\0\xff")
    assert evaluate(path, dataset_root, coco=True)["ap"] == expected


def test_command_starts_with_a_summary(yolo_root, tmp_path, capsys):
    path = write_file(tmp_path / "r.json", [make_detection(file_name="a.jpg")])
    assert run_cli("evaluate", detections=path, data__root=yolo_root, json=tmp_path / "s.json") == 0
    summary = f"read {yolo_root}: YOLO layout, split val, 1 image, 2 boxes, 2 classes (cat, dog)"
    assert capsys.readouterr().err.splitlines()[0] == summary
    assert json.loads((tmp_path / "s.json").read_text())["ap"] == {"cat": 1, "dog": 0}


def test_class_numbers_are_matched_by_name(yolo_root, tmp_path, capsys):
    coco_path = write_file(tmp_path / "coco/a.json", make_coco([ImageSpec("a.jpg")], 500))
    records = [make_detection(CAT, image_id=500, category_id=10)]
    records += [make_detection(DOG, image_id=500, category_id=20)]
    path = write_file(tmp_path / "r.json", records)
    assert run_cli("evaluate", detections=path, data__root=coco_path) == 0
    assert "10 = cat, 20 = dog" in capsys.readouterr().err
    assert evaluate(path, coco_path)["map"] == 1

    # The results' own classes.txt takes precedence over the data set's numbering.
    directory = write_file(tmp_path / "r/a.txt", f"1{CAT_ROW[1:]} 0.9\n0{DOG_ROW[1:]} 0.8").parent
    names_path = write_file(directory / "classes.txt", "dog\ncat")
    assert evaluate(directory, yolo_root)["map"] == 1
    names_path = names_path.rename(tmp_path / "names.txt")
    write_xml_pair(tmp_path / "flat", "a")
    assert run_cli("evaluate", detections=directory, data__root=tmp_path / "flat") == 1
    assert "--detection_classes" in get_error_line(capsys)
    assert evaluate(directory, tmp_path / "flat", detection_classes=names_path)["map"] == 1


def test_yolo_indices_count_coco_categories_from_zero(tmp_path):
    contents = make_coco([ImageSpec("a.jpg")])
    for record in contents["annotations"]:
        record["category_id"] //= 10
    for record in contents["categories"]:
        record["id"] //= 10
    root = write_file(tmp_path / "a.json", contents)
    path = write_file(tmp_path / "r/a.txt", f"{CAT_ROW} 0.9\n{DOG_ROW} 0.8")
    assert evaluate(path, root)["map"] == 1
    with pytest.raises(ClodError, match="--detection_classes"):
        evaluate(write_file(path, f"{DOG_ROW} 0.8"), root)


@pytest.mark.parametrize("first_id", [0, 1])
def test_category_ids_count_yolo_classes_from_zero_or_one(yolo_root, tmp_path, first_id):
    records = [
        make_detection(instance, image_id="a", category_id=first_id + index)
        for index, instance in enumerate([CAT, DOG, DOG])
    ]
    path = write_file(tmp_path / "predictions.json", records)
    assert evaluate(path, yolo_root)["map"] == 1
    write_file(path, records[1:2])
    for names_path in (None, yolo_root / "data.yaml"):
        with pytest.raises(ClodError, match=r"from 0, or from 1.*first_category_id"):
            evaluate(path, yolo_root, detection_classes=names_path)
    with (yolo_root / "data.yaml").open("a") as file:
        file.write(f"first_category_id: {first_id}")
    assert evaluate(path, yolo_root)["ap"] == {"cat": 0, "dog": 1}


@pytest.mark.parametrize("name", ["cat", "cam_det_01_cat", "comp3_det_test_cat", "labels", "a%2Fb"])
def test_format_is_not_decided_by_an_image_name(tmp_path, name):
    write_yolo_pair(tmp_path / "data", name)
    write_file(tmp_path / "data/classes.txt", "cat")
    path = write_file(tmp_path / "predict/labels" / f"{name}.txt", f"{CAT_ROW} 0.9")
    assert evaluate(tmp_path / "predict", tmp_path / "data")["map"] == 1
    path.unlink()
    write_file(path.with_name("cat.txt"), f"{name} 0.9 11 21 70 80")
    assert evaluate(tmp_path / "predict", tmp_path / "data")["map"] == 1


def test_pose_results_use_the_data_sets_keypoints(tmp_path):
    row = f"{CAT_ROW} 0.9 0.9 1 0.8 0.1 1"
    write_yolo_pair(tmp_path / "data", "a", row)
    write_file(tmp_path / "data/data.yaml", "kpt_shape: [2, 3]\nnames: [cat]")
    assert evaluate(write_file(tmp_path / "r/a.txt", f"{row} 0.7"), tmp_path / "data")["map"] == 1


def test_confidence_in_the_second_column_is_found_from_the_objects(yolo_root, tmp_path):
    with pytest.raises(ClodError, match="confidence is their second column"):
        evaluate(write_file(tmp_path / "r/a.txt", f"0 0.5 {CAT_ROW[2:]}"), yolo_root)


def test_two_files_for_one_image_are_refused(yolo_root, tmp_path):
    for name in ("a.txt", "backup/a.txt"):
        write_file(tmp_path / "r" / name, f"{CAT_ROW} 0.9")
    with pytest.raises(ClodError, match="both for the image a"):
        evaluate(tmp_path / "r", yolo_root)


def test_ids_that_restart_need_a_named_split(tmp_path):
    images = [ImageSpec("v.jpg", [CAT], "valid"), ImageSpec("t.jpg", [DOG, CAT], "test")]
    write_roboflow_coco(tmp_path / "data", [*images, ImageSpec("u.jpg", [DOG], "test")])
    path = write_file(tmp_path / "r.json", [make_detection(image_id=0)])
    for split in (None, "all"):
        with pytest.raises(ClodError, match=r"--data\.split"):
            evaluate(path, tmp_path / "data", split)
    assert evaluate(path, tmp_path / "data", "valid")["map"] == 1
    write_file(path, [make_detection(image_id=0), make_detection(image_id=1)])
    with pytest.raises(ClodError, match="ids 1 are not in this one"):
        evaluate(path, tmp_path / "data", "valid")


def test_names_that_two_test_splits_share_need_a_named_split(tmp_path):
    for split in ("train", "val"):
        write_xml_pair(tmp_path / "data", f"{split}/a", [CAT])
    path = write_file(tmp_path / "r.json", [make_detection(file_name="a.jpg")])
    assert evaluate(path, tmp_path / "data")["map"] == 1
    write_xml_pair(tmp_path / "data", "test/a", [DOG, CAT])
    with pytest.raises(ClodError, match=r"test, train, val.*--data\.split"):
        evaluate(path, tmp_path / "data")
    assert evaluate(path, tmp_path / "data", "val")["map"] == 1


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_integer_ids_that_are_not_file_numbers_are_refused(tmp_path, order):
    images = [ImageSpec(f"{k}.jpg", [("cat", [12 * k, 0, 12 * k + 10, 50])]) for k in range(1, 13)]
    for image in images:
        write_xml_pair(tmp_path / "data", image.name[:-4], image.objects)

    def write_enumerated():
        records = [
            make_detection(image.objects[0], image_id=k) for k, image in enumerate(images, 1)
        ]
        return write_file(tmp_path / "r.json", records)

    assert evaluate(write_enumerated(), tmp_path / "data")["map"] == 1
    images.sort()
    if order == "shuffled":
        random.Random(0).shuffle(images)
    with pytest.raises(ClodError, match=r"running count.*--detection_classes"):
        evaluate(write_enumerated(), tmp_path / "data")
    ids_path = write_file(tmp_path / "ids.json", make_coco(images))
    assert evaluate(write_enumerated(), tmp_path / "data", detection_classes=ids_path)["map"] == 1


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("comp3_det_test_fish.txt", "nowhere 0.5 1 1 9 9", "lacks: nowhere"),
        ("comp3_det_test_vase.txt", "\nx 0.5 1 1 9", "vase.txt: line 2"),
        ("synthetic_0000.txt", "0 0.5 0.5 0.2 0.2", "save_conf=True"),
        ("r.json", '[{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}]', "no 'score'"),
    ],
)
def test_invalid_results_name_the_cause(dataset_root, tmp_path, name, text, message):
    with pytest.raises(ClodError, match=message):
        evaluate(write_file(tmp_path / name, text), dataset_root)


def test_other_classes_are_named(dataset_root, samples, tmp_path, caplog):
    path = write_results(tmp_path / "r.json", "coco", samples, ["fish", "hose", "vase"])
    assert evaluate(path, dataset_root)["ap"]["house"] == 0 and "other classes: hose" in caplog.text


def test_results_that_cover_few_images_need_a_list(tmp_path):
    for name in "abcd":
        write_xml_pair(root := tmp_path / "data", name)
    path = write_file(tmp_path / "r.json", [make_detection(file_name=name) for name in "ab"])
    with pytest.raises(ClodError, match=r"--data\.split"):
        evaluate(path, root)
    assert evaluate(path, root, write_file(tmp_path / "list.txt", "a\nb"))["images"] == 2
    assert evaluate(write_file(path, []), root, coco=True)["map"] == 0


def compute_reference_ap(annotation_path, results_path):
    ground_truth = COCO(annotation_path)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(results_path)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return pytest.approx(dict(zip(["ap", "ap50", "ap75"], evaluation.stats, strict=False)))


@pytest.mark.parametrize("seed", range(4))
def test_coco_ap_equals_pycocotools(tmp_path, seed):
    rng = random.Random(seed)
    images = [image._replace(name=f"{k}.jpg") for k, image in enumerate(make_random_images(seed))]
    contents = make_coco(images)
    rng.shuffle(contents["images"])
    records = []
    for annotation in contents["annotations"]:
        annotation |= {"iscrowd": int(rng.random() < 0.15), "ignore": int(rng.random() < 0.3)}
        x, y, width, height = annotation["bbox"]
        annotation["bbox"] = [x + 0.1, y + 0.3, width, height]
        for scale in rng.sample([0.25, 0.5, 0.75, 1], 2):  # IoUs that tie with thresholds
            bbox = [x + 0.1, y + 0.3, width * scale, height]
            ids = {key: annotation[key] for key in ("image_id", "category_id")}
            records.append(ids | {"bbox": bbox, "score": rng.choice([0.2, 0.5, 0.9])})
    paths = write_file(tmp_path / "a.json", contents), write_file(tmp_path / "r.json", records)
    assert evaluate(paths[1], paths[0], "all", coco=True)["coco"] == compute_reference_ap(*paths)


def test_pycocotools_reads_results_for_string_ids(tmp_path):
    contents = make_coco([ImageSpec("a.jpg")], first_id=17)
    for record in [*contents["images"], *contents["categories"], *contents["annotations"]]:
        record |= {key: str(value) for key, value in record.items() if key.endswith("id")}
    for annotation in contents["annotations"]:
        annotation["id"] = int(annotation["id"])
    dataset_index = open_dataset(annotation_path := write_file(tmp_path / "a.json", contents))
    (sample,) = dataset_index.load([0], CLASS_NAMES).samples
    detections = [sample.target | {"scores": sample.target["labels"] / 2 + 0.25}]
    options = {"classes": CLASS_NAMES, "sizes": [sample.size]}
    options["category_ids"] = dataset_index.get_json_category_ids(CLASS_NAMES)
    write_detections(tmp_path / "r.json", "coco", [sample], detections, **options)
    expected = compute_reference_ap(annotation_path, tmp_path / "r.json")
    assert expected == {"ap": 1, "ap50": 1, "ap75": 1}
    assert evaluate(tmp_path / "r.json", annotation_path, coco=True)["coco"] == expected
