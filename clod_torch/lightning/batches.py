"""Interprets the batches of a user's data loader."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from clod_torch.errors import ClodError


def _is_image_batch(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim == 4)


def split_batch(batch: Any) -> tuple[list[Any], Any]:
    """Return the images and the targets of a batch. The targets are None if it has only images."""
    if not _is_image_batch(batch):
        raise ClodError(
            f"a batch must be (images, targets) or a list of images, not a {type(batch).__name__}"
        )
    if not len(batch) or not _is_image_batch(batch[0]):
        return list(batch), None
    images, *targets = batch
    if len(targets) > 1 or (targets and isinstance(targets[0], Mapping)):
        raise ClodError(
            "a batch must be (images, targets), with one target for each image: "
            "give the DataLoader collate_fn=lambda pairs: tuple(zip(*pairs))"
        )
    return list(images), targets[0] if targets else None


def locate_batch(loader: Any, batch_index: int, image_count: int) -> Tensor:
    """Return the indices of a batch's images in the sequence that the ranks divide.

    A `DistributedSampler` gives index i to rank i % world size, and repeats samples at the end so
    that all ranks get equally many. Those are omitted, so the result may be shorter than the batch.
    Without such a sampler, every index is 0.

    Args:
        loader: The `DataLoader`, or any other iterable, that yielded the batch.
        batch_index: The batch's index on this rank.
        image_count: The number of images in the batch.
    """
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)
    indices = torch.zeros(image_count, dtype=torch.long, device="cpu")
    if not isinstance(sampler, DistributedSampler):
        return indices
    assert isinstance(sampler.dataset, Sized)
    sample_count = len(sampler.dataset)
    if batch_sampler is None:  # each sample is a whole batch
        indices += batch_index
    elif type(batch_sampler) is BatchSampler and loader.in_order:
        indices = batch_index * batch_sampler.batch_size + torch.arange(image_count, device="cpu")
    elif sampler.total_size <= sample_count:
        return indices
    else:
        raise ClodError(
            f"the DistributedSampler pads {sample_count} images to {sampler.total_size}, and a "
            "custom batch_sampler or in_order=False hides the repeated ones: use batch_size"
        )
    indices = indices * sampler.num_replicas + sampler.rank
    return indices[indices < sample_count]


def stack_image_labels(targets: Sequence[Any] | Tensor, class_count: int) -> Tensor:
    """Return the labels [N, classes] of a classification batch, on the CPU.

    Args:
        targets: For each image, a class index, labels [classes], or a record with `presence`
            [classes] or with its objects' `labels`.
        class_count: The number of classes of the model.
    """
    return torch.stack([_get_image_labels(target, class_count) for target in targets])


def _get_image_labels(target: Any, class_count: int) -> Tensor:
    if not isinstance(target, Mapping):
        labels = torch.as_tensor(target, device="cpu")
        if labels.ndim:
            return labels
    elif "presence" in target:
        return torch.as_tensor(target["presence"], device="cpu")
    elif "labels" in target:
        labels = torch.as_tensor(target["labels"], device="cpu")
    else:
        raise ClodError("a classification target lacks presence and labels")
    labels = labels.long().flatten()
    if ((labels < 0) | (labels >= class_count)).any():
        raise ClodError(f"a target's labels {labels.tolist()} must be in 0..{class_count - 1}")
    return F.one_hot(labels, class_count).any(0)
