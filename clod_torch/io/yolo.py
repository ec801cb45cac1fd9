"""YOLO's text files of labels and predictions.

A row is a class index and a shape in fractions of the image size. The shape is a box (center x,
center y, width, height), a box with keypoints, or a polygon. A confidence may follow it, and then
a track id.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.io import files
from clod_torch.io.files import parse_finite_float
from clod_torch.io.records import AnnotatedObject, Annotation, Results, enclose_points, sort_corners
from clod_torch.io.results_builder import collect_results
from clod_torch.io.yolo_metadata import CLASSES_FILE, YoloNames
from clod_torch.structures import Detections, ImageSize

#: A coordinate of larger magnitude is in pixels.
_MAX_COORDINATE = 2
#: How far a clipped box may extend past the image after rounding, as a fraction of its size.
_BORDER_TOLERANCE = 0.01
_KEYPOINTS_HINT = "if it has keypoints, declare kpt_shape in the data YAML"


def _parse_row(line: str) -> tuple[int, list[float]]:
    label, *values = map(parse_finite_float, line.split())
    if len(values) < 4 or label < 0 or not label.is_integer():
        raise ValueError("expected a class index, x, y, width and height")
    return int(label), values


def is_box_row(line: str) -> bool:
    """Return whether a line starts with a class index and four fractions of the image size."""
    try:
        _, values = _parse_row(line)
    except ValueError:
        return False
    return max(map(abs, values[:4])) <= _MAX_COORDINATE


def _is_track_id(value: float) -> bool:
    return value >= 0 and value.is_integer()


def _has_visibility_flags(values: Sequence[float]) -> bool:
    """Return whether a box is followed by keypoints as x, y and a visibility of 0, 1 or 2."""
    flags = set(values[6::3])
    if len(values) % 3 != 1 or not flags or not flags <= {0, 1, 2}:
        return False
    return 2 in flags or len(values) % 2 == 1


def _split_shape(values: list[float], keypoint_columns: int) -> tuple[list[float], list[float]]:
    """Split a row's values into a box or polygon, and the columns after any keypoints."""
    if keypoint_columns and len(values) >= 4 + keypoint_columns:
        return values[:4], values[4 + keypoint_columns :]
    if keypoint_columns:
        return values[:4], values[4:]
    shape_length = len(values) - len(values) % 2
    return values[:shape_length], values[shape_length:]


def _convert_shape(shape: Sequence[float]) -> list[float]:
    """Return the corners of a box, or of a polygon's bounding box."""
    if max(map(abs, shape)) > _MAX_COORDINATE:
        raise ValueError("coordinates must be fractions of the image size, not pixels")
    if len(shape) > 4:
        return enclose_points(shape)
    x, y, width, height = shape
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _parse_label(line: str, names: YoloNames) -> tuple[str, list[float]]:
    label, values = _parse_row(line)
    if label not in names:
        raise ValueError(f"class {label} is not among the {len(names)} classes in {names.path}")
    if not names.keypoint_columns and _has_visibility_flags(values):
        raise ValueError(f"it is neither a box nor a polygon: {_KEYPOINTS_HINT}")
    shape, extra_columns = _split_shape(values, names.keypoint_columns)
    if len(extra_columns) > 1 or not all(map(_is_track_id, extra_columns)):
        expected = f"{5 + names.keypoint_columns} by kpt_shape" if names.keypoint_columns else "5"
        raise ValueError(
            f"it has {len(values) + 1} columns, but a box has {expected}; labels have no confidence"
        )
    return names[label], _convert_shape(shape)


def read_annotation(path: Path, names: YoloNames, size: ImageSize) -> Annotation:
    """Read the label file of an image of `size`. Keypoints and track ids are ignored."""
    objects = []
    for line_number, line in files.read_lines(path):
        try:
            name, corners = _parse_label(line, names)
        except ValueError as error:
            raise ClodError(f"{path}: line {line_number}: {error}") from error
        pixel_corners = [value * side for value, side in zip(corners, size.bounds, strict=True)]
        box, fault = sort_corners(pixel_corners)
        objects.append(AnnotatedObject(name, box, f"line {line_number}", fault=fault))
    return Annotation(objects, size, path)


