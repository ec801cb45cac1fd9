"""Selects the images that each training stage uses, and those that are tested.

A *position* indexes the data set's entries. An *index* refers to the list of training images.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from clod_torch.config import FitConfig
from clod_torch.data.dataset import DatasetIndex
from clod_torch.data.ids import format_name_list
from clod_torch.data.training_images import find_training_images
from clod_torch.detector import DeformablePartDetector
from clod_torch.engine.tasks import ImageRecord
from clod_torch.errors import ClodError
from clod_torch.io.checkpoint import resolve_model_directory
from clod_torch.ops.numerics import make_permutation

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DatasetSplit:
    """A division of a data set, by position.

    Attributes:
        train_positions: The training images.
        holdout_positions: The images held out for testing, if the data set has no splits.
        listed_positions: The images that `detector_images` lists.
    """

    train_positions: list[int]
    holdout_positions: list[int]
    listed_positions: frozenset[int]

    def get_test_positions(self, dataset_index: DatasetIndex) -> list[int]:
        """Return the held-out images or, if there are none, the data set's test split."""
        if dataset_index.test_split and not self.holdout_positions:
            return dataset_index.get_split(dataset_index.test_split)
        return self.holdout_positions


@dataclass(frozen=True, kw_only=True)
class StageSplit:
    """The training images of each stage, by ascending index. The classifier uses all of them.

    Attributes:
        detector_indices: The images that the DPMs are trained on; empty if none are trained.
        candidate_indices: The images in which the detector's candidates are used.
        rescorer_indices: The images that the rescorer is fitted on, a subset of those.
        in_sample: For each of `rescorer_indices`, whether the detector was trained on the image.
    """

    detector_indices: list[int]
    candidate_indices: list[int]
    rescorer_indices: list[int]
    in_sample: list[bool]


def split_dataset(
    config: FitConfig, dataset_index: DatasetIndex, detector: DeformablePartDetector | None
) -> DatasetSplit:
    """Select the training and held-out images. None that trained the detector is held out.

    Args:
        config: The settings of the run.
        dataset_index: The data set.
        detector: The DPMs that the run reuses, if any.
    """
    listed_positions = _read_detector_images(config, dataset_index)
    if dataset_index.train_split or dataset_index.test_split:
        train_positions, holdout_positions = dataset_index.split_train_holdout(
            config.seed, listed_positions
        )
    else:
        train_positions, holdout_positions = _draw_holdout(
            config, dataset_index, detector, listed_positions
        )
    return DatasetSplit(
        train_positions=train_positions,
        holdout_positions=holdout_positions,
        listed_positions=listed_positions,
    )


def _read_detector_images(config: FitConfig, dataset_index: DatasetIndex) -> frozenset[int]:
    if (path := config.detector_images) is None:
        return frozenset()
    positions, unknown_ids = dataset_index.index.read_list(path)
    log.info(f"the rescorer and the hold-out exclude the {len(positions)} images in {path}")
    if unknown_ids:
        log.warning(f"{path}: not in the data set: {format_name_list(unknown_ids)}")
    return frozenset(positions)


def _find_in_sample_positions(
    config: FitConfig,
    dataset_index: DatasetIndex,
    detector: DeformablePartDetector | None,
    positions: Sequence[int],
) -> set[int] | None:
    """Return those of `positions` that a reused detector was trained on; None if unknown."""
    if not (detector and config.detector.model):
        return None
    directory = resolve_model_directory(config.detector.model)
    return find_training_images(dataset_index, positions, detector.training_images, directory)


def _draw_holdout(
    config: FitConfig,
    dataset_index: DatasetIndex,
    detector: DeformablePartDetector | None,
    listed_positions: frozenset[int],
) -> tuple[list[int], list[int]]:
    """Return the training and the held-out positions of a data set that has no splits."""
    annotated = [position for position, entry in enumerate(dataset_index.entries) if entry.read]
    in_sample = _find_in_sample_positions(config, dataset_index, detector, annotated) or set()
    excluded = in_sample | listed_positions
    if in_sample and detector and detector.training_images is None:
        # Without a record of the detector's training images, only the images in its holdout.txt
        # are known to be out-of-sample, so all of those are held out again.
        holdout = set(annotated) - excluded
        train = [position for position in dataset_index.get_split("all") if position not in holdout]
        return train, sorted(holdout)
    return dataset_index.split_train_holdout(config.seed, excluded)


