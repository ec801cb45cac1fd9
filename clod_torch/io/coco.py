"""COCO's annotation and results JSON."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from clod_torch.errors import ClodError
from clod_torch.io.files import parse_finite_float, read_json, wrap_file_errors, write_text
from clod_torch.io.foreign_formats import CONVERSION_HINT, identify_json_format
from clod_torch.io.records import (
    AnnotatedObject,
    Annotation,
    BoxFault,
    Results,
    enclose_points,
    enclose_rotated_box,
    make_image_size,
    sort_corners,
)
from clod_torch.io.results_builder import collect_results
from clod_torch.structures import normalize_class_name

#: Starts the reference to an image by an integer id, to distinguish it from a name.
IMAGE_ID_PREFIX = "image_id:"
#: Replaces a detection in the parsed JSON once the results builder holds it.
_STORED = object()


class NotCocoError(ClodError):
    """A JSON file is not a COCO annotation file at all."""


class CocoImage(NamedTuple):
    """One entry of `images`. `id` keeps its JSON type, so that "17" is written back as a string."""

    id: int | str
    file_name: str
    annotation: Annotation


class CocoFile(NamedTuple):
    """An annotation file.

    Attributes:
        images: The images in file order, with their objects.
        category_names: The normalized name of each category id.
        category_ids: For each name, the id that its annotations use, as the file spells it.
    """

    images: list[CocoImage]
    category_names: dict[int, str]
    category_ids: dict[str, int | str]


def normalize_id(value: Any) -> int | str:
    """Return an id as an integer if it spells one, such as 5.0 or "05", else as a string."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return int(value) if str(value).removeprefix("-").isdecimal() else str(value)


def _get_field(entry: Any, name: str) -> Any:
    if not isinstance(entry, dict) or entry.get(name) in (None, ""):
        raise ValueError(f"{json.dumps(entry, default=lambda _: {})[:60]} has no {name!r}")
    return entry[name]


def _get_list(contents: Any, name: str) -> list[Any]:
    if not isinstance(entries := _get_field(contents, name), list):
        raise ValueError(f"{name!r} is not a list")
    return entries


def _get_id(entry: Any) -> int | str:
    """Return an entry's id: a string as it is written, and a number as an integer."""
    value = _get_field(entry, "id")
    return value if isinstance(value, str) else normalize_id(value)


def _get_file_name(image: Any) -> str:
    """Return `file_name` or, for LVIS, the directory and name at the end of `coco_url`."""
    if isinstance(image, dict) and not image.get("file_name") and image.get("coco_url"):
        return "/".join(unquote(urlsplit(str(image["coco_url"])).path).split("/")[-2:]).lstrip("/")
    return str(_get_field(image, "file_name"))


def _parse_bbox(entry: Any) -> tuple[list[float], BoxFault | None]:
    if not isinstance(bbox := _get_field(entry, "bbox"), list) or len(bbox) != 4:
        raise ValueError(f"the bbox {str(bbox)[:60]} is not [x, y, width, height]")
    x, y, width, height = map(parse_finite_float, bbox)
    box, fault = sort_corners((x, y, x + width, y + height))
    # CVAT stores the unrotated rectangle. The bbox of a polygon or mask already encloses it.
    attributes = entry.get("attributes")
    if isinstance(attributes, dict) and not entry.get("segmentation"):
        box = enclose_rotated_box(box, parse_finite_float(attributes.get("rotation") or 0))
    return box, fault


def _parse_object_box(entry: dict[str, Any]) -> tuple[list[float], BoxFault | None]:
    """Return an annotation's `bbox` or, without one, the bounding box of its polygons."""
    if entry.get("bbox"):
        return _parse_bbox(entry)
    polygons = entry.get("segmentation")
    if isinstance(polygons, dict):
        raise ValueError("it has an RLE mask but no 'bbox'")
    coordinates = [parse_finite_float(value) for polygon in polygons or () for value in polygon]
    return sort_corners(enclose_points(coordinates or [0.0, 0.0]))


def _parse_categories(contents: Any) -> dict[int, str]:
    category_names: dict[int, str] = {}
    for entry in _get_list(contents, "categories"):
        category_id = int(_get_id(entry))
        name = normalize_class_name(str(_get_field(entry, "name")))
        if category_names.setdefault(category_id, name) != name:
            raise ValueError(f"two categories have the id {category_id}")
    return category_names


def _parse_images(contents: Any, path: Path) -> dict[int | str, CocoImage]:
    images = {}
    for entry in _get_list(contents, "images"):
        image_id = _get_id(entry)
        if normalize_id(image_id) in images:
            raise ValueError(f"two images have the id {image_id}")
        height, width = (parse_finite_float(entry.get(side) or 0) for side in ("height", "width"))
        annotation = Annotation([], make_image_size(height, width), path)
        images[normalize_id(image_id)] = CocoImage(image_id, _get_file_name(entry), annotation)
    return images


def _parse_object(entry: dict[str, Any], name: str, location: str) -> AnnotatedObject:
    box, fault = _parse_object_box(entry)
    difficult, crowd = (bool(int(entry.get(flag) or 0)) for flag in ("ignore", "iscrowd"))
    return AnnotatedObject(name, box, location, difficult, crowd, fault)


