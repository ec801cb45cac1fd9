import sys
from functools import cache

import pytest
import torch
from fake_cuda import FAKE_CUDA_DEVICE, fake_cuda
from helpers import make_random_image
from torch.testing import assert_close

from clod_torch import ClodError, ops
from clod_torch.ops import backends, dispatch

pytest.importorskip("triton")
from clod_torch.ops.backends import triton as kernels
from clod_torch.ops.backends.triton import launch

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _reset_loaded_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "_load_kernels", cache(dispatch._load_kernels.__wrapped__))


def test_the_environment_selects_the_backend(kernel_device, monkeypatch):
    assert dispatch.get_kernels(CPU) is None
    descriptions = set()
    for backend, expected in ("torch", None), ("triton", kernels):
        monkeypatch.setenv("CLOD_BACKEND", backend)
        assert dispatch.get_kernels(kernel_device) is expected
        descriptions.add(dispatch.describe_backend(kernel_device))
    assert len(descriptions) == 2
    monkeypatch.setenv("CLOD_BACKEND", "cuda")
    with pytest.raises(ClodError, match="CLOD_BACKEND=cuda is invalid"):
        ops.hog(make_random_image(30, 30))


def test_triton_on_a_cpu_requires_the_interpreter(monkeypatch):
    monkeypatch.setenv("CLOD_BACKEND", "triton")
    monkeypatch.setattr(kernels, "IS_INTERPRETED", False)
    with pytest.raises(ClodError, match="TRITON_INTERPRET=1"):
        ops.hog(make_random_image(30, 30))


def test_the_self_check_passes_and_launches_every_kernel(kernel_device, monkeypatch):
    names, get_options = set(), launch.get_options
    monkeypatch.setattr(
        launch, "get_options", lambda kernel: names.add(kernel.fn.__name__) or get_options(kernel)
    )
    dispatch.check_kernels(kernels, kernel_device)
    assert names == set(launch.LAUNCH_OPTIONS)


def remove_triton(monkeypatch):
    monkeypatch.delattr(backends, "triton")
    monkeypatch.setitem(sys.modules, kernels.__name__, None)


def remove_compiler(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler.\nSecond line")

    monkeypatch.setattr(kernels, "resize_batch", fail)


def corrupt_results(monkeypatch):
    def run_examples(device):
        return {"hog": torch.tensor([torch.nan if device.type == "cuda" else 0.0])}

    monkeypatch.setattr(kernels, "run_examples", run_examples)


def use_an_old_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))


@pytest.mark.parametrize(
    "cause_failure, message",
    [
        (remove_triton, "ModuleNotFoundError"),
        (remove_compiler, "C compiler"),
        (corrupt_results, "hog differs"),
        (use_an_old_gpu, "compute capability"),
    ],
)
def test_a_failure_logs_one_warning_and_uses_torch(monkeypatch, caplog, cause_failure, message):
    monkeypatch.setattr(kernels, "IS_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    cause_failure(monkeypatch)
    image = make_random_image(40, 40)
    with fake_cuda():
        results = [function(image.to(FAKE_CUDA_DEVICE)).cpu() for function in (ops.hog, ops.lbp)]
        (record,) = caplog.records
        monkeypatch.setenv("CLOD_BACKEND", "triton")
        with pytest.raises(ClodError, match=message):
            ops.hog(image.to(FAKE_CUDA_DEVICE))
    monkeypatch.delenv("CLOD_BACKEND")
    assert record.levelname == "WARNING" and message in record.message
    assert "\n" not in record.message
    assert_close(results, [ops.hog(image), ops.lbp(image)])
