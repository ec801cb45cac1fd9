"""Converts and validates the images and detections that the public API is called with."""

import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.io.files import PathLike, wrap_file_errors
from clod_torch.io.images import decode_image, read_image, reduce_to_8_bits
from clod_torch.structures import Detections

#: One image, in any form that `convert_image` accepts.
ImageInput = Tensor | NDArray[Any] | Image.Image | PathLike
#: Several images: a list, or a tensor or array whose first dimension is the batch.
ImageInputs = Iterable[ImageInput]

REQUIRED_KEYS = ("boxes", "scores", "labels")


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{type(value).__name__} {list(value.shape)}"
    return "None" if value is None else type(value).__name__


def _check_tensor(image: Tensor, name: str) -> None:
    if image.ndim != 3 or image.shape[0] not in (1, 3) or 0 in image.shape:
        is_channels_last = image.ndim == 3 and image.shape[2] in (1, 3)
        hint = ": use permute(2, 0, 1)" if is_channels_last and image.numel() else ""
        raise ClodError(
            f"{name} is a tensor, so it must be [1 or 3, height, width], "
            f"not {list(image.shape)}{hint}"
        )
    if image.dtype != torch.uint8 and not image.is_floating_point():
        raise ClodError(f"{name} must be uint8, or float in 0..1, not {image.dtype}")


def _convert_array(array: NDArray[Any], name: str) -> Tensor:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise ClodError(
            f"{name} is an array, so it must be [height, width] or [height, width, 1, 3 or 4], "
            f"not {list(array.shape)}"
        )
    dtype = pixels.dtype.type
    if dtype is np.uint16:
        pixels = reduce_to_8_bits(pixels)
    elif dtype is not np.uint8 and pixels.dtype.kind != "f":
        raise ClodError(f"{name} must be uint8, uint16, or float in 0..1, not {array.dtype}")
    # Torch takes no read-only, byte-swapped or negative-stride array, so this always copies.
    planes = pixels[..., :3].transpose(2, 0, 1)
    return torch.from_numpy(planes.astype("f4" if planes.dtype.kind == "f" else "u1", order="C"))


def _convert_pil_image(image: Image.Image, name: str) -> Tensor:
    with wrap_file_errors(name, "cannot decode the PIL image", SyntaxError):
        if not image.width * image.height:
            raise ValueError(f"its size is {image.width} x {image.height}")
        try:
            return decode_image(image)
        except AssertionError as error:  # Pillow asserts that the file is open, with no message
            raise ValueError("its file was closed before load() was called") from error


def convert_image(image: ImageInput, name: str = "image") -> Tensor:
    """Convert an image to a tensor [1 or 3, H, W], uint8 or float in 0..1.

    Args:
        image: Such a tensor, which is returned as it is; a path or a PIL image, which is decoded
            as by `read_image`; or an array [H, W] or [H, W, 1, 3 or 4] in RGB or RGBA order, of
            uint8, uint16 or float in 0..1. Alpha is ignored.
        name: The argument's name in error messages.
    """
    if isinstance(image, Tensor):
        _check_tensor(image, name)
        return image
    if isinstance(image, np.ndarray):
        return _convert_array(image, name)
    if isinstance(image, str | os.PathLike):
        try:
            return read_image(image)
        except ClodError as error:
            raise ClodError(f"{name}: {error}") from error
    if isinstance(image, Image.Image):
        return _convert_pil_image(image, name)
    raise ClodError(
        f"{name} must be a tensor, a NumPy array, a PIL image or a path, "
        f"not {_describe_value(image)}"
    )


