"""Writes detections and class scores in any results format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from clod_torch.config import ResultsFormat
from clod_torch.io import coco, csv_results, voc, yolo
from clod_torch.io.yolo_metadata import CLASSES_FILE
from clod_torch.structures import Detections, ImageSize, Sample

_FORMATS_BY_SUFFIX: dict[str, ResultsFormat] = {".json": "coco", ".csv": "csv"}


def choose_format(path: Path, results_format: ResultsFormat | None) -> ResultsFormat:
    """Return `results_format`, or the default format for `path`."""
    return results_format or _FORMATS_BY_SUFFIX.get(path.suffix.lower(), "devkit")


def list_output_paths(
    path: Path,
    results_format: ResultsFormat,
    task: str,
    samples: Sequence[Sample],
    classes: Sequence[str],
) -> list[Path]:
    """Return every file that `write_detections` or `write_class_scores` writes at `path`."""
    if results_format == "devkit":
        return [voc.get_results_path(path, task, name) for name in classes]
    if results_format == "yolo":
        image_paths = [yolo.get_results_path(path, sample.id) for sample in samples]
        return [path / CLASSES_FILE, *image_paths]
    return [path]


def _get_image_id(sample: Sample) -> int | str:
    if sample.coco_id is not None:
        return sample.coco_id
    return int(sample.id) if sample.id.isdecimal() else sample.id


def _get_file_name(sample: Sample) -> str:
    return sample.path.name if sample.id == sample.path.stem else sample.id


def write_detections(
    path: Path,
    results_format: ResultsFormat,
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    *,
    sizes: Sequence[ImageSize],
    classes: Sequence[str],
    category_ids: Sequence[int | str],
) -> None:
    """Write detections.

    Args:
        path: A file for COCO and CSV, and a directory for the others.
        results_format: The format.
        samples: The images.
        detections: One record for each image.
        sizes: Each image's size, by which the YOLO format divides boxes.
        classes: The name of each label.
        category_ids: The `category_id` of each label in the COCO format.
    """
    ids = [sample.id for sample in samples]
    if results_format == "devkit":
        voc.write_results(path, ids, detections, classes)
    elif results_format == "yolo":
        yolo.write_results(path, ids, detections, sizes, classes)
    elif results_format == "csv":
        csv_results.write_results(path, [*map(_get_file_name, samples)], detections, classes)
    else:
        names = dict(zip(category_ids, classes, strict=True))
        records = []
        for sample, image_detections in zip(samples, detections, strict=True):
            file_name = _get_file_name(sample)
            for record in coco.make_box_records(
                _get_image_id(sample), image_detections, category_ids
            ):
                record.update(file_name=file_name, category_name=names[record["category_id"]])
                records.append(record)
        coco.write_records(path, records)


def write_class_scores(
    path: Path,
    results_format: ResultsFormat,
    samples: Sequence[Sample],
    scores: Tensor,
    classes: Sequence[str],
) -> None:
    """Write `scores` [images, classes] as devkit files or CSV, or else as a JSON list."""
    if results_format == "devkit":
        voc.write_class_scores(path, [sample.id for sample in samples], scores, classes)
        return
    if results_format == "csv":
        csv_results.write_class_scores(path, [*map(_get_file_name, samples)], scores, classes)
        return
    records: list[dict[str, Any]] = [
        {
            "image_id": _get_image_id(sample),
            "file_name": _get_file_name(sample),
            "scores": dict(zip(classes, row, strict=True)),
        }
        for sample, row in zip(samples, scores.tolist(), strict=True)
    ]
    coco.write_records(path, records)
