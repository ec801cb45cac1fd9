"""YOLO data sets: a text file of boxes for each image, in `labels/` or beside the image."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from clod_torch.data.layouts.base import (
    VALIDATION_SPLITS,
    Entry,
    Layout,
    find_split_lists,
    find_subdirectory,
    infer_split,
    list_files,
    list_split_directories,
    normalize_stem,
)
from clod_torch.data.listing import select_images, walk_files
from clod_torch.errors import ClodError
from clod_torch.io import yolo
from clod_torch.io.files import get_suffix, read_lines
from clod_torch.io.foreign_formats import identify_format
from clod_torch.io.images import list_images, read_image_size
from clod_torch.io.records import Annotation
from clod_torch.io.yolo_metadata import YoloNames, find_names_file, read_names

_IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")


def _read_labels(image_path: Path, label_path: Path, names: YoloNames) -> Annotation:
    return yolo.read_annotation(label_path, names, read_image_size(image_path))


def _get_label_directory(image_directory: Path) -> Path | None:
    """Return the path with its last `images` replaced by `labels`, if that directory exists."""
    parts = image_directory.absolute().parts
    for depth in reversed(range(len(parts))):
        if parts[depth].lower() in _IMAGE_DIRECTORY_NAMES:
            relative_depth = depth - len(parts) + len(image_directory.parts)
            if relative_depth >= 0:
                parts, depth = image_directory.parts, relative_depth
            for name in ("labels", "Labels", "annotations"):
                if (directory := Path(*parts[:depth], name, *parts[depth + 1 :])).is_dir():
                    return directory
            break
    return None


def has_box_rows(path: Path) -> bool:
    """Return whether a text file holds YOLO labels."""
    with suppress(ClodError):  # an unreadable text file without an image is not a label file
        return any(yolo.is_box_row(line) for _, line in read_lines(path))
    return False


class YoloIndexer:
    """Pairs images with label files, listing each directory once, and builds their layout.

    Args:
        name: The layout's name.
        root: The directory or file at which the data set was found.
    """

    def __init__(self, name: str, root: Path) -> None:
        self.layout = Layout(name, root)
        self.images: list[Path] = []
        self.label_paths: list[Path | None] = []
        self._indices: dict[tuple[str, str], int] = {}
        #: For each image directory's parts: its real path, and its label files by stem.
        self._directories: dict[tuple[str, ...], tuple[str, dict[str, Path]]] = {}
        self._text_paths: dict[Path, None] = {}
        self._unsupported_paths: dict[Path, None] = {}
        self._percent_encoded_paths: list[Path] = []
        self._unannotated_indices: set[int] = set()

    def _index_directory(self, directory: Path) -> tuple[str, dict[str, Path]]:
        paths = list_files(directory, ".txt")
        if label_directory := _get_label_directory(directory):
            paths += list_files(label_directory, ".txt")
        self._text_paths |= dict.fromkeys(paths)
        by_stem = {normalize_stem(path): path for path in paths}
        # Label Studio percent-encodes the names of label files, but not those of images.
        by_decoded_stem = {unquote(stem): path for stem, path in by_stem.items() if "%" in stem}
        return os.path.realpath(directory), by_decoded_stem | by_stem

    def _look_up(self, image: Path) -> tuple[tuple[str, str], Path | None]:
        """Return a key that is equal for all spellings of an image's path, and its label file."""
        if (directory_key := image.parts[:-1]) not in self._directories:
            self._directories[directory_key] = self._index_directory(image.parent)
        real_directory, label_paths = self._directories[directory_key]
        return (real_directory, image.name), label_paths.get(normalize_stem(image))

    def add_image(self, image: Path, split: str | None) -> int:
        """Add an image to `split`, and return its index. An image may be in several splits."""
        key, label_path = self._look_up(image)
        if (index := self._indices.setdefault(key, len(self.images))) == len(self.images):
            self.images.append(image)
            self.label_paths.append(label_path)
            if label_path and "%" in label_path.name and label_path.stem != image.stem:
                self._percent_encoded_paths.append(label_path)
        if split:
            self.layout.splits.setdefault(split, []).append(index)
        return index

    def scan_directory(self, directory: Path) -> list[Path]:
        """Return the images below `directory`, and record the other files and the label files."""
        listing = select_images(walk_files(directory))
        self._unsupported_paths |= dict.fromkeys(listing.unsupported)
        if label_directory := _get_label_directory(directory):
            paths = walk_files(label_directory)
            self._text_paths |= {path: None for path in paths if get_suffix(path) == ".txt"}
        return listing.images

    def add_undeclared_images(self, directories: Iterable[Path], root: Path) -> None:
        """Add the images below `directories` that are not indexed yet.

        Their split is inferred from their path below `root`, unless that split is declared.
        """
        declared_splits = set(self.layout.declared_splits)
        if not declared_splits.isdisjoint(VALIDATION_SPLITS):
            declared_splits.update(VALIDATION_SPLITS)
        for directory in directories:
            for image in self.scan_directory(directory):
                key, label_path = self._look_up(image)
                if key in self._indices:
                    continue
                split = infer_split(image, root) if image.is_relative_to(root) else None
                index = self.add_image(image, None if split in declared_splits else split)
                if declared_splits and not label_path and (not split or split in declared_splits):
                    self._unannotated_indices.add(index)

    def exclude_unlabeled_directories(self) -> None:
        """Mark images as unannotated if their directory has no label file and names no split."""
        pairs = zip(self.images, self.label_paths, strict=True)
        labeled_directories = {image.parts[:-1] for image, label_path in pairs if label_path}
        split_indices = {index for indices in self.layout.splits.values() for index in indices}
        for index, image in enumerate(self.images):
            if index not in split_indices and image.parts[:-1] not in labeled_directories:
                self._unannotated_indices.add(index)

    def add_split_lists(self, root: Path) -> None:
        """Add list files such as `train.txt`, unless they are the labels of an image so named."""
        label_paths = set(self.label_paths)
        for split, paths in find_split_lists(root).items():
            if label_paths.isdisjoint(paths):
                self.layout.lists[split] = paths

    def find_names(self, *directories: Path) -> YoloNames:
        """Read the class names from `directories`, else from the directories of the label files."""
        if path := find_names_file(*directories):
            return read_names(path)
        parts = dict.fromkeys(path.parts[:-1] for path in self.label_paths if path)
        parents = [Path(*directory) for directory in parts]
        paths = filter(None, (find_names_file(parent, parent.parent) for parent in parents))
        tables = sorted(map(read_names, dict.fromkeys(paths)), key=len, reverse=True)
        if not tables:
            raise ClodError(
                f"{self.layout.root}: YOLO labels need a classes.txt or data.yaml to name the "
                "classes"
            )
        for table in tables[1:]:
            if not table.items() <= tables[0].items():
                raise ClodError(
                    f"{table.path} and {tables[0].path} number the classes differently: "
                    "renumber the labels to match one of them"
                )
        return tables[0]

    def _add_warnings(self) -> None:
        layout = self.layout
        unpaired_paths = self._text_paths.keys() - set(self.label_paths)
        orphans = sorted(filter(has_box_rows, unpaired_paths))
        layout.add_warning("left out {} label files with no image", orphans)
        layout.add_warning(
            "paired {} label files with their images after percent-decoding",
            self._percent_encoded_paths,
        )
        layout.add_unsupported_files(list(self._unsupported_paths))
        label_counts = Counter(filter(None, self.label_paths))
        shared_paths = [path for path, count in label_counts.items() if count > 1]
        layout.add_warning("{} label files each belong to several images", shared_paths)
        pairs = zip(layout.entries, self.label_paths, strict=True)
        backgrounds = [entry.path for entry, label_path in pairs if entry.read and not label_path]
        layout.add_warning("{} images have no label file, and count as background", backgrounds)

    def build_layout(self, names: YoloNames) -> Layout:
        """Return the layout. An image without a label file is background if its split has any."""
        layout = self.layout
        labeled_split_indices, unlabeled_split_indices = set(), set()
        for indices in layout.splits.values():
            if any(self.label_paths[index] for index in indices):
                labeled_split_indices.update(indices)
            else:
                unlabeled_split_indices.update(indices)
        self._unannotated_indices |= unlabeled_split_indices - labeled_split_indices
        read_background = partial(Annotation, [])
        for index, (image, path) in enumerate(zip(self.images, self.label_paths, strict=True)):
            read = partial(_read_labels, image, path, names) if path else read_background
            layout.entries.append(
                Entry(image, None if index in self._unannotated_indices else read)
            )
        layout.category_names = names
        first_id = 1 if names.first_category_id is None else names.first_category_id
        layout.category_ids = {name: index + first_id for index, name in names.items()}
        self._add_warnings()
        return layout


