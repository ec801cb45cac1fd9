"""The disk cache and its keys."""

import os

import pytest
import torch

from clod_torch.config import CacheConfig
from clod_torch.engine.cache import Cache, compute_fingerprint


@pytest.fixture
def cache(tmp_path):
    return Cache(CacheConfig(dir=tmp_path, max_gb=1e-4))


def test_cache_evicts_the_least_recently_used_entries(cache, tmp_path):
    keys = [compute_fingerprint(index) for index in range(9)]
    (tmp_path / "notes.txt").write_text("not a cache entry")
    for index, key in enumerate(keys):
        cache.put(key, {"x": torch.full((5000,), float(index))})
        os.utime(next(tmp_path.rglob(f"{key}*")), (index, index))
        assert cache.get(keys[0])["x"][0] == 0
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.clod")) <= 100_000
    assert [index for index, key in enumerate(keys) if cache.get(key)] == [0, 6, 7, 8]
    assert (tmp_path / "notes.txt").exists()


def test_cache_recomputes_a_corrupt_entry(cache, tmp_path):
    key = compute_fingerprint("entry")
    cache.put(key, {"x": torch.ones(3)})
    assert cache.get_or_compute(key, pytest.fail)["x"].tolist() == [1, 1, 1]
    path = next(tmp_path.rglob("*.clod"))
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert cache.get(key) is None
    assert cache.get_or_compute(key, lambda: {"x": torch.zeros(2)})["x"].tolist() == [0, 0]
    assert cache.get(key)["x"].tolist() == [0, 0]


def test_fingerprint_depends_on_values_shape_and_dtype_but_not_strides():
    values = torch.zeros(2, 3)
    variants = values, values + 1, values.view(3, 2), values.int()
    assert len({compute_fingerprint(variant) for variant in variants}) == len(variants)
    transposed = torch.arange(6).view(2, 3).T
    assert compute_fingerprint(transposed) == compute_fingerprint(transposed.contiguous())
