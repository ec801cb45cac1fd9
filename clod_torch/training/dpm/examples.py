"""The typed records that DPM training passes between its stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import torch
from torch import Tensor

from clod_torch.engine.cache import CacheRecord
from clod_torch.structures import concatenate_rows, move_tensors, select_prefix, select_rows


@dataclass(frozen=True)
class _Table:
    """A record whose fields are tensors with a common first dimension."""

    @classmethod
    def deserialize(cls, record: Mapping[str, Tensor]) -> Self:
        return cls(**{field.name: record[field.name] for field in fields(cls)})

    def serialize(self) -> CacheRecord:
        return dict(vars(self))

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        return cls(**concatenate_rows([vars(table) for table in tables]))

    def select(self, index: Tensor | slice) -> Self:
        """Return the rows given by a slice, indices [n] or a mask [N]."""
        return type(self)(**select_rows(vars(self), index))

    def to(self, device: torch.device) -> Self:
        return type(self)(**move_tensors(vars(self), device))


@dataclass(frozen=True)
class PositiveBoxes(_Table):
    """One image's trainable ground-truth boxes of one class.

    Attributes:
        boxes: [N, 4], in the original image's pixels.
        pair_index: [N], the mirrored pair of components for each box's aspect ratio.
    """

    boxes: Tensor
    pair_index: Tensor


@dataclass(frozen=True)
class Examples(_Table):
    """Training examples of the latent SVM.

    Attributes:
        vectors: Float16 [N, D], the feature vectors of a `LatentLinearModel`.
        pair_index: [N], the mirrored pair of components that scores each vector.
    """

    vectors: Tensor
    pair_index: Tensor

    def __len__(self) -> int:
        return len(self.pair_index)


@dataclass(frozen=True)
class NegativeExamples(Examples):
    """Negative examples.

    Attributes:
        keys: Int64 [N], the root position. Examples with equal keys are alternative latent values
            at one position, and only the highest-scoring one has a loss.
    """

    keys: Tensor


@dataclass(frozen=True)
class LatentPositives(Examples):
    """The best placement for each ground-truth box, with the inputs of `fit_regression`.

    Attributes:
        is_mirrored: Bool [N], whether the placement uses the pair's mirrored component.
        windows: [N, 4], the root boxes clipped to the image.
        filter_boxes: [N, 1 + P, 4], the unclipped boxes of the root and the parts.
        target_boxes: [N, 4], the ground-truth boxes.
    """

    is_mirrored: Tensor
    windows: Tensor
    filter_boxes: Tensor
    target_boxes: Tensor


@dataclass(frozen=True)
class GroundTruthObjects(_Table):
    """All of one image's objects of one class, which negatives must avoid.

    Attributes:
        boxes: [N, 4].
        is_crowd: Bool [N].
    """

    boxes: Tensor
    is_crowd: Tensor


class MiningRequest(NamedTuple):
    """One class's arguments for mining one image.

    Attributes:
        objects: The class's objects, in the original image's pixels.
        priority_threshold: Scalar. Feature vectors are extracted only above this priority.
    """

    objects: GroundTruthObjects
    priority_threshold: Tensor

    @classmethod
    def deserialize(cls, record: Mapping[str, Tensor]) -> Self:
        return cls(GroundTruthObjects.deserialize(record), record["priority_threshold"])

    def serialize(self) -> CacheRecord:
        return self.objects.serialize() | {"priority_threshold": self.priority_threshold}


class MinedNegatives(NamedTuple):
    """One class's result of mining one image.

    Attributes:
        examples: The n sampled negatives above the request's `priority_threshold`.
        priorities: [N], descending, of all sampled negatives. The first n belong to `examples`.
        loss: Scalar, the hinge loss of all the image's positions, sampled or not.
    """

    examples: NegativeExamples
    priorities: Tensor
    loss: Tensor

    @classmethod
    def deserialize(cls, record: Mapping[str, Tensor]) -> Self:
        return cls(NegativeExamples.deserialize(record), record["priorities"], record["loss"])

    def serialize(self) -> CacheRecord:
        return self.examples.serialize() | {"priorities": self.priorities, "loss": self.loss}


def add_prefix(record: Mapping[str, Tensor], prefix: str) -> CacheRecord:
    """Return `record` with keys `<prefix>.<key>`: the inverse of `select_prefix`."""
    return {f"{prefix}.{key}": values for key, values in record.items()}


def serialize_by_label(records: Mapping[int, MiningRequest | MinedNegatives]) -> CacheRecord:
    """Flatten one record for each class label into one cache record."""
    result = {"labels": torch.tensor(list(records), device="cpu")}
    for label, record in records.items():
        result |= add_prefix(record.serialize(), str(label))
    return result


def deserialize_by_label[T: (MiningRequest, MinedNegatives)](
    record_type: type[T], record: Mapping[str, Tensor]
) -> dict[int, T]:
    """Invert `serialize_by_label`."""
    return {
        label: record_type.deserialize(select_prefix(record, str(label)))
        for label in record["labels"].tolist()
    }
