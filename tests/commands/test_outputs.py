"""No command overwrites its inputs, or a file that the user wrote or edited."""

import json
import os
import shutil

import pytest
from helpers import get_error_line, load_samples, make_argv, run_cli, spawn_cli, write_coco_data_set
from PIL import Image

from clod_torch import ClodError
from clod_torch.commands.outputs import OutputGuard, guard_outputs
from clod_torch.io import files


def read_tree(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def workspace(dataset_root, run_directory, config_path, tmp_path, monkeypatch):
    """A working directory with a COCO data set `photos`, a model `m` and its results `r.json`."""
    (root := tmp_path / "workspace").mkdir()
    monkeypatch.chdir(root)
    write_coco_data_set(load_samples(dataset_root)[:3], root / "photos")
    shutil.copytree(run_directory, "m")
    assert run_cli("predict", "photos", model="m", out="r.json", config=config_path) == 0
    (root / "few.json").write_text(json.dumps(json.loads((root / "r.json").read_text())[:5]))
    (root / "link.json").symlink_to("photos/annotations.json")
    (root / "settings.yaml").write_text("all_points: true\n")
    return root


DATA_ARGUMENTS = "--data.root photos --data.split all"


@pytest.mark.parametrize(
    "command",
    [
        f"test --model m {DATA_ARGUMENTS} --out photos/annotations.json",
        f"test --model m {DATA_ARGUMENTS} --report photos/annotations.json",
        f"test --model m {DATA_ARGUMENTS} --json photos/frame_0.jpg",
        f"test --model m {DATA_ARGUMENTS} --config settings.yaml --json settings.yaml",
        f"evaluate --detections r.json {DATA_ARGUMENTS} --json link.json",
        f"evaluate --detections r.json {DATA_ARGUMENTS} --json m/../r.json",
        "predict photos --model m --out m/model.json",
        "predict photos --model m --detections few.json --out few.json",
        f"fit --detector.model m {DATA_ARGUMENTS} --data.train_split all --out m",
    ],
)
def test_input_is_never_overwritten(workspace, capsys, command):
    original_files = read_tree(workspace)
    assert run_cli(*command.split(), overwrite=True) == 1
    assert "is an input of this command" in get_error_line(capsys)
    assert read_tree(workspace) == original_files


@pytest.mark.parametrize(
    "path, options",
    [
        ("labels/frame_1.txt", {"out": "labels", "format": "yolo"}),
        ("labels/classes.txt", {"out": "labels", "format": "yolo"}),
        ("results/comp3_det_test_vase.txt", {"out": "results"}),
        ("album/frame_2.jpg", {"draw": "album"}),
        ("notes.json", {"out": "notes.json"}),
    ],
)
def test_only_unchanged_outputs_are_replaced_by_default(
    workspace, config_path, capsys, path, options
):
    def run_predict(**extra_options):
        return run_cli(
            "predict", "photos", model="m", config=config_path, **options, **extra_options
        )

    (path := workspace / path).parent.mkdir(exist_ok=True)
    path.write_text("user data")
    original_files = read_tree(workspace)
    assert run_predict() == 1 and f"{path.name} was not written by clod" in get_error_line(capsys)
    assert read_tree(workspace) == original_files
    assert run_predict(overwrite=True) == 0 and run_predict() == 0
    path.write_bytes(edited := path.read_bytes() + b"\n")
    assert run_predict() == 1 and path.read_bytes() == edited


def test_two_outputs_cannot_share_a_path(workspace, capsys):
    assert run_cli(*f"test --model m {DATA_ARGUMENTS} --out x.json --json x.json".split()) == 1
    assert "written twice" in get_error_line(capsys)
    Image.new("RGB", (9, 9)).save("photos/classes.jpg")
    assert run_cli("predict", "photos", model="m", out="labels", format="yolo") == 1
    assert "reserved for the class names" in get_error_line(capsys)
    assert not {"labels", "x.json"} & {path.name for path in workspace.iterdir()}


def test_file_created_during_the_command_is_preserved(tmp_path):
    with guard_outputs(overwrite=False) as outputs:
        outputs.declare_outputs([path := tmp_path / "r.json"])
        path.write_text("user data")
        with pytest.raises(ClodError, match="--overwrite"):
            files.write_text(path, "results")
    assert read_tree(tmp_path) == {path: b"user data"}


@pytest.mark.parametrize("name", ["config.yaml", "scores.json", "model.safetensors"])
def test_fit_preserves_user_files_in_the_output_directory(
    dataset_root, config_path, tmp_path, capsys, name
):
    (path := tmp_path / name).write_text("user data")
    assert run_cli("fit", config=config_path, data__root=dataset_root, out=tmp_path, test=True) == 1
    assert name in get_error_line(capsys) and read_tree(tmp_path) == {path: b"user data"}


def test_fit_preserves_its_input_config_and_split(
    dataset_root, config_path, run_directory, tmp_path
):
    (tmp_path / "holdout.txt").write_text("synthetic_0001\n")
    shutil.copy(config_path, tmp_path / "config.yaml")
    original_files = read_tree(tmp_path)
    options = {"data__root": dataset_root, "data__split": tmp_path / "holdout.txt", "out": tmp_path}
    assert run_cli("fit", config=tmp_path / "config.yaml", **options, overwrite=True) == 0
    assert original_files.items() < read_tree(tmp_path).items()


def test_fit_removes_the_previous_models_outputs(
    dataset_root, config_path, run_directory, tmp_path
):
    run_directory = shutil.copytree(run_directory, tmp_path / "run")
    (run_directory / "detections" / "user.jpg").write_text("user data")
    options = {
        "data__root": dataset_root,
        "out": run_directory,
        "rescorer__C": [0.3],
        "overwrite": True,
    }
    assert run_cli("fit", config=config_path, **options) == 0
    assert not (run_directory / "scores.json").exists()
    assert not (run_directory / "report.html").exists()
    assert [path.name for path in (run_directory / "detections").glob("*.jpg")] == ["user.jpg"]


def test_save_preserves_another_programs_weights(model, tmp_path):
    (tmp_path / "model.safetensors").write_text("another program's weights")
    with pytest.raises(ClodError, match="overwrite=True"):
        model.save(tmp_path)


def test_default_report_is_skipped_in_a_read_only_directory(workspace, monkeypatch, capsys):
    (workspace / "m" / "report.html").unlink()
    original_files, access = read_tree(workspace / "m"), os.access
    # Permission bits do not restrict root, so the check itself is replaced.
    monkeypatch.setattr(
        os, "access", lambda path, mode: path != workspace / "m" and access(path, mode)
    )
    assert run_cli(*f"test --model m {DATA_ARGUMENTS} --json ap.json".split()) == 0
    assert "no report" in capsys.readouterr().err and read_tree(workspace / "m") == original_files
    assert json.loads((workspace / "ap.json").read_text())["images"] == 3


@pytest.mark.parametrize("options, check_count", [("", 1), ("--json m/report.html", 2)])
def test_default_report_is_checked_with_the_other_outputs(
    workspace, monkeypatch, capsys, options, check_count
):
    report_path = workspace / "m" / "report.html"
    report_path.unlink()
    calls, original_check = [], OutputGuard.declare_outputs

    def check(self, paths):
        calls.append(paths)
        original_check(self, paths)

    monkeypatch.setattr(OutputGuard, "declare_outputs", check)
    assert run_cli(*f"test --model m {DATA_ARGUMENTS} {options}".split()) == 0
    assert len(calls) == check_count
    has_collision = bool(options)
    assert ("no report" in capsys.readouterr().err) == has_collision
    assert report_path.read_text().startswith("{" if has_collision else "<!doctype html>")


def test_class_name_is_escaped_if_stdout_cannot_encode_it(workspace):
    for path in workspace / "r.json", workspace / "photos" / "annotations.json":
        path.write_text(path.read_text().replace("vase", "\\u82b1\\u74f6"))
    argv = make_argv(*f"evaluate --detections r.json {DATA_ARGUMENTS}".split())
    process = spawn_cli(argv, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert process.returncode == 0 and "\\u82b1\\u74f6" in process.stdout, process.stderr
