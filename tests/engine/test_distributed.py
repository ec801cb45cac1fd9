"""Two CPU processes on loopback."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, load_samples, make_argv, run_cli, spawn_cli

ENVIRONMENT = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
# Records which rank detects in which image, and makes rank 0 exceed torch's default timeout.
RECORD_RANKS = """
import sys, time
from datetime import timedelta
from pathlib import Path
import torch.distributed.distributed_c10d as c10d
from clod_torch import RescorerStage
from clod_torch.cli import main
from clod_torch.engine.inference import InferenceTask
from clod_torch.engine.tasks import DetectTask
from clod_torch.lightning.module import CLODModule

c10d.default_pg_timeout = timedelta(seconds=2)

def record_images(task_class):
    process_batch = task_class.process_batch

    def record_and_process(self, items, inputs):
        with Path(__file__).with_name(f"rank{c10d.get_rank()}.txt").open("a") as file:
            file.writelines(f"{item.path.stem}\\n" for item in items)
        return process_batch(self, items, inputs)

    task_class.process_batch = record_and_process

def record_prediction(self):
    path = Path(__file__).with_name(f"trainer{c10d.get_rank()}.txt")
    path.write_text(self.trainer.state.fn.value)

CLODModule.on_predict_start = record_prediction
record_images(DetectTask)
record_images(InferenceTask)
RescorerStage.on_fit_start = lambda self: time.sleep(3)
sys.exit(main())
"""
# Two commands in one script, with a detector whose class exists only in that script.
TWO_COMMANDS = """
import sys, torch, clod_torch
from clod_torch.cli import parse_arguments

class Network(torch.nn.Module):
    def forward(self, images):
        boxes = torch.tensor([[0.0, 0, 50, 50]])
        return [{"boxes": boxes, "scores": torch.ones(1), "labels": torch.zeros(1).long()}]

config = parse_arguments(sys.argv[1:])[1]
first = clod_torch.test(config)
classes = list(first["ap"])
second = clod_torch.test(config, clod_torch.ExternalDetector(Network(), classes, classes))
print("scores", first["map"], second["map"])
"""
# Sends a signal to one rank while it runs its first batch.
SIGNAL_ONE_RANK = """
import os, signal, sys, torch
from clod_torch.cli import main
from clod_torch.commands import inference

rank, signal_number = map(int, sys.argv[1:3])
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it

class SignalingTask(inference.InferenceTask):
    def process_batch(self, items, inputs):
        if torch.distributed.get_rank() == rank:
            os.kill(os.getpid(), signal_number)
        return super().process_batch(items, inputs)

