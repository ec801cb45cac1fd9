"""Distributes per-image tasks over processes. Rank 0 runs the commands; the others are workers.

Under torchrun or srun, the launcher's processes form one group that lasts until rank 0 exits.
Otherwise rank 0 starts workers for each command. Those run this module, not the user's script.
"""

import atexit
import io
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import torch
lazy from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

from clod_torch.engine.tasks import ImageTask
from clod_torch.errors import ClodError
from clod_torch.ops.chunking import limit_threads

dist: Any = torch.distributed  # its type stubs omit the stores
#: Workers block in a collective for as long as rank 0 runs a solver.
_COLLECTIVE_TIMEOUT = timedelta(days=30)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)


class Launch(NamedTuple):
    """This process's rank among the processes that a launcher started."""

    rank: int
    local_rank: int
    world_size: int


class _WorkRequest(NamedTuple):
    """Rank 0's broadcast. `serialized_task` is None if the workers already have the task."""

    serialized_task: bytes | None
    items: Sequence[Any]
    batch_size: int


def detect_launch() -> Launch | None:
    """Return this process's rank if torchrun or srun started several processes, otherwise None.

    A SLURM allocation is not a launch: only srun sets `SLURM_STEP_NUM_TASKS`.
    """
    for variable_names in (
        ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
    ):
        launch = Launch(*(int(os.environ.get(name) or 0) for name in variable_names))
        if launch.world_size > 1:
            return launch
    return None


def _serialize_task(task: ImageTask) -> bytes:
    buffer = io.BytesIO()
    # cloudpickle also serializes classes that a script or a notebook defines.
    torch.save(task, buffer, pickle_module=cloudpickle)
    return buffer.getvalue()


