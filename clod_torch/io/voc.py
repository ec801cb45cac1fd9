"""PASCAL VOC's files: annotations, per-class image lists and the devkit's results."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from lxml import etree
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.io import files
from clod_torch.io.files import parse_finite_float, wrap_file_errors
from clod_torch.io.foreign_formats import CONVERSION_HINT, identify_format
from clod_torch.io.records import (
    AnnotatedObject,
    Annotation,
    Results,
    enclose_rotated_box,
    make_image_size,
    sort_corners,
)
from clod_torch.io.results_builder import collect_results
from clod_torch.structures import Detections, ImageSize, normalize_class_name

MAX_XML_BYTES = 16 << 20
#: The last column of a per-class list: positive, difficult or negative.
PRESENCE_FLAGS = ("1", "+1", "0", "-1")
_BOOLEANS = {"": False, "0": False, "false": False, "no": False, "unspecified": False}
_BOOLEANS |= {"1": True, "true": True, "yes": True}
_RESULTS_FILE_PATTERN = re.compile(r"(?:^|_)det_[^_]+_(.+)")


def _parse_corners(element: etree._Element) -> list[float]:
    corners = []
    for tag in ("xmin", "ymin", "xmax", "ymax"):
        if not (text := element.findtext(f"bndbox/{tag}", "").strip()):
            raise ValueError(f"an object has no <bndbox> with <{tag}>")
        corners.append(parse_finite_float(text))
    return corners


def _parse_rotation(element: etree._Element) -> float:
    """Return the angle in degrees that CVAT stores as an attribute of a rotated box."""
    for attribute in element.iterfind("attributes/attribute"):
        if attribute.findtext("name") == "rotation":
            return parse_finite_float(attribute.findtext("value") or 0)
    return 0.0


def _parse_object(element: etree._Element) -> AnnotatedObject:
    if not (name := normalize_class_name(element.findtext("name", ""))):
        raise ValueError("an object has no <name>")
    (x1, y1, x2, y2), fault = sort_corners(_parse_corners(element))
    box = enclose_rotated_box([x1 - 1, y1 - 1, x2, y2], _parse_rotation(element))
    if (difficult := element.findtext("difficult", "").strip().lower()) not in _BOOLEANS:
        raise ValueError(f"<difficult> is {difficult!r}, not 0 or 1")
    location = f"line {element.sourceline}"
    return AnnotatedObject(name, box, location, _BOOLEANS[difficult], fault=fault)


def read_annotation(path: Path) -> Annotation:
    """Read one image's XML file.

    Its 1-based, inclusive corners become 0-based and half-open. Parts of an object, such as a
    person's head, are not objects.
    """
    with wrap_file_errors(path, "cannot read the annotation", etree.XMLSyntaxError):
        parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
        root = etree.fromstring(files.read_bytes(path, MAX_XML_BYTES), parser)
        if root.getroottree().docinfo.internalDTD is not None:  # type: ignore[attr-defined]
            raise ValueError("DOCTYPE and entity declarations are not allowed")
        has_voc_boxes = root.find("object/bndbox") is not None
        if not has_voc_boxes and (format_name := identify_format(path)):
            raise ValueError(f"it is {format_name}, which is not supported: {CONVERSION_HINT}")
        if root.tag != "annotation":
            raise ValueError(f"its root element is <{root.tag}>, not VOC's <annotation>")
        objects = []
        for element in root.findall("object"):
            with wrap_file_errors(path, f"line {element.sourceline}"):
                objects.append(_parse_object(element))
        if not objects and root.find(".//bndbox") is not None:
            raise ValueError("its <bndbox> elements are not in <annotation><object>")
        height, width = (
            parse_finite_float(root.findtext(f"size/{tag}", "").strip() or 0)
            for tag in ("height", "width")
        )
    return Annotation(objects, make_image_size(height, width), path)


def _add_element(parent: etree._Element, tag: str, **children: object) -> etree._Element:
    element = etree.SubElement(parent, tag)
    for child_tag, value in children.items():
        etree.SubElement(element, child_tag).text = str(value)
    return element


def write_annotation(
    path: Path, objects: Sequence[tuple[str, Sequence[float]]], size: ImageSize
) -> None:
    """Write an XML file from pairs of a class name and a 0-based, half-open box."""
    root = etree.Element("annotation")
    _add_element(root, "size", width=size.width, height=size.height)
    for name, (x1, y1, x2, y2) in objects:
        element = _add_element(root, "object", name=name)
        _add_element(element, "bndbox", xmin=x1 + 1, ymin=y1 + 1, xmax=x2, ymax=y2)
    files.write_text(path, etree.tostring(root, encoding="unicode", pretty_print=True))


def read_class_list(path: Path) -> dict[str, int]:
    """Read `<class>_<split>.txt`: for each image id 1, -1, or 0 for only difficult objects."""
    presence = {}
    for line_number, line in files.read_lines(path):
        columns = line.rsplit(maxsplit=1)
        if len(columns) != 2 or columns[1] not in PRESENCE_FLAGS:
            raise ClodError(f"{path}: line {line_number}: expected an image id, then 1, 0 or -1")
        presence[columns[0]] = int(columns[1])
    return presence


def parse_results_class(path: Path) -> str | None:
    """Return the class in a file name such as `comp3_det_test_cat.txt`."""
    match = _RESULTS_FILE_PATTERN.search(files.get_stem(path))
    return normalize_class_name(unquote(match[1])) if match else None


def read_results(paths: Mapping[str, Path]) -> Results:
    """Read a file for each class name, with lines of image id, score and 1-based corners."""
    with collect_results() as builder:
        for name, path in paths.items():
            for line_number, line in files.read_lines(path):
                image_id, *values = line.rsplit(maxsplit=5)
                try:
                    if len(values) != 5:
                        raise ValueError("expected an image id, a score and four coordinates")
                    score, x1, y1, x2, y2 = map(parse_finite_float, values)
                except ValueError as error:
                    raise ClodError(f"{path}: line {line_number}: {error}") from error
                # A box narrower than one pixel has x2 < x1 until x1 is 0-based.
                x1, x2 = (x1 - 1, x2) if x1 - 1 <= x2 else (x2 - 1, x1)
                y1, y2 = (y1 - 1, y2) if y1 - 1 <= y2 else (y2 - 1, y1)
                builder.add(image_id, name, (x1, y1, x2, y2), score)
        return builder.build()._replace(declared=list(paths))


def get_results_path(directory: Path, task: str, name: str) -> Path:
    """Return the devkit file for one class's results."""
    prefix = "comp3_det" if task == "detection" else "comp1_cls"
    return directory / f"{prefix}_test_{files.quote_file_name(name)}.txt"


