import pytest
import torch

from clod_torch.config import RescorerSettings
from clod_torch.ops.matching import FALSE_POSITIVE, TRUE_POSITIVE
from clod_torch.rescoring.labeling import subtract_score_bias


def test_score_bias_has_the_configured_distribution_and_affects_only_true_positives():
    margins = torch.randn(8000)
    outcomes = torch.tensor([TRUE_POSITIVE, FALSE_POSITIVE]).repeat(4000)
    settings = RescorerSettings(overrating=0.3, overrating_spread=0.25)
    corrected = subtract_score_bias(margins, outcomes, settings, seed=0)
    positive_bias, negative_bias = (margins - corrected).view(-1, 2).T
    assert (positive_bias.mean(), positive_bias.std()) == pytest.approx((0.3, 0.25), abs=0.02)
    assert not negative_bias.any()
    assert corrected.equal(subtract_score_bias(margins, outcomes, settings, seed=0))
    assert not corrected.equal(subtract_score_bias(margins, outcomes, settings, seed=1))
