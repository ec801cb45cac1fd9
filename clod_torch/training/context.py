"""The inputs and services that every training stage uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from clod_torch.config import FitConfig
from clod_torch.engine.cache import compute_fingerprint
from clod_torch.engine.runner import Runner
from clod_torch.engine.tasks import ImageRecord
from clod_torch.lightning.stages import Stage
from clod_torch.lightning.trainer import run_stage
from clod_torch.structures import Sample


@dataclass(frozen=True)
class TrainingContext:
    """The training images, and the runner that executes cached stages on them.

    Attributes:
        config: The settings of the run.
        runner: The run's devices and cache.
        samples: The training images' annotations.
        records: Their image files, in the same order.
        weakly_labeled: Additional images for the classifier, with only image-level labels.
    """

    config: FitConfig
    runner: Runner
    samples: Sequence[Sample]
    records: Sequence[ImageRecord]
    weakly_labeled: Sequence[tuple[Sample, ImageRecord]] = ()

    def run_stage(self, name: str, stage: Stage) -> None:
        """Fit `stage` under Lightning, and log its metrics under `name`."""
        config, runner = self.config, self.runner
        run_stage(name, stage, config.trainer, runner.device, config.out, runner.monitors)

    def fit_module(
        self, name: str, module: nn.Module, key: object, make_stage: Callable[[], Stage]
    ) -> None:
        """Load the state of `module` from the cache, or run the stage that fits it.

        Args:
            name: The stage's name, in logs and in the cache key.
            module: The module that the stage fits in place.
            key: Everything else that determines the result.
            make_stage: Builds the stage. It is called only on a cache miss.
        """

        def compute_state() -> dict[str, Tensor]:
            self.run_stage(name, make_stage())
            return module.state_dict()

        fingerprint = compute_fingerprint(name, key)
        module.load_state_dict(self.runner.cache.get_or_compute(fingerprint, compute_state))
