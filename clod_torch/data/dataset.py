"""Indexes a data set, splits it, and reads its annotations into samples."""

import hashlib
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor
from torch.utils.data import Dataset

from clod_torch.config import DataConfig
from clod_torch.data.annotations import describe_faults, make_presence, make_target, validate_boxes
from clod_torch.data.download import download_voc2007
from clod_torch.data.ids import format_count, format_name_list, make_image_ids
from clod_torch.data.layouts import find_layout
from clod_torch.data.layouts.class_directories import CLASS_DIRECTORIES
from clod_torch.data.layouts.coco import COCO
from clod_torch.data.splits import SplitResolver
from clod_torch.data.synthetic import generate_dataset
from clod_torch.errors import ClodError
from clod_torch.io import voc
from clod_torch.io.images import get_content_id, read_image
from clod_torch.io.records import Annotation, BoxFault
from clod_torch.structures import Sample, Target, normalize_class_name

log = logging.getLogger(__name__)


class AnnotatedImages(Dataset[tuple[Tensor, Target]]):
    """Pairs of a uint8 image [3, H, W] and its target, whose `presence` is its class labels."""

    def __init__(self, samples: Sequence[Sample], classes: Sequence[str]) -> None:
        self.samples = list(samples)
        self.classes = list(classes)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        sample = self.samples[index]
        target = sample.target.copy()
        target["presence"] = sample.presence
        return read_image(sample.path, sample.size), target


