"""`jax.jit` for programs that a command can load without tracing them again.

JAX's persistent cache is keyed by the lowered program, so even a hit costs tracing and lowering.
"""

import threading
from collections.abc import Callable
from functools import update_wrapper
from types import MethodType
from typing import Any, Protocol

import jax
from jax.stages import Compiled, Lowered

from geomjax._core.compat import trace_context, trace_state_clean


class ProgramStore(Protocol):
    """A persistent cache. A `definition` holds everything from which a program is traced."""

    def load_or_compile(self, definition: Any, lower: Callable[[], Lowered]) -> Compiled:
        """Return the executable."""

    def load_or_infer(self, definition: Any, infer_layout: Callable[[], Any]) -> Any:
        """Return the shapes and dtypes of the result."""


_store: ProgramStore | None = None


def set_program_store(store: ProgramStore | None) -> None:
    """Obtain all programs through `store`. This needs a process with a single device."""
    global _store
    _store = store


class CachedProgram:
    """`jax.jit(fn, ...)`, which it equals under a transformation, or if no store is set.

    `fn` must depend only on its arguments, its closure, its source and JAX's configuration.
    """

    def __init__(
        self, fn: Callable[..., Any], static_argnums: int | tuple[int, ...] = (), **options: Any
    ):
        self._jitted = jax.jit(fn, static_argnums=static_argnums, **options)
        self._static = (static_argnums,) if isinstance(static_argnums, int) else static_argnums
        self.definition = fn, self._static, options
        self._programs: dict[Any, Compiled] = {}
        self._locks: dict[Any, threading.Lock] = {}
        update_wrapper(self, fn, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _store or kwargs or not trace_state_clean():
            return self._jitted(*args, **kwargs)
        signature, operands = self._split_arguments(args)
        if not (program := self._programs.get(key := (signature, trace_context()))):
            with self._locks.setdefault(key, threading.Lock()):
                program = self._programs[key] = self._programs.get(key) or _store.load_or_compile(
                    (self.definition, signature), lambda: self._jitted.lower(*args)
                )
        return program(*operands)

    def __get__(self, instance: Any, _: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def eval_shape(self, *args: Any) -> Any:
        if not _store or not trace_state_clean():
            return self._jitted.eval_shape(*args)
        definition = self.definition, self._split_arguments(args)[0]
        return _store.load_or_infer(definition, lambda: self._jitted.eval_shape(*args))

    def _split_arguments(self, args: tuple) -> tuple[tuple, list[Any]]:
        """Return what the trace depends on, and the arguments that are not static."""
        # 1, 1.0 and True are equal, but give different programs.
        static = [(type(args[i]).__name__, args[i]) for i in self._static if i < len(args)]
        operands = [value for i, value in enumerate(args) if i not in self._static]
        leaves, structure = jax.tree.flatten(operands)
        types = tuple((t.shape, t.dtype, t.weak_type) for t in map(jax.typeof, leaves))
        return (*static, structure, types), operands