def split_stages(
    config: FitConfig,
    dataset_index: DatasetIndex,
    dataset_split: DatasetSplit,
    detector: DeformablePartDetector | None,
    *,
    trains_detector: bool,
) -> StageSplit:
    """Divide the training images among the detector and the rescorer.

    Args:
        config: The settings of the run.
        dataset_index: The data set.
        dataset_split: The result of `split_dataset`.
        detector: The DPMs that the run reuses, if any.
        trains_detector: Whether the run trains DPMs.
    """
    positions = dataset_split.train_positions
    if trains_detector:
        detector_indices, eligible_indices = _hold_out_from_detector(config, len(positions))
        in_sample_indices: Collection[int] = set(detector_indices)
    else:
        detector_indices = []
        eligible_indices = _list_unlisted_indices(config, dataset_split)
        in_sample_indices = _find_in_sample_indices(config, dataset_index, detector, positions)

    rescorer_indices = _subsample(eligible_indices, config.rescorer_images, config.seed)
    is_subsampled = len(rescorer_indices) < len(eligible_indices)
    return StageSplit(
        detector_indices=detector_indices,
        candidate_indices=rescorer_indices if is_subsampled else list(range(len(positions))),
        rescorer_indices=rescorer_indices,
        in_sample=[index in in_sample_indices for index in rescorer_indices],
    )


def add_background_images(
    config: FitConfig,
    stage_split: StageSplit,
    detector: DeformablePartDetector | None,
    records: Sequence[ImageRecord],
    *,
    first_index: int,
) -> StageSplit:
    """Return `stage_split`, extended with the background images.

    A DPM's false positives score too low in the images that it mined. So new DPMs mine half of the
    background images, and the rescorer is fitted on the others. `rescorer_images` limits those
    separately from the annotated images.

    Args:
        config: The settings of the run.
        stage_split: The result of `split_stages`.
        detector: The DPMs that the run reuses, if any.
        records: The background images.
        first_index: The index of the first of them, which follows all annotated images.
    """
    indices = range(first_index, first_index + len(records))
    if stage_split.detector_indices:
        detector_indices = _subsample(indices, len(indices) // 2, config.seed + 1)
        mined_indices = set(detector_indices)
    else:
        detector_indices = []
        mined_ids = (detector and detector.training_images) or frozenset()
        mined_indices = {
            index
            for index, record in zip(indices, records, strict=True)
            if record.content_id in mined_ids
        }

    # In-sample images calibrate better than none.
    eligible_indices = [index for index in indices if index not in mined_indices] or list(indices)
    rescorer_indices = _subsample(eligible_indices, config.rescorer_images, config.seed)
    is_subsampled = len(rescorer_indices) < len(eligible_indices)
    candidate_indices = rescorer_indices if is_subsampled else list(indices)
    return StageSplit(
        detector_indices=stage_split.detector_indices + detector_indices,
        candidate_indices=stage_split.candidate_indices + candidate_indices,
        rescorer_indices=stage_split.rescorer_indices + rescorer_indices,
        in_sample=stage_split.in_sample + [index in mined_indices for index in rescorer_indices],
    )


def _hold_out_from_detector(config: FitConfig, image_count: int) -> tuple[list[int], list[int]]:
    """Return the DPMs' indices and the rescorer's, which are disjoint unless none is held out."""
    if config.detector_images:
        raise ClodError(
            f"detector_images={config.detector_images} describes an existing detector, "
            "but the run trains its own"
        )
    order = make_permutation(image_count, config.seed + 1).tolist()
    holdout_count = int(config.detector.training.spare * image_count)
    return sorted(order[holdout_count:]), sorted(order[:holdout_count] or order)


def _list_unlisted_indices(config: FitConfig, dataset_split: DatasetSplit) -> list[int]:
    """Return the indices of the training images that `detector_images` does not list."""
    indices = [
        index
        for index, position in enumerate(dataset_split.train_positions)
        if position not in dataset_split.listed_positions
    ]
    if not indices:
        raise ClodError(f"detector_images={config.detector_images} lists every training image")
    return indices


def _find_in_sample_indices(
    config: FitConfig,
    dataset_index: DatasetIndex,
    detector: DeformablePartDetector | None,
    positions: Sequence[int],
) -> Collection[int]:
    """Return the indices of the images that are treated as an existing detector's training images.

    `detector_images` is taken to be complete, and the rescorer uses none of its images. Without it,
    DPMs with no record of their training images are assumed to have been trained on all images,
    and an external detector on none.
    """
    if not detector or config.detector_images:
        return ()
    in_sample = _find_in_sample_positions(config, dataset_index, detector, positions)
    if in_sample is None:
        return range(len(positions))
    return {index for index, position in enumerate(positions) if position in in_sample}


def _subsample(indices: Sequence[int], count: int | None, seed: int) -> list[int]:
    """Return a sorted random subset. A larger `count` gives a superset, and None gives all."""
    selection = make_permutation(len(indices), seed)[:count].tolist()
    return sorted(indices[offset] for offset in selection)
