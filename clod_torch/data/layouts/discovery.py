"""Decides which layout a path holds."""

import re
from collections import Counter
from pathlib import Path

from clod_torch.data.ids import format_name_list
from clod_torch.data.layouts.base import Layout, list_subdirectories
from clod_torch.data.layouts.class_directories import read_class_directory_layout
from clod_torch.data.layouts.coco import read_coco_layout
from clod_torch.data.layouts.declared_yolo import (
    find_darknet_data,
    read_darknet_layout,
    read_ultralytics_layout,
)
from clod_torch.data.layouts.flat_xml import FLAT_XML, read_flat_xml_layout, read_nested_xml_layout
from clod_torch.data.layouts.voc import read_voc_layout
from clod_torch.data.layouts.yolo import has_box_rows, read_yolo_layout
from clod_torch.data.listing import describe_unsupported_files, select_images, walk_files
from clod_torch.errors import ClodError
from clod_torch.io.coco import NotCocoError
from clod_torch.io.files import get_suffix
from clod_torch.io.foreign_formats import CONVERSION_HINT, identify_format
from clod_torch.io.yolo_metadata import YAML_SUFFIXES, find_data_yaml, find_names_file

_MAX_INSPECTED_FILES_PER_SUFFIX = 10
#: Captures the directory above a file that declares a data set's splits or classes.
_DATA_SET_MARKER_PATTERN = re.compile(
    r"(.+?)/(ImageSets/.+|data\.yaml|obj\.data|annotations/instances[^/]*\.json"
    r"|[^/]+/_annotations\.coco\.json)"
)


def _check_format(path: Path) -> None:
    if format_name := identify_format(path):
        raise ClodError(f"{path} is {format_name}, which is not supported: {CONVERSION_HINT}")


def _read_file(path: Path) -> Layout | None:
    suffix = get_suffix(path)
    if suffix not in (*YAML_SUFFIXES, ".data"):
        if suffix != ".json":
            _check_format(path)
        return read_coco_layout(path)
    read_layout = read_darknet_layout if suffix == ".data" else read_ultralytics_layout
    if layout := read_layout(path):
        return layout
    raise ClodError(
        f"{path}: the paths that it declares hold no images with YOLO label files: "
        "correct them, or move the file into the data set's directory"
    )


def _read_directory(root: Path) -> Layout | None:
    """Try the layouts that declare their splits, then those that are inferred from names."""
    voc_layout = read_voc_layout(root)
    if voc_layout and voc_layout.lists:
        return voc_layout
    layout = read_ultralytics_layout(path) if (path := find_data_yaml(root)) else None
    if layout and (layout.declared_splits or not voc_layout):
        return layout
    if (path := find_darknet_data(root)) and (layout := read_darknet_layout(path)):
        return layout
    return (
        voc_layout or read_flat_xml_layout(root) or read_yolo_layout(root) or read_coco_layout(root)
    )


def _suggest_deeper_roots(root: Path) -> None:
    """Raise an error if a data set lies further down: pooling its files would lose its splits."""
    names = (path.relative_to(root).as_posix() for path in walk_files(root))
    matches = filter(None, map(_DATA_SET_MARKER_PATTERN.fullmatch, names))
    if roots := dict.fromkeys(root / match[1] for match in matches):
        raise ClodError(f"{root} is not a data set: pass {format_name_list(roots)} as --data.root")


def _search_subdirectories(root: Path, errors: list[ClodError]) -> Layout | None:
    """Find a data set that is nested below `root`. `errors` receives the readers' errors."""
    if find_names_file(root) and (layout := read_yolo_layout(root, is_nested=True)):
        return layout
    layouts = []
    for directory in list_subdirectories(root):
        try:
            if layout := _read_directory(directory):
                layouts.append(layout)
        except ClodError as error:
            errors.append(error)
    if all(layout.name == FLAT_XML and not layout.lists for layout in layouts):
        if not errors:
            _suggest_deeper_roots(root)
        # Subdirectories of XML files are batches of one data set.
        layout = read_nested_xml_layout(root)
        return layout or (None if errors else read_yolo_layout(root, is_nested=True))
    if len(layouts) > 1:
        roots = format_name_list(layout.root for layout in layouts)
        raise ClodError(f"{root} holds several data sets: pass one of {roots} as --data.root")
    layouts[0].warnings += [f"left out another subdirectory: {error}" for error in errors]
    return layouts[0]


def _explain_failure(root: Path) -> str:
    """Raise an error for unsupported formats or unpaired labels, or else describe the files."""
    paths = walk_files(root)
    suffix_counts: Counter[str] = Counter()
    for path in sorted(paths, key=lambda path: get_suffix(path) == ".csv"):  # the least specific
        suffix_counts[get_suffix(path)] += 1
        if suffix_counts[get_suffix(path)] <= _MAX_INSPECTED_FILES_PER_SUFFIX:
            _check_format(path)
    label_paths = [path for path in paths if get_suffix(path) == ".txt" and has_box_rows(path)]
    listing = select_images(paths)
    if label_paths:
        unsupported = listing.unsupported and describe_unsupported_files(listing.unsupported)
        raise ClodError(
            f"{root}: {len(label_paths)} YOLO label files have no image of the same name, beside "
            f"them or in images/: {format_name_list(label_paths)}; "
            + (unsupported or f"there are {len(listing.images)} images")
        )
    details = f"; it has {len(listing.images)} images and {suffix_counts['.txt']} text files"
    if listing.unsupported:
        details += f"; {describe_unsupported_files(listing.unsupported)}"
    return details


def find_layout(
    root: Path | None, *, needs_boxes: bool = True, search_subdirectories: bool = True
) -> Layout:
    """Recognize and index the data set at `root`.

    Args:
        root: A directory, a COCO JSON file, an Ultralytics data YAML or a Darknet `.data` file.
        needs_boxes: If False, one directory for each class is a layout too.
        search_subdirectories: Whether to look further down if `root` itself is no data set.
    """
    if root is None:
        raise ClodError("give the data set with --data.root")
    if not root.exists():
        raise ClodError(f"{root}: no such data set")
    errors: list[ClodError] = []
    layout = None
    try:
        layout = _read_directory(root) if root.is_dir() else _read_file(root)
    except NotCocoError as error:
        # An unrelated JSON file, such as a results file, must not hide a data set further down.
        if not root.is_dir():
            raise
        errors.append(error)
    root_errors = list(errors)
    if not layout and not needs_boxes:
        layout = read_class_directory_layout(root)
    if not layout and search_subdirectories:
        layout = _search_subdirectories(root, errors)
    if layout:
        layout.warnings += [f"left out {error}" for error in root_errors]
        return layout
    if reader_errors := [error for error in errors if not isinstance(error, NotCocoError)]:
        raise reader_errors[0]
    details = _explain_failure(root) if search_subdirectories else ""
    if errors:
        raise errors[0]
    ending = "" if needs_boxes else ", nor a directory for each class"
    raise ClodError(f"{root}: found no VOC XML, COCO JSON or YOLO labels{ending}{details}")
