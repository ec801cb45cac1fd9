"""Streams image files through a model: decoded once, computed in batches, cached by image."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from clod_torch.detector.external import ExternalDetector
from clod_torch.engine.cache import Cache, CacheRecord, compute_fingerprint
from clod_torch.engine.tasks import DetectTask, ImageRecord, ImageTask
from clod_torch.errors import ClodError
from clod_torch.io.images import check_size, hash_image_file, read_image
from clod_torch.model import CLOD
from clod_torch.ops.batching import map_batches
from clod_torch.ops.dispatch import describe_backend
from clod_torch.ops.image import get_image_size
from clod_torch.ops.image_batch import ImageBatch
from clod_torch.structures import (
    Detections,
    DetectionTable,
    ImageSize,
    get_tensors,
    move_tensors,
    select_prefix,
)


class ImageRequest(NamedTuple):
    """An image file to process.

    Attributes:
        path: The file.
        annotated_size: The size that it must have, if that is known.
        candidates: Its rows of a results file, which replace the detector's.
        is_relative: Whether the boxes of `candidates` are fractions of the image's size.
    """

    path: Path
    annotated_size: ImageSize | None = None
    candidates: Detections | None = None
    is_relative: bool = False


class DetectionResult(NamedTuple):
    """A detection model's result for one image, on the CPU.

    Attributes:
        size: The image's size.
        candidates: The detector's boxes and scores.
        detections: The same rows, with refined boxes and with probabilities as scores.
    """

    size: ImageSize
    candidates: Detections
    detections: Detections


class ClassificationResult(NamedTuple):
    """A classification model's result for one image: its `scores` [classes], on the CPU."""

    scores: Tensor


class _PendingImage(NamedTuple):
    """A decoded image whose result is not in the cache under `key`."""

    key: str
    record: ImageRecord
    image: Tensor
    candidates: Detections | None = None


class _CompletedImage(NamedTuple):
    """An image's serialized result.

    Attributes:
        result: The cache record.
        key: Where it remains to be stored. None if it was read from the cache.
        candidates_key: Where its candidates remain to be stored, if a DPM computed them.
    """

    result: CacheRecord
    key: str | None = None
    candidates_key: str | None = None


type _ImageState = _PendingImage | _CompletedImage | ClodError


class ModelTask[R](ImageTask):
    """Returns a result `R` for each `ImageRequest`, or the `ClodError` of an unreadable file.

    While the model runs, threads decode the next batch and write the previous one's cache entries.
    """

    min_batch_size = 8

    def __init__(self, model: CLOD, cache: Cache, *identity: object) -> None:
        self.model, self.cache = model, cache
        classifier = model.classifier
        self.identity = compute_fingerprint(
            *identity,
            describe_backend(model.device),
            (classifier.svm, classifier.settings, classifier.encoder_state),
        )

    def run(self, items: Sequence[ImageRequest], batch_size: int) -> Iterator[R | ClodError]:
        states = super().run(items, batch_size)
        with ThreadPoolExecutor(1) as writer:
            buffer_size = max(batch_size, self.min_batch_size)
            yield from writer.map(self.store_result, states, buffersize=buffer_size)

    def load_input(self, item: ImageRequest) -> _ImageState:
        path, annotated_size, candidates, is_relative = item
        try:
            file_digest = hash_image_file(path)
            key = compute_fingerprint(
                self.identity, file_digest, annotated_size, candidates, is_relative
            )
            if (completed := self._read_cache(key)) is not None:
                return completed
            image = read_image(path, annotated_size)
            record = ImageRecord.from_digest(path, get_image_size(image), file_digest)
            check_size(path, record.size, annotated_size)
        except ClodError as error:
            return error
        return _PendingImage(key, record, image)

    def process_batch(
        self, items: Sequence[ImageRequest], inputs: Sequence[_ImageState]
    ) -> list[_CompletedImage | ClodError]:
        pending = [state for state in inputs if isinstance(state, _PendingImage)]
        completed = self._run_model(pending) if pending else {}
        return [
            completed[state.key] if isinstance(state, _PendingImage) else state for state in inputs
        ]

    def _run_model(self, pending: Sequence[_PendingImage]) -> dict[str, _CompletedImage]:
        """Return the result of each image, by its `key`."""
        raise NotImplementedError

    def _parse_result(self, record: CacheRecord) -> R:
        raise NotImplementedError

    def _read_cache(self, key: str) -> _CompletedImage | None:
        record = self.cache.get(key)
        return None if record is None else _CompletedImage(record)

    def store_result(self, state: _CompletedImage | ClodError) -> R | ClodError:
        """Write one result of `process_batch` to the cache if it is new, and return it parsed."""
        if isinstance(state, ClodError):
            return state
        if state.key is None:
            return self._parse_result(state.result)
        # A view would be pickled with its whole batch when it is sent to another process.
        result = {name: values.clone() for name, values in state.result.items()}
        if state.candidates_key is not None:
            self.cache.put(state.candidates_key, select_prefix(result, "candidates"))
        self.cache.put(state.key, result)
        return self._parse_result(result)


class ClassificationTask(ModelTask[ClassificationResult]):
    """Returns a `ClassificationResult` for each `ImageRequest`, or its file's `ClodError`.

    Args:
        model: A classification model, on the device that will run it.
        cache: Where results are stored.
    """

    def __init__(self, model: CLOD, cache: Cache) -> None:
        super().__init__(model, cache, "classification results")

    def _run_model(self, pending: Sequence[_PendingImage]) -> dict[str, _CompletedImage]:
        scores = self.model.classifier([state.image for state in pending]).cpu()
        return {
            state.key: _CompletedImage({"scores": image_scores}, state.key)
            for state, image_scores in zip(pending, scores, strict=True)
        }

    def _parse_result(self, record: CacheRecord) -> ClassificationResult:
        return ClassificationResult(record["scores"])


