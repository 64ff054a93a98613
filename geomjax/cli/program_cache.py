"""Executables in the compilation cache, keyed by what they are traced from."""

import hashlib
import io
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

import equinox
import jax
import jaxlib
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled, Lowered

from geomjax._core.compat import (
    compilation_cache,
    describe_topology,
    get_cache_entries,
    get_missing_field,
)
from geomjax._core.compilation import CachedProgram, set_program_store
from geomjax.batching.executor import count_cores
from geomjax.cli.cache import ValidatingCache
from geomjax.cli.sources import compute_source_digest

# The packages whose code a key may name, because their version or source is a part of every key.
_KEYED_PACKAGES = {"geomjax", "equinox", "jax", "jaxlib", "numpy", *sys.stdlib_module_names}
_CHECKSUM_BYTES = 4


@contextmanager
def use_program_cache(source_digest: str, command: str) -> Generator[None]:
    """Store programs beside JAX's. `source_digest` must be from before the package's import."""
    settings, devices, entries = jax.config.values, jax.devices(), None
    is_debugging = any(settings[f"jax_{name}"] for name in ("disable_jit", "debug_nans"))
    # With other devices, a program also depends on where its operands are.
    if not is_debugging and len(devices) == 1 and devices[0].platform == "cpu":
        with suppress(OSError):
            entries = get_cache_entries(devices[0])
    if not isinstance(entries, ValidatingCache):
        yield
        return
    set_program_store(store := ProgramCache(entries, source_digest))
    with store.prefetch(command):
        yield


class ProgramCache:
    """Implements `ProgramStore`. An entry that cannot be keyed, read or written is a miss."""

    def __init__(self, entries: ValidatingCache, source_digest: str):
        self._entries, self._source_digest = entries, source_digest
        self._environment = (
            source_digest,
            sys.version,
            [package.__version__ for package in (equinox, jax, jaxlib, np)],
            describe_topology(jax.devices()),
            count_cores(),
            os.environ.get("XLA_FLAGS"),
        )
        self._prefetched: dict[str, Future[Compiled | None]] = {}
        self._used_keys: list[str] = []

    @contextmanager
    def prefetch(self, command: str) -> Generator[None]:
        """Load the executables of the last run of `command` in a thread, which frees the GIL."""
        key = self._compute_key("list", command)
        previous_keys = (key and self._load_entry(key, list)) or []
        pool = ThreadPoolExecutor(1)
        self._prefetched = {k: pool.submit(self._load_executable, k) for k in previous_keys}
        try:
            yield
        finally:
            pool.shutdown(cancel_futures=True)
        if key and set(self._used_keys) != set(previous_keys):
            self._entries.delete_entry(key)
            self._store_entry(key, lambda: tuple(self._used_keys))

    def load_or_compile(self, definition: Any, lower: Callable[[], Lowered]) -> Compiled:
        if not (key := self._compute_key("executable", definition)):
            return lower().compile()
        self._used_keys.append(key)
        future = self._prefetched.pop(key, None)
        program = future.result() if future and not future.cancel() else self._load_executable(key)
        if program:
            return program
        lowered = lower()
        # XLA serialises an executable without its machine code, unless it has just compiled it.
        with self._entries.bypass_cache() as missed_keys:
            program = lowered.compile()
        if missed_keys:
            self._store_entry(key, lambda: serialize(program))
        return program

    def load_or_infer(self, definition: Any, infer_layout: Callable[[], Any]) -> Any:
        if not (key := self._compute_key("layout", definition)):
            return infer_layout()
        if (layout := self._load_entry(key, lambda parts: jax.tree.unflatten(*parts))) is None:
            leaves, structure = jax.tree.flatten(layout := infer_layout())
            self._store_entry(key, lambda: (structure, leaves))
        return layout

    def _compute_key(self, kind: str, definition: Any) -> str | None:
        settings = repr(sorted(jax.config.values.items()))
        try:
            pickler = _KeyPickler(buffer := io.BytesIO())
            pickler.fast = True  # otherwise the bytes depend on which equal objects are identical
            pickler.dump((self._environment, settings, definition))
        except Exception:
            return None
        return f"geomjax_{kind}-{hashlib.sha256(buffer.getvalue()).hexdigest()}"

    def _load_executable(self, key: str) -> Compiled | None:
        return self._load_entry(key, lambda parts: deserialize_and_load(*parts))

    def _load_entry(self, key: str, restore: Callable[[tuple], Any]) -> Any:
        try:
            if not (entry := self._entries.get(key)):
                return None
            entry = compilation_cache.decompress_executable(entry)
            if entry[:_CHECKSUM_BYTES] == _compute_checksum(content := entry[_CHECKSUM_BYTES:]):
                return restore(_EntryUnpickler(io.BytesIO(content)).load())
        except Exception:
            pass
        self._entries.delete_entry(key)
        return None

    def _store_entry(self, key: str, get_parts: Callable[[], tuple]) -> None:
        with suppress(Exception):
            # Modules are imported on demand, so an edit during the run could be in this program.
            if compute_source_digest() != self._source_digest:
                return
            _EntryPickler(buffer := io.BytesIO()).dump(parts := get_parts())
            content = buffer.getvalue()
            # Static fields that are compared by identity do not survive pickling.
            if _EntryUnpickler(io.BytesIO(content)).load() == parts:
                entry = _compute_checksum(content) + content
                self._entries.put(key, compilation_cache.compress_executable(entry))


class _EntryPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO):
        super().__init__(file)
        self._missing = get_missing_field()

    def persistent_id(self, value: Any) -> str | None:
        return "missing" if value is self._missing else None


class _EntryUnpickler(pickle.Unpickler):
    def persistent_load(self, _: str) -> Any:
        return get_missing_field()


class _KeyPickler(_EntryPickler):
    """Also describes closures, and rejects code that the key does not cover."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CachedProgram):
            return tuple, (value.definition,)
        if isinstance(value, _JITTED_TYPE):
            return tuple, (("jit", value.__wrapped__),)
        if isinstance(value, ModuleType):
            _check_package(value.__name__)
            return str, (value.__name__,)
        if isinstance(value, FunctionType):
            _check_package(module := value.__globals__["__name__"])
            code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
            if cells or "<" in code.co_qualname or value.__defaults__ or value.__kwdefaults__:
                source = module, code.co_qualname, [*code.co_positions()]
                return tuple, ((source, cells, value.__defaults__, value.__kwdefaults__),)
            return str, (f"{module}:{code.co_qualname}:{code.co_firstlineno}",)
        if isinstance(value, type):
            _check_package(value.__module__)
        return NotImplemented


_JITTED_TYPE: Any = type(jax.jit(abs))


def _check_package(module_name: str) -> None:
    if module_name.partition(".")[0] not in _KEYED_PACKAGES:
        raise pickle.PicklingError(f"The key does not cover the code of {module_name}.")


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
