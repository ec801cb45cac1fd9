import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest
import torch

from clod_torch.evaluation.average_precision import Ranking
from clod_torch.ops.matching import FALSE_POSITIVE, TRUE_POSITIVE
from clod_torch.visualization.curves import render_pr_curves


def make_ranking(is_true_positive, object_count):
    """Return one image's ranking, with scores that descend in the order of the list."""
    outcomes = [TRUE_POSITIVE if flag else FALSE_POSITIVE for flag in is_true_positive]
    return Ranking(
        -torch.arange(len(outcomes)).float(),
        torch.tensor(outcomes, dtype=torch.long),
        torch.zeros(len(outcomes), dtype=torch.long),
        torch.tensor([object_count]),
    )


def parse_vertices(group):
    coordinates = re.findall(r"[\d.]+", group.find(".//{*}path").get("d"))
    return torch.tensor([float(value) for value in coordinates]).view(-1, 2)


def list_texts(document):
    return [element.text for element in ElementTree.fromstring(document).findall(".//{*}text")]


def test_curves_have_the_precision_and_recall_of_their_rankings():
    before, after = make_ranking([0, 1, 0, 0, 1], 4), make_ranking([1, 0, 1, 0, 0], 4)
    panel = ElementTree.fromstring(render_pr_curves(["fish"], [before], [after])).find(
        ".//*[@id='axes_1']"
    )
    bottom_left, _, top_right, _ = parse_vertices(panel)
    for group_id, expected in {
        "detector-curve-0": [[0, 1 / 2], [1 / 4, 1 / 2], [2 / 4, 2 / 5]],
        "clod-curve-0": [[0, 1], [1 / 4, 1], [2 / 4, 2 / 3]],
    }.items():
        vertices = parse_vertices(panel.find(f".//*[@id='{group_id}']"))
        actual = (vertices - bottom_left) / (top_right - bottom_left)
        torch.testing.assert_close(actual, torch.tensor(expected))


@pytest.mark.parametrize("object_counts", [[0], [1, 0, 2], [1] * 7])
def test_only_classes_with_objects_have_a_panel(object_counts):
    class_names = [f"class {label}" for label in range(len(object_counts))]
    rankings = [make_ranking([], count) for count in object_counts]
    texts = list_texts(render_pr_curves(class_names, rankings, rankings))
    expected = [name for name, count in zip(class_names, object_counts, strict=True) if count]
    assert [text for text in texts if text.startswith("class")] == expected


@pytest.mark.filterwarnings("error")
def test_class_names_are_literal_text():
    class_names = ["$x^2$", r"$\invalid{$", "<b>a & b</b>", "花瓶", "x" * 100]
    rankings = [make_ranking([1], 1)] * len(class_names)
    texts = list_texts(render_pr_curves(class_names, rankings, rankings))
    assert {*class_names[:-1], "x" * 33 + "…"} <= set(texts)


def test_output_is_independent_of_rc_params_and_preserves_them():
    arguments = ["fish"], [make_ranking([0, 1], 2)], [make_ranking([1, 0], 2)]
    expected = render_pr_curves(*arguments)
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        rc_params = matplotlib.rcParams.copy()
        assert render_pr_curves(*arguments) == expected
        assert matplotlib.rcParams.copy() == rc_params


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_importing_the_report_does_not_import_matplotlib():
    script = "import sys, clod_torch.visualization.report; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
