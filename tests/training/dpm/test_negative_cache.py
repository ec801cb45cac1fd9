"""Which negatives enter and leave the cache."""

from dataclasses import replace

import pytest
import torch

from clod_torch.training.dpm.examples import MinedNegatives, NegativeExamples
from clod_torch.training.dpm.linear_model import LatentLinearModel
from clod_torch.training.dpm.negative_cache import MiningRound, NegativeCache


@pytest.fixture
def identity_model():
    """A model whose score is the last element of the feature vector."""
    model = LatentLinearModel.from_root_sizes(1, torch.tensor([[1, 1]]))
    return replace(model, weights=torch.tensor([[0, 0, 1.0]]))


def make_round(capacity, *image_scores):
    """Return a round with one position for each score, whose priority is the score plus 10."""
    mining_round = MiningRound(len(image_scores), capacity, torch.device("cpu"))
    for image_index, scores in enumerate(image_scores):
        vectors = torch.tensor([[0, 0, score] for score in scores]).half()
        keys = torch.arange(len(scores))
        examples = NegativeExamples(vectors, torch.zeros_like(keys), keys)
        mined = MinedNegatives(examples, torch.tensor(scores) + 10.0, torch.tensor(0.0))
        mining_round.add_negatives(image_index, mined)
    return mining_round


def get_scores(cache):
    return cache.examples.vectors[:, -1].tolist()


def test_add_round_keeps_highest_priorities_across_images(identity_model):
    cache = NegativeCache(4)
    cache.add_round(make_round(4, [6, 2, 1], [5, 4, 3]), identity_model)
    assert get_scores(cache) == [6, 5, 4, 3]


def test_add_round_adds_only_improvements_at_cached_positions(identity_model):
    cache = NegativeCache(8)
    cache.add_round(make_round(8, [3, 2, 1]), identity_model)
    cache.add_round(make_round(5, [4, 2, 0], [-1]), identity_model)
    assert get_scores(cache) == [3, 2, 1, 4, -1]


@pytest.mark.parametrize(
    "support_count, near_margin_count, expected_count", [(1, 2, 3), (1, 6, 4), (6, 1, 6), (8, 0, 7)]
)
def test_evict_easy_examples_keeps_highest_scores(
    identity_model, support_count, near_margin_count, expected_count
):
    scores = ([0] * support_count + [-1.0625] * near_margin_count + [-2] * 8)[:8]
    cache = NegativeCache(8)
    cache.add_round(make_round(8, *([score] for score in reversed(scores))), identity_model)
    assert cache.evict_easy_examples(identity_model) == support_count
    assert get_scores(cache) == scores[:expected_count]
