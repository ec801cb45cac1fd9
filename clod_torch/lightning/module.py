"""A fitted model as a `LightningModule`, for `Trainer.validate`, `test` and `predict`."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.utils.data import Subset

from clod_torch.data.dataset import AnnotatedImages
from clod_torch.data.ids import format_name_list
from clod_torch.errors import ClodError
from clod_torch.evaluation.metric import VOCAveragePrecision
from clod_torch.lightning.batches import locate_batch, split_batch, stack_image_labels
from clod_torch.model import CLOD
from clod_torch.ops.matching import DEFAULT_IOU_THRESHOLD
from clod_torch.structures import Detections, DetectionTable

#: The other settings cast the model's buffers and the ground-truth boxes.
_SUPPORTED_PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")
_SYNC_DIST_WARNING = r"It is recommended to use `self.log\(.(val|test)(_\d+)?/(map|images|ap/)"


class CLODModule(LightningModule):
    """Runs a fitted model under `Trainer.validate`, `Trainer.test` and `Trainer.predict`.

    A batch is `(images, targets)`, or for `predict` also a list of images. A detection model's
    targets have `boxes` and `labels`, which index `model.classes`. A classification model's are
    such records, class indices [N], or labels [N, classes] as `VOCAveragePrecision` takes them.

    `test` logs `test/map`, `test/images`, and `test/ap/<class>` for each class that has objects.
    `validate` logs them under `val/`. With several loaders, the prefixes are `test_0/`, `test_1/`
    and so on. The values cover all ranks, without the images that a `DistributedSampler` repeats.

    Args:
        model: A model with its own detector, or a classification model.
        all_points: Integrate the whole interpolated curve, instead of VOC2007's 11 recall levels.
        iou_threshold: The lowest IoU at which a detection matches a ground-truth box.
    """

    def __init__(
        self, model: CLOD, *, all_points: bool = False, iou_threshold: float = DEFAULT_IOU_THRESHOLD
    ) -> None:
        super().__init__()
        if not isinstance(model, CLOD):
            raise ClodError(f"model must be a CLOD, as from CLOD.load, not {type(model).__name__}")
        self.model = model
        self.all_points, self.iou_threshold = all_points, iou_threshold
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self._loaders: list[Any] = []
        # Both are indexed by loader. The metrics are not submodules, so they stay on the CPU.
        self._metrics: list[VOCAveragePrecision] = []
        self._image_counts: Counter[int] = Counter()
        self._has_gathered = False

    def forward(self, images: Sequence[Tensor]) -> list[Detections] | Tensor:
        """Return each image's detections or, for classification, scores [N, classes]."""
        network = self.model.classifier if self.model.task == "classification" else self.model
        # Inference mode is thread-local, and the ops share their tensors with worker threads.
        with torch.inference_mode(False):
            outputs: list[Detections] | Tensor = network(images)
        return outputs

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._reject_fit()
        if (precision := self.trainer.precision) not in _SUPPORTED_PRECISIONS:
            raise ClodError(
                f"Trainer(precision={precision!r}) would cast the model's weights and the boxes: "
                "use '32-true'. Each op selects its own compute dtype"
            )
        # Each rank has loaded the model, and DDP could not broadcast its int16 buffers.
        self._ddp_params_and_buffers_to_ignore = [name for name, _ in self.named_buffers()]
        self._metrics, self._image_counts, self._has_gathered = [], Counter(), False

    def teardown(self, stage: str) -> None:
        # Lightning skips the epoch hooks on a rank with no batches, but the others wait for it.
        if stage in ("validate", "test") and not self._has_gathered:
            self._gather_metrics()
        self._loaders, self._metrics = [], []

    def _reject_fit(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ClodError(
            "Trainer.fit cannot train a CLODModule, which has no gradients: call "
            "clod_torch.fit(config, loggers=..., callbacks=...), and wrap the model that it returns"
        )

    # Lightning checks that these exist before it calls `setup`.
    training_step = configure_optimizers = _reject_fit

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Return the result of `forward` for the batch's images."""
        images, _ = split_batch(batch)
        return self(images)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Score a batch, and return the result of `forward` for its images, on the CPU."""
        return self._evaluate_batch(batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Score a batch, and return the result of `forward` for its images, on the CPU."""
        return self._evaluate_batch(batch, batch_idx, dataloader_idx)

    def on_validation_epoch_start(self) -> None:
        self._start_evaluation(self.trainer.validate_loop)

    def on_test_epoch_start(self) -> None:
        self._start_evaluation(self.trainer.test_loop)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _start_evaluation(self, loop: Any) -> None:
        # `Trainer.test_dataloaders` cannot tell a list of loaders from a list of batches.
        self._loaders = loop._combined_loader.flattened
        for loader in self._loaders:
            self._check_classes(getattr(loader, "dataset", None))
        self._metrics = [self._create_metric() for _ in self._loaders]

    def _check_classes(self, dataset: object) -> None:
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        if isinstance(dataset, AnnotatedImages) and dataset.classes != self.model.classes:
            raise ClodError(
                f"the data module's classes ({format_name_list(dataset.classes)}) are not the "
                f"model's ({format_name_list(self.model.classes)}), in the same order: "
                "pass DataConfig(classes=model.classes)"
            )

    def _create_metric(self) -> VOCAveragePrecision:
        return VOCAveragePrecision(
            self.model.classes,
            task="classification" if self.model.task == "classification" else "detection",
            all_points=self.all_points,
            iou_threshold=self.iou_threshold,
            sync_on_compute=False,
        )

    def _evaluate_batch(
        self, batch: Any, batch_index: int, loader_index: int
    ) -> list[Detections] | Tensor:
        images, targets = split_batch(batch)
        if targets is None:
            raise ClodError("validate and test need batches of (images, targets), not only images")
        if len(images) != len(targets):
            raise ClodError(f"a batch has {len(images)} images but {len(targets)} targets")
        predictions = _move_predictions_to_cpu(self(images))
        image_indices = locate_batch(self._loaders[loader_index], batch_index, len(images))
        if count := len(image_indices):
            self._metrics[loader_index].update(
                predictions[:count], self._convert_targets(targets[:count]), image_indices
            )
            self._image_counts[loader_index] += count
        return predictions

    def _convert_targets(self, targets: Any) -> Any:
        if self.model.task == "classification":
            return stack_image_labels(targets, len(self.model.classes))
        if not all(isinstance(target, Mapping) for target in targets):
            raise ClodError("targets must be a list of dictionaries with boxes and labels")
        return [
            {name: value.cpu() for name, value in target.items() if isinstance(value, Tensor)}
            for target in targets
        ]

    def _gather_metrics(self) -> list[tuple[list[VOCAveragePrecision], Counter[int]]]:
        """Return each rank's metrics and image counts. Every rank must call this once."""
        self._has_gathered = True
        states = [(self._metrics, self._image_counts)] * self.trainer.world_size
        if len(states) > 1:
            torch.distributed.all_gather_object(states, states[0])
        return states

    def _log_scores(self, stage_name: str) -> None:
        states = self._gather_metrics()
        if len(states) > 1:  # The values are global, and `sync_dist` would wait for an empty rank.
            warnings.filterwarnings("ignore", _SYNC_DIST_WARNING)
        for index in range(len(self._metrics)):
            merged = self._create_metric()
            for metrics, _ in states:
                if metrics:
                    merged.merge_state(metrics[index])
            scores = merged.compute_scores()
            values = {"map": scores["map"].item()}
            values["images"] = float(sum(image_counts[index] for _, image_counts in states))
            for name, ap in zip(self.model.classes, scores["ap"], strict=True):
                if not ap.isnan():
                    values[f"ap/{name}"] = ap.item()
            prefix = stage_name if len(self._metrics) == 1 else f"{stage_name}_{index}"
            self.log_dict(
                {f"{prefix}/{name}": value for name, value in values.items()},
                add_dataloader_idx=False,
            )


def _move_predictions_to_cpu(predictions: list[Detections] | Tensor) -> list[Detections] | Tensor:
    """Copy a batch's predictions with one transfer for each column."""
    if isinstance(predictions, Tensor):
        return predictions.cpu()
    if not predictions:
        return predictions
    return DetectionTable.from_list(predictions, torch.device("cpu")).to_list(len(predictions))
