"""Every rule for opening a model of an earlier `format_version`.

The values here are what earlier releases used. They must not follow later changes of defaults.
"""

from typing import Any

import torch
from torch import Tensor

#: Settings that some earlier formats lack, with the values that reproduce their behavior.
_IMPLICIT_SETTINGS: dict[str, dict[str, Any]] = {
    "classifier": {"backbone": None, "pooling": "max", "lbp_weight": 1.0, "whole_share": 0.0},
    "rescorer": {"overrating": 0.12, "overrating_spread": 0.0, "refine": False, "mirror": False},
}


def migrate_model(description: dict[str, Any], state: dict[str, Tensor]) -> None:
    """Update a model, in place, to the current format.

    Args:
        description: The contents of `model.json`. A malformed section is left for the loader to
            report.
        state: The contents of `model.safetensors`.
    """
    version = description["format_version"]
    if version < 2:
        _disable_voting(description)
    if version < 5:
        description["training_images"] = description["detector_training_images"] = None
        _enable_refinement_for_all_classes(state)
    if version < 6:
        _add_implicit_settings(description)
        _add_encoder(description)


def _disable_voting(description: dict[str, Any]) -> None:
    if isinstance(detector_settings := description.get("detector"), dict):
        detector_settings["voting"] = False  # the rescorer was fitted without box voting


def _enable_refinement_for_all_classes(state: dict[str, Tensor]) -> None:
    if (rescored := state.get("rescorer.rescored")) is not None:
        state["rescorer.refinable"] = torch.ones_like(rescored)


def _add_implicit_settings(description: dict[str, Any]) -> None:
    description.setdefault("own_backbone", False)
    for section, implicit_settings in _IMPLICIT_SETTINGS.items():
        if isinstance(settings := description.get(section), dict):
            description[section] = implicit_settings | settings


def _add_encoder(description: dict[str, Any]) -> None:
    if not isinstance(settings := description.get("classifier"), dict):
        return
    if description["own_backbone"] or settings["backbone"]:
        settings["encoder"] = "backbone"
    else:
        settings["encoder"] = "bag_of_words" if settings.get("words") else "fisher"