def read_annotations(path: Path) -> CocoFile:
    """Read an annotation file. One without `annotations`, as for a test split, has no objects."""
    contents = read_json(path)
    if not (isinstance(contents, dict) and "images" in contents):
        if format_name := identify_json_format(contents):
            raise NotCocoError(
                f"{path} is {format_name}, which is not supported: {CONVERSION_HINT}"
            )
        raise NotCocoError(f"{path} is not a COCO annotation file: it has no 'images'")
    with wrap_file_errors(path, "cannot read COCO annotations", TypeError, OverflowError):
        images = _parse_images(contents, path)
        category_names = _parse_categories(contents)
        written_ids = {int(_get_id(entry)): _get_id(entry) for entry in contents["categories"]}
        category_ids = {name: written_ids[key] for key, name in category_names.items()}
        for index, entry in enumerate(contents.get("annotations") or ()):
            image_id = normalize_id(_get_field(entry, "image_id"))
            location = f"annotation {entry.get('id', f'at index {index}')}"
            try:
                category_id = normalize_id(_get_field(entry, "category_id"))
                if image_id not in images:
                    raise ValueError(f"its image_id {image_id} is not in 'images'")
                if isinstance(category_id, str) or category_id not in category_names:
                    raise ValueError(f"its category_id {category_id} is not in 'categories'")
                name = category_names[category_id]
                images[image_id].annotation.objects.append(_parse_object(entry, name, location))
            except (ValueError, TypeError) as error:
                raise ValueError(f"{location}: {error}") from error
            category_ids[name] = written_ids[category_id]
    return CocoFile(list(images.values()), category_names, category_ids)


def _make_image_reference(image_id: Any) -> str:
    """Return "image_id:5" for the id 5 or "5". Any other id, even "005", is a name."""
    normalized_id = normalize_id(image_id)
    is_integer = isinstance(normalized_id, int) and image_id in (normalized_id, str(normalized_id))
    return f"{IMAGE_ID_PREFIX}{normalized_id}" if is_integer else str(image_id)


def _parse_id_tables(contents: dict[str, Any]) -> tuple[dict[int, str], dict[str, str]]:
    category_names = _parse_categories(contents) if contents.get("categories") else {}
    file_names = {
        _make_image_reference(_get_id(image)): _get_file_name(image)
        for image in contents.get("images") or ()
        if isinstance(image, dict) and (image.get("file_name") or image.get("coco_url"))
    }
    return category_names, file_names


def read_id_tables(path: Path) -> tuple[dict[int, str], dict[str, str]]:
    """Return a COCO file's class names by category id, and its file names by image reference."""
    with wrap_file_errors(path, "cannot read COCO categories", TypeError):
        contents = read_json(path)
        _get_list(contents, "categories")
        return _parse_id_tables(contents)


def read_results(path: Path) -> Results:
    """Read a list of detections, or a whole data set whose annotations have scores.

    A detection's `file_name` and `category_name` take precedence over its ids, and so do the
    `images` and `categories` of a whole data set.
    """
    get_class_name = cache(normalize_class_name)
    with (
        wrap_file_errors(path, "cannot read COCO results", TypeError),
        collect_results() as builder,
    ):

        def add_detection(entry: Any) -> None:
            box, _ = _parse_bbox(entry)
            score = parse_finite_float(_get_field(entry, "score"))
            label = entry.get("category_name") or normalize_id(_get_field(entry, "category_id"))
            if not isinstance(label, int):
                label = get_class_name(label)
            image = entry.get("file_name") or _make_image_reference(_get_field(entry, "image_id"))
            builder.add(str(image), label, box, score)

        def convert_object(entry: dict[str, Any]) -> Any:
            """Store a detection as soon as it is parsed: as a dict it is five times as large."""
            if not ("bbox" in entry and "score" in entry):
                return entry
            try:
                add_detection(entry)
            except ValueError, TypeError:
                return entry  # reported below, if it is an element of the list
            return _STORED

        contents = read_json(path, convert_object)
        entries = contents.get("annotations") if isinstance(contents, dict) else contents
        if not isinstance(entries, list):
            raise ValueError("it is neither a list of detections nor a data set with 'annotations'")
        for entry in entries:
            if entry is not _STORED:
                add_detection(entry)
        if len(builder) != len(entries):
            raise ValueError("a detection holds another object with a bbox and a score")
        results = builder.build()
        if entries is contents:
            return results
        category_names, file_names = _parse_id_tables(contents)
    return results._replace(
        images=[file_names.get(reference, reference) for reference in results.images],
        classes=[
            category_names.get(label, label) if isinstance(label, int) else label
            for label in results.classes
        ],
    )


def make_box_records(
    image_id: int | str, boxes: Mapping[str, Any], category_ids: Sequence[int | str]
) -> list[dict[str, Any]]:
    """Convert one image's `Detections` or `Target` to COCO's records.

    Args:
        image_id: The records' `image_id`.
        boxes: Tensors `boxes` [N, 4], `labels` [N] and, optionally, `scores` [N].
        category_ids: The `category_id` of each label.
    """
    rows = zip(boxes["labels"].tolist(), boxes["boxes"].tolist(), strict=True)
    records: list[dict[str, Any]] = [
        {"image_id": image_id, "category_id": category_ids[label], "bbox": [x, y, x2 - x, y2 - y]}
        for label, (x, y, x2, y2) in rows
    ]
    if "scores" in boxes:
        for record, score in zip(records, boxes["scores"].tolist(), strict=True):
            record["score"] = score
    return records


def write_records(path: Path, records: Sequence[dict[str, Any]]) -> None:
    """Write a JSON list with one record on each line."""
    lines = ",\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    write_text(path, f"[{lines}]\n")