def list_image_directories(root: Path) -> list[Path]:
    """Return `images/` in `root` and in its split directories, if any has `labels/` beside it."""
    split_directories = list_split_directories(root)
    directories = {
        parent: find_subdirectory(parent, *_IMAGE_DIRECTORY_NAMES)
        for parent in [root, *split_directories]
    }
    if not any(path and _get_label_directory(path) for path in directories.values()):
        return []
    return [path or parent for parent, path in directories.items() if path or parent != root]


def _has_labeled_image(directory: Path) -> bool:
    stems = set(map(normalize_stem, list_files(directory, ".txt")))
    return bool(stems) and not stems.isdisjoint(map(normalize_stem, list_images(directory)))


def read_yolo_layout(
    root: Path, names_path: Path | None = None, *, is_nested: bool = False
) -> Layout | None:
    """Index a YOLO data set whose splits are not declared in a file.

    Args:
        root: A directory with `images/` and `labels/`, or with both kinds of file together. Split
            directories may lie above or below `images/`.
        names_path: The file that names the classes. Default: one in `root` or among the labels.
        is_nested: Whether to search all of `root` even if its top levels have no label file.
    """
    image_directories = list_image_directories(root)
    top_directories = [root, *list_split_directories(root)]
    if not (image_directories or is_nested or any(map(_has_labeled_image, top_directories))):
        return None
    indexer = YoloIndexer("YOLO", root)
    indexer.add_undeclared_images(image_directories or [root], root)
    first_label_path = next(filter(None, indexer.label_paths), None)
    if first_label_path is None or identify_format(first_label_path):
        return None
    if not image_directories:
        indexer.exclude_unlabeled_directories()
    indexer.add_split_lists(root)
    names = read_names(names_path) if names_path else indexer.find_names(root, root / "labels")
    return indexer.build_layout(names)