def convert_images(images: ImageInputs) -> list[Tensor]:
    """Apply `convert_image` to each element of the argument `images`, a list or a stacked batch."""
    if isinstance(images, Tensor | np.ndarray):
        is_object_array = isinstance(images, np.ndarray) and images.dtype.kind in "OU"
        is_single_image = images.ndim != (1 if is_object_array else 4)
    else:
        is_single_image = isinstance(images, str | os.PathLike | Image.Image)
    if is_single_image:
        raise ClodError(
            f"images must be a list of images or a stacked batch, not {_describe_value(images)}: "
            "pass one image as [image]"
        )
    if not isinstance(images, Iterable) or isinstance(images, Mapping | Set | bytes):
        raise ClodError(f"images must be a list of images, not {_describe_value(images)}")
    return [convert_image(image, f"images[{index}]") for index, image in enumerate(images)]


def check_shapes(detections: Mapping[str, Any], name: str = "detections") -> Detections:
    """Return one image's torchvision-style detections, detached. Additional keys are kept.

    Raises:
        ClodError: `boxes` [N, 4], `scores` [N] or `labels` [N] is missing, is not a tensor, or has
            another shape. The message calls the argument `name`.
    """
    if not isinstance(detections, Mapping):
        raise ClodError(
            f"{name} must be one image's dict of boxes, scores and labels, "
            f"not {_describe_value(detections)}"
        )
    if missing := [key for key in REQUIRED_KEYS if key not in detections]:
        raise ClodError(
            f"{name} must have boxes, scores and labels, but lacks {', '.join(missing)}"
        )
    for key in REQUIRED_KEYS:
        if not isinstance(values := detections[key], Tensor):
            raise ClodError(f"{name}[{key!r}] must be a tensor, not {_describe_value(values)}")
    record = {
        key: values.detach() if isinstance(values, Tensor) else values
        for key, values in detections.items()
    }
    if not record["boxes"].numel():
        record["boxes"] = record["boxes"].reshape(0, 4)
    boxes, scores, labels = (record[key] for key in REQUIRED_KEYS)
    if scores.ndim != 1 or boxes.shape != (len(scores), 4) or labels.shape != scores.shape:
        raise ClodError(
            f"{name} must have boxes [N, 4], scores [N] and labels [N], not "
            f"{list(boxes.shape)}, {list(scores.shape)} and {list(labels.shape)}"
        )
    return cast(Detections, record)


def check_detection_list(
    detections: Iterable[Mapping[str, Any]], image_count: int | None = None
) -> list[Detections]:
    """Apply `check_shapes` to each element of the argument `detections`.

    Args:
        detections: One record for each image.
        image_count: The required number of records, if any.
    """
    if not isinstance(detections, Iterable) or isinstance(detections, Mapping | Tensor | str):
        raise ClodError(
            "detections must be a list with one dict for each image, "
            f"not {_describe_value(detections)}"
        )
    records = [
        check_shapes(record, f"detections[{index}]") for index, record in enumerate(detections)
    ]
    if image_count not in (None, len(records)):
        raise ClodError(f"images has length {image_count}, but detections has {len(records)}")
    return records


def check_extra_keys(records: Iterable[Mapping[str, Any]]) -> None:
    """Raise `ClodError` unless every value in `detections` has one row for each box."""
    for index, record in enumerate(records):
        for key, values in record.items():
            if not isinstance(values, Tensor) or values.shape[:1] != record["scores"].shape:
                raise ClodError(
                    f"detections[{index}][{key!r}] must be a tensor with one row for each of the "
                    f"{len(record['scores'])} boxes, not {_describe_value(values)}"
                )


def check_values(boxes: Tensor, scores: Tensor, labels: Tensor, class_count: int) -> None:
    """Raise `ClodError` unless the values are finite, the boxes ordered and the labels valid."""
    is_finite = boxes.isfinite().all() & scores.isfinite().all()
    is_ordered = (boxes[:, 2:] >= boxes[:, :2]).all()
    if not (is_finite & is_ordered):
        raise ClodError("detections need finite scores and boxes, with x1 <= x2 and y1 <= y2")
    if len(invalid_labels := labels[(labels < 0) | (labels >= class_count)]):
        raise ClodError(
            f"label {int(invalid_labels[0])} in detections is outside the model's range, 0 to "
            f"{class_count - 1}: there is no background class, and `relabel` renumbers "
            "detections by name"
        )
