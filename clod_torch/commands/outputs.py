"""Checks every path that a command will write, and records what it wrote.

A hidden manifest in each output directory lists the name and SHA-256 of every file written there.
A file whose current hash is listed is the program's own output. Any other file is the user's.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from clod_torch.data.listing import OUTPUT_MANIFEST
from clod_torch.errors import ClodError
from clod_torch.io import files


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which links to a file share, or None if it does not exist."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _normalize_path(path: Path) -> Path:
    """Resolve the directory only: replacing a symbolic link does not change its target."""
    return path.parent.resolve() / path.name


def _make_manifest_entry(contents_path: Path, name: str) -> bytes:
    """Return the manifest line for a file `name` with the contents of `contents_path`."""
    with contents_path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {json.dumps(name)}".encode()


def _check_collisions(paths: Iterable[Path]) -> None:
    """Raise `ClodError` if a path is repeated, is a directory of another, or is the manifest."""
    counts = Counter(paths)
    directories = {directory for path in counts for directory in path.parents}
    for path, count in counts.items():
        if count > 1 or path in directories or path.name == OUTPUT_MANIFEST:
            raise ClodError(f"{path} would be written twice: rename an output or an image")


class OutputGuard:
    """The outputs of one command. Create it with `guard_outputs`.

    Args:
        overwrite: Whether files that the program did not write may be replaced.
        input_paths: The files that the command has read so far.
    """

    def __init__(self, overwrite: bool, input_paths: set[Path]) -> None:
        self.overwrite, self._input_paths = overwrite, input_paths
        self._output_paths: set[Path] = set()
        self._manifests: dict[Path, set[bytes]] = {}

    def add_inputs(self, paths: Iterable[Path]) -> None:
        """Declare inputs that are read later, such as images."""
        self._input_paths.update(paths)

    def select_inputs(self, paths: Iterable[Path]) -> list[Path]:
        """Return those of `paths` that are inputs of the command."""
        file_ids = {path: file_id for path in paths if (file_id := _get_file_id(path))}
        input_ids = {_get_file_id(path) for path in self._input_paths} if file_ids else set()
        return [path for path, file_id in file_ids.items() if file_id in input_ids]

    def declare_outputs(self, paths: Iterable[Path | None]) -> None:
        """Declare outputs. None entries are ignored.

        Raises:
            ClodError: If two of `paths` collide, or one is an input, is not writable, or holds a
                user's file while `overwrite` is false. None of `paths` is then declared.
        """
        output_paths = [path for path in paths if path is not None]
        normalized_paths = [_normalize_path(path) for path in output_paths]
        _check_collisions(normalized_paths)
        for path in self.select_inputs(output_paths):
            raise ClodError(f"{path} is an input of this command: choose another output path")
        for path in output_paths:
            files.check_writable(path)
            self._check_ownership(path)
        self._output_paths.update(normalized_paths)

    def is_own_output(self, path: Path) -> bool:
        """Return whether the program wrote the file at `path`, and it is unchanged since."""
        with files.wrap_file_errors(path, "cannot compare it with the recorded outputs"):
            entries = self._read_manifest(_normalize_path(path).parent)
            return (
                bool(entries)
                and path.is_file()
                and _make_manifest_entry(path, path.name) in entries
            )

    def _check_ownership(self, path: Path) -> None:
        if path.exists() and not self.overwrite and not self.is_own_output(path):
            raise ClodError(
                f"{path} was not written by clod, or has been edited since: "
                "choose another output path, or pass --overwrite true"
            )

    def _read_manifest(self, directory: Path) -> set[bytes]:
        if directory not in self._manifests:
            manifest = directory / OUTPUT_MANIFEST
            contents = manifest.read_bytes() if manifest.exists() else b""
            self._manifests[directory] = set(contents.splitlines())
        return self._manifests[directory]

    def record_replacement(self, temporary_path: Path, path: Path) -> None:
        """Record the new contents of an output before the rename, so that a killed run resumes."""
        if (normalized := _normalize_path(path)) not in self._output_paths:
            return
        self._check_ownership(path)  # the user may have edited it while the command ran
        entries = self._read_manifest(normalized.parent)
        if (entry := _make_manifest_entry(temporary_path, path.name)) not in entries:
            with (normalized.parent / OUTPUT_MANIFEST).open("ab") as manifest:
                manifest.write(entry + b"\n")
            entries.add(entry)


@contextmanager
def guard_outputs(overwrite: bool) -> Iterator[OutputGuard]:
    """Track the files that the enclosed command reads and writes.

    Args:
        overwrite: Whether files that the program did not write may be replaced.
    """
    with files.track_reads() as input_paths:
        guard = OutputGuard(overwrite, input_paths)
        with files.call_before_replacing(guard.record_replacement):
            yield guard
