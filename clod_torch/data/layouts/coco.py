"""COCO data sets: one annotation file, or one for each split."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from clod_torch.data.layouts.base import (
    Entry,
    Layout,
    find_split_lists,
    find_subdirectory,
    list_files,
    list_split_directories,
    locate_path,
    parse_split_name,
)
from clod_torch.errors import ClodError
from clod_torch.io import coco
from clod_torch.io.files import get_stem
from clod_torch.io.records import Annotation

COCO = "COCO"
_ANNOTATION_NAME_PATTERN = re.compile(
    r"instances|annotation|coco|lvis|^(labels|result)\d*\.json"
    r"|(^|[_-])(train|trainval|val|valid|validation|test)\d*\.json"
)
#: The number of file names that decide which directory holds the images.
_PROBE_COUNT = 20


def _find_annotation_files(root: Path) -> tuple[list[Path], list[Path]]:
    """Return the annotation files of a directory, and the other JSON files beside them."""
    splits = list_split_directories(root)
    search_order = (
        [find_subdirectory(root, "annotations")],
        [*splits, *(find_subdirectory(directory, "annotations") for directory in splits)],
        [root],
    )
    for directories in search_order:
        paths = [path for parent in directories if parent for path in list_files(parent, ".json")]
        named = [path for path in paths if _ANNOTATION_NAME_PATTERN.search(path.name.lower())]
        selected = [path for path in named if path.name.startswith("instances")] or named or paths
        if selected:
            selected_set = set(selected)
            return selected, [path for path in paths if path not in selected_set]
    return [], []


def _infer_split(path: Path, root: Path) -> str:
    """Return the split in a file's name or directory, else the name that sets it apart."""
    text = " ".join([get_stem(path), *path.parent.relative_to(root).parts]).lower()
    words = re.findall(r"[a-z]+", re.sub(r"train[_-]val", "trainval", text))
    fallback = get_stem(path).lower().removeprefix("instances_")
    return next(filter(None, map(parse_split_name, words)), fallback)


def _list_image_directories(path: Path, split: str | None) -> list[Path]:
    """Return the existing directories that an annotation file's names may be relative to."""
    subsets = [get_stem(path).removeprefix("instances_"), *filter(None, [split])]
    names = ["", "images", "data", "JPEGImages"]
    for subset in subsets:
        names += [subset, f"images/{subset}", f"{subset}/images", f"{subset}2017"]
    parents = (path.parent, path.absolute().parent.parent)
    return [parent / name for parent in parents for name in names if (parent / name).is_dir()]


def _locate_images(path: Path, split: str | None, file_names: Sequence[str]) -> list[Path]:
    """Return each file name's path. That of a missing image does not exist."""
    directories = _list_image_directories(path, split)
    probes = file_names[:: max(len(file_names) // _PROBE_COUNT, 1)]
    match_counts = {
        directory: sum(locate_path(name, [directory]) is not None for name in probes)
        for directory in directories
    }
    directories.sort(key=lambda directory: -match_counts[directory])
    if not match_counts[directories[0]]:
        # Without images, equal names in two splits must still be different paths.
        return [path.parent / (split or "") / name.replace("\\", "/") for name in file_names]
    return [
        locate_path(name, directories) or directories[0] / name.replace("\\", "/")
        for name in file_names
    ]


def _describe_objects(annotation: Annotation) -> list[tuple[str, list[float]]]:
    return sorted(zip(annotation.names, annotation.boxes, strict=True))


def _add_annotation_file(
    layout: Layout, path: Path, split: str | None, indices_by_path: dict[Path, int]
) -> None:
    contents = coco.read_annotations(path)
    is_annotated = any(image.annotation.objects for image in contents.images)
    for category_id, name in contents.category_names.items():
        if (other_name := layout.category_names.setdefault(category_id, name)) != name:
            raise ClodError(
                f"{path}: category {category_id} is {name}, but {other_name} in another "
                "annotation file: renumber it, or pass one file as --data.root"
            )
    if is_annotated or not layout.category_ids:
        layout.category_ids |= contents.category_ids
    image_paths = _locate_images(path, split, [image.file_name for image in contents.images])
    for image, image_path in zip(contents.images, image_paths, strict=True):
        key = image_path.absolute()
        if (index := indices_by_path.get(key)) is None:
            read = partial(Annotation, *image.annotation) if is_annotated else None
            indices_by_path[key] = layout.add_entry(Entry(image_path, read, image.id), split)
            continue
        # Files such as trainval.json repeat images, which must then agree.
        entry = layout.entries[index]
        previous = entry.read() if entry.read else Annotation([])
        is_equal = _describe_objects(previous) == _describe_objects(image.annotation)
        if entry.coco_id != image.id or not is_equal:
            raise ClodError(
                f"{path}: the image {image_path} is listed twice, with different ids or objects; "
                f"it is also in {previous.path or 'another annotation file'}"
            )
        if split:
            layout.splits.setdefault(split, []).append(index)


def read_coco_layout(root: Path) -> Layout | None:
    """Index an annotation file, or those in `root`, its `annotations/` or its split directories."""
    paths, other_paths = ([root], []) if root.is_file() else _find_annotation_files(root)
    if not paths:
        return None
    layout = Layout(COCO, root, lists=find_split_lists(root))
    indices_by_path: dict[Path, int] = {}
    for path in paths:
        split = _infer_split(path, root) if len(paths) > 1 else None
        _add_annotation_file(layout, path, split, indices_by_path)
    layout.declared_splits = set(layout.splits)
    layout.add_warning("{} other JSON files were not read as annotations", other_paths)
    missing_paths = [entry.path for entry in layout.entries if not entry.path.exists()]
    layout.add_warning("{} annotated images do not exist", missing_paths)
    return layout
