"""Reads `data.background`: unannotated images that show none of the classes."""

import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from clod_torch.data.annotations import make_presence, make_target
from clod_torch.data.dataset import DatasetIndex
from clod_torch.data.ids import format_name_list
from clod_torch.data.listing import find_input_images
from clod_torch.engine.runner import Runner
from clod_torch.engine.tasks import ImageRecord
from clod_torch.errors import ClodError
from clod_torch.structures import Sample

log = logging.getLogger(__name__)

#: A class in at least this fraction of the images has too few images without it to calibrate on.
_UBIQUITOUS_FRACTION = 0.9


class BackgroundSample(Sample):
    """An image of `data.background`. It has no objects, and may be unlike the annotated images."""


class BackgroundImages(NamedTuple):
    """The contents of `data.background`.

    Attributes:
        paths: Every image file in the directory, including the duplicates.
        samples: The distinct images that are not in the data set.
        records: Their image files, in the same order.
    """

    paths: list[Path]
    samples: list[Sample]
    records: list[ImageRecord]


def split_background_indices(
    samples: Sequence[Sample], indices: Iterable[int]
) -> tuple[list[int], list[int]]:
    """Return those of `indices` that refer to annotated images, and to background images."""
    annotated: list[int] = []
    background: list[int] = []
    for index in indices:
        (background if isinstance(samples[index], BackgroundSample) else annotated).append(index)
    return annotated, background


def load_background_images(
    runner: Runner,
    dataset_index: DatasetIndex,
    classes: Sequence[str],
    weakly_labeled_ids: Collection[str],
) -> BackgroundImages:
    """Read the images below `dataset_index.config.background`; none if that is not set.

    Args:
        runner: Decodes the images that the cache has no record of.
        dataset_index: The data set. Copies of its annotated images, in any split, are left out.
        classes: The model's class names.
        weakly_labeled_ids: The content ids of more images to leave out.

    Raises:
        ClodError: If the directory is missing, has an unreadable image, or has no usable image.
    """
    if (directory := dataset_index.config.background) is None:
        return BackgroundImages([], [], [])
    if not directory.is_dir():
        raise ClodError(f"data.background={directory} is not a directory")
    paths = find_input_images([directory])
    labels = {name: label for label, name in enumerate(classes)}
    target, presence = make_target([], labels), make_presence([], labels)
    samples = [BackgroundSample(str(path), path, target, presence) for path in paths]

    excluded_ids = {*weakly_labeled_ids, *_hash_annotated_images(dataset_index)}
    images = BackgroundImages(paths, [], [])
    for sample, record in zip(samples, runner.make_records(samples), strict=True):
        if record.content_id not in excluded_ids:
            excluded_ids.add(record.content_id)
            images.samples.append(sample)
            images.records.append(record)
    if not images.samples:
        raise ClodError(
            f"data.background={directory} adds no image: all {len(paths)} are labeled images of "
            "data.root or tagged.root, or copies of those"
        )
    log.info(
        f"adding {len(images.samples)} background images, and leaving out "
        f"{len(paths) - len(images.samples)} duplicates of labeled or background images"
    )
    return images


def _hash_annotated_images(dataset_index: DatasetIndex) -> list[str]:
    return [
        dataset_index.get_content_id(position)
        for position, entry in enumerate(dataset_index.entries)
        if entry.read and entry.path.is_file()
    ]


def find_ubiquitous_labels(classes: Sequence[str], samples: Sequence[Sample]) -> list[int]:
    """Return the classes that nearly all of `samples` show, and warn about their calibration."""
    image_counts = (torch.stack([sample.presence for sample in samples]) >= 0).sum(0).tolist()
    min_count = _UBIQUITOUS_FRACTION * len(samples)
    labels = [label for label, count in enumerate(image_counts) if count >= min_count]
    if labels:
        names = format_name_list(classes[label] for label in labels)
        log.warning(
            f"at least {_UBIQUITOUS_FRACTION:.0%} of the training images show {names}, so the "
            "probabilities hold only for images like these: to reduce false positives in others, "
            "pass --data.background with a directory of images that show none of the classes"
        )
    return labels
