"""Runs one rank's shard of `test` or `predict` under `Trainer.predict`."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch

from clod_torch.engine.inference import ImageRequest, ModelTask
from clod_torch.engine.tasks import ImageTask, LoadedBatch
from clod_torch.lightning.module import CLODModule
from clod_torch.lightning.trainer import create_local_trainer


class _CachingModule(CLODModule):
    """Predicts the cache misses of a task's batches. `writer` stores the results meanwhile."""

    def __init__(self, task: ModelTask[Any], writer: ThreadPoolExecutor) -> None:
        super().__init__(task.model)
        self.task, self.writer = task, writer
        self.results: list[Future[Any]] = []

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return batch  # Cache hits stay on the CPU, and the model packs the images.

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        for state in self.task.process_batch(*batch):
            self.results.append(self.writer.submit(self.task.store_result, state))


class _SizedBatches:
    """Gives an iterator of batches a length, without which Lightning would prefetch one more."""

    def __init__(self, batches: Iterator[LoadedBatch], batch_count: int) -> None:
        self.batches, self.batch_count = batches, batch_count

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[LoadedBatch]:
        return self.batches


class TrainerTask(ImageTask):
    """Has the results of `task`, but runs its batches in a `CLODModule`, under a `Trainer`.

    The process group that runs this task assigns the images, so the `Trainer` has one device.
    """

    def __init__(self, task: ModelTask[Any]) -> None:
        self.task = task

    def run(self, items: Sequence[ImageRequest], batch_size: int) -> Iterator[Any]:
        if not items:
            return
        task = self.task
        batch_count = len(range(0, len(items), max(batch_size, task.min_batch_size)))
        with (
            ThreadPoolExecutor(1) as writer,
            closing(task.iter_batches(items, batch_size)) as batches,
            create_local_trainer(task.model.device, inference_mode=False) as trainer,
        ):
            module = _CachingModule(task, writer)
            trainer.predict(module, _SizedBatches(batches, batch_count), return_predictions=False)
        yield from (result.result() for result in module.results)
