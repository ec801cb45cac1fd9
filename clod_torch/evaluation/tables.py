"""Formats the result of `summarize_rankings` or `compare_rankings` as a table, or as JSON."""

import json
import math
import sys
from pathlib import Path
from typing import Any

from clod_torch.io.files import write_text

_COMPARISON_COLUMNS = ["detector", "CLOD", "gain", "95% interval", "recall"]


def write_scores(path: Path | None, scores: dict[str, Any]) -> dict[str, Any]:
    """Write `scores` as JSON, with null for NaN, unless `path` is None. Return `scores`."""
    if path:
        without_nan = json.loads(json.dumps(scores), parse_constant=lambda _: None)
        write_text(path, json.dumps(without_nan, indent=2, ensure_ascii=False) + "\n")
    return scores


def _format_percent(fraction: float, sign: str = "") -> str:
    return "-" if math.isnan(fraction) else f"{100 * fraction:{sign}.2f}"


def _list_values(summary: dict[str, Any]) -> list[Any]:
    """Return each class's value, then the mean's."""
    return [*summary["ap"].values(), summary["map"]]


def _format_comparison(
    detector_ap: float, ap: float, interval: list[float], recall: float
) -> list[str]:
    lower, upper = (_format_percent(bound, "+") for bound in interval)
    return [
        _format_percent(detector_ap),
        _format_percent(ap),
        _format_percent(ap - detector_ap, "+"),
        "-" if math.isnan(interval[0]) else f"{lower} to {upper}",
        _format_percent(recall),
    ]


def make_score_table(scores: dict[str, Any]) -> list[list[str]]:
    """Return the cells of a header, a row for each class and a row for the mean, in percent."""
    if "detector" in scores:
        header = _COMPARISON_COLUMNS
        summaries = scores["detector"], scores, scores["gain_interval"], scores["recall"]
        columns = [_list_values(summary) for summary in summaries]
        rows = [_format_comparison(*values) for values in zip(*columns, strict=True)]
    else:
        header = ["AP"]
        rows = [[_format_percent(ap)] for ap in _list_values(scores)]
    names = ["class", *scores["ap"], "mean"]
    return [[name, *cells] for name, cells in zip(names, [header, *rows], strict=True)]


def format_protocol(protocol: dict[str, Any]) -> str:
    """Return a description of a result's `protocol`, such as "11-point AP at IoU 0.5"."""
    description = f"{protocol['interpolation']} AP"
    iou_threshold = protocol.get("iou_threshold")
    return description if iou_threshold is None else f"{description} at IoU {iou_threshold:g}"


def _align_columns(rows: list[list[str]]) -> list[str]:
    """Return a line for each row, with the first column aligned left and the others right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *cells in rows:
        padded_cells = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([name.ljust(name_width), *padded_cells]))
    return lines


def _format_operating_points(points: dict[str, Any]) -> list[str]:
    display, best = points["display"], points["best_f1"]
    # Rounded down, so that the printed value keeps the detection that defines the threshold.
    threshold = best["threshold"] * 1000 // 1 / 1000
    return [
        *(_format_percent(display[name]) for name in ("precision", "recall")),
        "-" if math.isnan(threshold) else f"{threshold:.3f}",
        *(_format_percent(best[name]) for name in ("precision", "recall", "f1")),
    ]


def make_operating_point_table(operating_points: dict[str, Any]) -> list[list[str]]:
    """Return the cells of a header, a row for each class and a row for all classes together."""
    threshold = operating_points["all"]["display"]["threshold"]
    header = ["class", f"P at {threshold:g}", f"R at {threshold:g}", "best-F1 threshold"]
    rows = [*operating_points["classes"].items(), ("all", operating_points["all"])]
    return [
        [*header, "P", "R", "F1"],
        *([name, *_format_operating_points(points)] for name, points in rows),
    ]


def _format_table(title: str, rows: list[list[str]]) -> list[str]:
    header, *class_lines, last_line = _align_columns(rows)
    rule = "-" * len(header)
    return [f"{title}, in percent", header, rule, *class_lines, rule, last_line]


def format_scores(scores: dict[str, Any]) -> str:
    """Return the AP table, and any COCO metrics and operating points, as plain text."""
    lines = _format_table(format_protocol(scores["protocol"]), make_score_table(scores))
    if coco_scores := scores.get("coco"):
        metrics = (f"{name.upper()} {_format_percent(ap)}" for name, ap in coco_scores.items())
        lines.append(f"COCO {', '.join(metrics)}")
    if operating_points := scores.get("operating_points"):
        title = "CLOD's precision (P) and recall (R) by probability threshold"
        lines += ["", *_format_table(title, make_operating_point_table(operating_points))]
    return "\n".join(lines)


def print_scores(scores: dict[str, Any]) -> None:
    """Print `format_scores`, escaping any character that standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(format_scores(scores).encode(encoding, "backslashreplace").decode(encoding))
