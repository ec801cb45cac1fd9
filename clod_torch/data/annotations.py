"""Validates annotations, and converts them to tensors."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from clod_torch.data.ids import format_name_list
from clod_torch.errors import ClodError
from clod_torch.io.images import read_image_size
from clod_torch.io.records import AnnotatedObject, Annotation, BoxFault
from clod_torch.structures import ImageSize, Target

_FAULT_MESSAGES: dict[BoxFault, str] = {
    "empty": "left out {} empty boxes",
    "outside": "left out {} boxes outside their image",
    "inverted": "swapped the corners of {} inverted boxes",
}


def _is_outside(box: list[float], size: ImageSize | None) -> bool:
    x1, y1, x2, y2 = box
    return x2 <= 0 or y2 <= 0 or (size is not None and (x1 >= size.width or y1 >= size.height))


def validate_boxes(
    annotation: Annotation, image_path: Path
) -> tuple[Annotation, list[tuple[BoxFault, str]]]:
    """Remove the boxes that are empty or wholly outside the image.

    Args:
        annotation: The objects as they were read.
        image_path: The image. Its header is read if the annotation gives no size.

    Returns:
        The remaining objects, and the fault and location of each removed or inverted box.
    """
    size = annotation.size
    if size is None and annotation.objects:
        with suppress(ClodError):  # scoring needs no image; other commands report it later
            size = read_image_size(image_path)
    objects, faults = [], []
    for instance in annotation.objects:
        fault = instance.fault
        if fault != "empty" and _is_outside(instance.box, size):
            fault = "outside"
        if fault:
            faults.append((fault, f"{annotation.path} ({instance.location})"))
        if fault in (None, "inverted"):
            objects.append(instance)
    return annotation._replace(objects=objects), faults


def describe_faults(faults: Iterable[tuple[BoxFault, str]]) -> list[str]:
    """Return a message that counts and names the boxes with each fault."""
    locations: dict[BoxFault, list[str]] = {}
    for fault, location in faults:
        locations.setdefault(fault, []).append(location)
    return [
        f"{_FAULT_MESSAGES[fault].format(len(names))}: {format_name_list(names)}"
        for fault, names in locations.items()
    ]


def make_target(
    objects: Iterable[AnnotatedObject],
    labels: Mapping[str, int],
    dtype: torch.dtype = torch.float32,
) -> Target:
    """Return the objects of the classes in `labels` as CPU tensors, with boxes of `dtype`."""
    selected = [instance for instance in objects if instance.name in labels]

    def make_column(values: list[object], column_dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=column_dtype, device="cpu")

    return {
        "boxes": make_column([instance.box for instance in selected], dtype).view(-1, 4),
        "labels": make_column([labels[instance.name] for instance in selected], torch.long),
        "difficult": make_column([instance.difficult for instance in selected], torch.bool),
        "crowd": make_column([instance.crowd for instance in selected], torch.bool),
    }


def make_presence(objects: Iterable[AnnotatedObject], labels: Mapping[str, int]) -> Tensor:
    """Return [classes]: 1 with an object, 0 with only difficult objects, and -1 with none."""
    presence = [-1] * len(labels)
    for instance in objects:
        if (label := labels.get(instance.name)) is not None:
            presence[label] = max(presence[label], 0 if instance.difficult else 1)
    return torch.tensor(presence, device="cpu")
