"""Records shared across the package. Boxes are `x1, y1, x2, y2`, 0-based and half-open."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, Self, TypedDict, cast

import torch
from torch import Tensor

#: The values that one step of a fit logs, by name.
Metrics = dict[str, float]


class Detections(TypedDict):
    """One image's detections, in torchvision's format.

    Attributes:
        boxes: [N, 4].
        scores: [N].
        labels: Int64 [N], indices into the model's `classes`.
        parts: [N, P, 4], the boxes of a DPM's parts, if they were requested.
        components: [N], the DPM component within its class, if parts were requested.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    parts: NotRequired[Tensor]
    components: NotRequired[Tensor]


class Target(TypedDict):
    """One image's ground truth.

    Attributes:
        boxes: [N, 4].
        labels: Int64 [N].
        difficult: Bool [N]. Detections of a difficult object are ignored.
        crowd: Bool [N]. Detections inside a crowd box are ignored.
        presence: [classes], as in `Sample`. Only data loaders add it.
    """

    boxes: Tensor
    labels: Tensor
    difficult: Tensor
    crowd: Tensor
    presence: NotRequired[Tensor]


def get_tensors(record: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return a record, such as `Detections`, as a plain dictionary of tensors."""
    return dict(record)


def select_rows[R: Mapping[str, Any]](record: R, index: Tensor | slice) -> R:
    """Return the same rows of every tensor in `record`, by a slice, indices [n] or a mask [N]."""
    if isinstance(index, slice):
        return cast(R, {name: values[index] for name, values in record.items()})
    rows = index.nonzero()[:, 0] if index.dtype == torch.bool else index
    return cast(
        R, {name: values.index_select(0, rows.to(values.device)) for name, values in record.items()}
    )


def move_tensors[R: Mapping[str, Any]](record: R, device: torch.device | str) -> R:
    """Return `record` with every tensor on `device`."""
    return cast(R, {name: values.to(device) for name, values in record.items()})


def concatenate_rows[R: Mapping[str, Any]](records: Sequence[R]) -> R:
    """Concatenate the tensors of records that have the same keys."""
    return cast(R, {name: torch.cat([record[name] for record in records]) for name in records[0]})


def select_prefix(record: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """Return the entries whose keys start with `name` and a dot, without that prefix."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): record[key] for key in record if key.startswith(prefix)}


def normalize_class_name(text: str) -> str:
    """Return a class name in NFC and lower case, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


class ImageSize(NamedTuple):
    """The size of an image in pixels, or of a feature map in cells."""

    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """The largest value of each box coordinate: (width, height, width, height)."""
        return self.width, self.height, self.width, self.height


@dataclass(frozen=True, kw_only=True)
class DetectionTable:
    """The detections of a batch of images, one row each, in ascending order of image.

    Attributes:
        boxes: [N, 4].
        scores: [N].
        labels: Int64 [N].
        image_index: Int64 [N], the row's image in the batch.
        parts: Optional [N, P, 4], the boxes of a DPM's parts.
        components: Optional [N], the DPM component within its class.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    image_index: Tensor
    parts: Tensor | None = None
    components: Tensor | None = None

    @classmethod
    def from_list(cls, detections: Sequence[Mapping[str, Any]], device: torch.device) -> Self:
        """Concatenate one record for each image. Keys that are not columns are ignored."""
        names = [field.name for field in fields(cls) if field.name in detections[0]]
        source_device = detections[0]["labels"].device
        columns = {
            name: torch.cat([record[name].to(source_device) for record in detections])
            for name in names
        }
        counts = torch.tensor([len(record["labels"]) for record in detections], device="cpu")
        columns["labels"] = columns["labels"].long()
        columns["image_index"] = torch.repeat_interleave(counts)
        return cls(**move_tensors(columns, device))

    def __len__(self) -> int:
        return len(self.labels)

    def _get_columns(self) -> dict[str, Tensor]:
        return {name: values for name, values in vars(self).items() if values is not None}

    def to(self, device: torch.device | str) -> Self:
        return type(self)(**move_tensors(self._get_columns(), device))

    def select(self, indices: Tensor) -> Self:
        """Return the rows `indices` [n]."""
        return type(self)(**select_rows(self._get_columns(), indices))

    def to_list(self, image_count: int) -> list[Detections]:
        """Return one record for each image. Its tensors are views of the table's."""
        columns = self._get_columns()
        image_index = columns.pop("image_index")
        images = torch.arange(image_count + 1, device=image_index.device)
        counts = torch.searchsorted(image_index, images).diff().tolist()
        rows = zip(*(values.split(counts) for values in columns.values()), strict=True)
        return [cast(Detections, dict(zip(columns, values, strict=True))) for values in rows]


@dataclass(frozen=True)
class Sample:
    """One image of a data set.

    `presence` holds, for each class, 1 if the image shows it, -1 if not, and 0 if that is
    unknown or too difficult to count. `size` is the size at which it was annotated.
    """

    id: str
    path: Path
    target: Target
    presence: Tensor
    size: ImageSize | None = None
    coco_id: int | str | None = None  # its id in a COCO file


class Mixture(NamedTuple):
    """One class's DPM: K components, each of which also has a mirror image.

    Attributes:
        roots: K filters [C, height, width].
        parts: Filters [K, P, C, h, w].
        anchors: [K, P, (x, y)], in part cells from the root's top-left corner.
        deformation: Cost weights [K, P, (ax, bx, ay, by)].
        biases: [K, 2], for roots in the finest octave and in the others.
        regression: Box regression weights [K, 2 sides, 2 (P + 1) + 1 inputs, (x1, y1, x2, y2)].
    """

    roots: list[Tensor]
    parts: Tensor
    anchors: Tensor
    deformation: Tensor
    biases: Tensor
    regression: Tensor
