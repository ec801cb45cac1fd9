import math

import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support

from clod_torch.evaluation.average_precision import Ranking
from clod_torch.evaluation.operating_points import compute_operating_points
from clod_torch.evaluation.tables import make_operating_point_table


def make_random_ranking(count, missed_count):
    """Scores have many ties, and a third of the outcomes are ignored."""
    scores, outcomes = torch.randint(12, (count,)) / 11, torch.randint(-1, 2, (count,))
    object_counts = ((outcomes == 1).sum() + missed_count)[None]
    return Ranking(scores, outcomes, torch.zeros_like(outcomes), object_counts)


def compute_reference(rankings, threshold):
    """Return scikit-learn's precision, recall and F1. An undetected object is a false negative."""
    is_object, is_kept = [], []
    for ranking in rankings:
        mask = ranking.outcomes != 0
        missed_count = int(ranking.object_counts.sum() - (ranking.outcomes == 1).sum())
        is_object += (ranking.outcomes[mask] == 1).tolist() + [True] * missed_count
        is_kept += (ranking.scores[mask] >= threshold).tolist() + [False] * missed_count
    return precision_recall_fscore_support(is_object, is_kept, average="binary", zero_division=0)[
        :3
    ]


@pytest.mark.parametrize("seed", range(4))
def test_operating_points_match_scikit_learn(seed):
    torch.manual_seed(seed)
    rankings = [make_random_ranking(60, 3), make_random_ranking(40, 0)]
    actual = compute_operating_points(rankings, ["a", "b"], 0.5)
    for points, selected in (actual["all"], rankings), (actual["classes"]["b"], rankings[1:]):
        assert points["display"]["threshold"] == 0.5
        for threshold, *metrics in (point.values() for point in points.values()):
            assert metrics == pytest.approx(compute_reference(selected, threshold))
        thresholds = (torch.arange(12) / 11).tolist()
        best_f1 = max(compute_reference(selected, threshold)[2] for threshold in thresholds)
        assert points["best_f1"]["f1"] == pytest.approx(best_f1)


def test_undefined_values_are_nan_and_printed_as_dashes():
    rankings = [make_random_ranking(0, 2), make_random_ranking(0, 0)]
    actual = compute_operating_points(rankings, ["undetected", "absent"], 0.5)
    assert math.isnan(actual["all"]["best_f1"]["threshold"])
    assert make_operating_point_table(actual)[1:3] == [
        ["undetected", "-", "0.00", "-", "-", "0.00", "0.00"],
        ["absent", *"------"],
    ]


def test_printed_threshold_keeps_the_last_detection():
    ranking = Ranking(torch.tensor([0.4569]), *torch.ones(3, 1).long())
    assert (
        make_operating_point_table(compute_operating_points([ranking], "a", 0.5))[1][3] == "0.456"
    )
