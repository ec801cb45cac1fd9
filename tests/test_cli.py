"""The command line's parsing and error messages."""

import logging
import re

import pytest
from helpers import ROOT, get_error_line, run_cli, spawn_cli

from clod_torch import cli


@pytest.mark.parametrize(
    "options, message",
    [
        ({"data__root": "nowhere"}, "nowhere: no such data set"),
        ({"data__train_split": "other"}, "other is neither a split"),
        ({"data__classes": ["fsh"]}, "no fsh"),
        ({"classifier__wrds": 3}, "classifier.wrds"),
        ({"classifier__words": "many"}, "classifier.words"),
        ({"classifier__backbone_side": 128}, "classifier.backbone_side is 128"),
        ({"classifier__encoder": "backbone"}, "set classifier.backbone"),
        ({"detector__training__parts": -1}, "detector.training.parts must be at least 0"),
        ({"trainer__max_epochs": 3}, "trainer.max_epochs"),
        ({"trainer__accelerator": "gpu", "trainer__devices": 99}, "GPUs"),
        ({"detector__release5": "absent.mat"}, "absent.mat"),
        ({"detector__model": "absent"}, "absent/model.json"),
        ({"detector__model": "a", "detections": "b.json"}, "only one detector"),
        ({"detections": "absent.json"}, "absent.json"),
        ({"config": "absent.yaml"}, "absent.yaml"),
        ({"out": ROOT / "train.py" / "run"}, "cannot write"),
    ],
)
def test_invalid_argument_gives_a_one_line_error(
    dataset_root, config_path, tmp_path, capsys, options, message
):
    valid_options = {"config": config_path, "data__root": dataset_root, "out": tmp_path / "run"}
    assert run_cli("fit", **valid_options | options) == 1
    error = re.sub(r"\Aread .*: VOC layout, .*\n", "", capsys.readouterr().err)
    assert error.startswith("clod: error: ") and message in error
    assert error.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "text, message",
    [
        ("trainer: {precision: 16}", "precision"),
        ("data: [", "invalid.yaml"),
        ("seed: 1\ntask:", "the setting task has no value"),
        ("seed: 1\ndetector:\n  training:", "the setting detector.training has no value"),
        ("seed: 1\nclassifier:", "the setting classifier has no value"),
        ("classifier:\n  C:", "the setting classifier.C has no value"),
    ],
)
def test_invalid_config_file_error_names_the_cause(dataset_root, tmp_path, capsys, text, message):
    path = tmp_path / "invalid.yaml"
    path.write_text(text)
    assert run_cli("fit", config=path, data__root=dataset_root, out=tmp_path / "run") == 1
    assert message in get_error_line(capsys)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.stem)
def test_shipped_config_is_located_by_name(path):
    by_name, by_path = (
        cli.parse_arguments(["fit", f"--config={value}", "--out", "run"])[1]
        for value in (path.stem, path)
    )
    assert by_name == by_path


def test_main_removes_its_log_handler(tmp_path):
    handlers = list(logging.getLogger("clod_torch").handlers)
    assert run_cli("evaluate", data__root=tmp_path / "absent") == 1
    assert logging.getLogger("clod_torch").handlers == handlers


def test_help_and_print_config_do_not_import_torch():
    for argv in (["--help"], ["fit", "--config", "demo", "--print_config"]):
        process = spawn_cli(argv, ["-X", "importtime", ROOT / "train.py"])
        assert process.returncode == 0
        assert not re.search(r"\| +torch$", process.stderr, re.MULTILINE)
    assert "synthetic: 320" in process.stdout
