"""The construction of a classifier from its settings."""

from dataclasses import asdict

import pytest
from helpers import CLASSES
from torch import nn

from clod_torch import BackboneClassifier, BagOfWordsClassifier, ClodError, FisherClassifier
from clod_torch.classifier import create_classifier
from clod_torch.config import ClassifierSettings


@pytest.mark.parametrize(
    "settings, expected_class, expected_dimensions",
    [
        ({"max_side": 300}, FisherClassifier, 122_880),
        ({"words": 10_240}, BagOfWordsClassifier, 184_320),
        ({"encoder": "bag_of_words", "shortlist": 0}, BagOfWordsClassifier, 184_320),
    ],
)
def test_settings_select_the_classifier(settings, expected_class, expected_dimensions):
    classifier = create_classifier(CLASSES, settings)
    assert isinstance(classifier, expected_class)
    assert classifier.dimensions == expected_dimensions


@pytest.mark.parametrize(
    "encoder_settings",
    [
        {"fisher_words": 3, "fisher_sizes": [8], "fisher_stride": 2, "colour_sizes": [12]}
        | {"max_side": 90, "codebook_samples": 70, "kmeans_iterations": 2},
        {"words": 9, "sift_sizes": [8], "sift_stride": 2, "lbp_sizes": [6], "neighbours": 2}
        | {"shortlist": 4, "pooling": "log", "lbp_weight": 0.5}
        | {"max_side": 90, "codebook_samples": 70, "kmeans_iterations": 2},
        {"backbone": "test_resnet", "backbone_stages": 1, "backbone_side": 96},
    ],
    ids=["fisher", "bag_of_words", "backbone"],
)
def test_every_setting_reaches_the_classifier(encoder_settings):
    values = encoder_settings | {"pyramid": [(2, 1)], "margin": 0.1, "whole_share": 0.2, "C": 3.0}
    values |= {"examples": "boxes", "max_examples": 50, "folds": 2}
    settings = ClassifierSettings(**values)
    classifier = create_classifier(CLASSES, values, pretrained=False)
    assert asdict(classifier.settings) == asdict(settings) | {"encoder": settings.resolved_encoder}


@pytest.mark.parametrize(
    "settings, expected_grids",
    [
        ({"encoder": "fisher", "fisher_words": 8}, [(1, 1), (3, 3)]),
        ({"words": 64, "pooling": "log"}, [(1, 1), (1, 2), (2, 3)]),
        ({"backbone": "test_resnet"}, [(1, 1), (3, 3)]),
        ({"encoder": "backbone"}, [(1, 1), (3, 3)]),
    ],
)
def test_module_replaces_the_encoder_and_keeps_its_grids(settings, expected_grids):
    classifier = create_classifier(CLASSES, settings | {"backbone_side": 96}, nn.AvgPool2d(32))
    assert isinstance(classifier, BackboneClassifier)
    assert isinstance(classifier.network, nn.AvgPool2d)
    assert classifier.settings.backbone_side == 96
    assert classifier.settings.pyramid == expected_grids


def test_backbone_encoder_needs_a_name_or_a_module():
    with pytest.raises(ClodError, match=r"set classifier\.backbone"):
        create_classifier(CLASSES, {"encoder": "backbone"})


def test_backbone_side_without_a_module_logs_a_warning(caplog):
    assert isinstance(create_classifier(CLASSES, {"backbone_side": 96}), FisherClassifier)
    assert "backbone_side is 96" in caplog.text


def test_constructor_refuses_a_setting_of_another_encoder():
    with pytest.raises(TypeError, match="words"):
        FisherClassifier(CLASSES, words=64)
