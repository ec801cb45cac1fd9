"""Recognizes the format of results, reads them, and names their classes."""

import logging
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from clod_torch.config import CandidatesConfig
from clod_torch.data.ids import format_name_list
from clod_torch.data.listing import OUTPUT_MANIFEST, walk_files
from clod_torch.errors import ClodError
from clod_torch.io import coco, csv_results, files, voc, yolo
from clod_torch.io.records import Results
from clod_torch.io.yolo_metadata import (
    YAML_SUFFIXES,
    YoloNames,
    find_names_file,
    is_names_file,
    read_names,
)
from clod_torch.structures import normalize_class_name

log = logging.getLogger(__name__)

#: The format of text results is decided by this many rows, from the start of several files.
_PROBE_ROW_COUNT, _PROBE_ROWS_PER_FILE = 50, 10


def _select_text_files(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if files.get_suffix(path) == ".txt" and not is_names_file(path)]


def _list_results_files(directory: Path) -> list[Path]:
    """Return the text files below `directory`, or only below its `labels/` as in Ultralytics."""
    paths = _select_text_files(files.list_directory(directory))
    if paths and (directory / OUTPUT_MANIFEST).exists():
        return paths  # this program writes no subdirectories
    if not paths and (directory / "labels").is_dir():
        return _select_text_files(walk_files(directory / "labels"))
    all_paths = walk_files(directory)
    paths = _select_text_files(all_paths)
    if not paths and not all(map(is_names_file, all_paths)):
        raise ClodError(
            f"{directory}: the directory holds no .txt results; name a .json or .csv file itself"
        )
    return paths


def _has_yolo_rows(paths: Sequence[Path]) -> bool:
    """Decide by content, since an image may be named like a class or like a devkit file."""
    rows = (row for path in paths for row in islice(files.read_lines(path), _PROBE_ROWS_PER_FILE))
    votes = [yolo.is_box_row(line) for _, line in islice(rows, _PROBE_ROW_COUNT)]
    if not votes:
        return not any(path.name.startswith("comp") for path in paths)
    return 2 * sum(votes) > len(votes)


def _assign_devkit_files(
    source: Path, paths: Sequence[Path], classes: Sequence[str]
) -> dict[str, Path]:
    """Return the file of each class, or nothing if no file name is a devkit name or a class."""
    paths = [path for path in paths if path.parent == source] or paths
    pairs = [(name, path) for path in paths if (name := voc.parse_results_class(path))]
    if not pairs:
        pairs = [(normalize_class_name(files.get_stem(path)), path) for path in paths]
        if {name for name, _ in pairs}.isdisjoint(classes):
            return {}
    paths_by_class: dict[str, Path] = {}
    for name, path in pairs:
        if (other_path := paths_by_class.setdefault(name, path)) != path:
            raise ClodError(f"{other_path} and {path} are both results files for the class {name}")
    return paths_by_class


def _find_nearby_names(path: Path) -> Path | None:
    directory = path if path.is_dir() else path.parent
    return find_names_file(directory, directory / "labels")


def _get_keypoint_columns(names_path: Path | None, numbering: Mapping[int, str] | None) -> int:
    if names_path and files.get_suffix(names_path) in YAML_SUFFIXES:
        numbering = read_names(names_path)
    return numbering.keypoint_columns if isinstance(numbering, YoloNames) else 0


def read_rows(
    path: Path,
    classes: Sequence[str],
    names_path: Path | None = None,
    numbering: Mapping[int, str] | None = None,
) -> Results:
    """Read a results file or directory.

    Args:
        path: COCO JSON, CSV, or a file or directory of devkit or YOLO text.
        classes: The expected classes, after which devkit files may be named.
        names_path: The detector's class names. A YAML file may declare a pose model's keypoints.
        numbering: The data set's class names, which declare the keypoints otherwise.

    Returns:
        The rows, whose classes may still be numbers.
    """
    if not path.exists():
        raise ClodError(f"{path}: no such results file or directory")
    # `--format` can write either of these under any file name.
    is_json_list = files.starts_with(path, b'[{"', b"[]\n")
    if not is_json_list and csv_results.is_csv_file(path):
        return csv_results.read_results(path)
    if is_json_list or (files.get_suffix(path) == ".json" and not path.is_dir()):
        return coco.read_results(path)
    paths = _list_results_files(path) if path.is_dir() else [path]
    if not _has_yolo_rows(paths) and (devkit_paths := _assign_devkit_files(path, paths, classes)):
        return voc.read_results(devkit_paths)
    paths_by_reference: dict[str, Path] = {}
    for text_path in paths:
        reference = "/".join([*text_path.parts[len(path.parts) : -1], files.get_stem(text_path)])
        if (other_path := paths_by_reference.setdefault(reference, text_path)) != text_path:
            raise ClodError(f"{other_path} and {text_path} are results files for the same image")
    keypoint_columns = _get_keypoint_columns(names_path or _find_nearby_names(path), numbering)
    return yolo.read_results(paths_by_reference, path, keypoint_columns)


