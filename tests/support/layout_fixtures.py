"""Writes small data sets in each layout, independently of the package's own writers."""

import io
import json
import random
from functools import cache
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

import yaml
from PIL import Image

from clod_torch.config import DataConfig
from clod_torch.data.dataset import DatasetIndex

CAT = ("cat", [10, 20, 70, 80])
DOG = ("dog", [90, 30, 150, 100])
#: `CAT` and `DOG` in a 160 x 120 image.
CAT_ROW = f"0 0.25 {50 / 120} 0.375 0.5"
DOG_ROW = f"1 0.75 {65 / 120} 0.375 {70 / 120}"
CLASS_NAMES = ["cat", "dog", "traffic light", "no", "007", "café", "a/b"]
_STEMS = ["img_{}", "{:06}", "frame {}", "é.{}", "cam_det_{}_cat", "50%_{}", "#{}"]


class ImageSpec(NamedTuple):
    """One image. `name` is its path below the split's directory, with a suffix."""

    name: str
    objects: list = (CAT, DOG)
    split: str = "val"
    width: int = 160
    height: int = 120


def write_file(path, contents=""):
    """Write bytes, text, or any other value as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(contents, bytes | str):
        contents = json.dumps(contents)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


@cache
def _encode_image(width, height):
    Image.new("L", (width, height)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_image(path, width=160, height=120):
    """Write a black image. Trailing bytes give each file name its own content hash."""
    return write_file(path, _encode_image(width, height) + path.name.encode())


def write_yolo_pair(root, name, rows=CAT_ROW):
    """Write `images/<name>.jpg` and, unless `rows` is None, `labels/<name>.txt`."""
    write_image(root / "images" / f"{name}.jpg")
    if rows is not None:
        write_file(root / "labels" / f"{name}.txt", rows)


def format_xml(objects=(CAT, DOG), width=160, height=120):
    elements = "".join(
        f"<object><name>{escape(name)}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, (x1, y1, x2, y2) in objects
    )
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>{size}\n{elements}</annotation>"


def write_xml_pair(root, name, objects=(CAT, DOG)):
    write_image(root / f"{name}.jpg")
    write_file(root / f"{name}.xml", format_xml(objects))


def format_yolo(image):
    return "".join(
        f"{CLASS_NAMES.index(name)}\t{(x1 + x2) / 2 / image.width} {(y1 + y2) / 2 / image.height} "
        f"{(x2 - x1) / image.width} {(y2 - y1) / image.height}\r\n\r\n"
        for name, (x1, y1, x2, y2) in image.objects
    )


def make_coco(images, first_id=1):
    """Return an annotation file's contents. The category ids are 10, 20 and so on."""
    contents = {"images": [], "annotations": []}
    for image_id, image in enumerate(images, first_id):
        size = {"width": image.width, "height": image.height}
        contents["images"].append({"id": image_id, "file_name": image.name} | size)
        for name, (x1, y1, x2, y2) in image.objects:
            record = {"id": len(contents["annotations"]) + 1, "image_id": image_id, "iscrowd": 0}
            record |= {"category_id": 10 * (CLASS_NAMES.index(name) + 1), "area": 1}
            contents["annotations"].append(record | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = enumerate(CLASS_NAMES, 1)
    return contents | {
        "categories": [{"id": 10 * k, "name": name.title()} for k, name in categories]
    }


def make_random_images(seed):
    """Return images in `train` and `val`, with awkward and nested names that both splits reuse."""
    rng = random.Random(seed)
    images = []
    for split in ("train", "val"):
        for index in range(rng.randint(3, 7)):
            width, height = rng.choice([(160, 120), (90, 200), (64, 64)])
            objects = []
            for _ in range(rng.randint(0 if index else 1, 4)):
                x1, x2 = sorted(rng.sample(range(0, width + 1, 2), 2))
                y1, y2 = sorted(rng.sample(range(0, height + 1, 2), 2))
                objects.append((rng.choice(CLASS_NAMES), [x1, y1, x2, y2]))
            name = rng.choice(["", "", "day 1/", "a/b/"]) + rng.choice(_STEMS).format(index)
            images.append(
                ImageSpec(name + rng.choice([".jpg", ".PNG"]), objects, split, width, height)
            )
    return images


def _group_by_split(images):
    splits = dict.fromkeys(image.split for image in images)
    return {split: [image for image in images if image.split == split] for split in splits}


def _write_pairs(root, images, image_pattern, annotation_pattern):
    for image in images:
        fields = {"split": image.split, "name": image.name, "stem": image.name.rpartition(".")[0]}
        write_image(root / image_pattern.format(**fields), image.width, image.height)
        if annotation_pattern.endswith(".xml"):
            text = format_xml(image.objects, image.width, image.height)
            write_file(root / annotation_pattern.format(**fields), text)
        elif annotation_pattern and image.objects:
            write_file(root / annotation_pattern.format(**fields), "\ufeff" + format_yolo(image))


def _write_lists(root, images, list_pattern, line_pattern):
    for split, members in _group_by_split(images).items():
        lines = [line_pattern.format(split=split, name=image.name) for image in members]
        write_file(root / list_pattern.format(split=split), "\r\n".join(lines))


def _write_yaml(path, /, **keys):
    return write_file(path, yaml.safe_dump(keys | {"names": CLASS_NAMES}, allow_unicode=True))


def write_voc(root, images):
    _write_pairs(root, images, "JPEGImages/x{split}/{name}", "Annotations/x{split}/{stem}.xml")
    _write_lists(root, images, "ImageSets/Main/{split}.txt", "x{split}/{name}")


def write_vott(root, images):
    _write_pairs(root, images, "JPEGImages/x{split}/{name}", "Annotations/x{split}/{stem}.xml")
    _write_lists(root, images, "ImageSets/Main/cat_{split}.txt", "x{split}/{name} -1")


def write_flat_xml(root, images):
    _write_pairs(root, images, "{split}/{name}", "{split}/{stem}.xml")
    write_file(root / "train" / "._hidden.xml", b"\0\5")


def write_coco(root, images):
    _write_pairs(root, images, "{split}2017/{name}", "")
    for position, (split, members) in enumerate(_group_by_split(images).items()):
        contents = json.dumps(make_coco(members, first_id=1000 * position + 1))
        write_file(root / "annotations" / f"instances_{split}2017.json", "\ufeff" + contents)


def write_roboflow_coco(root, images):
    _write_pairs(root, images, "{split}/{name}", "")
    for split, members in _group_by_split(images).items():
        write_file(root / split / "_annotations.coco.json", make_coco(members, first_id=0))


def write_yolo(root, images):
    _write_pairs(root, images, "images/{split}/{name}", "labels/{split}/{stem}.txt")
    write_file(root / "classes.txt", "\n".join(CLASS_NAMES))


def write_roboflow_yolo(root, images):
    _write_pairs(root, images, "x{split}/images/{name}", "x{split}/labels/{stem}.txt")
    _write_yaml(root / "data.yaml", train="../xtrain/images", val="../xval/images", test="../test")


def write_ultralytics_lists(root, images):
    _write_pairs(root, images, "images/x{split}/{name}", "labels/x{split}/{stem}.txt")
    _write_lists(root, images, "autosplit_{split}.txt", "./images/x{split}/{name}")
    _write_yaml(root / "pets.yml", path=".", train=["autosplit_train.txt"], val="autosplit_val.txt")


def write_darknet(root, images):
    _write_pairs(root, images, "obj_{split}_data/{name}", "obj_{split}_data/{stem}.txt")
    _write_lists(root, images, "{split}.txt", "data/obj_{split}_data/{name}")
    write_file(root / "obj.names", "\n".join(CLASS_NAMES))
    options = "train = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names\n"
    write_file(root / "obj.data", f"classes = 7\n{options}backup = backup/\n")


LAYOUT_WRITERS = [
    write_voc,
    write_vott,
    write_flat_xml,
    write_coco,
    write_roboflow_coco,
    write_yolo,
    write_roboflow_yolo,
    write_ultralytics_lists,
    write_darknet,
]


def open_dataset(root, task="detection", **settings):
    return DatasetIndex(DataConfig(root=Path(root), **settings), task)


def read_objects(dataset_index, split="all"):
    """Return each image id's pairs of class name and rounded box, and log what was read."""
    indices = dataset_index.get_split(split)
    dataset_index.log_summary(indices, split)
    return {
        dataset_index.ids[index]: [
            (instance.name, [round(value, 3) for value in instance.box])
            for instance in dataset_index.get_annotation(index).objects
        ]
        for index in indices
    }


def make_detection(instance=CAT, score=0.9, **fields):
    """Return a COCO result. It has a `category_name` unless `fields` has a `category_id`."""
    name, (x1, y1, x2, y2) = instance
    category = {} if "category_id" in fields else {"category_name": name}
    return {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score} | category | fields
