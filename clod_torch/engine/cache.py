"""Stage outputs on disk, keyed by a hash of all their inputs."""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from clod_torch.config import CacheConfig
from clod_torch.io.checkpoint import serialize_tensors
from clod_torch.io.files import atomic_write, check_writable

#: The serialized form of a cached value.
CacheRecord = dict[str, Tensor]
#: Increment this when a code change alters what a stage computes from the same inputs.
_GENERATION = 2
_CHECKSUM_BYTES = 4
#: An older temporary file belongs to a process that was killed.
_MAX_TEMPORARY_AGE_SECONDS = 3600


def _encode_json(value: Any) -> Any:
    """Return a JSON-serializable description of a value that `json` cannot encode."""
    if isinstance(value, Tensor):
        contents = value.detach().cpu().flatten().contiguous()
        digest = hashlib.sha256(contents.view(torch.uint8).numpy().data if len(contents) else b"")
        return [str(value.dtype), list(value.shape), digest.hexdigest()]
    if isinstance(value, nn.Module):
        return value.state_dict()
    if is_dataclass(value):
        return vars(value)
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"cannot fingerprint a {type(value).__name__}")


def compute_fingerprint(*values: Any) -> str:
    """Return the SHA-256 of JSON values, paths, dataclasses, tensors and module state dicts."""
    text = json.dumps([_GENERATION, *values], default=_encode_json, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES)


def _is_stale_temporary(path: Path) -> bool:
    is_temporary = path.match(f".{'?' * 32}.tmp")  # the name that `atomic_write` gives it
    return is_temporary and path.stat().st_mtime < time.time() - _MAX_TEMPORARY_AGE_SECONDS


class Cache:
    """A least-recently-used disk cache of tensor records. Processes may share its directory.

    Each entry is one file: a CRC-32, followed by a safetensors payload. Keys are the results of
    `compute_fingerprint`.

    Args:
        config: The directory and the size limit. With `max_gb=0`, nothing is written.
    """

    def __init__(self, config: CacheConfig) -> None:
        self.directory = config.directory.absolute()
        self.max_bytes = int(config.max_gb * 1e9)
        self._reserved_bytes = 0  # how much may be written before the directory is scanned again
        if self.max_bytes:
            check_writable(self.directory / "entry")

    def get(self, key: str) -> CacheRecord | None:
        """Return the record under `key`, on the CPU, or None if it is missing or corrupt."""
        path = self._get_path(key)
        try:
            contents = path.read_bytes()
            os.utime(path)  # eviction is in order of modification time
        except OSError:
            return None
        checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
        if not payload or _compute_checksum(payload) != checksum:
            return None
        return safetensors.torch.load(payload)

    def put(self, key: str, record: Mapping[str, Any]) -> None:
        """Write the tensors of `record` atomically, unless they exceed the whole cache's limit."""
        payload = serialize_tensors(record)
        entry_bytes = _CHECKSUM_BYTES + len(payload)
        if entry_bytes > self.max_bytes:
            return
        if entry_bytes > self._reserved_bytes:
            self._reserved_bytes = max(entry_bytes, self.max_bytes // 50)
            self._evict_entries(self.max_bytes - self._reserved_bytes)
        with atomic_write(self._get_path(key)) as temporary_path:
            temporary_path.write_bytes(_compute_checksum(payload) + payload)
        self._reserved_bytes -= entry_bytes

    def get_or_compute(self, key: str, compute: Callable[[], Mapping[str, Any]]) -> CacheRecord:
        """Return the record under `key`, on the CPU. On a miss, store the result of `compute`."""
        record = self.get(key)
        if record is None:
            record = {name: value.cpu() for name, value in compute().items()}
            self.put(key, record)
        return record

    def _get_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key}.clod"

    def _evict_entries(self, target_bytes: int) -> None:
        """Delete stale temporary files, then the least recently used entries over the target."""
        entries = []
        for path in self.directory.glob("[0-9a-f][0-9a-f]/*"):
            with suppress(FileNotFoundError):  # another process may have deleted it
                if path.suffix == ".clod":
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif _is_stale_temporary(path):
                    path.unlink()
        total_bytes = sum(entry_bytes for _, entry_bytes, _ in entries)
        for _, entry_bytes, path in sorted(entries):
            if total_bytes <= target_bytes:
                break
            path.unlink(missing_ok=True)
            total_bytes -= entry_bytes
