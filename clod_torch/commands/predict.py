"""`clod predict`."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from clod_torch.commands.inference import Inference
from clod_torch.commands.outputs import guard_outputs
from clod_torch.commands.predictions import (
    ClassPredictions,
    DetectionPredictions,
    Predictions,
    UnreadableImagesError,
)
from clod_torch.config import PredictConfig
from clod_torch.data.ids import make_image_ids
from clod_torch.data.listing import find_input_images
from clod_torch.data.results import write_class_scores
from clod_torch.detector.external import ExternalDetector
from clod_torch.engine.inference import DetectionResult, ImageRequest
from clod_torch.engine.runner import Runner
from clod_torch.errors import ClodError
from clod_torch.io.images import check_header
from clod_torch.structures import Sample, Target, normalize_class_name, select_rows

log = logging.getLogger(__name__)


def predict(
    config: PredictConfig,
    detector: ExternalDetector | None = None,
    *,
    backbone: nn.Module | None = None,
) -> Predictions:
    """Apply a saved model to image files, and write any files that `config` names.

    Args:
        config: The model, the images, and the files to write.
        detector: Replaces the model's detector.
        backbone: The module that the model was fitted with, if it cannot be created by name.

    Returns:
        A named tuple of the images' `paths`, their `detections` after `config.min_score` and
        `config.classes`, and the `classes` that labels index. A classification model's has
        `scores` [images, classes] instead of `detections`.

    Raises:
        ClodError: If an image is unreadable. The other images' results are written first, and
            are in the error's attribute `predictions`.
    """
    samples = _make_samples(find_input_images(config.images, [config.draw, config.out]))
    runner = Runner(config)
    with guard_outputs(config.overwrite) as outputs:
        return runner.run(
            lambda: _run_predict(
                config, Inference(config, runner, outputs, detector, backbone), samples
            )
        )


def _make_samples(paths: Sequence[Path]) -> list[Sample]:
    """Return a sample with no objects and no classes for each image file."""
    image_ids = make_image_ids([path.absolute() for path in paths])
    presence = torch.zeros(0, device="cpu")
    target = Target(
        boxes=presence.view(0, 4),
        labels=presence.long(),
        difficult=presence.bool(),
        crowd=presence.bool(),
    )
    return [
        Sample(image_id, path, target, presence)
        for image_id, path in zip(image_ids, paths, strict=True)
    ]


def _select_labels(names: Sequence[str] | None, classes: Sequence[str]) -> list[int]:
    """Return the ascending indices of `names` in `classes`, or all of them for None."""
    if names is None:
        return list(range(len(classes)))
    labels = {normalize_class_name(name): label for label, name in enumerate(classes)}
    selected_names = [normalize_class_name(str(name)) for name in names]
    if unknown := [name for name in selected_names if name not in labels]:
        raise ClodError(
            f"classes: the model has no class named {', '.join(unknown)}; "
            f"its classes are {', '.join(classes)}"
        )
    return sorted({labels[name] for name in selected_names})


def _run_predict(
    config: PredictConfig, inference: Inference, samples: Sequence[Sample]
) -> Predictions:
    is_classification = inference.model.task == "classification"
    if config.draw_parts and inference.has_external_candidates:
        raise ClodError("draw_parts=true needs the model's own DPM, not an external detector")
    if is_classification and config.min_score is not None:
        raise ClodError(
            f"min_score={config.min_score} filters detections, "
            f"but model={config.model} classifies whole images"
        )
    labels = _select_labels(config.classes, inference.model.classes)
    requests = inference.make_requests(samples)
    inference.outputs.add_inputs(sample.path for sample in samples)
    inference.outputs.declare_outputs(inference.list_output_paths(samples, samples))
    run_task = _predict_classes if is_classification else _predict_detections
    predictions = run_task(config, inference, samples, requests, labels)
    if failed_count := len(samples) - len(predictions.paths):
        has_written = predictions.paths and (config.out or config.draw)
        error = UnreadableImagesError(
            f"{failed_count} of {len(samples)} images could not be read"
            + ("; the rest are written" if has_written else "")
        )
        error.predictions = predictions
        raise error
    return predictions


def _predict_classes(
    config: PredictConfig,
    inference: Inference,
    samples: Sequence[Sample],
    requests: Sequence[ImageRequest],
    labels: list[int],
) -> ClassPredictions:
    """Write and return the readable images' scores for the classes `labels`."""
    samples, results = _process_readable_images(inference.classify_images, samples, requests)
    classes = [inference.model.classes[label] for label in labels]
    if not results:
        return ClassPredictions([], torch.zeros(0, len(classes), device="cpu"), classes)
    scores = torch.stack([result.scores for result in results])
    scores = scores[:, torch.tensor(labels, device="cpu")]
    if config.out and inference.format:
        write_class_scores(config.out, inference.format, samples, scores, classes)
    return ClassPredictions([sample.path for sample in samples], scores, classes)


def _predict_detections(
    config: PredictConfig,
    inference: Inference,
    samples: Sequence[Sample],
    requests: Sequence[ImageRequest],
    labels: list[int],
) -> DetectionPredictions:
    """Write, draw and return the readable images' detections of the classes `labels`."""
    detect_objects = partial(
        inference.detect_objects, parts=bool(config.draw and config.draw_parts)
    )
    samples, results = _process_readable_images(detect_objects, samples, requests)
    label_tensor = torch.tensor(labels, device="cpu")
    results = [_select_detections(result, label_tensor, config.min_score) for result in results]
    if results:
        inference.write_detections(samples, results, inference.model.category_ids)
        if config.draw:
            inference.write_drawings(config.draw, samples, results, config.display_threshold)
    return DetectionPredictions(
        [sample.path for sample in samples],
        [result.detections for result in results],
        inference.model.classes,
    )


def _process_readable_images[R](
    run_model: Callable[[Sequence[ImageRequest]], Iterable[R | ClodError]],
    samples: Sequence[Sample],
    requests: Sequence[ImageRequest],
) -> tuple[list[Sample], list[R]]:
    """Return the readable samples and their results, and log the errors of the others.

    Invalid headers are logged before the model runs. The error of a single sample is raised.
    """

    def report_error(error: ClodError) -> None:
        if len(samples) == 1:
            raise error
        log.error(error)

    valid_indices = []
    for index, sample in enumerate(samples):
        try:
            check_header(sample.path)
            valid_indices.append(index)
        except ClodError as error:
            report_error(error)
    readable_samples, results = [], []
    outputs = run_model([requests[index] for index in valid_indices])
    for index, output in zip(valid_indices, outputs, strict=True):
        if isinstance(output, ClodError):
            report_error(output)
        else:
            readable_samples.append(samples[index])
            results.append(output)
    return readable_samples, results


def _select_detections(
    result: DetectionResult, labels: Tensor, min_score: float | None
) -> DetectionResult:
    """Return the rows with one of `labels` and at least `min_score`, by descending score."""
    scores = result.detections["scores"]
    selection_mask = torch.isin(result.detections["labels"], labels)
    if min_score is not None:
        selection_mask &= scores >= min_score
    order = scores.argsort(descending=True, stable=True)
    order = order[selection_mask[order]]
    return DetectionResult(
        result.size, select_rows(result.candidates, order), select_rows(result.detections, order)
    )
