"""What `test` and `predict` share: a loaded model, applied to images through the cache."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from clod_torch.commands.outputs import OutputGuard
from clod_torch.config import PredictConfig, TestConfig
from clod_torch.data import results
from clod_torch.data.coco_ids import assign_coco_ids
from clod_torch.data.dataset import DatasetIndex
from clod_torch.data.ids import is_coco_id
from clod_torch.detector.external import ExternalDetector
from clod_torch.engine.inference import (
    ClassificationResult,
    ClassificationTask,
    DetectionResult,
    ImageRequest,
    InferenceTask,
    ModelTask,
)
from clod_torch.engine.runner import Runner
from clod_torch.errors import ClodError
from clod_torch.io.checkpoint import PRETRAINED_DIRECTORY, list_model_files, resolve_model_directory
from clod_torch.io.files import quote_file_name
from clod_torch.io.images import read_image
from clod_torch.model import CLOD
from clod_torch.structures import Detections, ImageSize, Sample, select_rows
from clod_torch.visualization.detections import render_detections, save_image
lazy from clod_torch.lightning.prediction import TrainerTask


def get_drawing_path(directory: Path, image_id: str) -> Path:
    """Return the JPEG file in `directory` that shows an image's detections."""
    return directory / f"{quote_file_name(image_id)}.jpg"


