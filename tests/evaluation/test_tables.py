import math

from clod_torch.evaluation.tables import format_scores


def make_summary(cat, dog):
    return {"map": cat, "ap": {"cat": cat, "dog": dog}}


def test_format_scores_for_classification():
    scores = make_summary(0.5, math.nan) | {"protocol": {"interpolation": "all-point"}}
    assert format_scores(scores).splitlines() == [
        "all-point AP, in percent",
        "class     AP",
        "------------",
        "cat    50.00",
        "dog        -",
        "------------",
        "mean   50.00",
    ]


def test_format_scores_for_a_comparison():
    scores = make_summary(0.5, math.nan) | {
        "protocol": {"interpolation": "11-point", "iou_threshold": 0.5},
        "detector": make_summary(0.4, math.nan),
        "gain_interval": make_summary([-0.01, 0.2], [math.nan, math.nan]),
        "recall": make_summary(0.75, math.nan),
    }
    title, header, _, cat_line, dog_line, _, mean_line = format_scores(scores).splitlines()
    assert title == "11-point AP at IoU 0.5, in percent"
    assert header == "class  detector   CLOD    gain     95% interval  recall"
    assert cat_line == "cat       40.00  50.00  +10.00  -1.00 to +20.00   75.00"
    assert dog_line.split() == ["dog", "-", "-", "-", "-", "-"]
    assert mean_line == cat_line.replace("cat ", "mean")
