"""The persistent compilation cache of the commands."""

import os
from collections.abc import Generator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import jax
from platformdirs import user_cache_path

from geomjax._core.compat import LRUCache, compilation_cache

MAX_CACHE_BYTES = 2**29  # the least recently used entries are evicted above this
_EVICTION_FRACTION = 1 / 32  # of the limit, which one eviction frees

_missed_keys: ContextVar[list[str] | None] = ContextVar("missed_keys", default=None)


def enable_compilation_cache() -> None:
    """Use the user's cache directory, unless JAX's settings name another or disable the cache."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    with suppress(OSError):  # without a cache, a job is only slower
        directory = settings["jax_compilation_cache_dir"]
        if not directory:
            directory = user_cache_path("geomjax")
            Path(directory).mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds executables
            if not os.access(directory, os.W_OK):
                return
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # The limit needs a lock and an access time per entry, so the directory must be writable.
        is_writable = os.access(directory, os.W_OK) or not os.path.exists(directory)
        has_limit = settings["jax_compilation_cache_max_size"] != -1
        if is_writable and not (has_limit or "JAX_COMPILATION_CACHE_MAX_SIZE" in os.environ):
            jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
        # JAX has no public way to choose the class.
        compilation_cache.LRUCache = ValidatingCache  # ty: ignore[invalid-assignment]


class ValidatingCache(LRUCache):
    """JAX's cache, which also deletes corrupt entries: JAX never overwrites an existing one."""

    _free_bytes = 0

    @contextmanager
    def bypass_cache(self) -> Generator[list[str]]:
        """Neither read nor write in this thread. Yields the list of the keys that were missed."""
        token = _missed_keys.set(keys := list[str]())
        try:
            yield keys
        finally:
            _missed_keys.reset(token)

    def put(self, key: str, value: bytes) -> None:
        if _missed_keys.get() is None:
            super().put(key, value)

    def get(self, key: str) -> bytes | None:
        if (missed_keys := _missed_keys.get()) is not None:
            missed_keys.append(key)
            return None
        entry = super().get(key)
        if entry is None or _is_valid_entry(entry):
            return entry
        self.delete_entry(key)
        return None

    def delete_entry(self, key: str) -> None:
        with suppress(OSError):
            (self.path / f"{key}-cache").unlink()

    def _evict_if_needed(self, *, additional_size: int = 0) -> None:
        # JAX scans every entry before each write. Evicting ahead lets most writes skip the scan.
        if self.eviction_enabled and additional_size > self._free_bytes:
            self._free_bytes = max(additional_size, int(self.max_size * _EVICTION_FRACTION))
            super()._evict_if_needed(additional_size=self._free_bytes)
        self._free_bytes -= additional_size


def _is_valid_entry(entry: bytes) -> bool:
    try:
        return bool(compilation_cache.decompress_executable(entry))
    except Exception:  # the type depends on the compression library that JAX found
        return False