class DatasetIndex:
    """The images at `config.root`, addressed by index. Annotations are read on demand.

    Warnings about files and boxes that are left out are logged once, by `log_summary` or `load`.

    Args:
        config: The data set and its splits.
        task: "detection", or "classification", which needs no boxes.

    Attributes:
        layout: What was found at the root.
        entries: Each image's path and annotation reader.
        ids: Each image's id.
        index: Finds images by id, file name, path or number.
    """

    def __init__(self, config: DataConfig, task: str = "detection") -> None:
        self.config = config
        self.task = task
        if config.root and config.download:
            download_voc2007(config.root)
        if config.root and config.synthetic:
            generate_dataset(config.root, config.synthetic)
            log.info(f"the images in {config.root} are synthetic")
        self.layout = find_layout(config.root, needs_boxes=task == "detection")
        self.entries = self.layout.entries
        self.ids = make_image_ids([entry.path for entry in self.entries])
        self._splits = SplitResolver(self.layout, self.ids, config)
        self.index = self._splits.image_index
        unassigned_ids = [self.ids[index] for index in self._splits.list_unassigned()]
        self.layout.add_warning("{} annotated images are in no split", unassigned_ids)
        self._annotations: dict[int, Annotation] = {}
        self._content_ids: dict[int, str] = {}
        self._box_faults: list[tuple[BoxFault, str]] = []
        self._logged_warnings: set[str] = set()

    def _log_warnings(self) -> None:
        for message in [*self.layout.warnings, *describe_faults(self._box_faults)]:
            if message not in self._logged_warnings:
                self._logged_warnings.add(message)
                log.warning(message)
        self._box_faults.clear()

    def _raise_error(self, message: str) -> NoReturn:
        """Raise `ClodError` after the pending warnings, which often give its cause."""
        self._log_warnings()
        raise ClodError(message)

    def get_content_id(self, index: int) -> str:
        """Return the hash by which a model records an image."""
        if index not in self._content_ids:
            self._content_ids[index] = get_content_id(self.entries[index].path)
        return self._content_ids[index]

    def get_annotation(self, index: int) -> Annotation:
        """Return an annotated image's objects, without boxes that are empty or outside it."""
        if index not in self._annotations:
            entry = self.entries[index]
            assert entry.read is not None, "splits hold only annotated images"
            annotation = entry.read()
            if self.task == "detection":  # an image-level label does not depend on its box
                annotation, faults = validate_boxes(annotation, entry.path)
                self._box_faults += faults
            self._annotations[index] = annotation
        return self._annotations[index]

    @property
    def train_split(self) -> str | None:
        """The configured training split, else trainval, else train."""
        return self._splits.train_split

    @property
    def test_split(self) -> str | None:
        """The configured test split, else test, else val unless that is part of trainval."""
        return self._splits.test_split

    def get_split(self, name: str) -> list[int]:
        """Return the indices of the annotated images of a named split, a list file, or "all"."""
        indices, error = self._splits.get_members(name)
        if error:
            self._raise_error(error)
        unannotated_ids = [self.ids[index] for index in indices if not self.entries[index].read]
        self.layout.add_warning("left out {} images with no annotation file", unannotated_ids)
        if len(unannotated_ids) == len(indices):
            self._raise_error(
                f"the split {name} of {self.config.root} has no annotated images: "
                "choose another with --data.split or --data.train_split"
            )
        return [index for index in indices if self.entries[index].read]

    def split_train_holdout(
        self, seed: int, excluded: Collection[int] = ()
    ) -> tuple[list[int], list[int]]:
        """Choose the training images, so that they include no image of a default test split.

        Images are held out if the data set has no splits, or if its default training and test
        splits are the same images.

        Args:
            seed: Seeds the holdout.
            excluded: Indices of images that must not be held out.

        Returns:
            The indices of the training images, and those of the held-out images.
        """
        train_split, test_split = self.train_split, self.test_split
        indices = self.get_split(train_split or "all")
        if not test_split and not train_split:
            return self._hold_out(indices, seed, excluded, "the data set has no splits")
        if train_split and (self.config.train_split or self.config.split or not test_split):
            return indices, []
        assert test_split is not None
        test_indices = self._splits.get_index_set(test_split)
        remaining = [index for index in indices if index not in test_indices]
        if not train_split:
            if len(self.get_split(test_split)) == len(indices):
                self._raise_error(
                    f"every image of {self.config.root} is in the test split {test_split}: "
                    "name the images to fit on with --data.train_split"
                )
        elif not remaining:
            reason = f"every image of the split {train_split} is also in {test_split}"
            return self._hold_out(indices, seed, excluded, reason)
        else:
            shared_ids = [self.ids[index] for index in indices if index in test_indices]
            self.layout.add_warning("left out {} training images that are test images", shared_ids)
        return remaining, []

    def _hold_out(
        self, indices: Sequence[int], seed: int, excluded: Collection[int], reason: str
    ) -> tuple[list[int], list[int]]:
        held_out = {
            index for index in indices if index not in excluded and self._is_held_out(index, seed)
        }
        if len(held_out) == len(indices):
            self._raise_error(f"data.holdout={self.config.holdout} leaves no image to fit on")
        self.layout.warnings.append(
            f"{reason}: holding out {len(held_out)} of {len(indices)} images for test"
        )
        return [index for index in indices if index not in held_out], sorted(held_out)

    def _is_held_out(self, index: int, seed: int) -> bool:
        """Decide by the image's content alone, so that adding images moves no other image."""
        digest = hashlib.sha256(f"{seed} {self.get_content_id(index)}".encode()).digest()
        return int.from_bytes(digest[:8]) < self.config.holdout * 2**64

    def list_classes(self, indices: Sequence[int]) -> list[str]:
        """Return the configured classes, else those with objects in the images `indices`.

        The latter are in the order of the data set's numbering, or else alphabetical.
        """
        present = {name for index in indices for name in self.get_annotation(index).names}
        if self.config.classes:
            classes = list(dict.fromkeys(map(normalize_class_name, self.config.classes)))
            if absent := [name for name in classes if name not in present]:
                self._raise_error(f"data.classes: the images show no {format_name_list(absent)}")
            return classes
        if not present:
            self._raise_error(f"{self.config.root}: the annotations hold no objects")
        numbered = [name for _, name in sorted(self.layout.category_names.items())]
        return [name for name in dict.fromkeys(numbered) if name in present] or sorted(present)

    def get_json_category_ids(self, classes: Sequence[str]) -> list[int | str]:
        """Return each class's `category_id` for COCO results, as a COCO file spells it.

        A YOLO class has its index plus 1. Classes that the data set does not number follow its
        largest id, or count from 1.
        """
        category_ids = self.layout.category_ids
        used_ids = [*self.layout.category_names, *map(int, category_ids.values())]
        first_free_id = max(used_ids, default=0) + 1
        return [category_ids.get(name, first_free_id + label) for label, name in enumerate(classes)]

    def get_category_ids(self, classes: Sequence[str]) -> list[int]:
        """Return `get_json_category_ids` as integers."""
        return list(map(int, self.get_json_category_ids(classes)))

    def log_summary(self, indices: Sequence[int], split: str | None) -> None:
        """Log one line on the layout, split, images, boxes and classes, then any warnings."""
        names = [name for index in indices for name in self.get_annotation(index).names]
        classes = sorted(set(names))
        box_count = 0 if self.layout.name == CLASS_DIRECTORIES else len(names)
        log.info(
            f"read {self.layout.root}: {self.layout.name} layout, split {split or 'all'}, "
            f"{format_count(len(indices), 'image')}, {format_count(box_count, 'box', 'boxes')}, "
            f"{format_count(len(classes), 'class', 'classes')} ({format_name_list(classes)})"
        )
        self._log_warnings()

    def _make_sample(self, index: int, labels: dict[str, int]) -> Sample:
        entry, annotation = self.entries[index], self.get_annotation(index)
        target = make_target(annotation.objects, labels)
        presence = make_presence(annotation.objects, labels)
        return Sample(self.ids[index], entry.path, target, presence, annotation.size, entry.coco_id)

    def load(
        self, indices: Sequence[int], classes: Sequence[str], split: str | None = None
    ) -> AnnotatedImages:
        """Read the annotations of the images `indices`.

        Args:
            indices: Annotated images.
            classes: The classes to keep. Labels index this list.
            split: For classification, VOC's lists `<class>_<split>.txt` override the presence.
        """
        labels = {name: label for label, name in enumerate(classes)}
        samples = {index: self._make_sample(index, labels) for index in indices}
        self._log_warnings()
        if not any(len(sample.target["labels"]) for sample in samples.values()):
            names = format_name_list(classes)
            raise ClodError(f"{self.config.root}: the images show none of {names}")
        if self.task == "classification":
            self._apply_class_lists(samples, classes, split)
        return AnnotatedImages(list(samples.values()), classes)

    def _apply_class_lists(
        self, samples: dict[int, Sample], classes: Sequence[str], split: str | None
    ) -> None:
        for label, name in enumerate(classes):
            for path in self.layout.lists.get(f"{name}_{split}".lower(), ()):
                for reference, presence in voc.read_class_list(path).items():
                    if (index := self.index.find(reference)) is not None and index in samples:
                        samples[index].presence[label] = presence

    def make_coco_targets(self, indices: Sequence[int], labels: Mapping[str, int]) -> list[Target]:
        """Return targets as pycocotools would read them: in float64, and without `ignore` flags."""
        objects = [self.get_annotation(index).objects for index in indices]
        targets = [make_target(image_objects, labels, torch.float64) for image_objects in objects]
        if self.layout.name == COCO:
            for target in targets:
                target["difficult"].fill_(False)
        return targets
