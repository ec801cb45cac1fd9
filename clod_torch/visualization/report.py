"""The self-contained HTML report of `clod test`."""

import base64
import io
import math
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from clod_torch.evaluation.average_precision import Ranking
from clod_torch.evaluation.error_analysis import DetectionError, find_worst_errors
from clod_torch.evaluation.tables import (
    format_protocol,
    make_operating_point_table,
    make_score_table,
)
from clod_torch.io.files import write_text
from clod_torch.io.images import read_image
from clod_torch.model import CLOD
from clod_torch.ops.matching import FALSE_POSITIVE, TRUE_POSITIVE
from clod_torch.ops.segments import argmax_by_group
from clod_torch.structures import Detections, Sample, select_rows
from clod_torch.visualization.curves import render_pr_curves
from clod_torch.visualization.detections import draw_error, draw_supporting_region

#: The most examples in a gallery, for each of true and false positives.
_MAX_EXAMPLE_COUNT = 4
_PROMOTED, _DEMOTED = 1, -1
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums;
        display: block; overflow: auto }
th, td { padding: .15rem .8rem; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left }
tr:first-child { border-bottom: 1px solid }
tr:last-child { border-top: 1px solid; font-weight: 600 }
.gallery { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(14rem, 1fr)) }
figure { margin: 0 } figcaption { font-size: 13px; overflow-wrap: anywhere }
img { width: 100%; aspect-ratio: 4/3; object-fit: contain; background: #eee }
svg { max-width: 100%; height: auto; margin-top: 1rem }
"""


class Comparison(NamedTuple):
    """The same candidates, ranked before and after rescoring.

    Attributes:
        model: The tested model.
        samples: The test images.
        candidates: Each image's candidates, on the CPU.
        detections: The same rows after rescoring.
        labels: The scored classes, as indices into `model.classes`.
        before: The detector's ranking for each of `labels`.
        after: CLOD's ranking for each of `labels`. Its rows correspond to those of `before`.
    """

    model: CLOD
    samples: Sequence[Sample]
    candidates: Sequence[Detections]
    detections: Sequence[Detections]
    labels: Sequence[int]
    before: Sequence[Ranking]
    after: Sequence[Ranking]


class _RankChange(NamedTuple):
    """A `row` of the rankings at `ranking_index`, and the log of its change in rank."""

    log_ratio: float
    ranking_index: int
    row: int


def write_report(path: Path, comparison: Comparison, scores: dict[str, Any]) -> None:
    """Write the score tables, the curves, the worst errors, and the largest changes in rank.

    Args:
        path: The HTML file. It refers to no other file.
        comparison: The rankings, on the CPU.
        scores: What the `test` command returns for them.
    """
    curves = render_pr_curves(list(scores["ap"]), comparison.before, comparison.after)
    threshold = scores["operating_points"]["all"]["display"]["threshold"]
    targets = [sample.target for sample in comparison.samples]
    errors = find_worst_errors(
        comparison.detections, targets, comparison.labels, threshold, 2 * _MAX_EXAMPLE_COUNT
    )
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>CLOD test report</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style></head>
<body><h1>CLOD test report</h1>
<p>{format_protocol(scores["protocol"])}, in percent, on {scores["images"]} images.
The interval is on the gain, from a paired bootstrap over the images.
Recall is the fraction of ground-truth boxes that a candidate matches: the upper bound for any
rescoring.</p>
{_render_table(make_score_table(scores))}
<h2>Precision and recall</h2>
<p>CLOD's precision (P) and recall (R), in percent, at the probability from which detections are
drawn, and at the one that maximizes F1 on these images. The last row uses one threshold for all
classes.</p>
{_render_table(make_operating_point_table(scores["operating_points"]))}
{curves}
<h2>Missed objects</h2>
<p>Ground-truth boxes with no detection at a probability of {threshold:g} or more:
{errors.missed_object_count}. The largest of each class are shown in red, and the other objects of
the class in green.</p>
{_render_errors(comparison, errors.missed_objects)}
<h2>Worst false positives</h2>
<p>False positives at a probability of {threshold:g} or more: {errors.false_positive_count}.
The most confident of each class are shown in red, and the objects of the class in green.
A correct box here points to a missing annotation.</p>
{_render_errors(comparison, errors.false_positives)}
<h2>Raised most by rescoring</h2>
<p>The red box is the candidate. The bright area is its supporting region, which is the
classifier's input. Ranks are within the class, over all images. True positives come first, then
false positives.</p>
{_render_gallery(comparison, _PROMOTED)}
<h2>Lowered most by rescoring</h2>
{_render_gallery(comparison, _DEMOTED)}
</body></html>
"""
    write_text(path, page)


def _render_table(table: list[list[str]]) -> str:
    def render_row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    header, *rows = table
    body = "".join(render_row(cells, "td") for cells in rows)
    return f"<table>{render_row(header, 'th')}{body}</table>"


def _render_figure(image: Image.Image, class_name: str, description: str, image_id: str) -> str:
    return (
        f'<figure><img alt="{escape(class_name)}" src="{_encode_data_url(image)}">'
        f"<figcaption><b>{escape(class_name)}</b>, {description}<br>{escape(image_id)}"
        "</figcaption></figure>"
    )


def _join_figures(figures: Sequence[str]) -> str:
    return f'<div class="gallery">{"".join(figures) or "None."}</div>'


def _render_errors(comparison: Comparison, errors: Sequence[DetectionError]) -> str:
    figures = []
    for image_index, label, box, score in errors:
        sample = comparison.samples[image_index]
        object_boxes = sample.target["boxes"][sample.target["labels"] == label]
        image = draw_error(read_image(sample.path, sample.size), box, object_boxes)
        class_name = comparison.model.classes[label]
        description = f"probability {score:.2f}" if math.isfinite(score) else "no candidate"
        figures.append(_render_figure(image, class_name, description, sample.id))
    return _join_figures(figures)


def _render_gallery(comparison: Comparison, direction: int) -> str:
    figures = [
        _render_example(comparison, change)
        for outcome in (TRUE_POSITIVE, FALSE_POSITIVE)
        for change in _find_largest_changes(comparison, direction, outcome)
    ]
    return _join_figures(figures)


def _find_largest_changes(
    comparison: Comparison, direction: int, outcome: int
) -> list[_RankChange]:
    """Return the candidates with `outcome` whose rank changed by the largest ratio.

    Each class contributes at most one candidate for each image.
    """
    max_count_per_class = max(_MAX_EXAMPLE_COUNT // len(comparison.labels), 1)
    changes = []
    for index, (before, after) in enumerate(zip(comparison.before, comparison.after, strict=True)):
        # Without the offset, a swap of the first two ranks would be one of the largest changes.
        rank_offset = 3 + before.object_counts.sum() / 10
        ratios = (_compute_ranks(before) + rank_offset) / (_compute_ranks(after) + rank_offset)
        log_ratios = direction * ratios.log()
        log_ratios[after.outcomes != outcome] = 0
        rows = argmax_by_group(log_ratios, before.image_index)
        rows = rows[log_ratios[rows].argsort(descending=True)[:max_count_per_class]]
        changes += [
            _RankChange(float(log_ratios[row]), index, row)
            for row in rows.tolist()
            if log_ratios[row] > 0
        ]
    return sorted(changes, reverse=True)[:_MAX_EXAMPLE_COUNT]


def _compute_ranks(ranking: Ranking) -> Tensor:
    """Return each row's 1-based rank by descending score. Ties keep their input order."""
    return ranking.scores.argsort(descending=True, stable=True).argsort() + 1


def _render_example(comparison: Comparison, change: _RankChange) -> str:
    _, ranking_index, row = change
    before, after = comparison.before[ranking_index], comparison.after[ranking_index]
    outcome = "true positive" if after.outcomes[row] == TRUE_POSITIVE else "false positive"
    return _render_figure(
        _draw_example(comparison, ranking_index, row),
        comparison.model.classes[comparison.labels[ranking_index]],
        f"{outcome}: rank {_compute_ranks(before)[row]} to {_compute_ranks(after)[row]}",
        comparison.samples[int(before.image_index[row])].id,
    )


def _draw_example(comparison: Comparison, ranking_index: int, row: int) -> Image.Image:
    image_indices = comparison.before[ranking_index].image_index
    image_index = int(image_indices[row])
    sample, candidates = comparison.samples[image_index], comparison.candidates[image_index]
    class_mask = candidates["labels"] == comparison.labels[ranking_index]
    # A ranking keeps the order of each image's candidates of its class.
    candidate_index = int((image_indices[:row] == image_index).sum())
    return draw_supporting_region(
        read_image(sample.path, sample.size),
        select_rows(candidates, class_mask),
        candidate_index,
        comparison.model.classifier.settings.margin,
    )


def _encode_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
