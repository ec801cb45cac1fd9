"""Validation of the fields of a settings dataclass.

Each message starts with "the setting NAME", which the command line extends to the dotted name.
"""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from clod_torch.errors import ClodError


def check_fields(
    settings: object, *names: str, is_valid: Callable[[Any], bool], requirement: str
) -> None:
    """Raise a `ClodError` unless each named field satisfies `is_valid`.

    Args:
        settings: A dataclass instance.
        names: Its fields. None always passes; a list or tuple is checked element by element.
        is_valid: The predicate.
        requirement: Completes the message "the setting NAME must be ...".
    """
    for name in names:
        value = getattr(settings, name)
        elements = value if isinstance(value, list | tuple) else [value]
        if not all(element is None or is_valid(element) for element in elements):
            raise ClodError(f"the setting {name} must be {requirement}, not {value}")


def check_positive(settings: object, *names: str) -> None:
    """Require finite values above 0."""
    check_fields(settings, *names, is_valid=lambda x: 0 < x < math.inf, requirement="positive")


def check_finite(settings: object, *names: str) -> None:
    """Require values other than NaN and infinity."""
    check_fields(settings, *names, is_valid=math.isfinite, requirement="a finite number")


def check_minimum(settings: object, *names: str, minimum: int) -> None:
    """Require finite values of at least `minimum`."""
    requirement = f"at least {minimum}"
    check_fields(
        settings, *names, is_valid=lambda x: minimum <= x < math.inf, requirement=requirement
    )


def check_range(settings: object, *names: str, minimum: int, maximum: int) -> None:
    """Require values in the closed interval from `minimum` to `maximum`."""
    requirement = f"from {minimum} to {maximum}"
    check_fields(
        settings, *names, is_valid=lambda x: minimum <= x <= maximum, requirement=requirement
    )


def check_holdout_fraction(settings: object, name: str) -> None:
    """Require a value in the half-open interval [0, 1)."""
    requirement = "at least 0 and below 1"
    check_fields(settings, name, is_valid=lambda x: 0 <= x < 1, requirement=requirement)


def check_choices(settings: Any) -> None:
    """Require each `Literal` field to hold one of its values, or an integer if its type allows."""
    for field in fields(settings):
        member_types = field.type, *get_args(field.type)
        literals = [member for member in member_types if get_origin(member) is Literal]
        if choices := [choice for literal in literals for choice in get_args(literal)]:
            _check_choice(settings, field.name, choices, allow_integers=int in member_types)


def _check_choice(settings: object, name: str, choices: list[str], *, allow_integers: bool) -> None:
    def is_valid(value: object) -> bool:
        return value in choices or (allow_integers and isinstance(value, int))

    requirement = f"one of {', '.join(choices)}" + (", or integers" if allow_integers else "")
    check_fields(settings, name, is_valid=is_valid, requirement=requirement)


def _convert_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ClodError(f"the setting {name} must be a path, not {type(value).__name__}")
    return Path(value)


def convert_paths(settings: Any, prefix: str = "") -> None:
    """Convert strings to `Path` in the path fields of a dataclass, and of those nested in it.

    A single path for a list of paths becomes a list. `prefix` precedes names in error messages.
    """
    for field in fields(settings):
        name, value = prefix + field.name, getattr(settings, field.name)
        if isinstance(field.type, type) and is_dataclass(field.type):
            if not isinstance(value, field.type):
                raise ClodError(
                    f"the setting {name} must be a {field.type.__name__}, "
                    f"not {type(value).__name__}"
                )
            convert_paths(value, f"{name}.")
        elif field.type == list[Path]:
            values = (
                value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            )
            setattr(settings, field.name, [_convert_path(name, path) for path in values])
        elif field.type is Path or (field.type == Path | None and value is not None):
            setattr(settings, field.name, _convert_path(name, value))


def get_field_values(settings: object, settings_class: type) -> dict[str, Any]:
    """Return the fields that `settings` inherits from the dataclass `settings_class`."""
    return {field.name: getattr(settings, field.name) for field in fields(settings_class)}
