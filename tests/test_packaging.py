"""The installed package works outside the checkout."""

import importlib.util
import json
import os
import shutil
import subprocess
from functools import partial

import pytest
from helpers import ROOT, spawn_cli
from PIL import Image
from skimage import data

KERNEL_SCRIPT = """
import torch
from clod_torch import ops
kernels = ops.dispatch.get_kernels(torch.device("cpu"))
boxes = torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9], [20, 0, 29, 9]])
assert ops.batched_nms_ioa(boxes, torch.ones(3), torch.zeros(3).long()).tolist() == [0, 2]
print(kernels.__file__)
"""

OFFLINE_FLAGS = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run_pip(command, *arguments):
    process = spawn_cli([command, *OFFLINE_FLAGS, *arguments], ["-m", "pip"])
    assert process.returncode == 0, process.stderr


def build_wheel(checkout):
    run_pip("wheel", "-w", checkout.parent, checkout)
    (wheel_path,) = checkout.parent.glob("*.whl")
    return wheel_path


def create_git_repository(checkout):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for argv in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *argv], cwd=checkout, check=True)
    return f"git+{checkout.as_uri()}"


@pytest.fixture(params=[build_wheel, create_git_repository], ids=["wheel", "git"])
def site_directory(request, tmp_path):
    """The package, installed from a copy of the checkout that is then deleted."""
    checkout = tmp_path / "checkout"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "runs", "tests")
    shutil.copytree(ROOT, checkout, ignore=ignore)
    run_pip("install", "--target", tmp_path / "site", request.param(checkout))
    shutil.rmtree(checkout)
    return tmp_path / "site"


def test_installed_command_runs_pretrained_model_and_demo(site_directory, config_path, tmp_path):
    working_directory = tmp_path / "working"
    working_directory.mkdir()
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    run_python = partial(spawn_cli, cwd=working_directory, env=environment)
    launcher = [site_directory / "bin" / "clod"]
    process = run_python(["import clod_torch; print(clod_torch)"], ["-c"])
    assert str(site_directory) in process.stdout
    if importlib.util.find_spec("triton"):
        # The interpreter reads each kernel's source from the installed files.
        kernel_environment = environment | {"TRITON_INTERPRET": "1", "CLOD_BACKEND": "triton"}
        process = run_python([KERNEL_SCRIPT], ["-c"], env=kernel_environment)
        assert process.stdout.startswith(str(site_directory)), process.stderr

    Image.fromarray(data.astronaut()).resize((256, 256)).save(working_directory / "photo.jpg")
    process = run_python(["predict", "photo.jpg", "--out", "detections.json"], launcher)
    assert process.returncode == 0, process.stderr
    detections = json.loads((working_directory / "detections.json").read_text())
    assert detections[0]["category_name"] == "person"

    # The test config overrides the demo's sizes, to shorten the run.
    argv = ["fit", "--config", "demo", "--config", config_path, "--data.synthetic", "84"]
    process = run_python([*argv, "--detector.training.spare", "0"], launcher)
    assert process.returncode == 0, process.stderr
    assert "synthetic" in process.stderr
    assert "\nmean " in process.stdout
    assert len(list((working_directory / "runs" / "demo" / "detections").glob("*.jpg"))) == 12
