"""Identifies a model's training images in a data set, to keep them out of test scores."""

import hashlib
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from clod_torch.data.dataset import DatasetIndex
from clod_torch.errors import ClodError

log = logging.getLogger(__name__)

HOLDOUT_FILE = "holdout.txt"
#: The SHA-256 of the sorted ids of VOC2007's test split, joined by spaces.
_VOC2007_TEST_DIGEST = "62b2a99fc896a8e4228ada0f76a043da54192349b746873377bcc7bd6abcc1e3"


def read_holdout(model_directory: Path, dataset_index: DatasetIndex) -> list[int] | None:
    """Return the images in a model's `holdout.txt`, if it has one and it lists this data set's."""
    if not (model_directory / HOLDOUT_FILE).is_file():
        return None
    indices, unknown_ids = dataset_index.index.read_list(model_directory / HOLDOUT_FILE)
    return None if unknown_ids else indices


def find_training_images(
    dataset_index: DatasetIndex,
    indices: Sequence[int],
    content_ids: Collection[str] | None,
    model_directory: Path,
) -> set[int] | None:
    """Return those of `indices` that a model was trained on, or None if that is unknown.

    Args:
        dataset_index: The data set.
        indices: The images to look up.
        content_ids: The model's `training_images`. A model before format 5 has None, and is taken
            to have been trained on every image outside its `holdout.txt`.
        model_directory: Where the model is saved.
    """
    if content_ids is not None:
        return {index for index in indices if dataset_index.get_content_id(index) in content_ids}
    held_out_indices = read_holdout(model_directory, dataset_index)
    return None if held_out_indices is None else set(indices) - set(held_out_indices)


def is_voc2007_test(image_ids: Sequence[str]) -> bool:
    return hashlib.sha256(" ".join(sorted(image_ids)).encode()).hexdigest() == _VOC2007_TEST_DIGEST


def select_test_images(
    dataset_index: DatasetIndex,
    split: str,
    content_ids: Collection[str] | None,
    model_directory: Path,
) -> list[int]:
    """Return the images of `split` to score. The last two arguments are `find_training_images`'s.

    Training images are left out of a default split. A split that the user named is scored whole,
    and so is VOC2007's official test split, for comparison with published figures.
    """
    indices = dataset_index.get_split(split)
    training_indices = find_training_images(dataset_index, indices, content_ids, model_directory)
    if not training_indices:
        return indices
    summary = (
        f"the model was trained on {len(training_indices)} of the {len(indices)} images in {split}"
    )
    image_ids = [dataset_index.ids[index] for index in indices]
    if dataset_index.config.split or is_voc2007_test(image_ids):
        log.warning(f"{summary}; they are included in the scores")
        return indices
    if len(training_indices) == len(indices):
        raise ClodError(f"{summary}: name the images to score with --data.split")
    log.warning(f"{summary}; they are left out")
    return [index for index in indices if index not in training_indices]
