"""`CLOD`: detector, classifier and rescorer joined, saved and loaded."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

from torch import Tensor, nn

from clod_torch.classifier import RegionClassifier, restore_classifier
from clod_torch.detector import DeformablePartDetector
from clod_torch.errors import ClodError
from clod_torch.fitted import FittedModule
from clod_torch.io import checkpoint
from clod_torch.io.files import PathLike, wrap_file_errors
from clod_torch.io.inputs import (
    REQUIRED_KEYS,
    ImageInputs,
    check_detection_list,
    check_extra_keys,
    check_values,
    convert_images,
)
from clod_torch.ops.batching import map_batches
from clod_torch.ops.compilation import run_eagerly
from clod_torch.ops.encoding.regions import Regions
from clod_torch.ops.image_batch import ImageBatch
from clod_torch.ops.numerics import full_precision
from clod_torch.ops.segments import argsort_by_group, get_index_in_segment
from clod_torch.rescoring.refinement import refine_boxes, refine_candidates
from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates
from clod_torch.structures import (
    Detections,
    DetectionTable,
    ImageSize,
    get_tensors,
    move_tensors,
    select_rows,
)


class CLOD(FittedModule):
    """The Classification Leveraged Object Detector.

    Args:
        detector: Proposes candidates. None in a model that rescores an external detector's.
        classifier: Scores the candidates' supporting regions, or whole images.
        rescorer: Fuses the two scores. None, like `detector`, in a model for classification.
        category_ids: Each class's id in COCO results files. Default: consecutive from 1.

    Attributes:
        classes: The class names, which labels index.
        training_images: The content ids of the images that any stage was trained on, or None if
            those are unknown.
    """

    def __init__(
        self,
        detector: DeformablePartDetector | None,
        classifier: RegionClassifier,
        rescorer: Rescorer | None,
        category_ids: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.detector = detector
        self.classifier = classifier
        self.rescorer = rescorer
        self.classes = list(classifier.classes)
        self.category_ids = list(category_ids or range(1, len(self.classes) + 1))
        self.training_images: frozenset[str] | None = None
        for name, module in (("detector", detector), ("rescorer", rescorer)):
            if module is not None and module.classes != self.classes:
                raise ClodError(
                    f"{name} and classifier must have the same classes, "
                    f"not {module.classes} and {self.classes}"
                )

    @property
    def task(self) -> str:
        """The task that the model was fitted for: "detection" or "classification"."""
        return "classification" if self.rescorer is None else "detection"

    @run_eagerly
    @full_precision
    def forward(self, images: ImageInputs, *, parts: bool = False) -> list[Detections]:
        """Detect objects.

        Args:
            images: A list of images of any sizes: tensors [1 or 3, H, W] or RGB arrays [H, W, 3],
                uint8 or float in 0..1, PIL images, or paths.
            parts: Also return the DPM's `parts` and `components`.

        Returns:
            Each image's detections, by descending score. Scores are probabilities.
        """
        self._get_detector()

        def detect_batch(batch: ImageBatch, _indices: list[int]) -> list[Detections]:
            _, detections = self.infer_batch(batch, parts=parts)
            order = argsort_by_group(detections.scores, detections.image_index)
            return detections.select(order).to_list(len(batch))

        return map_batches(detect_batch, convert_images(images), self.device, self.estimate_memory)

    @run_eagerly
    @full_precision
    def rescore(
        self, images: ImageInputs, detections: Sequence[Mapping[str, Any]]
    ) -> list[Detections]:
        """Replace the scores of candidates with this model's probabilities.

        Args:
            images: A list of images, as for `forward`.
            detections: Each image's `boxes` [N, 4], `scores` [N] and `labels` [N], which index
                `classes`. Other per-box tensors are reordered with them.

        Returns:
            Each image's candidates, by descending probability. Boxes are unchanged, unless the
            rescorer's setting `refine` is on.
        """
        self._get_rescorer()
        tensors = convert_images(images)
        records = [get_tensors(record) for record in check_detection_list(detections, len(tensors))]
        check_extra_keys(records)

        def rescore_batch(batch: ImageBatch, indices: list[int]) -> list[Detections]:
            inputs = [{key: records[index][key] for key in REQUIRED_KEYS} for index in indices]
            candidates = DetectionTable.from_list(inputs, self.device)
            check_values(candidates.boxes, candidates.scores, candidates.labels, len(self.classes))
            _, rescored = self.infer_batch(batch, candidates)
            order = argsort_by_group(rescored.scores, rescored.image_index)
            results = rescored.select(order).to_list(len(batch))
            input_rows = get_index_in_segment(rescored.image_index)[order]
            rows_by_image = input_rows.split([len(record["labels"]) for record in inputs])
            return [
                self._add_extra_keys(result, records[index], rows)
                for result, index, rows in zip(results, indices, rows_by_image, strict=True)
            ]

        return map_batches(rescore_batch, tensors, self.device, self.estimate_memory)

    def _add_extra_keys(
        self, result: Detections, source: dict[str, Tensor], rows: Tensor
    ) -> Detections:
        """Return `result` with the `rows` of the other per-box tensors in `source`."""
        extras = {key: values for key, values in source.items() if key not in result}
        reordered_extras = select_rows(move_tensors(extras, self.device), rows)
        return cast(Detections, source | reordered_extras | get_tensors(result))

    @full_precision
    def infer_batch(
        self, batch: ImageBatch, candidates: DetectionTable | None = None, *, parts: bool = False
    ) -> tuple[DetectionTable, DetectionTable]:
        """Run the inference sequence: detect, classify regions, refine, and rescore.

        Args:
            batch: Images on this model's device.
            candidates: Their candidates. Default: the detector's.
            parts: Whether the detector also returns `parts` and `components`.

        Returns:
            The candidates, and the same rows with refined boxes and probabilities as scores.
        """
        classifier, rescorer = self.classifier, self._get_rescorer()
        if candidates is None:
            candidates = self._get_detector().detect_batch(batch, parts=parts)
        top_k = rescorer.select_top_k(candidates.scores, candidates.image_index)
        encoding = classifier.encode_batch(batch) if len(top_k) else None
        region_scores = classifier.score_candidates(encoding, candidates.select(top_k))
        scored = ScoredCandidates.from_candidates(candidates, top_k, region_scores, batch.bounds)

        def score_boxes(regions: Regions) -> Tensor:
            if rescorer.settings.mirror:
                return classifier.score_boxes(classifier.encode_batch(batch, mirror=True), regions)
            return classifier.score_boxes(encoding, regions)

        if rescorer.settings.refine:
            refine = partial(refine_boxes, score_boxes, batch.bounds, rescorer.settings.mirror)
            scored = refine_candidates(rescorer, scored, len(batch), refine)
        probabilities = rescorer.compute_probabilities(scored, len(batch))
        return candidates, replace(candidates, boxes=scored.boxes, scores=probabilities)

    def estimate_memory(self, size: ImageSize) -> float:
        """Return the peak bytes that the Triton back end needs for one image of `size`."""
        detector_bytes = self.detector.estimate_memory(size) if self.detector else 0
        return max(detector_bytes, self.classifier.estimate_memory(size))

    def _get_detector(self) -> DeformablePartDetector:
        if self.detector is None:
            alternative = (
                "model.rescore(images, detections)" if self.rescorer else "model.classifier"
            )
            raise ClodError(f"this model has no detector: use {alternative}")
        return self.detector

    def _get_rescorer(self) -> Rescorer:
        if self.rescorer is None:
            raise ClodError("this model was fitted for classification: use model.classifier")
        return self.rescorer

    def save(self, path: PathLike, *, overwrite: bool = False, recipe: str | None = None) -> None:
        """Write `model.json` and `model.safetensors`.

        Args:
            path: The output directory.
            overwrite: Whether an existing model may be replaced.
            recipe: The fingerprint of the run that fitted the model.
        """
        detector, rescorer = self.detector, self.rescorer
        classifier_settings = self.classifier.settings
        description: dict[str, Any] = {
            "classes": self.classes,
            "category_ids": self.category_ids,
            "detector": detector and asdict(detector.settings),
            "classifier": asdict(classifier_settings),
            "own_backbone": classifier_settings.encoder == "backbone"
            and classifier_settings.backbone is None,
            "rescorer": rescorer
            and asdict(rescorer.settings) | {"score_kind": rescorer.score_kind},
            "recipe": recipe,
            "training_images": checkpoint.format_content_ids(self.training_images),
            "detector_training_images": detector
            and checkpoint.format_content_ids(detector.training_images),
        }
        checkpoint.write_model(Path(path), description, self.state_dict(), overwrite)

    @classmethod
    def pretrained(cls) -> Self:
        """Return the model that ships with the package, for VOC's 20 classes, on the CPU."""
        return cls.load(checkpoint.PRETRAINED_DIRECTORY)

    @classmethod
    def load(cls, path: PathLike, *, backbone: nn.Module | None = None) -> Self:
        """Read a saved model onto the CPU.

        Args:
            path: The model's directory, one of its two files, or "pretrained".
            backbone: The module that the model was fitted on, if any. A copy of it receives the
                saved weights.
        """
        directory = checkpoint.resolve_model_directory(path)
        description, state = checkpoint.read_model(directory)
        if description.get("detector") and "classifier" not in description:
            raise ClodError(
                f"{directory} holds only a detector: fit the rest with --detector.model"
            )
        with _wrap_model_errors(directory):
            needs_module = description["own_backbone"]
        if needs_module and backbone is None:
            raise ClodError(f"{directory} needs its backbone module: pass it as backbone=")
        if not needs_module and backbone is not None:
            raise ClodError(f"{directory} was not fitted on a backbone module: omit backbone=")
        with _wrap_model_errors(directory):
            model = cls._from_description(description, backbone)
            model.load_state_dict(state)
            expected_shape = len(model.classes), model.classifier.dimensions
            if model.classifier.svm.weight.shape != expected_shape:
                raise ValueError("its weights do not fit its classes and settings")
        return model

    @classmethod
    def _from_description(cls, description: Mapping[str, Any], backbone: nn.Module | None) -> Self:
        """Return the unfitted model that the contents of `model.json` describe."""
        classes = description["classes"]
        detector = rescorer = None
        if description["detector"]:
            detector = DeformablePartDetector(classes, **description["detector"])
            content_ids = description["detector_training_images"]
            detector.training_images = checkpoint.parse_content_ids(content_ids)
        classifier = restore_classifier(classes, description["classifier"], backbone)
        if description["rescorer"]:
            rescorer = Rescorer(classes, **description["rescorer"])
        model = cls(detector, classifier, rescorer, description["category_ids"])
        model.training_images = checkpoint.parse_content_ids(description["training_images"])
        return model


def _wrap_model_errors(directory: Path) -> AbstractContextManager[None]:
    return wrap_file_errors(directory, "cannot read the model", KeyError, TypeError, RuntimeError)