class InferenceTask(ModelTask[DetectionResult]):
    """Returns a `DetectionResult` for each `ImageRequest`, or its file's `ClodError`.

    Candidates are also cached separately, so that another model with the same DPM reuses them.

    Args:
        model: A detection model, on the device that will run it.
        cache: Where results are stored.
        external_detector: Replaces the model's detector.
        parts: Whether the model's detector also returns `parts` and `components`.
    """

    def __init__(
        self,
        model: CLOD,
        cache: Cache,
        external_detector: ExternalDetector | None = None,
        *,
        parts: bool = False,
    ) -> None:
        self.external_detector, self.parts = external_detector, parts
        detector, rescorer = model.detector, model.rescorer
        self.detect_task = DetectTask(detector, cache, parts=parts) if detector else None
        super().__init__(
            model,
            cache,
            "detection results",
            # Results of an external detector must not share a key with those of the model's own.
            external_detector is not None,
            self.detect_task and self.detect_task.identity,
            rescorer and (rescorer, rescorer.settings, rescorer.score_kind),
        )

    def load_input(self, item: ImageRequest) -> _ImageState:
        state = super().load_input(item)
        if not isinstance(state, _PendingImage):
            return state
        return state._replace(candidates=self._load_candidates(item, state.record))

    def process_batch(
        self, items: Sequence[ImageRequest], inputs: Sequence[_ImageState]
    ) -> list[_CompletedImage | ClodError]:
        states = [self._run_external_detector(state) for state in inputs]
        return super().process_batch(items, states)

    def _load_candidates(self, request: ImageRequest, record: ImageRecord) -> Detections | None:
        """Return the request's candidates in pixels, or else the DPM's cached candidates."""
        candidates = request.candidates
        if candidates is not None and request.is_relative:
            boxes = candidates["boxes"]
            return candidates | {"boxes": boxes * boxes.new_tensor(record.size.bounds)}
        if candidates is None and self.detect_task and self.external_detector is None:
            return cast(Detections | None, self.cache.get(self.detect_task.get_key(record)))
        return candidates

    def _run_external_detector(self, state: _ImageState) -> _ImageState:
        """Add the module's candidates. Its code has no fingerprint, so they become part of the key.

        It gets one image at a time: torchvision's models pad a batch, which changes their results.
        """
        if self.external_detector is None or not isinstance(state, _PendingImage):
            return state
        candidates = move_tensors(self.external_detector([state.image])[0], "cpu")
        key = compute_fingerprint(state.key, candidates)
        completed = self._read_cache(key)
        return state._replace(key=key, candidates=candidates) if completed is None else completed

    def _run_model(self, pending: Sequence[_PendingImage]) -> dict[str, _CompletedImage]:
        with_candidates = [state for state in pending if state.candidates is not None]
        without_candidates = [state for state in pending if state.candidates is None]
        return self._infer_images(with_candidates) | self._infer_images(without_candidates)

    def _infer_images(self, pending: Sequence[_PendingImage]) -> dict[str, _CompletedImage]:
        """Process images that all have candidates, or that all have none."""

        def infer_batch(batch: ImageBatch, indices: list[int]) -> list[_CompletedImage]:
            return self._infer_batch(batch, [pending[index] for index in indices])

        images = [state.image for state in pending]
        completed = map_batches(infer_batch, images, self.model.device, self.model.estimate_memory)
        return dict(zip((state.key for state in pending), completed, strict=True))

    def _infer_batch(
        self, batch: ImageBatch, pending: Sequence[_PendingImage]
    ) -> list[_CompletedImage]:
        inputs = [state.candidates for state in pending if state.candidates is not None]
        table = DetectionTable.from_list(inputs, batch.device) if inputs else None
        candidates, rescored = self.model.infer_batch(batch, table, parts=self.parts)
        candidates = candidates.to("cpu")
        rescored = replace(candidates, boxes=rescored.boxes.cpu(), scores=rescored.scores.cpu())
        completed = []
        for state, image_candidates, image_detections in zip(
            pending, candidates.to_list(len(batch)), rescored.to_list(len(batch)), strict=True
        ):
            result = _serialize_result(state.record.size, image_candidates, image_detections)
            candidates_key = None
            if self.detect_task and state.candidates is None:
                candidates_key = self.detect_task.get_key(state.record)
            completed.append(_CompletedImage(result, state.key, candidates_key))
        return completed

    def _parse_result(self, record: CacheRecord) -> DetectionResult:
        candidates = select_prefix(record, "candidates")
        detections = candidates | select_prefix(record, "detections")
        size = ImageSize(*record["image_size"].tolist())
        return DetectionResult(size, cast(Detections, candidates), cast(Detections, detections))


def _serialize_result(
    size: ImageSize, candidates: Detections, detections: Detections
) -> CacheRecord:
    """Return the cache record. The other columns of `detections` equal those of `candidates`."""
    return {f"candidates.{name}": values for name, values in get_tensors(candidates).items()} | {
        "detections.boxes": detections["boxes"],
        "detections.scores": detections["scores"],
        "image_size": torch.tensor(size, device="cpu"),
    }