def read_results(
    config: CandidatesConfig, classes: Sequence[str], numbering: Mapping[int, str]
) -> Results:
    """Read `config.detections` and name its classes. `numbering` is that of the data set."""
    path, names_path = config.detections, config.detection_classes
    if path is None:
        raise ClodError("give the results with --detections")
    return name_classes(
        read_rows(path, classes, names_path, numbering), path, names_path, numbering
    )


def _convert_to_category_ids(
    names: YoloNames, category_ids: Sequence[int], path: Path
) -> dict[int, str]:
    """Key YOLO's names by COCO category id, which Ultralytics counts from 1 and others from 0."""
    offsets = [0] if 0 not in names else [0, 1]
    if names.first_category_id is not None:
        offsets = [names.first_category_id]
    fitting_offsets = [
        offset for offset in offsets if all(value - offset in names for value in category_ids)
    ]
    if len(fitting_offsets) > 1:
        location = f"{names.path}"
        if files.get_suffix(names.path) not in YAML_SUFFIXES:
            location = "a YAML file with the list of `names`, given as --detection_classes"
        raise ClodError(
            f"{path}: the category_ids {format_name_list(category_ids)} may count the classes in "
            f"{names.path} from 0, or from 1 as Ultralytics does: add the line "
            f"`first_category_id: 0` or `first_category_id: 1` to {location}"
        )
    offset = (fitting_offsets or offsets)[0]
    return {index + offset: name for index, name in names.items()}


def _convert_to_class_indices(
    category_names: Mapping[int, str], indices: Sequence[int], path: Path
) -> Mapping[int, str]:
    """Key COCO's names by YOLO class index, which is a category's rank or else its id."""
    by_rank = dict(enumerate(name for _, name in sorted(category_names.items())))
    if not by_rank.keys() >= set(indices):
        return category_names
    if category_names.keys() >= set(indices):
        raise ClodError(
            f"{path}: the class numbers {format_name_list(indices)} may be COCO category ids, or "
            "count the categories from 0: give the detector's classes.txt with --detection_classes"
        )
    return by_rank


def name_classes(
    results: Results,
    path: Path,
    names_path: Path | None,
    numbering: Mapping[int, str],
    model_numbering: Mapping[int, str] | None = None,
) -> Results:
    """Replace class numbers by names, from the first source that is available.

    Args:
        results: The rows.
        path: Where they were read. A names file beside it is the second source.
        names_path: The first source. If it is COCO JSON, its `images` are kept as `file_names`.
        numbering: The data set's names, the third source.
        model_numbering: A model's names by category id, the last source for COCO results.
    """
    numbers = sorted(label for label in set(results.classes) if isinstance(label, int))
    # COCO's ids are the data set's own; a classes.txt that merely lies nearby does not hold them.
    if not names_path and numbers and (results.relative or not numbering):
        names_path = _find_nearby_names(path)
    origin = str(names_path or "the numbering of the data set")
    if names_path and files.get_suffix(names_path) == ".json":
        numbering, file_names = coco.read_id_tables(names_path)
        results = results._replace(file_names=file_names)
    elif names_path:
        numbering = read_names(names_path)
    elif not numbering and model_numbering and not results.relative:
        numbering, origin = model_numbering, "the model's category ids"
    if not numbers:
        return results
    if isinstance(numbering, YoloNames):
        if not results.relative:
            numbering = _convert_to_category_ids(numbering, numbers, path)
    elif results.relative and numbering and 0 not in numbering and (0 in numbers or not names_path):
        numbering = _convert_to_class_indices(numbering, numbers, path)
    if unnamed := [number for number in numbers if number not in numbering]:
        raise ClodError(
            f"{path}: no names for the class numbers {format_name_list(unnamed)}: "
            "give their classes.txt, data.yaml or COCO JSON with --detection_classes"
        )
    mapping = ", ".join(f"{number} = {numbering[number]}" for number in numbers)
    log.info(f"classes in {path}, by {origin}: {mapping}")
    names = [numbering[label] if isinstance(label, int) else label for label in results.classes]
    return results._replace(classes=[*names])
