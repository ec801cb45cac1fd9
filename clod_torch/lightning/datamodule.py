"""The data sets as a `LightningDataModule`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from clod_torch.config import DataConfig
from clod_torch.data.dataset import AnnotatedImages, DatasetIndex
from clod_torch.data.download import download_voc2007
from clod_torch.data.ids import format_name_list
from clod_torch.data.layouts.base import VALIDATION_SPLITS
from clod_torch.data.synthetic import generate_dataset
from clod_torch.errors import ClodError
from clod_torch.structures import Target, normalize_class_name

log = logging.getLogger(__name__)


def _collate_lists(batch: Sequence[tuple[Tensor, Target]]) -> tuple[list[Tensor], list[Target]]:
    return [image for image, _ in batch], [target for _, target in batch]


class _UnpaddedSampler(DistributedSampler[int]):
    """Repeats no image. Unlike Lightning's sampler for `predict`, it lets a rank have none."""

    def __init__(self, dataset: AnnotatedImages, **options: Any) -> None:
        super().__init__(dataset, **options)
        self.total_size = len(dataset)
        self.num_samples = len(range(self.rank, self.total_size, self.num_replicas))


class CLODDataModule(LightningDataModule):
    """Loads a data set with the splits that `clod fit` uses.

    A batch is `(images, targets)`: a list of uint8 [3, H, W] tensors, and a list of `Target`s.
    Nothing is read, downloaded or generated until `prepare_data`, `classes` or a loader is used.

    Args:
        config: The data set's directory, classes and splits. To evaluate a model, set `classes` to
            the model's; the data set need not show all of them.
        task: "detection" or "classification".
        seed: Selects the held-out images of a data set that has no splits, as `fit`'s seed does.
        batch_size: The number of images in a batch.
        num_workers: The number of worker processes of each `DataLoader`.

    Attributes:
        classes: The class names that the targets' `labels` index.
    """

    def __init__(
        self,
        config: DataConfig,
        *,
        task: str = "detection",
        seed: int = 0,
        batch_size: int = 8,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(config, DataConfig):
            raise ClodError(f"config must be a DataConfig, not {type(config).__name__}")
        if task not in ("detection", "classification"):
            raise ClodError(f"task must be detection or classification, not {task}")
        self.config, self.task, self.seed = config, task, seed
        self.batch_size, self.num_workers = batch_size, num_workers

    def prepare_data(self) -> None:
        """Download or generate the data set, if `config` says so and it is not there."""
        if self.config.root and self.config.download:
            download_voc2007(self.config.root)
        if self.config.root and self.config.synthetic:
            generate_dataset(self.config.root, self.config.synthetic)

    @cached_property
    def dataset_index(self) -> DatasetIndex:
        if self.trainer is None:  # a Trainer has called it, in one process on each node
            self.prepare_data()
        return DatasetIndex(replace(self.config, download=False, synthetic=0), self.task)

    @cached_property
    def classes(self) -> list[str]:
        """The configured classes, or else those of the training images."""
        if self.config.classes:
            return list(dict.fromkeys(map(normalize_class_name, self.config.classes)))
        return self.dataset_index.list_classes(self._split_train_holdout()[0])

    def train_dataloader(self) -> DataLoader[Any]:
        """Return a loader of the training split, unshuffled."""
        train_indices, _ = self._split_train_holdout()
        return self._create_loader(self._load_images(train_indices, self.dataset_index.train_split))

    def val_dataloader(self) -> DataLoader[Any]:
        """Return a loader of the validation split, or else of the test images.

        A validation split that overlaps the training split, as VOC's does trainval, is not used.
        """
        return self._create_loader(self._load_validation_images(), DistributedSampler)

    def test_dataloader(self) -> DataLoader[Any]:
        """Return a loader of the test split or, if there is none, of the held-out images."""
        return self._create_loader(self._load_test_images(), DistributedSampler)

    def predict_dataloader(self) -> DataLoader[Any]:
        """Return a loader of the same images as `test_dataloader`."""
        return self._create_loader(self._load_test_images(), _UnpaddedSampler)

    def _split_train_holdout(self) -> tuple[list[int], list[int]]:
        return self.dataset_index.split_train_holdout(self.seed)

    def _load_validation_images(self) -> AnnotatedImages:
        index, layout = self.dataset_index, self.dataset_index.layout
        names = [name for name in VALIDATION_SPLITS if name in {*layout.splits, *layout.lists}]
        if index.train_split and names and names[0] != index.test_split:
            indices = index.get_split(names[0])
            if set(indices).isdisjoint(self._split_train_holdout()[0]):
                return self._load_images(indices, names[0])
        return self._load_test_images()

    def _load_test_images(self) -> AnnotatedImages:
        index, split = self.dataset_index, self.dataset_index.test_split
        # A data set with only a test split has no training images to hold out from.
        holdout_indices = [] if split and not index.train_split else self._split_train_holdout()[1]
        indices = holdout_indices or (index.get_split(split) if split else [])
        if not indices:
            root = self.config.root
            raise ClodError(f"data.root={root} has no test split, and no image is held out")
        return self._load_images(indices, split)

    def _load_images(self, indices: Sequence[int], split: str | None) -> AnnotatedImages:
        dataset_index = self.dataset_index
        dataset = dataset_index.load(indices, self.classes, split)
        names = {name for index in indices for name in dataset_index.get_annotation(index).names}
        if absent_names := [name for name in self.classes if name not in names]:
            log.warning(f"the split {split or 'all'} shows no {format_name_list(absent_names)}")
        return dataset

    def _create_loader(
        self, dataset: AnnotatedImages, sampler_class: type[DistributedSampler[int]] | None = None
    ) -> DataLoader[Any]:
        """Return a loader. Under a distributed Trainer, `sampler_class` replaces Lightning's."""
        sampler = None
        if sampler_class and self.trainer and (options := self.trainer.distributed_sampler_kwargs):
            sampler = sampler_class(dataset, shuffle=False, **options)
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            sampler=sampler,
            num_workers=self.num_workers,
            collate_fn=_collate_lists,
        )
