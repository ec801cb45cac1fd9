"""Recursive directory listings."""

import json
import logging
import os
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from clod_torch.data.ids import format_count, format_name_list
from clod_torch.errors import ClodError
from clod_torch.io.files import get_suffix, wrap_file_errors
from clod_torch.io.images import IMAGE_SUFFIXES, hash_image_file

log = logging.getLogger(__name__)

#: In each output directory, lines of the SHA-256 and JSON-quoted name of every file written there.
OUTPUT_MANIFEST = ".clod-outputs"
#: Files that commonly lie among images. Any other suffix is reported as an unsupported image.
_NON_IMAGE_SUFFIXES = frozenset(
    {"", ".bak", ".cache", ".cfg", ".csv", ".data", ".db", ".html", ".ini", ".ipynb", ".json"}
    | {".labels", ".log", ".md", ".names", ".npy", ".pbtxt", ".pt", ".py", ".safetensors", ".sh"}
    | {".tar", ".txt", ".weights", ".xml", ".yaml", ".yml", ".zip"}
)


class ImageListing(NamedTuple):
    """The image files below a directory, and the files that may be images in other formats."""

    images: list[Path]
    unsupported: list[Path]


def walk_files(root: Path, excluded_directories: Iterable[Path] = ()) -> list[Path]:
    """Return the files below `root`, sorted by path, without hidden files and directories.

    Symbolic links are followed. Each directory is listed once, under its real path if that is
    below `root`, and links to ancestors of `root` are skipped.
    """
    real_root = root.resolve()
    visited = {path.resolve() for path in excluded_directories} - {real_root}
    visited |= {*real_root.parents, *(path.resolve() for path in root.absolute().parents)}
    visited.discard(real_root)
    # Sorting by tuples of names is several times faster than comparing paths.
    pending: deque[tuple[str, ...]] = deque([()])
    paths: dict[tuple[str, ...], Path] = {}
    while pending:
        names = pending.popleft()
        directory = root.joinpath(*names)
        if (real_path := directory.resolve()) in visited:
            continue
        visited.add(real_path)
        with wrap_file_errors(directory, "cannot list the directory"):
            for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
                if entry.name.startswith("."):
                    continue
                key = (*names, entry.name)
                if entry.is_dir(follow_symlinks=False):
                    pending.appendleft(key)
                elif entry.is_symlink() and Path(entry.path).is_dir():
                    pending.append(key)  # last, so that real paths take precedence
                else:
                    paths[key] = directory / entry.name
    return [paths[key] for key in sorted(paths)]


def _read_output_hashes(directory: Path) -> dict[str, set[str]]:
    """Return the recorded hashes of each JSON-quoted output name in a directory."""
    hashes: dict[str, set[str]] = {}
    if (manifest := directory / OUTPUT_MANIFEST).is_file():
        with wrap_file_errors(manifest, "cannot read the recorded outputs"):
            for line in manifest.read_text(encoding="utf-8").splitlines():
                digest, _, quoted_name = line.partition(" ")
                hashes.setdefault(quoted_name, set()).add(digest)
    return hashes


def select_images(paths: Iterable[Path]) -> ImageListing:
    """Classify files by suffix. Images that this program wrote, such as drawings, are excluded."""
    listing = ImageListing([], [])
    output_hashes: dict[tuple[str, ...], dict[str, set[str]]] = {}
    for path in paths:
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            if get_suffix(path) not in _NON_IMAGE_SUFFIXES:
                listing.unsupported.append(path)
            continue
        if (directory_key := path.parts[:-1]) not in output_hashes:
            output_hashes[directory_key] = _read_output_hashes(path.parent)
        hashes = output_hashes[directory_key].get(json.dumps(path.name))
        if not hashes or hash_image_file(path) not in hashes:
            listing.images.append(path)
    return listing


def describe_unsupported_files(paths: Sequence[Path]) -> str:
    """Return the message that counts and names files with an unsupported suffix."""
    return f"left out {len(paths)} files with no supported image suffix: {format_name_list(paths)}"


def find_input_images(
    inputs: Sequence[Path], output_directories: Iterable[Path | None] = ()
) -> list[Path]:
    """Expand files and directories to a list of distinct images, and log what was read.

    Args:
        inputs: Image files, and directories to search recursively. The search skips hidden
            entries and the images that this program wrote.
        output_directories: Subdirectories to skip as well. None entries are ignored.
    """
    excluded_directories = [path for path in output_directories if path]
    images, unsupported = [], []
    for path in inputs:
        if not path.exists():
            raise ClodError(f"{path}: no such image or directory")
        if not path.is_dir():
            images.append(path)
            continue
        listing = select_images(walk_files(path, excluded_directories))
        if not listing.images:
            detail = listing.unsupported and f"; {describe_unsupported_files(listing.unsupported)}"
            raise ClodError(f"{path}: the directory holds no images{detail or ''}")
        images += listing.images
        unsupported += listing.unsupported
    images = list({os.path.realpath(path): path for path in images}.values())
    log.info(f"read {format_name_list(inputs)}: {format_count(len(images), 'image')}")
    if unsupported:
        log.warning(describe_unsupported_files(unsupported))
    return images
