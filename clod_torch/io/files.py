"""Bounded reads, atomic writes, and one-line errors that name the file."""

import gzip
import json
import lzma
import math
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

from clod_torch.errors import ClodError

PathLike = str | os.PathLike[str]
MAX_FILE_BYTES = 1 << 30
_COMPRESSED_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
_DECOMPRESSION_ERRORS = (EOFError, lzma.LZMAError, zlib.error)
_read_paths: ContextVar[set[Path] | None] = ContextVar("read_paths", default=None)
_replace_hook: ContextVar[Callable[[Path, Path], None] | None] = ContextVar("hook", default=None)


@contextmanager
def _set_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def track_reads() -> Iterator[set[Path]]:
    """Yield a set that receives each path read in this thread. A nested block shares the set."""
    outer_paths = _read_paths.get()
    paths = set() if outer_paths is None else outer_paths
    with _set_variable(_read_paths, paths):
        yield paths


def call_before_replacing(hook: Callable[[Path, Path], None]) -> AbstractContextManager[None]:
    """Within the block, `atomic_write` calls `hook(temporary_path, path)` before its rename."""
    return _set_variable(_replace_hook, hook)


@contextmanager
def wrap_file_errors(path: PathLike, problem: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn an `OSError`, a `ValueError` or one of `errors` into a `ClodError` about `path`."""
    error_types: tuple[type[Exception], ...] = (OSError, ValueError, *errors)
    try:
        yield
    except ClodError:
        raise
    except error_types as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise ClodError(f"{path}: {problem}: {cause}") from error


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Return a file's contents, decompressed if its suffix is .gz or .xz.

    Call this inside `wrap_file_errors`. `limit` bounds both the stored and the decompressed size.
    """
    if (paths := _read_paths.get()) is not None:
        paths.add(path)
    size_error = ValueError(f"it is larger than the limit of {limit >> 20} MB")
    if path.stat().st_size > limit:
        raise size_error
    if path.suffix not in _COMPRESSED_OPENERS:
        return path.read_bytes()
    with _COMPRESSED_OPENERS[path.suffix](path) as file:
        if len(contents := file.read(limit + 1)) > limit:
            raise size_error
    return contents


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """Return the text of a UTF-8 file of at most `limit` bytes, without any BOM."""
    with wrap_file_errors(path, "cannot read it as UTF-8 text", *_DECOMPRESSION_ERRORS):
        return read_bytes(path, limit).decode("utf-8-sig")


def read_lines(path: Path, limit: int = MAX_FILE_BYTES) -> Iterator[tuple[int, str]]:
    """Return the 1-based line number and the stripped text of each non-blank line."""
    lines = enumerate(map(str.strip, read_text(path, limit).splitlines()), 1)
    return ((line_number, line) for line_number, line in lines if line)


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse a JSON file. `object_hook` is passed to `json.loads`."""
    with wrap_file_errors(path, "cannot read it as JSON", *_DECOMPRESSION_ERRORS, RecursionError):
        return json.loads(read_bytes(path), object_hook=object_hook)


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a final .gz or .xz."""
    return path.with_suffix("") if path.suffix in _COMPRESSED_OPENERS else path


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix that precedes any compression suffix."""
    return strip_compression_suffix(path).suffix.lower()


def get_stem(path: Path) -> str:
    """Return a file's name without its suffix and any compression suffix."""
    return strip_compression_suffix(path).stem


def quote_file_name(text: str) -> str:
    """Percent-encode `text` as a single file name. `urllib.parse.unquote` reverses it."""
    return re.sub(r'^\.|[\x00-\x1f%/\\:*?"<>|]', lambda match: f"%{ord(match[0]):02X}", text)


def parse_finite_float(text: Any) -> float:
    """Return `text` as a finite float, or raise a `ValueError` that quotes it."""
    try:
        if math.isfinite(value := float(text)):
            return value
    except TypeError, ValueError, OverflowError:
        pass
    raise ValueError(f"{str(text)[:40]!r} is not a number")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with wrap_file_errors(path, "cannot write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            if hook := _replace_hook.get():
                hook(temporary_path, path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def open_text_output(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Open a text file for an atomic write, compressed if the suffix of `path` is .gz or .xz."""
    open_file = _COMPRESSED_OPENERS.get(path.suffix, open)
    with (
        atomic_write(path) as temporary_path,
        open_file(temporary_path, "wt", encoding=encoding, newline="") as file,
    ):
        yield file


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text with `open_text_output`."""
    with open_text_output(path) as file:
        file.write(text)


def starts_with(path: Path, *prefixes: bytes) -> bool:
    """Return whether `path` is a file whose decompressed contents start with one of `prefixes`."""
    if not path.is_file():
        return False
    open_file = _COMPRESSED_OPENERS.get(path.suffix, open)
    with (
        wrap_file_errors(path, "cannot read the file", *_DECOMPRESSION_ERRORS),
        open_file(path, "rb") as file,
    ):
        return file.read(max(map(len, prefixes))).startswith(prefixes)


def check_writable(path: Path) -> None:
    """Fail now, rather than after long work, if the file `path` could not be written."""
    with wrap_file_errors(path, "cannot write"):
        if path.is_dir():
            raise ValueError("it is a directory")
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            raise ValueError(f"{directory} is not a writable directory")


def list_directory(directory: Path) -> list[Path]:
    """Return a directory's entries sorted by name, except hidden ones such as `._` files."""
    with wrap_file_errors(directory, "cannot list the directory"):
        names = sorted(entry.name for entry in os.scandir(directory))
        return [directory / name for name in names if not name.startswith(".")]
