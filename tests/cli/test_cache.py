"""The persistent compilation cache."""

import os
from argparse import Namespace

import jax
import pytest
from jax._src import compilation_cache

from geomjax.cli import cache


@pytest.mark.parametrize("length", [0, 3, 500, -1])
def test_truncated_cache_entry_is_replaced(tmp_path, length):
    entries = cache.ValidatingCache(str(tmp_path), max_size=10**6)
    entry = compilation_cache.compress_executable(os.urandom(1000))
    entries.put("key", entry[:length])
    assert entries.get("key") is None
    entries.put("key", entry)
    assert entries.get("key") == entry


def test_cache_evicts_to_stay_within_its_limit(tmp_path):
    entries = cache.ValidatingCache(str(tmp_path), max_size=10_000)
    for index in range(300):
        entries.put(f"key{index}", bytes(100))
        assert len([*tmp_path.glob("*-cache")]) <= 100
    assert len([*tmp_path.glob("*-cache")]) > 90
    assert not (tmp_path / "key0-cache").exists()


@pytest.mark.parametrize(("configured", "expected"), [(-1, cache.MAX_CACHE_BYTES), (99, 99)])
def test_cache_limit_has_a_default(tmp_path, monkeypatch, configured, expected):
    settings = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": str(tmp_path)}
    settings["jax_compilation_cache_max_size"] = configured
    monkeypatch.delenv("JAX_COMPILATION_CACHE_MAX_SIZE", raising=False)
    monkeypatch.setattr(jax, "config", Namespace(values=settings, update=settings.__setitem__))
    monkeypatch.setattr(compilation_cache, "LRUCache", compilation_cache.LRUCache)
    cache.enable_compilation_cache()
    assert settings["jax_compilation_cache_max_size"] == expected
