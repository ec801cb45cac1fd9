"""Sends the metrics of a run's consecutive stages to one set of loggers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pytorch_lightning.callbacks import Callback, Checkpoint
from pytorch_lightning.loggers import Logger

from clod_torch.errors import ClodError
from clod_torch.lightning.stages import Stage


def _list_instances[T](name: str, values: T | Sequence[T], base_class: type[T]) -> list[T]:
    items: list[Any] = list(values) if isinstance(values, list | tuple) else [values]
    for item in items:
        if not isinstance(item, base_class):
            raise ClodError(
                f"{name} must be instances of pytorch_lightning's {base_class.__name__}, "
                f"not {type(item).__module__}.{type(item).__name__}"
            )
    return items


class RunMonitors:
    """The user's loggers and callbacks, which every stage of a run gets.

    Attributes:
        loggers: The loggers.
        callbacks: The callbacks.
        next_step: The step after the last one that was logged.
    """

    def __init__(
        self, loggers: Logger | Sequence[Logger] = (), callbacks: Callback | Sequence[Callback] = ()
    ) -> None:
        self.loggers = _list_instances("loggers", loggers, Logger)  # type: ignore[type-abstract]
        self.callbacks = _list_instances("callbacks", callbacks, Callback)
        self.next_step = 0
        if any(isinstance(callback, Checkpoint) for callback in self.callbacks):
            raise ClodError(
                "callbacks must not include a ModelCheckpoint: fit resumes from its cache, "
                "and saves the model in config.out"
            )

    def create_stage_loggers(self, stage: Stage) -> list[Logger]:
        """Return the loggers for the `Trainer` of `stage`, whose steps count from 0."""
        return [_StageLogger(logger, stage, self) for logger in self.loggers]

    def log_test_scores(self, scores: Mapping[str, Any]) -> None:
        """Log the result of `test`, under the names that `CLODModule` uses."""
        metrics = {f"test/ap/{name}": ap for name, ap in scores["ap"].items() if ap is not None}
        for logger in self.loggers:
            logger.log_metrics({"test/map": scores["map"]} | metrics, self.next_step)

    @contextmanager
    def finalize_on_exit(self) -> Iterator[None]:
        """Finalize the loggers once, when the run has succeeded or failed."""
        status = "failed"
        try:
            yield
            status = "success"
        finally:
            for logger in self.loggers:
                logger.finalize(status)


class _StageLogger(Logger):
    """Prefixes a stage's metrics, and continues from the steps of the previous stages.

    It ignores the `finalize` of the stage's `Trainer`. Other attributes are those of `logger`.
    """

    def __init__(self, logger: Logger, stage: Stage, monitors: RunMonitors) -> None:
        self._logger, self._stage, self._monitors = logger, stage, monitors
        self._first_step = monitors.next_step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    @property
    def name(self) -> str | None:
        return self._logger.name

    @property
    def version(self) -> int | str | None:
        return self._logger.version

    @property
    def log_dir(self) -> str | None:
        return self._logger.log_dir

    @property
    def save_dir(self) -> str | None:
        return self._logger.save_dir

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        prefix, run_step = self._stage.metric_prefix, self._first_step + (step or 0)
        values = {f"{prefix}/{name}": value for name, value in metrics.items() if name != "epoch"}
        self._logger.log_metrics(values, run_step)
        self._monitors.next_step = max(self._monitors.next_step, run_step + 1)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        self._logger.log_hyperparams(*args, **kwargs)

    def save(self) -> None:
        self._logger.save()

    def finalize(self, status: str) -> None:
        self.save()
