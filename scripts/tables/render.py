"""Prints the results as Markdown tables."""

from collections.abc import Iterable, Sequence

from published import CLASSES, PUBLISHED_CLASS_AP, PUBLISHED_MAP


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print("".join(f"| {' | '.join(cells)} |\n" for cells in lines))


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f}"


def _format_note(result: dict) -> str:
    if "weight" in result:
        return f"weight {result['weight']:g}"
    if "gain_interval" in result:
        lower, upper = map(_format_percent, result["gain_interval"]["map"])
        return f"gains {lower} to {upper}"
    return ""


def _print_means(results: dict[str, dict]) -> None:
    rows = [
        [
            name,
            str(PUBLISHED_MAP.get(name, "")),
            _format_percent(result["map"]),
            _format_percent(result["untouched"]),
            _format_note(result),
        ]
        for name, result in results.items()
    ]
    _print_table(["row", "published", "ours", "held-out images", "notes"], rows)


def _print_class_aps(results: dict[str, dict]) -> None:
    columns = {"class": CLASSES}
    for name, result in results.items():
        columns[name] = [_format_percent(result["ap"].get(class_name)) for class_name in CLASSES]
        if name in PUBLISHED_CLASS_AP:
            columns[f"{name}, published"] = PUBLISHED_CLASS_AP[name].split()
    _print_table(list(columns), zip(*columns.values(), strict=True))


def _print_stage_costs(results: dict[str, dict]) -> None:
    rows = [
        [name, stage, f"{cost['minutes']:.1f}", f"{cost['gb']:.1f}"]
        for name, result in results.items()
        for stage, cost in result["stages"].items()
    ]
    _print_table(["row", "stage", "minutes", "peak GB"], rows)


def print_tables(results: dict[str, dict]) -> None:
    """Print the mAP, the AP by class and the stages' costs of `results`, which are by row name."""
    _print_means(results)
    _print_class_aps(results)
    _print_stage_costs(results)