class Inference:
    """Loads a saved model, applies it to image files, and writes the results.

    Args:
        config: The command's settings.
        runner: The devices and the cache.
        outputs: The command's guard. The model's files are declared as its inputs.
        external_detector: Replaces the model's detector, unless `config.detections` is set.
        backbone: The module that the model was fitted with, if it cannot be created by name.

    Raises:
        ClodError: If the model cannot be loaded, or does not accept the source of candidates.
    """

    def __init__(
        self,
        config: TestConfig | PredictConfig,
        runner: Runner,
        outputs: OutputGuard,
        external_detector: ExternalDetector | None,
        backbone: nn.Module | None,
    ) -> None:
        self.config, self.runner, self.outputs = config, runner, outputs
        self.external_detector = external_detector and external_detector.to(runner.device)
        self.model_directory = resolve_model_directory(config.model or PRETRAINED_DIRECTORY)
        self.model = self._load_model(backbone)
        self.format = results.choose_format(config.out, config.format) if config.out else None
        if self.model.task == "classification":
            self._check_classification_settings()
        else:
            self._check_candidate_source()

    @property
    def has_external_candidates(self) -> bool:
        """Whether a results file or an external detector replaces the model's detector."""
        return self.external_detector is not None or self.config.detections is not None

    def _load_model(self, backbone: nn.Module | None) -> CLOD:
        if self.model_directory == PRETRAINED_DIRECTORY and self.has_external_candidates:
            raise ClodError(
                "the pretrained model rescores only its own detector: "
                "fit a model on this detector's results, and pass it as --model"
            )
        self.outputs.add_inputs(list_model_files(self.model_directory))
        return CLOD.load(self.model_directory, backbone=backbone).to(self.runner.device)

    def _check_classification_settings(self) -> None:
        if self.has_external_candidates or self.format == "yolo":
            raise ClodError(
                f"model={self.config.model} classifies whole images: it has no boxes, "
                "so it takes no detector, --detections or --format yolo"
            )

    def _check_candidate_source(self) -> None:
        if self.model.detector is None and not self.has_external_candidates:
            raise ClodError(
                f"model={self.config.model} rescores an external detector: give --detections"
            )
        if self.external_detector and self.external_detector.classes != self.model.classes:
            raise ClodError(
                f"the detector's classes {self.external_detector.classes} "
                f"must be the model's: {self.model.classes}"
            )

    def make_requests(
        self, samples: Sequence[Sample], dataset_index: DatasetIndex | None = None
    ) -> list[ImageRequest]:
        """Return a request for each sample, with its rows of `config.detections` if that is set.

        Args:
            samples: The images.
            dataset_index: Their data set, or None for plain image files.
        """
        if self.config.detections is None:
            return [ImageRequest(sample.path, sample.size) for sample in samples]
        candidates, is_relative = self._read_candidates(
            self.config.detections, samples, dataset_index
        )
        return [
            ImageRequest(sample.path, sample.size, image_candidates, is_relative)
            for sample, image_candidates in zip(samples, candidates, strict=True)
        ]

    def _read_candidates(
        self, path: Path, samples: Sequence[Sample], dataset_index: DatasetIndex | None
    ) -> tuple[list[Detections], bool]:
        """Return each sample's rows of a results file, and whether their boxes are relative."""
        model, names_path = self.model, self.config.detection_classes
        category_names = dataset_index.layout.category_names if dataset_index else {}
        rows = results.read_rows(path, model.classes, names_path, category_names)
        if not dataset_index and any(map(is_coco_id, set(rows.images))):
            samples, layout = assign_coco_ids(samples, names_path, path)
            category_names = layout.category_names
        model_category_names = dict(zip(model.category_ids, model.classes, strict=True))
        rows = results.name_classes(rows, path, names_path, category_names, model_category_names)
        self._check_score_kind(path, rows.scores)
        # Relative boxes stay relative until the task has decoded their image.
        image_index = dataset_index.index if dataset_index else None
        candidates = results.match_results(
            rows, samples, model.classes, get_size=lambda _: ImageSize(1, 1), known=image_index
        )
        lacks_test_split = dataset_index is not None and not dataset_index.test_split
        targets = [sample.target for sample in samples] if lacks_test_split else []
        results.check_matched_results(path, rows, candidates, targets)
        return candidates, rows.relative

    def _check_score_kind(self, path: Path, scores: Tensor) -> None:
        assert self.model.rescorer is not None
        try:
            self.model.rescorer.check_score_kind(scores)
        except ClodError as error:
            raise ClodError(f"{path}: {error}") from error

    def list_output_paths(
        self, samples: Sequence[Sample], drawn_samples: Sequence[Sample]
    ) -> list[Path]:
        """Return the results files of `samples`, and the drawings of `drawn_samples`."""
        config, model = self.config, self.model
        paths = []
        if config.out and self.format:
            paths += results.list_output_paths(
                config.out, self.format, model.task, samples, model.classes
            )
        if config.draw:
            self._check_drawing_directory(config.draw, samples)
            paths += [get_drawing_path(config.draw, sample.id) for sample in drawn_samples]
        return paths

    def _check_drawing_directory(self, directory: Path, samples: Sequence[Sample]) -> None:
        if self.model.task != "detection":
            raise ClodError(
                f"model={self.config.model} classifies whole images, and has no boxes to draw"
            )
        if directory.resolve() in {sample.path.parent.resolve() for sample in samples}:
            raise ClodError(f"draw={directory} contains the input images: choose another directory")

    def detect_objects(
        self, requests: Sequence[ImageRequest], *, parts: bool = False
    ) -> Iterator[DetectionResult | ClodError]:
        """Yield a detection model's result for each request, or its unreadable file's error.

        Args:
            requests: The result of `make_requests`.
            parts: Whether the results also have a DPM's `parts` and `components`.
        """
        external_detector = None if self.config.detections else self.external_detector
        task = InferenceTask(self.model, self.runner.cache, external_detector, parts=parts)
        return self._run_task("detect", task, requests)

    def classify_images(
        self, requests: Sequence[ImageRequest]
    ) -> Iterator[ClassificationResult | ClodError]:
        """Yield a classification model's result for each request, or its file's error."""
        task = ClassificationTask(self.model, self.runner.cache)
        return self._run_task("classify", task, requests)

    def _run_task(
        self, title: str, task: ModelTask[Any], requests: Sequence[ImageRequest]
    ) -> Iterator[Any]:
        # One device needs no Trainer, and importing Lightning takes seconds.
        rank_task = TrainerTask(task) if self.runner.is_distributed else task
        return self.runner.map(title, rank_task, requests)

    def write_class_scores(self, samples: Sequence[Sample], scores: Tensor) -> None:
        """Write `scores` [images, classes] to `config.out`, if that is set."""
        if self.config.out and self.format:
            results.write_class_scores(
                self.config.out, self.format, samples, scores, self.model.classes
            )

    def write_detections(
        self,
        samples: Sequence[Sample],
        image_results: Sequence[DetectionResult],
        category_ids: Sequence[int | str],
    ) -> None:
        """Write to `config.out`, if that is set. `category_ids` are the classes' COCO ids."""
        if self.config.out and self.format:
            results.write_detections(
                self.config.out,
                self.format,
                samples,
                [result.detections for result in image_results],
                sizes=[result.size for result in image_results],
                classes=self.model.classes,
                category_ids=category_ids,
            )

    def write_drawings(
        self,
        directory: Path,
        samples: Sequence[Sample],
        image_results: Sequence[DetectionResult],
        score_threshold: float,
    ) -> None:
        """Draw each image's detections whose probability is at least `score_threshold`."""
        for sample, result in zip(samples, image_results, strict=True):
            is_drawn = result.detections["scores"] >= score_threshold
            detections = select_rows(result.detections, is_drawn)
            image = read_image(sample.path, sample.size)
            drawing = render_detections(image, detections, self.model.classes)
            save_image(drawing, get_drawing_path(directory, sample.id))