def _parse_prediction(line: str, keypoint_columns: int) -> tuple[int, list[float], float]:
    label, values = _parse_row(line)
    shape, extra_columns = _split_shape(values, keypoint_columns)
    if not extra_columns and len(shape) > 4 and shape[-1] >= 1 and _is_track_id(shape[-1]):
        shape, extra_columns = shape[:-2], shape[-2:]  # a confidence and a track id
    if not extra_columns:
        hint = "" if len(shape) == 4 else f"; {_KEYPOINTS_HINT}"
        raise ValueError(f"it has no confidence: save predictions with save_conf=True{hint}")
    if len(extra_columns) > 2 or not all(map(_is_track_id, extra_columns[1:])):
        raise ValueError(f"its {len(values) + 1} columns do not match kpt_shape")
    return label, sort_corners(_convert_shape(shape))[0], extra_columns[0]


def _check_track_ids(results: Results, path: Path) -> None:
    """Refuse scores that are positive integers and distinct within each image, unless all are 1."""
    scores = results.scores
    if not len(scores) or scores.min() < 0 or scores.max() <= 1 or scores.frac().any():
        return
    if len(set(zip(results.images, results.classes, scores.tolist(), strict=True))) == len(scores):
        raise ClodError(
            f"{path}: the last column holds only integers, so it is a track id and not a "
            "confidence: save predictions with save_conf=True"
        )


def reinterpret_columns(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the boxes [N, 4] and scores [N] that the rows mean if the confidence comes second."""
    top_left, bottom_right = boxes.split(2, 1)
    columns = torch.cat(
        [(top_left + bottom_right) / 2, bottom_right - top_left, scores[:, None]], 1
    )
    centers, sizes = columns[:, 1:].split(2, 1)
    return torch.cat([centers - sizes / 2, centers + sizes / 2], 1), columns[:, 0]


def _count_unclipped_boxes(boxes: Tensor) -> int:
    return int(((boxes - 0.5).abs() > 0.5 + _BORDER_TOLERANCE).any(1).sum())


def _check_column_order(results: Results, path: Path) -> None:
    """Refuse rows whose boxes lie inside the image only if the confidence comes second."""
    unclipped_count = _count_unclipped_boxes(results.boxes)
    other_boxes, _ = reinterpret_columns(results.boxes, results.scores)
    if unclipped_count > 4 * _count_unclipped_boxes(other_boxes):
        raise ClodError(
            f"{path}: {unclipped_count} of {len(other_boxes)} boxes extend past the image, as if "
            "the confidence were the second column: write `class x y width height confidence`, "
            "with boxes clipped to the image"
        )


def read_results(paths: Mapping[str, Path], source: Path, keypoint_columns: int = 0) -> Results:
    """Read predictions.

    Args:
        paths: The file of each image reference.
        source: The file or directory that the user named, for messages.
        keypoint_columns: The number of values between the box and the confidence of a pose model.

    Returns:
        Rows with class indices, and with boxes as fractions of the image size.
    """
    with collect_results() as builder:
        for reference, path in paths.items():
            for line_number, line in files.read_lines(path):
                try:
                    builder.add(reference, *_parse_prediction(line, keypoint_columns))
                except ValueError as error:
                    raise ClodError(f"{path}: line {line_number}: {error}") from error
        results = builder.build()._replace(relative=True)
    _check_track_ids(results, source)
    _check_column_order(results, source)
    return results


def get_results_path(directory: Path, image_id: str) -> Path:
    """Return the file for one image's results."""
    name = f"{image_id.replace('/', '%2F')}.txt"
    path = directory / (f"%2E{name[1:]}" if name.startswith(".") else name)
    if path.name.lower() == CLASSES_FILE:
        raise ClodError(
            f"{path} is reserved for the class names: rename the image {image_id}, "
            "or choose another --format"
        )
    return path


def write_results(
    directory: Path,
    ids: Sequence[str],
    detections: Sequence[Detections],
    sizes: Sequence[ImageSize],
    classes: Sequence[str],
) -> None:
    """Write `classes.txt` and a file for each image, with boxes clipped to the image."""
    files.write_text(directory / CLASSES_FILE, "".join(f"{name}\n" for name in classes))
    for image_id, record, size in zip(ids, detections, sizes, strict=True):
        boxes = record["boxes"].double() / record["boxes"].new_tensor(size.bounds)
        top_left, bottom_right = boxes.clamp(0, 1).split(2, 1)
        centers = (top_left + bottom_right) / 2
        rows = torch.cat([centers, bottom_right - top_left, record["scores"][:, None]], 1)
        lines = (
            f"{label} {' '.join(f'{value:.9g}' for value in row)}\n"
            for label, row in zip(record["labels"].tolist(), rows.tolist(), strict=True)
        )
        files.write_text(get_results_path(directory, image_id), "".join(lines))
