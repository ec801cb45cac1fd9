"""Collects and selects the per-class models that a detector is built from."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from clod_torch.errors import ClodError
from clod_torch.io.files import list_directory
from clod_torch.io.release5 import read_release5
from clod_torch.structures import Mixture


def _list_release5_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # voc-release5 also ships a grammar model for the person class, which is not a star model.
    files = [
        file
        for file in list_directory(path)
        if file.name.endswith("_final.mat") and "_grammar_" not in file.name
    ]
    if not files:
        raise ClodError(f"{path}: the directory contains no <class>_final.mat model")
    return files


def read_release5_mixtures(paths: Sequence[Path]) -> dict[str, Mixture]:
    """Return the models in `.mat` files, or directories of them, by class name.

    Raises:
        ClodError: A path has no readable model, or two models have the same class.
    """
    mixtures = {}
    for path in paths:
        for file in _list_release5_files(path):
            name, mixture = read_release5(file)
            if name in mixtures:
                raise ClodError(f"{file}: duplicate model for the class {name!r}")
            mixtures[name] = mixture
    return mixtures


def select_mixtures(
    mixtures: Mapping[str, Mixture], classes: Sequence[str] | None, sources: Sequence[Path]
) -> dict[str, Mixture]:
    """Return the models of `classes` (default: all), in that order.

    Raises:
        ClodError: A class has no model. The message names `sources`.
    """
    if missing := [name for name in classes or () if name not in mixtures]:
        raise ClodError(f"no model for {', '.join(missing)} in {', '.join(map(str, sources))}")
    return {name: mixtures[name] for name in classes or mixtures}
