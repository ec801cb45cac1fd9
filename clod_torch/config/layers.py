"""How a choice of encoder overrides the classifier settings of earlier config files."""

from collections.abc import Mapping
from typing import Any

from clod_torch.config.classifier import (
    BACKBONE_MODULE_SETTINGS,
    ENCODER_DEFAULTS,
    get_named_encoder,
    get_unused_defaults,
    resolve_encoder,
)

_SELECTORS = frozenset({"encoder", "backbone", "words"})


class ClassifierLayers:
    """Merges the classifier settings of config files and flags, in command-line order.

    A layer that sets `encoder`, `backbone` or `words` selects the encoder, and resets what earlier
    files set for other encoders. A flag is never reset, so `ClassifierSettings` refuses one that
    conflicts with the final encoder.

    Args:
        allow_backbone_module: Never reset `BACKBONE_MODULE_SETTINGS`, because `fit` may be
            passed a module that uses them.
    """

    def __init__(self, *, allow_backbone_module: bool) -> None:
        self._preserved_names = BACKBONE_MODULE_SETTINGS if allow_backbone_module else frozenset()
        self._values: dict[str, Any] = {}
        self._names_from_files: set[str] = set()

    def add_flags(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Merge consecutive flags. Return the settings to reset after them, with their defaults."""
        self._names_from_files -= values.keys()
        return self._merge(values, resettable=set(self._names_from_files))

    def add_file(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Merge a config file. Return the settings to reset after it, with their defaults."""
        resettable = self._names_from_files - values.keys()
        self._names_from_files |= values.keys()
        if _lists_every_encoder(values):
            resettable |= values.keys()
        elif named_encoder := get_named_encoder(values):
            # The file's own choice can lose: to an earlier `backbone`, or to an `encoder` flag.
            resettable |= values.keys() & ENCODER_DEFAULTS[named_encoder].keys()
        return self._merge(values, resettable)

    def _merge(self, values: Mapping[str, Any], resettable: set[str]) -> dict[str, Any]:
        self._values |= values
        if _SELECTORS.isdisjoint(values):
            return {}
        resets: dict[str, Any] = {}
        if "encoder" in resettable and (get_named_encoder(values) or _lists_every_encoder(values)):
            resets["encoder"] = None  # `backbone` or `words` now implies it
        for name, default in get_unused_defaults(resolve_encoder(self._values | resets)).items():
            if name in resettable and name not in self._preserved_names:
                resets[name] = default
        self._values |= resets
        return resets


def _lists_every_encoder(values: Mapping[str, Any]) -> bool:
    """Return whether `values` is like a `config.yaml` that predates the setting `encoder`.

    Such a file lists every setting, and may hold any values for the encoders that it does not use.
    """
    return values.keys() & _SELECTORS == {"backbone", "words"}
