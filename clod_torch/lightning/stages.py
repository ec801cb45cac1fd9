"""The training stages, as LightningModules."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from clod_torch.classifier.local import DescriptorEncoder
from clod_torch.errors import ClodError
from clod_torch.rescoring.fitting import fit_rescorer
from clod_torch.rescoring.rescorer import Rescorer, ScoredCandidates
from clod_torch.structures import Metrics, Target
from clod_torch.svm import SVM


class _InfiniteLoader:
    """Yields placeholder batches until the stage stops the trainer."""

    def __iter__(self) -> Iterator[int]:
        while True:
            yield 0


class Stage(LightningModule):
    """Base class of a fit that has its own data and stopping rule, and no optimizer.

    Each training step advances `iter_steps` once. Run a stage with
    `Trainer(max_epochs=1, devices=1).fit(stage)`.

    Attributes:
        name: The stage's name in a run of `clod_torch.fit`, such as "linear svm".
        is_finished: Whether the fit ran to its end.
    """

    #: Whether the stage shows its progress itself, instead of as a count of steps.
    has_progress_bar = False

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.name = type(self).__name__
        self.is_finished = False

    @property
    def metric_prefix(self) -> str:
        """What distinguishes the latest step's metrics in a logger that all stages share."""
        return self.name

    def iter_steps(self) -> Iterator[Metrics]:
        """Run the fit, and yield the metrics to log after each iteration."""
        raise NotImplementedError

    def configure_optimizers(self) -> None:
        return None

    def train_dataloader(self) -> Any:
        return _InfiniteLoader()

    def on_train_start(self) -> None:
        self.is_finished = False
        self._steps = self.iter_steps()

    def training_step(self, batch: Any) -> None:
        if (metrics := next(self._steps, None)) is None:
            self.is_finished = self.trainer.should_stop = True
            return
        values = {
            name: torch.tensor(float(value), device=self.device) for name, value in metrics.items()
        }
        self.log_dict(values, prog_bar=True, logger=bool(self.loggers))

    def on_train_end(self) -> None:
        del self._steps


class KMeansStage(Stage):
    """Fits a codebook by k-means. Logs `inertia`.

    Args:
        vocabulary: The descriptor encoder, which is fitted in place.
        samples: Descriptors [N, D].
        iterations: The number of k-means iterations.
        seed: Seeds the initial centers.
    """

    def __init__(
        self, vocabulary: DescriptorEncoder, samples: Tensor, iterations: int = 10, seed: int = 0
    ) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.samples = samples
        self.iterations = iterations
        self.seed = seed

    def iter_steps(self) -> Iterator[Metrics]:
        return self.vocabulary.iter_fit(self.samples, self.iterations, self.seed)


class SVMStage(Stage):
    """Fits a `LinearSVM` or an `RBFSVM`, as its `fit` does. Logs `objective` and `gap`.

    Args:
        svm: The SVM, which is fitted in place.
        x: Examples [N, D].
        y: Their labels, in any form that `svm.fit` takes.
        sample_weight: Optional multipliers of C, as in `svm.fit`.
    """

    def __init__(self, svm: SVM, x: Tensor, y: Tensor, sample_weight: Tensor | None = None) -> None:
        super().__init__()
        for name, value in ("x", x), ("y", y):
            if not isinstance(value, Tensor):
                raise ClodError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
        self.svm = svm
        self.x, self.y = x, y
        self.sample_weight = sample_weight

    def iter_steps(self) -> Iterator[Metrics]:
        return self.svm.iter_fit(self.x.to(self.device), self.y, self.sample_weight)


class RescorerStage(Stage):
    """Cross-validates and fits a rescorer. Logs its SVMs' metrics and `cross_validated_map`.

    Args:
        rescorer: The rescorer, which is fitted in place.
        candidates: The candidates of all images. Their region scores must be out-of-sample.
        targets: Each image's ground truth.
        in_sample: Whether the detector was trained on the images: one flag, or one for each.
        seed: Seeds the folds, the subsampling, the score noise and the bootstrap.
    """

    def __init__(
        self,
        rescorer: Rescorer,
        candidates: ScoredCandidates,
        targets: Sequence[Target],
        *,
        in_sample: bool | Sequence[bool],
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.rescorer = rescorer
        self.candidates = candidates
        self.targets = targets
        self.in_sample = in_sample
        self.seed = seed

    def iter_steps(self) -> Iterator[Metrics]:
        return fit_rescorer(
            self.rescorer, self.candidates, self.targets, in_sample=self.in_sample, seed=self.seed
        )
