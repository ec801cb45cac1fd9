"""The records that the annotation and results readers return."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from torch import Tensor

from clod_torch.structures import ImageSize

BoxFault = Literal["empty", "inverted", "outside"]


class AnnotatedObject(NamedTuple):
    """One ground-truth box.

    Attributes:
        name: The normalized class name.
        box: `x1, y1, x2, y2` in pixels, 0-based and half-open, with `x1 <= x2` and `y1 <= y2`.
        location: Its position in the file, for messages, such as "line 3".
        difficult: VOC's `difficult`, or COCO's `ignore`.
        crowd: COCO's `iscrowd`.
        fault: What is wrong with the box as the file gives it.
    """

    name: str
    box: list[float]
    location: str = ""
    difficult: bool = False
    crowd: bool = False
    fault: BoxFault | None = None


class Annotation(NamedTuple):
    """One image's objects, its size if the annotation gives it, and the file that they are from."""

    objects: list[AnnotatedObject]
    size: ImageSize | None = None
    path: Path | None = None

    @property
    def names(self) -> list[str]:
        return [instance.name for instance in self.objects]

    @property
    def boxes(self) -> list[list[float]]:
        return [instance.box for instance in self.objects]


class Results(NamedTuple):
    """The rows of a results file, before they are matched to a data set.

    Attributes:
        images: Each row's image reference: a name, or "image_id:5" for an integer id.
        classes: Each row's class name or number.
        boxes: Float64 [N, 4].
        scores: Float64 [N].
        relative: Whether boxes are fractions of the image size, as in YOLO's format.
        declared: The classes that were searched for, if the format shows them.
        file_names: The file name of each `image_id` reference, from a separate COCO file.
    """

    images: list[str]
    classes: list[str | int]
    boxes: Tensor
    scores: Tensor
    relative: bool = False
    declared: list[str] | None = None
    file_names: Mapping[str, str] | None = None


def sort_corners(corners: Sequence[float]) -> tuple[list[float], BoxFault | None]:
    """Return `x1, y1, x2, y2` in ascending order, and whether they were empty or inverted."""
    x1, y1, x2, y2 = corners
    if x1 < x2 and y1 < y2:
        return [x1, y1, x2, y2], None
    box = [min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)]
    return box, "empty" if x1 == x2 or y1 == y2 else "inverted"


def enclose_points(coordinates: Sequence[float]) -> list[float]:
    """Return the bounding box of the points `x, y, x, y, ...`."""
    xs, ys = coordinates[0::2], coordinates[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def enclose_rotated_box(box: list[float], degrees: float) -> list[float]:
    """Return the axis-aligned bounding box of `box` after a rotation about its center."""
    if degrees % 180 == 0:
        return box
    x1, y1, x2, y2 = box
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width = (x2 - x1) * cosine + (y2 - y1) * sine
    height = (x2 - x1) * sine + (y2 - y1) * cosine
    sums = [x1 + x2 - width, y1 + y2 - height, x1 + x2 + width, y1 + y2 + height]
    return [value / 2 for value in sums]


def make_image_size(height: float, width: float) -> ImageSize | None:
    """Return the rounded size, or None for the zeros that some tools write for an unknown one."""
    size = ImageSize(round(height), round(width))
    return size if min(size) > 0 else None