def _write_class_files(directory: Path, task: str, lines: Mapping[str, list[str]]) -> None:
    for name, class_lines in lines.items():
        files.write_text(get_results_path(directory, task, name), "".join(class_lines))


def write_results(
    directory: Path, ids: Sequence[str], detections: Sequence[Detections], classes: Sequence[str]
) -> None:
    """Write a file for each class, with lines of image id, score and 1-based corners."""
    lines: dict[str, list[str]] = {name: [] for name in classes}
    for image_id, record in zip(ids, detections, strict=True):
        columns = record["labels"].tolist(), record["scores"].tolist(), record["boxes"].tolist()
        for label, score, (x1, y1, x2, y2) in zip(*columns, strict=True):
            corners = f"{x1 + 1:.9g} {y1 + 1:.9g} {x2:.9g} {y2:.9g}"
            lines[classes[label]].append(f"{image_id} {score:.9g} {corners}\n")
    _write_class_files(directory, "detection", lines)


def write_class_scores(
    directory: Path, ids: Sequence[str], scores: Tensor, classes: Sequence[str]
) -> None:
    """Write `scores` [images, classes] as a file for each class, with lines of id and score."""
    lines = {
        name: [f"{image_id} {score:.9g}\n" for image_id, score in zip(ids, column, strict=True)]
        for name, column in zip(classes, scores.T.tolist(), strict=True)
    }
    _write_class_files(directory, "classification", lines)
