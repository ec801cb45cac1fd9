import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import run_cli, to_device, write_config
from measuring import Launches

from clod_torch import CLOD
from clod_torch.data.synthetic import generate_dataset
from clod_torch.ops.chunking import limit_threads

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    """No test touches the user's cache, or depends on another's random numbers."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default-cache"))
    monkeypatch.delenv("CLOD_BACKEND", raising=False)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference_data():
    """Third-party public data, which is not part of the repository."""
    if not (directory := os.environ.get("CLOD_TEST_DATA")):
        pytest.skip("CLOD_TEST_DATA does not point at the reference data")
    return Path(directory)


@pytest.fixture(scope="session")
def dataset_root(tmp_path_factory):
    """A VOC tree of 63 training and 21 test images of fish, houses and vases."""
    root = tmp_path_factory.mktemp("voc")
    generate_dataset(root, 84)
    return root


@pytest.fixture(scope="session")
def config_path(tmp_path_factory):
    """Tiny settings, with a cache that tests share."""
    directory = tmp_path_factory.mktemp("config")
    return write_config(directory / "tiny.yaml", cache=directory / "cache")


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory, dataset_root, config_path):
    """The output of `clod fit --test true`."""
    # A cached stage writes no logs, and an earlier test may have filled the shared cache.
    shutil.rmtree(config_path.with_name("cache"), ignore_errors=True)
    out = tmp_path_factory.mktemp("run")
    assert run_cli("fit", config=config_path, data__root=dataset_root, out=out, test=True) == 0
    return out


@pytest.fixture
def model(run_directory):
    return CLOD.load(run_directory)


@pytest.fixture(scope="session")
def scores(run_directory):
    return json.loads((run_directory / "scores.json").read_text())


@pytest.fixture
def kernel_device():
    """Where the Triton kernels run: a GPU, or else the CPU under Triton's interpreter."""
    pytest.importorskip("triton")
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def run_on_both_backends(kernel_device, monkeypatch):
    """Return a function that gives (the kernels' result, plain torch's result on the CPU)."""

    def run(function, *inputs):
        with monkeypatch.context() as patch:
            patch.setenv("CLOD_BACKEND", "torch")
            expected = function(*inputs)
            patch.setenv("CLOD_BACKEND", "triton")
            with limit_threads(1), Launches() as counts:
                actual = function(*to_device(kernel_device, inputs))
        run.triton_launch_count = counts.triton_kernels
        return to_device("cpu", actual), expected

    return run


@pytest.fixture
def compare_backends(run_on_both_backends, monkeypatch):
    """Return a function that asserts that both back ends agree, at the GPU's block sizes."""
    monkeypatch.setattr("clod_torch.ops.backends.triton.launch.INTERPRETER_OPTIONS", {})

    def compare(function, *inputs, atol=0.0, launches_kernels=True):
        actual, expected = run_on_both_backends(function, *inputs)
        assert (run_on_both_backends.triton_launch_count > 0) == launches_kernels
        torch.testing.assert_close(actual, expected, atol=atol, rtol=0)
        return actual

    return compare
