"""Runs per-image tasks, on one device or distributed over processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from clod_torch.config import JobConfig, TrainerConfig
from clod_torch.engine.cache import Cache
from clod_torch.engine.distributed import (
    ProcessGroup,
    detect_launch,
    join_launched_group,
    start_workers,
)
from clod_torch.engine.progress import ProgressBar
from clod_torch.engine.tasks import ImageRecord, ImageTask, InspectTask
from clod_torch.errors import ClodError, raise_first_error
from clod_torch.structures import Sample

if TYPE_CHECKING:
    from clod_torch.lightning.loggers import RunMonitors

_GPU_BATCH_SIZE = 32


def _select_devices(config: TrainerConfig) -> list[torch.device]:
    """Return one device for each process on this node."""
    gpu_count, devices = torch.cuda.device_count(), config.devices
    if config.accelerator == "cpu" or (config.accelerator == "auto" and not gpu_count):
        if isinstance(devices, list):
            raise ClodError(f"trainer.devices={devices} lists GPUs, but the accelerator is the CPU")
        return [torch.device("cpu")] * (1 if devices == "auto" else devices)
    if not isinstance(devices, list):
        devices = list(range(gpu_count if devices == "auto" else devices))
    if not devices or not all(0 <= index < gpu_count for index in devices):
        raise ClodError(
            f"trainer.accelerator={config.accelerator} with trainer.devices={config.devices} "
            f"selects GPUs that do not exist: this node has {gpu_count}"
        )
    return [torch.device("cuda", index) for index in devices]


class Runner:
    """A command's devices, worker processes and cache.

    Args:
        config: The command's settings, of which `trainer` and `cache` are used.
        monitors: The user's loggers and callbacks, for the stages of `fit`.

    Attributes:
        config: The `trainer` settings.
        cache: The cache that the command's tasks share.
        device: This process's device.
    """

    def __init__(self, config: JobConfig, monitors: RunMonitors | None = None) -> None:
        self.config = config.trainer
        self.monitors = monitors
        self.cache = Cache(config.cache)
        self._devices = _select_devices(self.config)
        self.device = self._devices[0]
        self._group: ProcessGroup | None = None
        self._progress_callback: Callable[[int, int], None] | None = None

    @property
    def is_distributed(self) -> bool:
        """Whether `map` divides its items among several processes."""
        return self._group is not None

    @property
    def batch_size(self) -> int:
        """The images in a batch, unless a task's `min_batch_size` is larger."""
        return 1 if self.device.type == "cpu" else _GPU_BATCH_SIZE

    def run[T](self, command: Callable[[], T]) -> T:
        """Return `command()` on rank 0. A launcher's other ranks are workers, and never return."""
        launch, devices = detect_launch(), self._devices
        expected_count = len(devices) * self.config.num_nodes
        launched_count = launch.world_size if launch else 1
        if launched_count != expected_count and (launch or self.config.num_nodes > 1):
            raise ClodError(
                f"{launched_count} processes were launched, not {expected_count}: set "
                "--trainer.devices and --trainer.num_nodes to match what torchrun or srun starts"
            )
        if launch:
            self.device = devices[launch.local_rank % len(devices)]
            self._group = join_launched_group(launch, self.device, len(devices))
        elif len(devices) > 1:
            with start_workers(devices) as self._group:
                return command()
        return command()

    def map(self, title: str | None, task: ImageTask, items: Sequence[Any]) -> Iterator[Any]:
        """Yield the result of `task` for each of `items`, in order.

        Inside `run`, the items are distributed over the processes.

        Args:
            title: The label of the progress bar, or None for no bar.
            task: The work to do. It must be picklable.
            items: The task's inputs, one for each image.
        """
        group, batch_size = self._group, self.batch_size
        results = group.map(task, items, batch_size) if group else task.run(items, batch_size)
        show_bar = title and items and self.config.enable_progress_bar
        with ProgressBar(desc=title, total=len(items), unit="image", disable=not show_bar) as bar:
            for done_count, result in enumerate(results, 1):
                bar.update()
                if self._progress_callback:
                    self._progress_callback(done_count, len(items))
                yield result

    @contextmanager
    def report_progress(self, callback: Callable[[int, int], None]) -> Iterator[None]:
        """Make `map` call `callback(done_count, item_count)` after each item."""
        previous_callback, self._progress_callback = self._progress_callback, callback
        try:
            yield
        finally:
            self._progress_callback = previous_callback

    def inspect_samples(self, samples: Sequence[Sample]) -> Iterator[ImageRecord | ClodError]:
        """Yield each sample's record, or the error that makes its image unusable.

        Each image whose size is not cached is decoded, so that invalid files are found early.
        """
        return self.map(None, InspectTask(self.cache), samples)

    def make_records(self, samples: Sequence[Sample]) -> list[ImageRecord]:
        """Return each sample's record. Raises `ClodError` for the first unusable image."""
        return raise_first_error(self.inspect_samples(samples))
