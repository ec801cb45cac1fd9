"""The choice of encoder, and the defaults that follow from it."""

from dataclasses import replace

import pytest

from clod_torch import ClodError
from clod_torch.config import ClassifierSettings

PAPER_GRIDS = [(1, 1), (1, 2), (2, 3)]
DEFAULT_GRIDS = [(1, 1), (3, 3)]


@pytest.mark.parametrize(
    "values, backbone_stride, expected",
    [
        ({}, None, ("fisher", None, DEFAULT_GRIDS, None)),
        ({"words": 64}, None, ("bag_of_words", 64, PAPER_GRIDS, None)),
        ({"encoder": "bag_of_words"}, None, ("bag_of_words", 10_240, PAPER_GRIDS, None)),
        ({"backbone": "name"}, 14, ("backbone", None, DEFAULT_GRIDS, 336)),
    ],
)
def test_resolve_defaults_leaves_the_fields_unchanged(values, backbone_stride, expected):
    settings = ClassifierSettings(**values)
    resolved = settings.resolve_defaults(backbone_stride)
    assert (resolved.encoder, resolved.words, resolved.pyramid, resolved.backbone_side) == expected
    for name in ("encoder", "words", "pyramid", "backbone_side"):
        assert getattr(settings, name) == values.get(name)


def test_defaults_follow_a_replaced_field():
    assert replace(ClassifierSettings(), words=64).grids == PAPER_GRIDS


@pytest.mark.parametrize(
    "values, message",
    [
        ({"shortlist": 0}, "shortlist is 0.*not fisher: set classifier.encoder to bag_of_words"),
        ({"encoder": "fisher", "words": 64}, "words is 64"),
        ({"words": 64, "fisher_words": 8}, "fisher_words is 8.*classifier.encoder to fisher"),
        ({"backbone": "name", "words": 64}, "words is 64.*not backbone"),
        ({"encoder": "fisher", "backbone": "name"}, "backbone is name.*encoder to backbone"),
    ],
)
def test_setting_of_another_encoder_is_refused(values, message):
    with pytest.raises(ClodError, match=message):
        ClassifierSettings(**values)


def test_default_value_for_another_encoder_is_accepted():
    settings = ClassifierSettings(pooling="max", sift_sizes=(8, 16, 25, 36))
    assert settings.resolved_encoder == "fisher"
