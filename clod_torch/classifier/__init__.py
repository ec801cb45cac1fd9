"""The region classifiers."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from clod_torch.classifier.backbone import BackboneClassifier
from clod_torch.classifier.bag_of_words import BagOfWordsClassifier
from clod_torch.classifier.base import RegionClassifier
from clod_torch.classifier.fisher import FisherClassifier
from clod_torch.config import (
    BackboneSettings,
    BagOfWordsSettings,
    ClassifierSettings,
    CodebookSettings,
    CommonSettings,
    FisherSettings,
    get_field_values,
)
from clod_torch.config.classifier import get_unused_defaults
from clod_torch.errors import ClodError

__all__ = [
    "BackboneClassifier",
    "BagOfWordsClassifier",
    "FisherClassifier",
    "RegionClassifier",
    "create_classifier",
    "restore_classifier",
]

log = logging.getLogger(__name__)


def create_classifier(
    classes: Sequence[str],
    settings: Mapping[str, Any],
    module: nn.Module | None = None,
    *,
    pretrained: bool = True,
) -> RegionClassifier:
    """Return an unfitted classifier with the encoder that `settings` select.

    Args:
        classes: The class names.
        settings: Fields of `ClassifierSettings`.
        module: A backbone that replaces the selected encoder. The pooling grids stay that
            encoder's.
        pretrained: Whether to download the weights of a timm backbone.
    """
    config = ClassifierSettings(**settings)
    arguments = get_field_values(config, CommonSettings)
    arguments["pyramid"] = config.grids
    if module is not None or config.resolved_encoder == "backbone":
        arguments |= get_field_values(config, BackboneSettings)
        if module is not None:
            arguments["backbone"] = module
        if arguments["backbone"] is None:
            raise ClodError(
                "classifier.encoder is backbone: set classifier.backbone to a timm model's name, "
                "or pass a module as backbone="
            )
        return BackboneClassifier(classes, pretrained=pretrained, **arguments)
    try:
        config.check_unused_settings(allow_backbone_module=False)
    except ClodError as error:  # a config for a module may also be used without one
        log.warning(str(error))
    arguments |= get_field_values(config, CodebookSettings)
    if config.resolved_encoder == "fisher":
        return FisherClassifier(classes, **get_field_values(config, FisherSettings), **arguments)
    return BagOfWordsClassifier(
        classes, **get_field_values(config, BagOfWordsSettings), **arguments
    )


def restore_classifier(
    classes: Sequence[str], saved_settings: Mapping[str, Any], module: nn.Module | None = None
) -> RegionClassifier:
    """Return an unfitted classifier that can load a saved model's weights.

    Args:
        classes: The class names.
        saved_settings: The `classifier` section of `model.json`. The settings of encoders other
            than its `encoder` are ignored, whatever their values.
        module: The backbone module that the model was fitted on, if any.
    """
    settings = {**saved_settings, **get_unused_defaults(saved_settings["encoder"])}
    return create_classifier(classes, settings, module, pretrained=False)
