"""Resolves split names to images, and chooses the default splits."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from clod_torch.config import DataConfig
from clod_torch.data.ids import ImageIndex, format_name_list, is_coco_id
from clod_torch.data.layouts import Layout
from clod_torch.data.layouts.base import SPLITS, VALIDATION_SPLITS
from clod_torch.errors import ClodError


class SplitMembers(NamedTuple):
    """A split's distinct entry indices, and the error that using it raises, if any."""

    indices: list[int]
    error: str | None = None


class SplitResolver:
    """The splits of a layout.

    Args:
        layout: The data set. Its `warnings` receive the reasons for unusual defaults.
        ids: The id of each entry.
        config: The splits that the user named.

    Attributes:
        image_index: Finds the layout's images by reference.
    """

    def __init__(self, layout: Layout, ids: Sequence[str], config: DataConfig) -> None:
        self._layout = layout
        self._config = config
        coco_ids = [entry.coco_id for entry in layout.entries]
        self.image_index = ImageIndex(ids, coco_ids, self._check_ambiguity)
        self._members: dict[str, SplitMembers] = {}
        self._index_sets: dict[str, frozenset[int]] = {}

    def _list_names(self) -> list[str]:
        """Return the splits' names, without lists by class."""
        lists = [name for name in self._layout.lists if name in SPLITS or "_" not in name]
        return sorted({*self._layout.splits, *lists})

    def _read_lists(self, paths: Sequence[Path]) -> SplitMembers:
        indices, error = [], None
        for path in paths:
            listed_indices, unknown_lines = self.image_index.read_list(path)
            indices += listed_indices
            if unknown_lines:
                names = format_name_list(unknown_lines)
                error = f"{path}: {self._config.root} has no image, or several, for {names}"
        return SplitMembers(list(dict.fromkeys(indices)), error)

    def _find_members(self, name: str) -> SplitMembers:
        layout = self._layout
        if name == "all":
            return SplitMembers(list(range(len(layout.entries))))
        synonyms = VALIDATION_SPLITS if name.lower() in VALIDATION_SPLITS else ()
        for key in (name.lower(), *synonyms):
            if key in layout.lists and key not in layout.declared_splits:
                members = self._read_lists(layout.lists[key])
                if not members.error or key not in layout.splits:
                    return members
                layout.warnings.append(f"{members.error}; using the directory {key} instead")
            if key in layout.splits:
                return SplitMembers(list(dict.fromkeys(layout.splits[key])))
        if Path(name).is_file():
            return self._read_lists([Path(name)])
        error = f"{name} is neither a split of {self._config.root} nor a list file"
        return SplitMembers(
            [], f"{error}; its splits are {', '.join([*self._list_names(), 'all'])}"
        )

    def get_members(self, name: str) -> SplitMembers:
        """Return the images of a named split, a list file or "all", annotated or not."""
        if name not in self._members:
            self._members[name] = self._find_members(name)
        return self._members[name]

    def get_index_set(self, name: str | None) -> frozenset[int]:
        if name is not None and name not in self._index_sets:
            self._index_sets[name] = frozenset(self.get_members(name).indices)
        return frozenset() if name is None else self._index_sets[name]

    def _find_default(self, *names: str) -> str | None:
        """Return the first of `names` that exists and has annotations. Declared splits go first."""
        layout = self._layout
        for name in sorted(names, key=lambda name: name not in layout.declared_splits):
            if name not in layout.splits and name not in layout.lists:
                continue
            indices, error = self.get_members(name)
            if error or any(layout.entries[index].read for index in indices):
                return name
            layout.warnings.append(f"the split {name} has no annotations, so it is not a default")
        return None

    @cached_property
    def train_split(self) -> str | None:
        return self._config.train_split or self._find_default("trainval", "train")

    @cached_property
    def test_split(self) -> str | None:
        validation_splits = () if self.train_split == "trainval" else VALIDATION_SPLITS
        return self._config.split or self._find_default("test", *validation_splits)

    def list_unassigned(self) -> list[int]:
        """Return the annotated images in no split, if directories or a file declare splits."""
        layout = self._layout
        assigned = {index for indices in layout.splits.values() for index in indices}
        if not assigned or layout.lists:
            return []
        entries = enumerate(layout.entries)
        return [index for index, entry in entries if entry.read and index not in assigned]

    def _check_ambiguity(self, reference: str, index: int, matches: Sequence[int]) -> None:
        """Refuse a reference that also matches an image of another split, unless one is named.

        A file name may also occur among the training images, since results are seldom for those.
        """
        if index in self.get_index_set(self._config.split or self._config.train_split):
            return
        entries = self._layout.entries
        others = [other for other in matches if other != index]
        if not is_coco_id(reference):
            train_indices = self.get_index_set(self.train_split)
            if all(other in train_indices or not entries[other].read for other in others):
                return
        names = [name for name in self._list_names() if self.get_index_set(name) & {*matches}]
        raise ClodError(
            f"the results' {reference} matches an image in each of the splits {', '.join(names)}: "
            "name the split that they are for with --data.split (--data.train_split for fit), "
            "or identify images by a file_name with its directory"
        )
