"""VOC's average precision as a torchmetrics `Metric`."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from clod_torch.detector.external import check_detections
from clod_torch.errors import ClodError
from clod_torch.evaluation.average_precision import rank_detections, rank_images
from clod_torch.ops.average_precision import compute_average_precision
from clod_torch.ops.matching import DEFAULT_IOU_THRESHOLD, FALSE_POSITIVE, IGNORED
from clod_torch.structures import Target


class VOCAveragePrecision(Metric):
    """PASCAL VOC average precision, for detection or for classification.

    `compute` returns `ap` [classes], which is NaN for a class with no objects, and `map`, the mean
    of the others. Equal scores are ranked by `image_indices`, then in the order of the updates.

    Args:
        classes: The class names, or their number.
        task: Determines the arguments of `update`.
        all_points: Integrate the whole interpolated curve, instead of VOC2007's 11 recall levels.
        iou_threshold: The lowest IoU at which a detection matches a ground-truth box.
        **kwargs: The options of `torchmetrics.Metric`.
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False

    rows: list[Tensor]  # each float64 [N, (label, score, outcome, image index)]
    object_counts: Tensor  # [classes]

    def __init__(
        self,
        classes: int | Sequence[str],
        *,
        task: Literal["detection", "classification"] = "detection",
        all_points: bool = False,
        iou_threshold: float = DEFAULT_IOU_THRESHOLD,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if task not in ("detection", "classification"):
            raise ClodError(f"task must be detection or classification, not {task}")
        self.class_count = classes if isinstance(classes, int) else len(classes)
        self.task = task
        self.all_points = all_points
        self.iou_threshold = iou_threshold
        self.add_state("rows", [], "cat")
        object_counts = torch.zeros(self.class_count, dtype=torch.long, device="cpu")
        self.add_state("object_counts", object_counts, "sum")
        # A MetricCollection shares one state among instances whose states are equal after the
        # first update, so the settings that affect `update` must be part of the state.
        settings = torch.tensor([iou_threshold, task == "detection"], device="cpu")
        self.add_state("update_settings", settings, "max")

    def update(self, predictions: Any, targets: Any, image_indices: Tensor | None = None) -> None:
        """Add a batch of N images.

        Args:
            predictions: For detection, N records with `boxes`, `scores` and `labels`. For
                classification, scores [N, classes].
            targets: For detection, N records with `boxes`, `labels` and, optionally, the flags
                `difficult` and `crowd` or `iscrowd`. For classification, labels [N, classes]:
                booleans, 1 and 0, or VOC's 1, -1 and 0. A label of 0 is ignored if any update had
                a -1, and is otherwise a negative.
            image_indices: The images' indices [N] in the data set. With them, the ranking of equal
                scores does not depend on how the images are distributed over processes.
        """
        if len(predictions) != len(targets):
            raise ClodError(f"there are {len(predictions)} predictions for {len(targets)} targets")
        if image_indices is not None and image_indices.shape != (len(targets),):
            shape = list(image_indices.shape)
            raise ClodError(f"image_indices must be [{len(targets)}], not {shape}")
        if not len(targets):
            return
        if self.task == "classification":
            rankings = rank_images(predictions, self._check_image_labels(predictions, targets))
        else:
            detections = [check_detections(record, self.class_count) for record in predictions]
            targets = [self._check_target(target) for target in targets]
            rankings = rank_detections(detections, targets, self.class_count, self.iou_threshold)
        class_rows = []
        for label, ranking in enumerate(rankings):
            scores = ranking.scores.double()
            indices = torch.zeros_like(scores)
            if image_indices is not None:
                indices = image_indices.to(scores)[ranking.image_index]
            columns = [torch.full_like(scores, label), scores, ranking.outcomes, indices]
            class_rows.append(torch.stack(columns, 1))
            self.object_counts[label] += ranking.object_counts.sum().to(self.object_counts.device)
        self.rows.append(torch.cat(class_rows))

    def _check_image_labels(self, scores: Tensor, labels: Tensor) -> Tensor:
        if not scores.shape == labels.shape == (len(scores), self.class_count):
            shapes = f"{list(scores.shape)} and {list(labels.shape)}"
            raise ClodError(f"scores and labels must both be [N, {self.class_count}], not {shapes}")
        if labels.dtype == torch.bool:
            return labels * 2 - 1
        if not ((labels == 0) | (labels.abs() == 1)).all():
            raise ClodError(f"labels must be 1, 0 or -1, not {labels.unique()[:8].tolist()}")
        return labels.long()

    def _check_target(self, target: Mapping[str, Tensor]) -> Target:
        if missing_keys := [name for name in ("boxes", "labels") if name not in target]:
            raise ClodError(f"a target lacks {' and '.join(missing_keys)}")
        record = {name: target[name] for name in ("boxes", "labels")}
        record["scores"] = torch.zeros_like(record["labels"], dtype=torch.float32)
        try:
            checked = check_detections(record, self.class_count)
        except ClodError as error:
            raise ClodError(f"invalid target: {error}") from error
        no_flags = torch.zeros_like(checked["labels"], dtype=torch.bool)
        return Target(
            boxes=checked["boxes"],
            labels=checked["labels"],
            difficult=target.get("difficult", no_flags).bool(),
            crowd=target.get("crowd", no_flags).bool() | target.get("iscrowd", no_flags).bool(),
        )

    def sync(self, *args: Any, **kwargs: Any) -> None:
        if not len(self.rows):  # every rank must gather a tensor of the same dtype and dimensions
            self.rows.append(self.object_counts.new_zeros(0, 4, dtype=torch.float64))
        super().sync(*args, **kwargs)

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """Restore the class dimension of `ap`, which torchmetrics squeezes for one class."""
        wrapped = super()._wrap_compute(compute)

        @wraps(wrapped)
        def compute_with_class_dimension() -> dict[str, Tensor]:
            result = wrapped()
            return result | {"ap": result["ap"].reshape(self.class_count)}

        return compute_with_class_dimension

    def compute(self) -> dict[str, Tensor]:
        """Return `map` and `ap` [classes], over all updates since the last reset."""
        return self.compute_scores()

    def compute_scores(self) -> dict[str, Tensor]:
        """Return what `compute` does for this instance's state, without synchronizing it."""
        rows = dim_zero_cat(self.rows) if len(self.rows) else self.object_counts.new_zeros(0, 4)
        labels, scores, outcomes, _ = rows[rows[:, 3].argsort(stable=True)].unbind(1)
        if self.task == "classification" and not (outcomes == FALSE_POSITIVE).any():
            outcomes = outcomes.masked_fill(outcomes == IGNORED, FALSE_POSITIVE)
        values = []
        for label, object_count in enumerate(self.object_counts.tolist()):
            mask = labels == label
            values.append(
                compute_average_precision(
                    scores[mask], outcomes[mask], object_count, self.all_points
                )
            )
        ap = torch.tensor(values, device=self.object_counts.device)
        return {"map": ap.nanmean(), "ap": ap}
