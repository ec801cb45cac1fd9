"""What `predict` returns, and how the command line prints it."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from clod_torch.config import PredictConfig
from clod_torch.data.ids import format_count, format_name_list
from clod_torch.errors import ClodError
from clod_torch.structures import Detections, select_rows


class DetectionPredictions(NamedTuple):
    """A detection model's results.

    Attributes:
        paths: The readable images.
        detections: Each image's detections on the CPU, by descending probability.
        classes: The names that the labels index.
    """

    paths: list[Path]
    detections: list[Detections]
    classes: list[str]


class ClassPredictions(NamedTuple):
    """A classification model's results.

    Attributes:
        paths: The readable images.
        scores: SVM margins [images, classes], on the CPU.
        classes: The name of each column.
    """

    paths: list[Path]
    scores: Tensor
    classes: list[str]


Predictions = DetectionPredictions | ClassPredictions


class UnreadableImagesError(ClodError):
    """Some images could not be read. `predictions` holds the results of the others."""

    predictions: Predictions


def _escape_text(value: object) -> str:
    """Return `value` with escapes for control characters, which a terminal would interpret."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in str(value)
    )


def _format_class_counts(names: Sequence[str]) -> str:
    counts = [f"{count} {_escape_text(name)}" for name, count in Counter(names).most_common()]
    return f" ({format_name_list(counts)})" if counts else ""


def _format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield indented lines. The first column is aligned left, and the others right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        aligned_cells = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        yield "  ".join(["", name.ljust(name_width), *aligned_cells])


def _format_detections(predictions: DetectionPredictions, threshold: float) -> Iterator[str]:
    names = [_escape_text(name) for name in predictions.classes]
    for path, record in zip(predictions.paths, predictions.detections, strict=True):
        selected = select_rows(record, record["scores"] >= threshold)
        columns = (selected[key].tolist() for key in ("labels", "scores", "boxes"))
        rows = [
            [names[label], f"{score:.3f}", *(str(round(coordinate)) for coordinate in box)]
            for label, score, box in zip(*columns, strict=True)
        ]
        heading = f"{_escape_text(path)}: {format_count(len(rows), 'detection')}"
        if rows:
            yield heading
            yield from _format_table([["class", "score", "x1", "y1", "x2", "y2"], *rows])
        elif len(record["scores"]):
            name, score = names[int(record["labels"][0])], float(record["scores"][0])
            yield f"{heading}; the best candidate is {name}, at {score:.3f}"
        else:
            yield heading


def _format_class_scores(predictions: ClassPredictions) -> Iterator[str]:
    names = [_escape_text(name) for name in predictions.classes]
    for path, scores in zip(predictions.paths, predictions.scores.tolist(), strict=True):
        pairs = sorted(zip(names, scores, strict=True), key=lambda pair: -pair[1])
        rows = [[name, f"{score:.3f}"] for name, score in pairs]
        yield f"{_escape_text(path)}:"
        yield from _format_table([["class", "score"], *rows])


def _format_summary(predictions: Predictions, config: PredictConfig) -> Iterator[str]:
    images = format_count(len(predictions.paths), "image")
    if isinstance(predictions, ClassPredictions):
        names = [predictions.classes[label] for label in predictions.scores.argmax(1).tolist()]
        yield f"classified {images}{_format_class_counts(names)}"
        contents = "the class scores"
    else:
        threshold = config.display_threshold
        names = [
            predictions.classes[label]
            for record in predictions.detections
            for label in record["labels"][record["scores"] >= threshold].tolist()
        ]
        yield (
            f"{images}: {format_count(len(names), 'detection')} with a score of at least "
            f"{threshold:g}{_format_class_counts(names)}"
        )
        row_count = sum(len(record["scores"]) for record in predictions.detections)
        contents = format_count(row_count, "detection")
        if config.min_score is None:
            contents += " of any score"
    if config.out and predictions.paths:
        yield f"wrote {contents} to {_escape_text(config.out)}"
    if config.draw and predictions.paths:
        yield f"drew {images} into {_escape_text(config.draw)}"


def format_predictions(predictions: Predictions, config: PredictConfig) -> Iterator[str]:
    """Yield the lines of each image's results, unless `config` has an output, then a summary."""
    if config.out is None and config.draw is None:
        if isinstance(predictions, ClassPredictions):
            yield from _format_class_scores(predictions)
        else:
            yield from _format_detections(predictions, config.display_threshold)
    yield from _format_summary(predictions, config)


def print_predictions(predictions: Predictions, config: PredictConfig) -> None:
    """Print `format_predictions`, with escapes for what standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(format_predictions(predictions, config))
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
