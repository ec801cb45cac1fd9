import inspect
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from clod_torch import ClodError, Rescorer
from clod_torch.config import RescorerSettings
from clod_torch.rescoring import ScoredCandidates
from clod_torch.rescoring.rescorer import BUDGET_FLOOR
from clod_torch.structures import DetectionTable, ImageSize


def make_candidates(boxes, scores, labels, region_scores, size, image_count=1):
    """Return `image_count` copies of one image's candidates, all within the budget."""
    record = {"boxes": torch.tensor(boxes).float(), "scores": torch.tensor(scores)}
    record["labels"] = torch.tensor(labels)
    table = DetectionTable.from_list([record] * image_count, torch.device("cpu"))
    bounds = torch.tensor([size.bounds] * image_count)
    region_scores = torch.tensor(region_scores * image_count)
    return ScoredCandidates.from_candidates(table, torch.arange(len(table)), region_scores, bounds)


def test_constructor_takes_every_setting():
    defaults = RescorerSettings()
    assert Rescorer(["a"]).settings == defaults
    assert {*inspect.signature(Rescorer).parameters} == {"classes", "score_kind", *vars(defaults)}
    for name, default in vars(defaults).items():
        value = not default if isinstance(default, bool) else (default or 1.0) * 2
        assert Rescorer(["a"], **{name: value}).settings == replace(defaults, **{name: value})


def test_features_are_those_of_the_paper():
    rescorer = Rescorer(["a", "b", "c"], context_weight=1)
    rescorer.floors = torch.tensor([-1.0, -2])
    rescorer.ranges = torch.tensor([0, 1, -9, 9.0])[:, None].expand(3, 4, 2)
    candidates = make_candidates(
        boxes=[[0, 0, 9, 9], [10, 0, 19, 9], [20, 0, 29, 9]],
        scores=[0.5, 0.2, -0.3],
        labels=[0, 0, 2],
        region_scores=[0.1, 0.7, 0.4],
        size=ImageSize(10, 100),
    )
    actual = rescorer.compute_features(candidates, rescorer.compute_context(candidates, 1))
    context = 1 / (1 + torch.exp(-2 * torch.tensor([0.5, -1, -0.3, 0.7, -2, 0.4])))
    assert_close(actual[1], torch.cat([torch.tensor([0.2, 0.7, 0.1, 0, 0.19, 0.9]), context]))


def test_scores_to_margins_inverts_the_sigmoid():
    rescorer = Rescorer(["a"], score_kind="probability")
    margins = rescorer.scores_to_margins(torch.tensor([0, 0.2, 1]))
    assert margins.isfinite().all()
    assert float((2 * margins[1]).sigmoid()) == pytest.approx(0.2, abs=1e-5)
    with pytest.raises(ClodError, match="fitted on probabilities"):
        rescorer.scores_to_margins(torch.tensor([1.5]))


def test_duplicates_decay_only_within_a_class_and_image(model):
    scores = [0.5, -0.5, -0.5, -0.5]
    candidates = make_candidates(
        boxes=[[0, 0, 60, 60], [5, 5, 60, 60], [5, 5, 60, 60], [70, 0, 120, 60]],
        scores=scores,
        labels=[0, 0, 1, 0],
        region_scores=scores,
        size=ImageSize(130, 120),
        image_count=2,
    )
    baseline = model.rescorer(candidates, 2) - 1.001 * BUDGET_FLOOR
    model.rescorer.settings.refine = True
    actual = model.rescorer(candidates, 2) - 1.001 * BUDGET_FLOOR
    assert_close(actual, baseline * torch.tensor([1, 0.3, 1, 1] * 2), atol=1e-7, rtol=1e-3)
