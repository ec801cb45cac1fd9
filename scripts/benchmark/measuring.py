"""Measurement of time, peak memory, kernel launches and host syncs."""

import os
import re
import signal
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_SYNC_OP_PATTERN = re.compile(r"nonzero|_local_scalar_dense|equal|unique|bincount")


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # the increase in the process's peak resident memory
    result: Any


class BenchmarkResult(NamedTuple):
    """One row of the benchmark table."""

    workload: str
    timing: Timing
    baseline: str = ""
    baseline_seconds: float | None = None
    notes: str = ""


def format_table_row(cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def parse_megabytes(process_status, field):
    """Return a memory `field`, such as VmHWM, from the text of /proc/PID/status."""
    return int(re.search(rf"{field}:\s*(\d+)", process_status)[1]) / 1e3


def _read_megabytes(field):
    return parse_megabytes(Path("/proc/self/status").read_text(), field)


def measure_time(function, item_count=1, repeat_count=5):
    """Return the minimum time per item. If `repeat_count` exceeds 1, a warm-up call comes first."""
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_megabytes = _read_megabytes("VmRSS")
    durations = []
    for _ in range(repeat_count + (repeat_count > 1)):
        start = time.perf_counter()
        result = function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    seconds = min(durations[-repeat_count:]) / item_count
    return Timing(seconds, _read_megabytes("VmHWM") - initial_megabytes, result)


def measure_on_all_cores(function, item_count=1, repeat_count=3):
    """Return the seconds per item of a single-threaded `function`, with one process per core."""
    cores = sorted(os.sched_getaffinity(0))
    child_pids = []
    try:
        for core in cores[1:]:
            if not (pid := os.fork()):
                try:
                    os.sched_setaffinity(0, {core})
                    while True:
                        function()
                finally:
                    os._exit(1)
            child_pids.append(pid)
        os.sched_setaffinity(0, cores[:1])
        return measure_time(function, item_count, repeat_count).seconds / len(cores)
    finally:
        os.sched_setaffinity(0, cores)
        for pid in child_pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _is_host_sync(op_name, args, kwargs):
    """Return whether the op makes the host wait for a value or a data-dependent shape."""
    is_indexing = op_name.startswith("aten.index") and isinstance(args[1], list | tuple)
    if is_indexing and any(index is not None and index.dtype == torch.bool for index in args[1]):
        return True
    if "repeat_interleave.Tensor" in op_name and "output_size" not in kwargs:
        return True
    return bool(_SYNC_OP_PATTERN.search(op_name))


class Launches(TorchDispatchMode):
    """Counts the torch ops and Triton kernels that a GPU would launch, and the host syncs."""

    kernels = triton_kernels = syncs = 0

    def __enter__(self):
        self._patches = ExitStack()
        self._patches.enter_context(patch.object(torch.Tensor, "tolist", self._wrap_tolist()))
        if jit := sys.modules.get("triton.runtime.jit"):
            self._patches.enter_context(
                patch.object(jit.KernelInterface, "__getitem__", self._wrap_launch(jit))
            )
        return super().__enter__()

    def __exit__(self, *exception):
        self._patches.close()
        return super().__exit__(*exception)

    def _wrap_tolist(self):
        """`tolist` is not an op. It is counted even for tensors that would be on the host."""
        tolist = torch.Tensor.tolist

        def count_and_convert(tensor):
            self.syncs += 1
            return tolist(tensor)

        return count_and_convert

    def _wrap_launch(self, jit):
        bind_grid = jit.KernelInterface.__getitem__

        def count_and_launch(kernel, grid, *args, **kwargs):
            self.kernels += 1
            self.triton_kernels += 1
            with _disable_current_modes():  # the interpreter's copies are not launches
                return bind_grid(kernel, grid)(*args, **kwargs)

        return lambda kernel, grid: partial(count_and_launch, kernel, grid)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = str(function)
        kwargs = kwargs or {}
        self.kernels += not function.is_view and "empty" not in name
        self.syncs += _is_host_sync(name, args, kwargs)
        return function(*args, **kwargs)
