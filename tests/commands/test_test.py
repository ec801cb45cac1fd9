import json

import pytest
from helpers import run_cli


def test_table_shows_the_map_before_and_after_rescoring(
    dataset_root, config_path, run_directory, scores, tmp_path, capsys
):
    report_path = tmp_path / "report.html"
    assert (
        run_cli(
            "test",
            model=run_directory,
            data__root=dataset_root,
            report=report_path,
            config=config_path,
        )
        == 0
    )
    detector_map, clod_map = scores["detector"]["map"], scores["map"]
    ap_table, operating_point_table = capsys.readouterr().out.split("\n\n")
    last_row = ap_table.splitlines()[-1].split()
    assert last_row[:3] == ["mean", f"{100 * detector_map:.2f}", f"{100 * clod_map:.2f}"]
    lower_bound, upper_bound = scores["gain_interval"]["map"]
    assert lower_bound < clod_map - detector_map < upper_bound
    display = scores["operating_points"]["all"]["display"]
    expected = ["all", f"{100 * display['precision']:.2f}", f"{100 * display['recall']:.2f}"]
    assert operating_point_table.splitlines()[-1].split()[:3] == expected


def test_coco_scores_match_evaluate_on_the_written_results(
    dataset_root, config_path, run_directory, tmp_path
):
    results_path, test_path, evaluate_path = (tmp_path / f"{name}.json" for name in "rte")
    options = {"data__root": dataset_root, "coco": True}
    outputs = {"out": results_path, "json": test_path, "report": tmp_path / "report.html"}
    assert run_cli("test", model=run_directory, config=config_path, **outputs, **options) == 0
    assert run_cli("evaluate", detections=results_path, json=evaluate_path, **options) == 0
    actual, expected = (json.loads(path.read_text())["coco"] for path in (test_path, evaluate_path))
    assert 0 < actual["ap"] < actual["ap50"]
    assert actual == pytest.approx(expected, abs=1e-3)