inference.InferenceTask = SignalingTask
sys.exit(main(sys.argv[3:]))
"""
LIST_MODULES = "import sys, clod_torch.cli; clod_torch.cli.main(); print(*sys.modules)"


def spawn_command(argv, launcher=(ROOT / "train.py",), **environment):
    return spawn_cli(argv, launcher, env=os.environ | ENVIRONMENT | environment, timeout=240)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def read_map(run_directory):
    return json.loads((run_directory / "scores.json").read_text())["map"]


def test_fit_processes_each_image_once_and_resumes_in_one_process(
    dataset_root, config_path, scores, tmp_path
):
    script = tmp_path / "record_ranks.py"
    script.write_text(RECORD_RANKS)
    cache_directory = tmp_path / "cache"
    options = {
        "config": config_path,
        "data__root": dataset_root,
        "cache__dir": cache_directory,
        "test": True,
    }
    process = spawn_command(
        make_argv("fit", **options, out=tmp_path / "distributed", trainer__devices=2),
        [*TORCHRUN, f"--master-port={find_free_port()}", script],
    )
    assert process.returncode == 0, process.stderr
    rank0_ids, rank1_ids = ((tmp_path / f"rank{rank}.txt").read_text().split() for rank in range(2))
    assert sorted(rank0_ids + rank1_ids) == [sample.id for sample in load_samples(dataset_root)]
    assert len(rank0_ids) == len(rank1_ids) + 2  # both splits have an odd number of images
    assert process.stdout.count("mean") == 1
    assert [path.read_text() for path in tmp_path.glob("trainer?.txt")] == ["predict"] * 2
    assert read_map(tmp_path / "distributed") == pytest.approx(scores["map"], abs=1e-3)

    for path in sorted(cache_directory.rglob("*.clod"))[::2]:
        path.unlink()
    assert run_cli("fit", **options, out=tmp_path / "resumed") == 0
    assert read_map(tmp_path / "resumed") == pytest.approx(scores["map"], abs=1e-3)


def make_test_argv(dataset, run, tmp_path):
    outputs = {"json": tmp_path / "ap.json", "report": tmp_path / "report.html"}
    hardware = {"trainer__accelerator": "cpu", "trainer__devices": 2}
    return make_argv("test", model=run, data__root=dataset, **outputs, **hardware)


def format_slurm_variables(**values):
    return {f"SLURM_{name}": str(value) for name, value in (values | {"JOB_NAME": "clod"}).items()}


def launch_with_srun(argv, launcher=(ROOT / "train.py",)):
    """Run two ranks on one node, with the variables that `srun -n 2` sets."""
    port = find_free_port()

    def run_rank(rank):
        variables = format_slurm_variables(NTASKS=2, STEP_NUM_TASKS=2, PROCID=rank, LOCALID=rank)
        return spawn_command(argv, launcher, MASTER_PORT=port, **variables)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run_rank, range(2)))


@pytest.mark.parametrize("launcher", ["none", "torchrun"])
def test_script_runs_two_distributed_commands(
    dataset_root, run_directory, scores, tmp_path, launcher
):
    (script := tmp_path / "script.py").write_text(TWO_COMMANDS)
    # As in a notebook, there is no file that a launcher could run again.
    command = ["-c", TWO_COMMANDS]
    if launcher == "torchrun":
        command = [*TORCHRUN, f"--master-port={find_free_port()}", script]
    process = spawn_command(make_test_argv(dataset_root, run_directory, tmp_path), command)
    assert process.returncode == 0, process.stderr
    _, dpm_map, external_map = process.stdout.split()
    assert float(dpm_map) == pytest.approx(scores["map"], abs=1e-3)
    assert float(external_map) < 0.1


@pytest.mark.parametrize("task_count", [1, 2])
def test_slurm_allocation_without_srun_starts_workers(
    dataset_root, run_directory, tmp_path, task_count
):
    variables = format_slurm_variables(NTASKS=task_count, NTASKS_PER_NODE=task_count, PROCID=0)
    argv = [
        SIGNAL_ONE_RANK,
        "1",
        str(signal.SIGKILL),
        *make_test_argv(dataset_root, run_directory, tmp_path),
    ]
    process = spawn_command(argv, ["-c"], **variables)
    # Rank 1 received images, and its termination is reported in one line.
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "clod: error: rank 0 lost its connection" in process.stderr


def test_srun_needs_no_tasks_per_node(dataset_root, run_directory, scores, tmp_path):
    for process in launch_with_srun(make_test_argv(dataset_root, run_directory, tmp_path)):
        assert process.returncode == 0, process.stderr
    actual = json.loads((tmp_path / "ap.json").read_text())["ap"]
    assert actual == pytest.approx(scores["ap"], abs=1e-3)


@pytest.mark.parametrize("launcher", ["none", "srun"])
def test_interrupting_rank_0_stops_every_rank(dataset_root, run_directory, tmp_path, launcher):
    argv = [
        SIGNAL_ONE_RANK,
        "0",
        str(signal.SIGINT),
        *make_test_argv(dataset_root, run_directory, tmp_path),
    ]
    processes = (
        launch_with_srun(argv, ["-c"]) if launcher == "srun" else [spawn_command(argv, ["-c"])]
    )
    assert [process.returncode for process in processes] == [130, 1][: len(processes)]
    assert "interrupted" in processes[0].stderr
    assert not any("Traceback" in process.stderr for process in processes)


def test_sigterm_ends_a_rank_inside_its_trainer(dataset_root, run_directory, tmp_path):
    test_argv = make_test_argv(dataset_root, run_directory, tmp_path)
    process = spawn_command([SIGNAL_ONE_RANK, "0", str(signal.SIGTERM), *test_argv], ["-c"])
    assert process.returncode == -signal.SIGTERM, process.stderr


def test_one_device_does_not_import_lightning(dataset_root, run_directory, tmp_path):
    image_path = load_samples(dataset_root)[0].path
    options = {"model": run_directory, "out": tmp_path / "out.json", "trainer__accelerator": "cpu"}
    process = spawn_command([LIST_MODULES, *make_argv("predict", image_path, **options)], ["-c"])
    modules = process.stdout.split()
    assert "clod_torch.engine.inference" in modules and (tmp_path / "out.json").exists()
    assert {"pytorch_lightning", "lightning_fabric"}.isdisjoint(modules)


def test_several_nodes_need_a_launcher(dataset_root, run_directory, capsys):
    options = {"trainer__accelerator": "cpu", "trainer__num_nodes": 2}
    assert run_cli("test", model=run_directory, data__root=dataset_root, **options) == 1
    assert "1 processes were launched, not 2" in capsys.readouterr().err


def test_predict_on_two_slurm_nodes_reports_an_invalid_image(dataset_root, run_directory, tmp_path):
    invalid_path, output_path = tmp_path / "invalid.jpg", tmp_path / "results.json"
    invalid_path.write_text("?")
    image_paths = [sample.path for sample in load_samples(dataset_root)[:4]]
    hardware = {"trainer__accelerator": "cpu", "trainer__num_nodes": 2}
    input_paths = [image_paths[0], invalid_path, *image_paths[1:]]
    argv = make_argv("predict", *input_paths, model=run_directory, out=output_path, **hardware)
    job = {"NTASKS": 2, "STEP_NUM_TASKS": 2, "NTASKS_PER_NODE": 1, "NNODES": 2, "LOCALID": 0}
    port = find_free_port()

    def run_node(rank):
        variables = format_slurm_variables(**job, PROCID=rank, NODEID=rank)
        return spawn_command(argv, MASTER_PORT=port, **variables)

    with ThreadPoolExecutor(2) as pool:
        rank0, rank1 = pool.map(run_node, range(2))
    assert (rank0.returncode, rank1.returncode) == (1, 0), rank0.stderr + rank1.stderr
    assert "invalid.jpg" in rank0.stderr
    assert "Traceback" not in rank0.stderr + rank1.stderr
    actual_ids = {record["image_id"] for record in json.loads(output_path.read_text())}
    assert actual_ids == {path.stem for path in image_paths}


def test_world_size_must_match_the_trainer_settings(
    dataset_root, run_directory, monkeypatch, capsys
):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (
        run_cli("test", model=run_directory, data__root=dataset_root, trainer__accelerator="cpu")
        == 1
    )
    assert "4 processes were launched" in capsys.readouterr().err
