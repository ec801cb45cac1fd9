"""Selects the back end: plain torch, which defines every op, or Triton kernels.

The environment variable `CLOD_BACKEND` is `auto`, `torch` or `triton`. With `auto`, CUDA tensors
use Triton if it passes a self-check. With `triton`, a failed check is an error.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.ops.backends import cpu
from clod_torch.ops.dpm.column_correlation import ColumnCorrelator
from clod_torch.ops.numerics import get_low_precision_dtype

log = logging.getLogger(__name__)

_MIN_COMPUTE_CAPABILITY = (8, 0)
_kernel_override: ContextVar[ModuleType | None] = ContextVar("kernel_override")
_load_lock = threading.Lock()


def get_kernels(device: torch.device) -> ModuleType | None:
    """Return the package `ops.backends.triton` if ops on `device` use it, otherwise None.

    Raises:
        ClodError: `CLOD_BACKEND` is invalid, or is `triton` where Triton cannot run.
    """
    try:
        return _kernel_override.get()
    except LookupError:
        backend = os.environ.get("CLOD_BACKEND") or "auto"
    if backend not in ("auto", "torch", "triton"):
        raise ClodError(f"CLOD_BACKEND={backend} is invalid: expected auto, torch or triton")
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return None
    with _load_lock:
        return _load_kernels(device, required=backend == "triton")


def create_backend_correlator(kernels: Tensor) -> ColumnCorrelator | None:
    """Return the CPU back end's correlator for `kernels` [N, h, C], or None if it has none."""
    return cpu.create_correlator(kernels) if kernels.is_cpu else None


def describe_backend(device: torch.device) -> str:
    """Return the back end and the reduced-precision dtype on `device`, for cache keys."""
    return f"{'triton' if get_kernels(device) else 'torch'} {get_low_precision_dtype(device)}"


@cache
def _load_kernels(device: torch.device, *, required: bool) -> ModuleType | None:
    try:
        return _import_and_check_kernels(device)
    except Exception as error:  # import, compiler and driver errors have no common base class
        summary = str(error).strip().partition("\n")[0]
        problem = f"the Triton back end cannot run on {device} ({type(error).__name__}: {summary})"
        if required:
            raise ClodError(f"CLOD_BACKEND=triton, but {problem}") from error
        log.warning(f"{problem}; using plain torch, which is slower")
        return None


def _import_and_check_kernels(device: torch.device) -> ModuleType:
    from clod_torch.ops.backends import triton as kernels

    if kernels.IS_INTERPRETED:
        return kernels
    if device.type != "cuda":
        raise RuntimeError("it requires a CUDA device, or TRITON_INTERPRET=1")
    if (capability := torch.cuda.get_device_capability(device)) < _MIN_COMPUTE_CAPABILITY:
        raise RuntimeError(f"compute capability {capability} is below {_MIN_COMPUTE_CAPABILITY}")
    check_kernels(kernels, device)
    return kernels


@contextmanager
def _override_kernels(kernels: ModuleType | None) -> Iterator[None]:
    token = _kernel_override.set(kernels)
    try:
        yield
    finally:
        _kernel_override.reset(token)


def check_kernels(kernels: ModuleType, device: torch.device) -> None:
    """Raise `AssertionError` unless `kernels` on `device` match plain torch on small inputs."""
    with _override_kernels(None):
        expected = kernels.run_examples(torch.device("cpu"))
    with _override_kernels(kernels):
        actual = kernels.run_examples(device)
    kernels.compare_examples(actual, expected)