class ProcessGroup:
    """One process's connection to the others.

    Args:
        store: The `torch.distributed` store for the rendezvous.
        rank: This process's rank.
        world_size: The number of processes.
        device: This process's device.
        local_count: The number of processes on this node, which divide its cores.
    """

    def __init__(
        self, store: Any, rank: int, world_size: int, device: torch.device, local_count: int
    ) -> None:
        if dist.is_initialized():
            raise ClodError("torch.distributed is already initialized: set trainer.devices to 1")
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world_size, timeout=_COLLECTIVE_TIMEOUT
        )
        self.rank, self.world_size, self.device = rank, world_size, device
        divisor = 1 if "OMP_NUM_THREADS" in os.environ else local_count
        self._thread_count = max(torch.get_num_threads() // divisor, 1)
        self._task: ImageTask | None = None
        self._is_synchronized = True

    def map(self, task: ImageTask, items: Sequence[Any], batch_size: int) -> Iterator[Any]:
        """On rank 0, yield `task.run`'s results in order. Each item is run by exactly one rank."""
        chunk_size = self.world_size * max(4 * batch_size, 16)
        for start in range(0, len(items), chunk_size):
            chunk = items[start : start + chunk_size]
            serialized_task = None if task is self._task else _serialize_task(task)
            self._task = task
            shards = self._run_request(_WorkRequest(serialized_task, chunk, batch_size))
            assert shards is not None
            for shard in shards:
                if isinstance(shard, Exception):
                    self._task = None  # a worker may have failed to load it
                    raise shard
            for index in range(len(chunk)):
                shard_index, rank = divmod(index, self.world_size)
                yield shards[rank][shard_index]

    def serve(self) -> NoReturn:
        """On any other rank, run rank 0's tasks until it finishes, then exit."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        try:
            while self._run_request(None) is not None:
                pass
        except ClodError as error:
            sys.exit(f"clod: error: {error}")
        finally:
            dist.destroy_process_group()
        sys.exit(0)

    def close(self) -> None:
        """On rank 0, let the others exit. If a request was interrupted, disconnect them."""
        with suppress(ClodError):
            self._run_request(None)
        dist.destroy_process_group()

    def _run_request(self, request: _WorkRequest | None) -> list[Any] | None:
        """Broadcast rank 0's `request`, run this rank's shard, and gather the results on rank 0.

        Workers pass None. If rank 0 passes None, every rank returns None, which means stop.
        """
        if not self._is_synchronized:
            raise ClodError("an earlier command was interrupted, so the other ranks have stopped")
        self._is_synchronized = False
        message = [request]
        with self._report_disconnection():
            dist.broadcast_object_list(message)
        if message[0] is None:
            return None
        shard = self._run_shard(message[0])
        shards = [None] * self.world_size
        with self._report_disconnection():
            dist.gather_object(shard, shards if self.rank == 0 else None)
        self._is_synchronized = True
        return shards

    def _run_shard(self, request: _WorkRequest) -> list[Any] | Exception:
        """Return the results for this rank's items, or the exception that rank 0 must raise."""
        try:
            if request.serialized_task is not None and self.rank != 0:
                buffer = io.BytesIO(request.serialized_task)
                self._task = torch.load(buffer, self.device, weights_only=False)
            assert self._task is not None
            items = request.items[self.rank :: self.world_size]
            with limit_threads(self._thread_count):
                return list(self._task.run(items, request.batch_size))
        except Exception as error:
            return error

    @contextmanager
    def _report_disconnection(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ClodError(
                f"rank {self.rank} lost its connection to another of the {self.world_size} "
                "processes, which was killed or interrupted; rerun the command to resume"
            ) from error


def _set_rendezvous_address() -> None:
    """Derive `MASTER_ADDR` and `MASTER_PORT` from the SLURM job, unless they are set."""
    if "MASTER_ADDR" not in os.environ:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
        os.environ["MASTER_ADDR"] = SLURMEnvironment.resolve_root_node_address(nodes or "127.0.0.1")
    job_id = int(os.environ.get("SLURM_JOB_ID", 0))
    os.environ.setdefault("MASTER_PORT", str(15_000 + job_id % 10_000))


@cache
def join_launched_group(launch: Launch, device: torch.device, local_count: int) -> ProcessGroup:
    """Connect to the launcher's other processes, once. Only rank 0 returns.

    Args:
        launch: The result of `detect_launch`.
        device: This process's device.
        local_count: The number of processes on this node.
    """
    _set_rendezvous_address()
    try:
        store, *_ = next(
            dist.rendezvous("env://", launch.rank, launch.world_size, timeout=_RENDEZVOUS_TIMEOUT)
        )
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ClodError(f"the {launch.world_size} processes could not connect: {cause}") from error
    group = ProcessGroup(store, launch.rank, launch.world_size, device, local_count)
    if launch.rank != 0:
        group.serve()
    atexit.register(group.close)
    return group


@contextmanager
def start_workers(devices: Sequence[torch.device]) -> Iterator[ProcessGroup]:
    """Start a worker process for each of `devices` but the first, and stop them afterwards."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with ExitStack() as stack:
        store_path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "store"))
        workers = []
        for rank, device in enumerate(devices[1:], 1):
            arguments = [store_path, str(rank), str(len(devices)), str(device)]
            command = [sys.executable, "-P", "-m", __name__, *arguments]
            # In its own session, a worker does not receive the terminal's Ctrl-C.
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, start_new_session=True
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        store = dist.FileStore(store_path, len(devices))
        while store.add("ready", 0) < len(workers):
            if exit_codes := [worker.returncode for worker in workers if worker.poll() is not None]:
                raise ClodError(f"a worker process exited at start-up with status {exit_codes[0]}")
            time.sleep(0.05)
        group = ProcessGroup(store, 0, len(devices), devices[0], len(devices))
        stack.callback(group.close)
        yield group


def _run_worker(store_path: str, rank: int, world_size: int, device: torch.device) -> NoReturn:
    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    store = dist.FileStore(store_path, world_size)
    store.add("ready", 1)
    ProcessGroup(store, rank, world_size, device, world_size).serve()


if __name__ == "__main__":
    _run_worker(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), torch.device(sys.argv[4]))
