"""Recognizes annotation formats that have no reader, so that an error can name them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from clod_torch.io import files

CONVERSION_HINT = "export or convert it to VOC XML, COCO JSON or YOLO labels"

_MAX_INSPECTED_BYTES = 64 << 20
_FORMATS_BY_JSON_KEYS = {
    ("shapes", "imagePath"): "LabelMe JSON",
    ("asset", "regions"): "VoTT JSON",
    ("assets", "tags"): "VoTT JSON",
    ("_via_img_metadata",): "VGG Image Annotator JSON",
    ("filename", "regions"): "VGG Image Annotator JSON",
    ("items", "categories"): "Datumaro JSON",
    ("objects", "size"): "Supervisely JSON",
    ("objects", "imgWidth"): "Cityscapes JSON",
    ("data", "annotations"): "Label Studio JSON",
    ("image", "annotations"): "Create ML JSON",
    ("imagefilename",): "Create ML JSON",
    ("name", "labels"): "BDD100K JSON",
}
_FORMATS_BY_SUFFIX = {
    ".csv": "CSV",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".parquet": "Parquet",
    ".record": "TFRecord",
    ".tfrecord": "TFRecord",
}
_FORMATS_BY_PATTERN = {
    ".xml": {r"<annotations[\s>]": "CVAT XML", r"<polygon>\s*(<username|<pt)": "LabelMe XML"},
    ".txt": {
        r"\A[A-Za-z_]+( +-?[\d.]+){14}": "KITTI text",
        r"(?m)^(-?[\d.]+ +){8}[A-Za-z]": "DOTA text",
        r"\A(-?[\d.]+,){7}": "comma-separated text (MOT or VisDrone)",
    },
}


def identify_json_format(contents: Any) -> str | None:
    """Return the name of the unsupported format that parsed JSON is in, if it is a known one."""
    records = [contents]
    if isinstance(contents, list | dict) and contents:
        records.append(contents[0] if isinstance(contents, list) else next(iter(contents.values())))
    for record in records:
        for keys, name in _FORMATS_BY_JSON_KEYS.items():
            if isinstance(record, dict) and record.keys() >= set(keys):
                return name
    return None


def identify_format(path: Path) -> str | None:
    """Return the name of the unsupported format that a file is in, if it is a known one."""
    suffix = files.get_suffix(path)
    with suppress(OSError, ValueError):  # an unreadable file has no known format
        if suffix == ".json" and path.stat().st_size <= _MAX_INSPECTED_BYTES:
            return identify_json_format(files.read_json(path))
        for pattern, name in _FORMATS_BY_PATTERN.get(suffix, {}).items():
            if re.search(pattern, files.read_text(path, _MAX_INSPECTED_BYTES)[:4096]):
                return name
    return _FORMATS_BY_SUFFIX.get(suffix)
