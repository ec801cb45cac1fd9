"""Validates and converts the detections of an external detector."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from clod_torch.errors import ClodError
from clod_torch.io.inputs import (
    REQUIRED_KEYS,
    ImageInputs,
    check_detection_list,
    check_extra_keys,
    check_shapes,
    check_values,
    convert_images,
)
from clod_torch.ops.compilation import run_eagerly
from clod_torch.ops.image import to_pixels
from clod_torch.structures import Detections, get_tensors, normalize_class_name, select_rows

log = logging.getLogger(__name__)


def check_detections(detections: Mapping[str, Any], class_count: int) -> Detections:
    """Return one image's detections, with int64 labels, after `check_shapes` and `check_values`."""
    record = check_shapes(detections)
    record["labels"] = record["labels"].long()
    check_values(record["boxes"], record["scores"], record["labels"], class_count)
    return record


def relabel(
    detections: Sequence[Mapping[str, Any]], names: Sequence[str], classes: Sequence[str]
) -> list[Detections]:
    """Convert labels from one list of class names to another.

    Args:
        detections: One record for each image, whose labels index `names`.
        names: The external detector's class names.
        classes: The class names that the new labels index.

    Returns:
        One record for each image, without the detections whose name is not in `classes`.
    """
    labels_by_name = {normalize_class_name(name): label for label, name in enumerate(classes)}
    label_map = [labels_by_name.get(normalize_class_name(name), -1) for name in names]
    records = check_detection_list(detections)
    check_extra_keys(records)
    results = []
    for image_detections in records:
        record = check_detections(image_detections, len(names))
        record["labels"] = record["labels"].new_tensor(label_map)[record["labels"]]
        results.append(select_rows(record, record["labels"] >= 0))
    return results


class ExternalDetector(nn.Module):
    """Adapts a torchvision-style detection model to this package's images and labels.

    Args:
        module: Takes a list of float images [3, H, W] in 0..1. It is put in evaluation mode.
        names: The class names that its labels index, such as `weights.meta["categories"]`.
        classes: The classes to keep, in label order. Each must be in `names`.
    """

    def __init__(self, module: nn.Module, names: Sequence[str], classes: Sequence[str]) -> None:
        super().__init__()
        self.module = module.eval()
        self.names = [normalize_class_name(name) for name in names]
        self.classes = [normalize_class_name(name) for name in classes]
        if unknown := [name for name in self.classes if name not in self.names]:
            raise ClodError(f"the detector has no class named {', '.join(unknown)}")
        log.info(", ".join(f"{self.names.index(name)} = {name}" for name in self.classes))

    @run_eagerly
    @torch.no_grad()
    def forward(self, images: ImageInputs) -> list[Detections]:
        """Detect objects.

        Args:
            images: A list of images of any sizes: tensors [1 or 3, H, W] or RGB arrays [H, W, 3],
                uint8 or float in 0..1, PIL images, or paths.

        Returns:
            Each image's detections of `classes`, on the module's device.
        """
        tensors = convert_images(images)
        if not tensors:
            return []
        first_tensor = next(iter(self.module.state_dict().values()), None)
        if first_tensor is not None:
            tensors = [image.to(first_tensor.device) for image in tensors]
        try:
            inputs = [to_pixels(image).expand(3, -1, -1) / 255 for image in tensors]
        except ClodError as error:
            raise ClodError(f"images: {error}") from error
        outputs = check_detection_list(self.module(inputs), len(inputs))
        detections = [
            {key: get_tensors(output)[key] for key in REQUIRED_KEYS} for output in outputs
        ]
        return relabel(detections, self.names, self.classes)
