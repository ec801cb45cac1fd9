"""The exception for invalid user input."""

from collections.abc import Iterable


class ClodError(ValueError):
    """An invalid file, setting or model. The message is one line that names it and the cause."""


def raise_first_error[T](outputs: Iterable[T | ClodError]) -> list[T]:
    """Return `outputs` as a list, or raise the first of them that is a `ClodError`."""
    results = []
    for output in outputs:
        if isinstance(output, ClodError):
            raise output
        results.append(output)
    return results
