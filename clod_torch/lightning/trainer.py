"""Single-device Lightning trainers, for the stages of `fit` and for one rank's predictions."""

import logging
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Callback, ProgressBar
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import SingleDeviceStrategy

from clod_torch.config import TrainerConfig
from clod_torch.engine import progress
from clod_torch.errors import ClodError
from clod_torch.lightning.loggers import RunMonitors
from clod_torch.lightning.stages import Stage


class _ThrottledProgressBar(ProgressBar):
    """Counts a stage's steps. Lightning's bars redraw at every step, which fills a job's log."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self.bar = progress.ProgressBar(desc=title, unit="step")

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
        self.bar.update()

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self.bar.close()

    on_exception = teardown


class _RestoreSigtermHandler(Callback):
    """Restores the SIGTERM handler: Lightning's finishes the step, then exits with status 0."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, *args: Any, **kwargs: Any) -> None:
        if self.handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)

    on_predict_start = on_train_start


class _PinnedDeviceStrategy(SingleDeviceStrategy):
    """Leaves the module on its device afterwards. Lightning's moves it to the CPU."""

    def teardown(self) -> None:
        pass


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Hide Lightning's hints on hardware, optimizers and data loaders: none applies here."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextmanager
def _propagate_interrupt() -> Iterator[None]:
    """Undo Lightning's handling of Ctrl-C, which exits with status 1 and then ignores SIGINT."""
    interrupt_handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, interrupt_handler)
        raise error.__context__ from None


@contextmanager
def create_local_trainer(
    device: torch.device, callbacks: Sequence[Callback] = (), **options: Any
) -> Iterator[Trainer]:
    """Provide a `Trainer` that runs in this process only, whatever launcher started it.

    Inside the context, SIGTERM and Ctrl-C act as they do without Lightning.

    Args:
        device: Where the module runs, and stays.
        callbacks: Its callbacks. There is a progress bar only if one of them is.
        **options: Other arguments of `Trainer`. There is no logger by default.
    """
    options.setdefault("logger", False)
    # Under SLURM, Lightning would resume from any hpc_ckpt_*.ckpt in its root directory.
    with _silence_lightning(), tempfile.TemporaryDirectory() as empty_directory:
        trainer = Trainer(
            default_root_dir=empty_directory,
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index],
            strategy=_PinnedDeviceStrategy(device),
            plugins=[LightningEnvironment()],
            callbacks=[_RestoreSigtermHandler(), *callbacks],
            enable_progress_bar=_has_progress_bar(callbacks),
            enable_checkpointing=False,
            enable_model_summary=False,
            **options,
        )
        with _propagate_interrupt():
            yield trainer


def _has_progress_bar(callbacks: Sequence[Callback]) -> bool:
    return any(isinstance(callback, ProgressBar) for callback in callbacks)


def run_stage(
    name: str,
    stage: Stage,
    config: TrainerConfig,
    device: torch.device,
    output_directory: Path,
    monitors: RunMonitors | None = None,
) -> None:
    """Fit a stage in this process only, whatever launcher started it.

    Args:
        name: The label of the progress bar, and the name of the log directory.
        stage: The stage, which is fitted in place and left on `device`.
        config: The logging and progress bar settings.
        device: Where the stage runs.
        output_directory: Metrics are logged under `output_directory/logs/name`.
        monitors: The user's loggers and callbacks.

    Raises:
        ClodError: If a callback stopped the stage, whose result must then not be cached.
    """
    stage.name, monitors = name, monitors or RunMonitors()
    callbacks, loggers = list(monitors.callbacks), monitors.create_stage_loggers(stage)
    if config.enable_progress_bar and not (stage.has_progress_bar or _has_progress_bar(callbacks)):
        callbacks.append(_ThrottledProgressBar(name))
    if config.logger:
        loggers.append(CSVLogger(output_directory / "logs", name))
    with create_local_trainer(
        device,
        callbacks,
        max_epochs=1,
        logger=loggers or False,
        log_every_n_steps=config.log_every_n_steps,
    ) as trainer:
        trainer.fit(stage)
    if not stage.is_finished:
        raise ClodError(f"one of the callbacks stopped the stage {name!r} before it had finished")
