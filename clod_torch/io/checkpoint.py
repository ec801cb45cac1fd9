"""The saved model format: `model.json` beside `model.safetensors`. Nothing is ever unpickled."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.io.files import PathLike, atomic_write, wrap_file_errors
from clod_torch.io.migrations import migrate_model

FORMAT = "clod-torch"
FORMAT_VERSION = 6
DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
#: The model that ships with the package.
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Return `tensors` in the safetensors format, whatever their devices and memory formats."""
    return safetensors.torch.save(
        {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    )


def is_model_directory(directory: Path) -> bool:
    """Return whether a save was completed in `directory`: the description is written last."""
    return (directory / DESCRIPTION_FILE).exists()


def resolve_model_directory(path: PathLike) -> Path:
    """Return a model's directory, given its path, one of its two files, or "pretrained".

    A model in a local directory called "pretrained" takes precedence over the shipped one.
    """
    path = Path(path)
    if path == Path(PRETRAINED_DIRECTORY.name) and not is_model_directory(path):
        return PRETRAINED_DIRECTORY
    return path.parent if path.name in (DESCRIPTION_FILE, WEIGHTS_FILE) else path


def list_model_files(directory: Path) -> list[Path]:
    """Return the paths of the files that a model in `directory` consists of."""
    return [directory / DESCRIPTION_FILE, directory / WEIGHTS_FILE]


def format_content_ids(content_ids: frozenset[str] | None) -> str | None:
    """Return a record of training images as it is saved: sorted, and separated by spaces."""
    return None if content_ids is None else " ".join(sorted(content_ids))


def parse_content_ids(text: str | None) -> frozenset[str] | None:
    """Reverse `format_content_ids`."""
    return None if text is None else frozenset(str.split(text))


def write_model(
    directory: Path, description: Mapping[str, Any], state: Mapping[str, Tensor], overwrite: bool
) -> None:
    """Write a model's two files.

    Args:
        directory: The output directory.
        description: The contents of `model.json`, without the format keys and the checksum.
        state: The contents of `model.safetensors`.
        overwrite: Whether an existing model may be replaced.
    """
    if (is_model_directory(directory) or (directory / WEIGHTS_FILE).exists()) and not overwrite:
        raise ClodError(f"{directory} already holds a model: pass overwrite=True to replace it")
    weights = serialize_tensors({name: tensor.clone() for name, tensor in state.items()})
    header = {"format": FORMAT, "format_version": FORMAT_VERSION}
    checksum = {"sha256": hashlib.sha256(weights).hexdigest()}
    text = json.dumps(header | dict(description) | checksum, indent=2, ensure_ascii=False)
    # Both files are complete before either replaces an older one.
    with atomic_write(directory / DESCRIPTION_FILE) as description_file:
        description_file.write_text(text + "\n", encoding="utf-8")
        with atomic_write(directory / WEIGHTS_FILE) as weights_file:
            weights_file.write_bytes(weights)


def read_description(directory: Path) -> dict[str, Any]:
    """Return `model.json` as it was saved, without migration. Its format must be supported."""
    path = directory / DESCRIPTION_FILE
    with wrap_file_errors(path, "cannot read the model"):
        description = json.loads(path.read_bytes())
        if not isinstance(description, dict) or description.get("format") != FORMAT:
            raise ValueError("it does not describe a clod-torch model")
    if (version := description.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise ClodError(f"{path}: format version {version} needs a newer clod-torch")
    return description


def read_model(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a model's description and its state on the CPU, migrated to the current format."""
    description = read_description(directory)
    weights_path = directory / WEIGHTS_FILE
    with wrap_file_errors(weights_path, "cannot read the model", safetensors.SafetensorError):
        weights = weights_path.read_bytes()
        if hashlib.sha256(weights).hexdigest() != description.get("sha256"):
            raise ValueError(f"it is damaged, or does not belong with {DESCRIPTION_FILE}")
        state = safetensors.torch.load(weights)
    migrate_model(description, state)
    return description, state
