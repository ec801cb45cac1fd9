"""`fit` resumes from the cache after an interruption, and recomputes only what has changed."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import get_error_line, has_equal_state, make_argv, run_cli, spawn_cli

from clod_torch import CLOD
from clod_torch.engine.tasks import DetectTask
from clod_torch.lightning.stages import Stage
from clod_torch.training.classifier_tasks import (
    EncodeTask,
    PoolTask,
    SampleDescriptorsTask,
    ScoreRegionsTask,
)

# Kills the process before its nth write of a cache record with the key `marker`, or of a file
# with that name.
KILL_BEFORE_WRITE = """
import os, signal, sys
from pathlib import Path
from clod_torch.cli import main
from clod_torch.engine.cache import Cache

remaining_count, marker = int(sys.argv[1]), sys.argv[2]
original_put, original_replace = Cache.put, Path.replace

def count_write(is_match):
    global remaining_count
    remaining_count -= is_match
    if remaining_count == 0:
        os.kill(os.getpid(), signal.SIGKILL)

def put(self, key, record):
    count_write(marker in record)
    original_put(self, key, record)

def replace(self, target):
    count_write(target.name == marker)
    return original_replace(self, target)

Cache.put, Path.replace = put, replace
main(sys.argv[3:])
"""
TERMINATE_IN_STAGE = """
import os, signal, sys
from clod_torch import cli
from clod_torch.lightning.stages import Stage
Stage.training_step = lambda self, batch: os.kill(os.getpid(), signal.SIGTERM)
sys.exit(cli.main(sys.argv[1:]))
"""
SVM_STAGES, SVM_TASKS = {"linear svm", "rescorer"}, {PoolTask, ScoreRegionsTask}


@pytest.fixture
def fit_options(dataset_root, config_path, tmp_path):
    """Options of a fit into `tmp_path/run`, with an empty cache in `tmp_path/cache`."""
    directories = {"cache__dir": tmp_path / "cache", "out": tmp_path / "run"}
    return {"config": config_path, "data__root": dataset_root} | directories


@pytest.fixture
def warm_cache(config_path, run_directory, tmp_path):
    """Fills the cache of `fit_options` with the entries of the same fit."""
    return shutil.copytree(config_path.parent / "cache", tmp_path / "cache")


@pytest.mark.parametrize(
    "changed_settings, expected_stages, expected_tasks",
    [
        ({}, set(), set()),
        ({"rescorer__gamma": [0.02]}, {"rescorer"}, set()),
        ({"classifier__C": 3.0}, SVM_STAGES, SVM_TASKS),
        ({"classifier__pooling": "log"}, SVM_STAGES, SVM_TASKS),
        ({"classifier__lbp_weight": 0.5}, SVM_STAGES, SVM_TASKS),
        (
            {"classifier__lbp_sizes": [8]},
            {"lbp codebook", *SVM_STAGES},
            {SampleDescriptorsTask, EncodeTask, *SVM_TASKS},
        ),
    ],
)
@pytest.mark.usefixtures("warm_cache")
def test_fit_recomputes_only_what_depends_on_a_changed_setting(
    dataset_root,
    fit_options,
    tmp_path,
    monkeypatch,
    changed_settings,
    expected_stages,
    expected_tasks,
):
    computed_tasks = set()
    for task_class in DetectTask, SampleDescriptorsTask, EncodeTask, PoolTask, ScoreRegionsTask:

        def compute(self, *args, original_compute=task_class.compute):
            computed_tasks.add(type(self))
            return original_compute(self, *args)

        monkeypatch.setattr(task_class, "compute", compute)
    fit_options["data__root"] = shutil.copytree(dataset_root, tmp_path / "moved")
    assert run_cli("fit", **fit_options, **changed_settings) == 0
    assert {path.name for path in (tmp_path / "run").glob("logs/*")} == expected_stages
    assert computed_tasks == expected_tasks


def test_fit_recomputes_truncated_cache_entries(fit_options, model, warm_cache, tmp_path):
    for index, path in enumerate(sorted(warm_cache.rglob("*.clod"))[::3]):
        path.write_bytes(path.read_bytes()[: index % 100])
    assert run_cli("fit", **fit_options) == 0
    assert has_equal_state(CLOD.load(tmp_path / "run"), model)


def test_killed_fit_resumes_to_the_same_model(fit_options, model, tmp_path):
    argv = make_argv("fit", **fit_options)
    for write_count, marker in (
        (40, "values"),  # while sampling descriptors
        (5, "progress"),  # between rounds of DPM training
        (8, "progress"),
        (20, "sift.words"),  # while encoding
        (1, "model.json"),  # while saving
    ):
        process = spawn_cli([KILL_BEFORE_WRITE, str(write_count), marker, *argv], ["-c"])
        assert process.returncode == -signal.SIGKILL, (marker, process.stderr)
        assert not (tmp_path / "run" / "model.json").exists()
    assert run_cli("fit", **fit_options) == 0
    assert has_equal_state(CLOD.load(tmp_path / "run"), model)


def test_sigterm_in_a_stage_terminates_fit(fit_options):
    process = spawn_cli([TERMINATE_IN_STAGE, *make_argv("fit", **fit_options)], ["-c"])
    assert process.returncode == -signal.SIGTERM


def test_keyboard_interrupt_in_a_stage_exits_with_status_130(fit_options, monkeypatch, capsys):
    def raise_interrupt(stage, batch):
        raise KeyboardInterrupt

    original_handler = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(Stage, "training_step", raise_interrupt)
    assert run_cli("fit", **fit_options) == 130
    assert "interrupted" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is original_handler


@pytest.mark.parametrize("full_directory", ["cache", "run"])
@pytest.mark.usefixtures("warm_cache")
def test_full_disk_preserves_the_previous_run(
    fit_options, run_directory, tmp_path, monkeypatch, capsys, full_directory
):
    run_directory = shutil.copytree(run_directory, tmp_path / "run")
    original_write_bytes = Path.write_bytes

    def write_bytes(path, contents):
        if path.is_relative_to(tmp_path / full_directory):
            original_write_bytes(path, contents[:9])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original_write_bytes(path, contents)

    fit_options |= {"rescorer__C": [0.2], "overwrite": True}
    expected = {path: path.read_bytes() for path in run_directory.iterdir() if path.is_file()}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_bytes)
        assert run_cli("fit", **fit_options) == 1
    assert "No space left" in get_error_line(capsys)
    assert {path: path.read_bytes() for path in expected} == expected
    assert not list(tmp_path.rglob("*.tmp"))
    assert run_cli("fit", **fit_options) == 0
