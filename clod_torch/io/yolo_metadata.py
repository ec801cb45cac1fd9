"""The files that describe a YOLO data set: class names, Ultralytics' YAML and Darknet's `.data`."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from clod_torch.errors import ClodError
from clod_torch.io import files
from clod_torch.io.files import wrap_file_errors
from clod_torch.structures import normalize_class_name

CLASSES_FILE = "classes.txt"
YAML_SUFFIXES = (".yaml", ".yml")
MAX_METADATA_BYTES = 4 << 20
MAX_CLASS_COUNT = 100_000

#: Conventional file names, each in order of preference.
_YAML_FILES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
_NAMES_FILES = (CLASSES_FILE, "obj.names", "_darknet.labels", "labels.txt", "_classes.txt")
_YAML_SPLIT_KEYS = ("train", "val", "valid", "validation", "test", "minival")
_YAML_NULLS = ("", "~", "null", "Null", "NULL", "None")
_DARKNET_OPTION_KEYS = ("classes", "names", "backup", "eval", "labels", "map", "results", "top")


class YoloNames(dict[int, str]):
    """Class names by YOLO class index. Unlike COCO's category ids, the indices are positions.

    Args:
        names: The normalized names.
        path: The file that declares them.
        keypoint_columns: The number of values that follow the box in a row of a pose data set.
        first_category_id: The `category_id` of class 0 in COCO results, if the file declares it.
    """

    def __init__(
        self,
        names: Mapping[int, str],
        path: Path,
        keypoint_columns: int = 0,
        first_category_id: int | None = None,
    ) -> None:
        super().__init__(names)
        self.path = path
        self.keypoint_columns = keypoint_columns
        self.first_category_id = first_category_id


class DataDescription(NamedTuple):
    """What a data YAML or a Darknet `.data` file declares, with paths as they are written.

    Attributes:
        sources: Each split's image directories and list files.
        root: The YAML's `path`.
        names_path: Darknet's `names`.
    """

    sources: dict[str, list[str]]
    root: str | None = None
    names_path: str | None = None


def _load_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level keys that have a value."""
    with wrap_file_errors(path, "cannot read it as YAML", yaml.YAMLError, RecursionError):
        # This loader builds only strings, so that a class named "no" or "007" stays as written.
        contents = yaml.load(files.read_text(path, MAX_METADATA_BYTES), yaml.BaseLoader)
    if not isinstance(contents, dict):
        return {}
    return {key: value for key, value in contents.items() if value not in _YAML_NULLS}


def _parse_yaml_names(contents: Mapping[str, Any]) -> dict[int, str]:
    if "names" not in contents and "nc" in contents:
        if not 0 < (class_count := int(contents["nc"])) <= MAX_CLASS_COUNT:
            raise ValueError(f"nc={class_count} is not from 1 to the limit of {MAX_CLASS_COUNT}")
        return {index: f"class_{index}" for index in range(class_count)}
    names = contents.get("names")
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(
        isinstance(name, str) and name.strip() for name in names.values()
    ):
        raise ValueError("it has no list of `names`, or one of them is empty")
    return {int(index): normalize_class_name(name) for index, name in names.items()}


def _count_keypoint_columns(shape: Any) -> int:
    if not isinstance(shape, list) or len(shape) != 2 or shape[1] not in ("2", "3"):
        raise ValueError("kpt_shape is not [keypoints, 2] or [keypoints, 3]")
    return math.prod(map(int, shape))


def read_names(path: Path) -> YoloNames:
    """Read class names from a data YAML, or from a file with one name on each line."""
    if files.get_suffix(path) not in YAML_SUFFIXES:
        names = [normalize_class_name(line) for _, line in files.read_lines(path)]
        return YoloNames(dict(enumerate(names)), path)
    contents = _load_yaml(path)
    with wrap_file_errors(path, "cannot read the class names", TypeError):
        shape, first_id = contents.get("kpt_shape"), contents.get("first_category_id")
        return YoloNames(
            _parse_yaml_names(contents),
            path,
            keypoint_columns=0 if shape is None else _count_keypoint_columns(shape),
            first_category_id=None if first_id is None else int(first_id),
        )


def read_data_yaml(path: Path) -> DataDescription:
    """Read the paths in an Ultralytics data YAML. Its `download` key is never used."""
    contents = _load_yaml(path)
    sources = {}
    for split in filter(contents.__contains__, _YAML_SPLIT_KEYS):
        values = contents[split] if isinstance(contents[split], list) else [contents[split]]
        if not all(isinstance(value, str) and value for value in values):
            raise ClodError(f"{path}: `{split}` is neither a path nor a list of paths")
        if values:
            sources[split] = values
    if not isinstance(root := contents.get("path"), str | None):
        raise ClodError(f"{path}: `path` is not a single path")
    return DataDescription(sources, root)


def read_darknet_data(path: Path) -> DataDescription:
    """Read a `.data` file of `key = value` lines. Each key that is not an option is a split."""
    options = {}
    for _, line in files.read_lines(path, MAX_METADATA_BYTES):
        key, _, value = map(str.strip, line.partition("="))
        if value and not key.startswith(("#", ";")):
            options[key.lower()] = value
    sources = {key: [value] for key, value in options.items() if key not in _DARKNET_OPTION_KEYS}
    return DataDescription(sources, names_path=options.get("names"))


def _is_data_yaml(path: Path) -> bool:
    with suppress(ClodError):  # another program's file need not be readable
        keys = _load_yaml(path).keys()
        return "names" in keys or ("nc" in keys and not keys.isdisjoint(_YAML_SPLIT_KEYS))
    return False


def find_data_yaml(directory: Path) -> Path | None:
    """Return `data.yaml` or a similar name, else the only YAML file that declares classes."""
    paths = [
        path for path in files.list_directory(directory) if path.suffix.lower() in YAML_SUFFIXES
    ]
    paths_by_name = {path.name.lower(): path for path in paths}
    for name in _YAML_FILES:
        if name in paths_by_name:
            return paths_by_name[name]
    paths = list(filter(_is_data_yaml, paths))
    if len(paths) > 1:
        raise ClodError(
            f"{directory} has several data YAML files, {', '.join(path.name for path in paths)}: "
            "pass one of them as --data.root, or as --detection_classes for results"
        )
    return paths[0] if paths else None


def is_names_file(path: Path) -> bool:
    """Return whether a text file lists class names, and not the boxes of an image so named."""
    if path.name.lower() not in _NAMES_FILES and path.suffix.lower() != ".names":
        return False
    first_line = next((line for _, line in files.read_lines(path)), None)
    if first_line is None:
        return path.name.lower() == CLASSES_FILE
    return sum(column[-1].isdecimal() for column in first_line.split()) < 5


def find_names_file(*directories: Path) -> Path | None:
    """Return the preferred file that names classes, from the first directory that has one."""
    for directory in filter(Path.is_dir, directories):
        if yaml_path := find_data_yaml(directory):
            return yaml_path
        paths = {path.name.lower(): path for path in files.list_directory(directory)}
        names = [*_NAMES_FILES, *(name for name in paths if name.endswith(".names"))]
        for name in names:
            if name in paths and paths[name].is_file() and is_names_file(paths[name]):
                return paths[name]
    return None
