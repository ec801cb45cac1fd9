"""Precision-recall curves, as SVG."""

import io
import math
import warnings
from collections.abc import Sequence

lazy from matplotlib import style
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import LineCollection
lazy from matplotlib.figure import Figure

from clod_torch.evaluation.average_precision import Ranking

_DETECTOR_COLOR, _CLOD_COLOR = "#2166ac", "#c8401e"
_MAX_COLUMN_COUNT = 5
#: The layout, in inches. It is fixed, because a layout engine would draw every panel twice.
_PANEL_SIZE, _COLUMN_GAP, _ROW_GAP = 1.8, 0.2, 0.36
_LEFT_MARGIN, _RIGHT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN = 0.55, 0.15, 0.6, 0.45
_TITLE_FONT_SIZE = 10
#: A longer title gets a smaller font, and is truncated at `_MAX_TITLE_LENGTH` characters.
_FULL_SIZE_TITLE_LENGTH, _MAX_TITLE_LENGTH = 20, 34
_RC_PARAMS = {
    "svg.fonttype": "none",  # text elements, which a browser can render in any script
    "svg.hashsalt": "clod",  # element ids are random by default
    "text.parse_math": False,  # a class name may contain dollar signs
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.edgecolor": "#999",
}


def render_pr_curves(
    class_names: Sequence[str], before: Sequence[Ranking], after: Sequence[Ranking]
) -> str:
    """Plot precision against recall, in one panel for each class that has ground-truth boxes.

    Args:
        class_names: The panels' titles.
        before: The detector's ranking for each class, drawn dashed.
        after: CLOD's ranking for each class, drawn solid.

    Returns:
        An SVG document with no XML prolog, so that HTML can also embed it. The curves of
        `class_names[i]` are the groups with the ids `detector-curve-i` and `clod-curve-i`.
        Equal arguments give equal text, whatever the user's matplotlib settings.
    """
    labels = [label for label, ranking in enumerate(before) if ranking.object_counts.any()]
    with style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        # matplotlib's font only measures the text; the viewer's fonts render it.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure, panels = _create_panels(len(labels))
        for label, axes in zip(labels, panels, strict=True):
            _set_title(axes, class_names[label])
            _plot_curve(axes, before[label], _DETECTOR_COLOR, "--", f"detector-curve-{label}")
            _plot_curve(axes, after[label], _CLOD_COLOR, "-", f"clod-curve-{label}")
        if panels:
            figure.legend(
                panels[0].lines, ["detector", "CLOD"], loc="upper center", ncols=2, frameon=False
            )
        return _serialize_svg(figure)


def _create_panels(panel_count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure with a grid of unit squares. Only the outer ones have axis labels."""
    column_count = min(max(panel_count, 1), _MAX_COLUMN_COUNT)
    row_count = max(math.ceil(panel_count / column_count), 1)
    column_step, row_step = _PANEL_SIZE + _COLUMN_GAP, _PANEL_SIZE + _ROW_GAP
    width = _LEFT_MARGIN + column_count * column_step - _COLUMN_GAP + _RIGHT_MARGIN
    height = _TOP_MARGIN + row_count * row_step - _ROW_GAP + _BOTTOM_MARGIN
    figure = Figure((width, height))
    panels = []
    for index in range(panel_count):
        row, column = divmod(index, column_count)
        left = _LEFT_MARGIN + column * column_step
        bottom = height - _TOP_MARGIN - row * row_step - _PANEL_SIZE
        bounds = left / width, bottom / height, _PANEL_SIZE / width, _PANEL_SIZE / height
        axes = figure.add_axes(bounds, xlim=(0, 1), ylim=(0, 1))
        _format_axes(axes, is_left=column == 0, is_bottom=index + column_count >= panel_count)
        panels.append(axes)
    return figure, panels


def _format_axes(axes: Axes, *, is_left: bool, is_bottom: bool) -> None:
    for axis, name, is_outer in (
        (axes.xaxis, "recall", is_bottom),
        (axes.yaxis, "precision", is_left),
    ):
        axis.set_visible(is_outer)  # ticks are most of matplotlib's cost
        if is_outer:
            axis.set_ticks([0, 0.5, 1], ["0", "0.5", "1"])
            axis.set_label_text(name)
    grid_lines = [[(0.5, 0.0), (0.5, 1.0)], [(0.0, 0.5), (1.0, 0.5)]]
    axes.add_collection(
        LineCollection(grid_lines, colors="#ddd", linewidths=0.8, zorder=0), autolim=False
    )


def _set_title(axes: Axes, title: str) -> None:
    if len(title) > _MAX_TITLE_LENGTH:
        title = f"{title[: _MAX_TITLE_LENGTH - 1]}…"
    font_size = (
        _TITLE_FONT_SIZE * _FULL_SIZE_TITLE_LENGTH / max(len(title), _FULL_SIZE_TITLE_LENGTH)
    )
    # An explicit `y` skips the automatic placement, which measures both axes.
    axes.set_title(title, loc="left", y=1, fontsize=font_size, fontweight="bold")


def _plot_curve(axes: Axes, ranking: Ranking, color: str, line_style: str, group_id: str) -> None:
    recall, precision = (values.tolist() for values in ranking.compute_pr_curve())
    if recall:  # Start at recall 0, so that a single true positive is also a visible line.
        recall, precision = [0, *recall], [precision[0], *precision]
    axes.plot(recall, precision, line_style, color=color, gid=group_id, clip_on=False, zorder=3)


def _serialize_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    document = buffer.getvalue()
    return document[document.index("<svg") :]
