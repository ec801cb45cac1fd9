import json

import pytest
from helpers import CLASSES, ROOT, spawn_cli
from lxml import etree

ROW_NAMES = ["detector", "sift_lbp", "cls_rg", "context", "whole_box", "clod"]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.fixture(scope="module")
def stdout(dataset_root, config_path, run_directory, output_directory):
    argv = ["--root", dataset_root, "--out", output_directory, "--rows", ",".join(ROW_NAMES)]
    argv += ["--config", config_path, "--detector.model", run_directory]
    argv += ["--classifier.examples", "both", "--rescorer.min_score", "null"]
    argv += ["--rescorer.overrating", "0.12", "--rescorer.overrating_spread", "0"]
    argv += ["--classifier.pooling", "max", "--classifier.lbp_weight", "1"]
    process = spawn_cli([str(argument) for argument in argv], [ROOT / "scripts" / "tables"])
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def rows(stdout, output_directory):
    return {name: json.loads((output_directory / f"{name}.json").read_text()) for name in ROW_NAMES}


def test_rows_agree_with_the_test_command(rows, stdout, scores):
    assert rows["detector"]["ap"] == scores["detector"]["ap"]
    assert rows["clod"]["map"] == pytest.approx(scores["map"], abs=0.01)
    assert f"| clod | 39.5 | {100 * rows['clod']['map']:.1f} |" in stdout


def test_figure_has_a_panel_for_each_class(rows, output_directory):
    figure = etree.parse(output_directory / "clod" / "precision-recall.svg")
    texts = [element.text for element in figure.iterfind(".//{*}text")]
    assert [text for text in texts if text in CLASSES] == CLASSES


def test_gain_comes_from_the_classifier(rows):
    assert min(rows[name]["map"] for name in ("cls_rg", "whole_box")) > rows["detector"]["map"]
    assert rows["context"]["map"] < rows["clod"]["map"]
    assert rows["whole_box"]["ap"] != rows["clod"]["ap"]
    assert rows["sift_lbp"]["map"] > 0.5
