"""The index that every layout reader builds, and the naming conventions that they share."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from clod_torch.data.ids import format_name_list
from clod_torch.data.listing import describe_unsupported_files
from clod_torch.io.files import get_stem, get_suffix, list_directory
from clod_torch.io.records import Annotation

VALIDATION_SPLITS = ("val", "valid", "validation")
SPLITS = ("trainval", "train", *VALIDATION_SPLITS, "test")
_SPLIT_SYNONYMS = {"training": "train", "testing": "test"}
_SPLIT_DIRECTORY_PATTERN = re.compile(
    r"(?:obj_)?([a-z]+?)(?:[_ -]?(?:\d{4}|data|set|images|labels|annotations))?"
)


class Entry(NamedTuple):
    """One image.

    Attributes:
        path: The image file, which need not exist.
        read: Returns its annotation. None for an unannotated image.
        coco_id: Its id in a COCO file.
    """

    path: Path
    read: Callable[[], Annotation] | None
    coco_id: int | str | None = None


@dataclass
class Layout:
    """The index of a data set.

    Attributes:
        name: The layout's name, for messages.
        root: The directory or file at which it was found.
        entries: The images.
        splits: The entry indices of each split that a directory or an annotation file defines.
        lists: The list files of each split that is defined by image references.
        declared_splits: The splits that a data YAML, a `.data` file or COCO files declare. They
            take precedence over `lists`, and those over splits inferred from directory names.
        category_names: Class names by COCO category id or YOLO class index.
        category_ids: The `category_id` to write for each class name.
        warnings: Messages about the files that were left out.
    """

    name: str
    root: Path
    entries: list[Entry] = field(default_factory=list)
    splits: dict[str, list[int]] = field(default_factory=dict)
    lists: dict[str, list[Path]] = field(default_factory=dict)
    declared_splits: set[str] = field(default_factory=set)
    category_names: dict[int, str] = field(default_factory=dict)
    category_ids: dict[str, int | str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add_entry(self, entry: Entry, split: str | None) -> int:
        """Append an image, and return its index."""
        if split:
            self.splits.setdefault(split, []).append(len(self.entries))
        self.entries.append(entry)
        return len(self.entries) - 1

    def add_warning(self, template: str, names: Sequence[object]) -> None:
        """Count and name `names`, if there are any. `template` has `{}` for the count."""
        if names:
            self.warnings.append(f"{template.format(len(names))}: {format_name_list(names)}")

    def add_unsupported_files(self, paths: Sequence[Path]) -> None:
        if paths:
            self.warnings.append(describe_unsupported_files(paths))


@lru_cache(maxsize=1024)
def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as `Train`, `val2017` or `obj_test_data` stands for."""
    match = _SPLIT_DIRECTORY_PATTERN.fullmatch(name.lower())
    split = _SPLIT_SYNONYMS.get(match[1], match[1]) if match else None
    return split if split in SPLITS else None


def infer_split(path: Path, root: Path) -> str | None:
    """Return the split of the outermost directory between `root` and a file that names one."""
    return next(filter(None, map(parse_split_name, path.parts[len(root.parts) : -1])), None)


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_directory(directory) if path.is_dir()]


def list_split_directories(root: Path) -> list[Path]:
    """Return the subdirectories that are named after splits."""
    return [path for path in list_directory(root) if parse_split_name(path.name) and path.is_dir()]


def list_files(directory: Path, suffix: str) -> list[Path]:
    """Return the files with `suffix` directly inside `directory`, if that exists."""
    paths = list_directory(directory) if directory.is_dir() else []
    return [path for path in paths if get_suffix(path) == suffix]


def find_subdirectory(directory: Path, *names: str) -> Path | None:
    """Return the first subdirectory among the lowercase `names`, in any letter case."""
    paths = {path.name.lower(): path for path in list_directory(directory)}
    return next((paths[name] for name in names if name in paths and paths[name].is_dir()), None)


def find_split_lists(directory: Path) -> dict[str, list[Path]]:
    """Return the list files, such as `train.txt`, directly inside `directory`."""
    paths = {get_stem(path).lower(): path for path in list_files(directory, ".txt")}
    return {split: [path] for split, path in paths.items() if split in SPLITS}


def normalize_stem(path: Path) -> str:
    """Return the stem by which an image and its annotation file are paired."""
    return unicodedata.normalize("NFC", get_stem(path))


def locate_path(text: str, base_directories: Iterable[Path]) -> Path | None:
    """Find a declared path, which may have been written on another machine.

    It is tried as written against each base directory, then without more and more of its leading
    directories. A bare `images` is never what remains, since it does not tell splits apart.
    """
    path = Path(text.replace("\\", "/"))
    bases = list(base_directories)
    for start in range(max(len(path.parts), 1)):
        parts = path.parts[start:]
        if start and parts == ("images",):
            break
        for base in bases:
            if (candidate := base.joinpath(*parts)).exists():
                return candidate.parent.resolve() / candidate.name if ".." in parts else candidate
    return None
