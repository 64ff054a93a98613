"""Execution of one compiled program on successive chunks, over all local devices.

All chunks have the same shape, so a batch of another length needs no recompilation. Threads
prefetch chunks while earlier ones are computed. On a CPU, each core also runs separate chunks:
XLA's own parallelism splits every small loop over the cores, and the resulting cache traffic
makes it no faster than one core.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from math import ceil, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, get_abstract_mesh

from geomjax._core.compat import SINGLE_CORE_OPTIONS, eval_context
from geomjax._core.compilation import CachedProgram
from geomjax._core.fusion import is_cpu_backend
from geomjax.batching.batches import ItemFn, count_items, get_local_mask, infer_layout_cached
from geomjax.batching.lazy_array import LazyArray, get_local_indices
from geomjax.events import ProgressEvent, emit_event

_MIN_ACCELERATOR_CHUNK = 64  # items per device; smaller batches are padded to this
_MAX_ACCELERATOR_THREADS = 16  # each of which holds a chunk for an accelerator in memory
_ALIGNMENT = 64  # bytes; XLA uses a buffer with this alignment without copying it
_HUGE_PAGE_BYTES = 2**21

_REPLICATED, _SHARDED = PartitionSpec(), PartitionSpec("devices")


def get_local_devices() -> tuple[Any, ...]:
    """Return this process's devices, or only the one set with `jax.default_device`."""
    default_device = jax.config.jax_default_device
    if default_device is None or isinstance(default_device, str):
        return tuple(jax.local_devices(backend=default_device))
    return (default_device,)


@contextmanager
def enter_host_context() -> Generator[None]:
    """Leave any trace or device mesh of the caller, to run a pass on the local devices."""
    with eval_context(), nullcontext() if get_abstract_mesh().empty else jax.set_mesh(None):
        yield


def replicate_on_devices(tree: Any) -> Any:
    """Copy `tree` to every local device."""
    return _put_on_devices(tree, get_local_devices(), _REPLICATED)


def shard_over_devices(tree: Any) -> Any:
    """Split the leading axis of every leaf equally over the local devices."""
    return _put_on_devices(tree, get_local_devices(), _SHARDED)


def release_placement(tree: Any) -> Any:
    """Return `tree` on the default device, but uncommitted, so that it follows any operand."""
    return tree if len(get_local_devices()) == 1 else jax.device_put(jax.device_get(tree))


def call_on_devices(fn: ItemFn, shared: Any, chunk: Any) -> Any:
    """Run `fn(shared, shard)` on each local device, and concatenate the results."""
    leaves, structure = jax.tree.flatten(shared)
    program = _build_program(fn, structure, get_local_devices(), False)
    return program(replicate_on_devices(leaves), shard_over_devices(chunk))


def limit_accelerator_chunk(size: int, item_count: int) -> int:
    """Reduce `size` for a short batch, to a power of two so that few sizes are compiled."""
    rounded_count = 1 << ceil(item_count / len(get_local_devices()) - 1).bit_length()
    return min(size, max(rounded_count, _MIN_ACCELERATOR_CHUNK))


def call_on_chunk(fn: ItemFn, shared: Any, chunk: Any) -> Any:
    """Run a single chunk in this thread."""
    leaves, structure = jax.tree.flatten(shared)
    return _build_program(fn, structure, get_local_devices()[:1], is_cpu_backend())(leaves, chunk)


class ChunkExecutor:
    """Runs `fn(shared, chunk)` over a batch, with up to `size` items per device at a time.

    Attributes:
        local_indices: The indices of the items that this process holds.
        size: The number of items in a chunk, summed over the devices.
    """

    def __init__(self, fn: ItemFn, shared: Any, items: Any, size: int):
        self._devices = get_local_devices()
        leaves, structure = jax.tree.flatten(shared)
        self._program = _build_program(fn, structure, self._devices, is_cpu_backend())
        self._leaves, self._items = (
            replicate_on_devices(leaves),
            jax.tree.map(LazyArray.from_array, items),
        )
        item_count = count_items(items)
        self.local_indices = get_local_indices(get_local_mask(items), item_count)
        # Scale local progress to the global item count.
        self._progress_scale = item_count / max(len(self.local_indices), 1)
        if not is_cpu_backend():
            size = limit_accelerator_chunk(size, len(self.local_indices))
        self.size = size * len(self._devices)

    def infer_layout(self) -> Any:
        """Return the shapes and dtypes of the result for one chunk."""
        canonical = jax.dtypes.canonicalize_dtype
        chunk = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.size, *x.shape[1:]), canonical(x.dtype)),
            self._items,
        )
        return infer_layout_cached(self._program.eval_shape, self._program, self._leaves, chunk)

    def run_chunk(self, rows: np.ndarray, padding: Callable[[Any, int], Any] | None = None) -> Any:
        """Run one chunk, padded with its last row. `padding` may modify a padded chunk."""
        padded_rows = (
            rows if len(rows) == self.size else rows.take(np.arange(self.size), mode="clip")
        )
        chunk = jax.tree.map(lambda x: _cast_rows(x.read(padded_rows), x.dtype), self._items)
        if padding and len(rows) < self.size:
            chunk = padding(chunk, len(rows))
        return self._program(self._leaves, _put_on_devices(chunk, self._devices, _SHARDED))

    def map_spans(self, task: Callable[[slice], Any], item_count: int) -> Iterator[Any]:
        """Yield `task(span)` for each chunk's slice, in order, with prefetching."""
        spans = [
            slice(start, min(start + self.size, item_count))
            for start in range(0, item_count, self.size)
        ]
        results = map_in_threads(task, spans) if len(spans) > 1 else map(task, spans)
        for span, result in zip(spans, results, strict=True):
            emit_event(ProgressEvent((span.stop - span.start) * self._progress_scale))
            yield result

    def run_and_stack(self, rows: np.ndarray) -> Any:
        """Return the stacked results for `rows`. `fn` must give one result per item."""
        if not is_cpu_backend() and len(rows):
            chunks = list(self.map_spans(lambda span: self.run_chunk(rows[span]), len(rows)))
            if len(rows) == self.size:
                return chunks[0]
            return jax.tree.map(lambda *y: jnp.concatenate(y)[: len(rows)], *chunks)

        def fill(span: slice) -> None:
            for output, value in zip(
                outputs, jax.tree.leaves(self.run_chunk(rows[span])), strict=True
            ):
                output[span] = np.asarray(value)[: span.stop - span.start]

        layouts, structure = jax.tree.flatten(self.infer_layout())
        outputs = [allocate_aligned((len(rows), *y.shape[1:]), y.dtype) for y in layouts]
        deque(self.map_spans(fill, len(rows)), maxlen=0)
        return jax.tree.unflatten(structure, jax.device_put(outputs, may_alias=True))


def _cast_rows(rows: Any, dtype: np.dtype) -> Any:
    return rows if rows.dtype == dtype else rows.astype(dtype)


def _put_on_devices(tree: Any, devices: tuple[Any, ...], spec: PartitionSpec) -> Any:
    if len(devices) == 1:
        return tree
    return jax.device_put(tree, NamedSharding(Mesh(devices, "devices"), spec))


@lru_cache(maxsize=256)
def _build_program(
    fn: ItemFn, structure: Any, devices: tuple[Any, ...], use_single_core: bool
) -> Any:
    # Pass leaves, because flattening a space for every chunk would cost more than the dispatch.
    def run(leaves: list[Array], chunk: Any) -> Any:
        return fn(jax.tree.unflatten(structure, leaves), chunk)

    program: Any = run
    if len(devices) > 1:
        mesh = Mesh(devices, "devices")
        program = jax.shard_map(
            run, mesh=mesh, in_specs=(_REPLICATED, _SHARDED), out_specs=_SHARDED, check_vma=False
        )
    return CachedProgram(program, compiler_options=SINGLE_CORE_OPTIONS if use_single_core else None)


def compile_for_one_core(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for the tasks of `map_in_threads`, which together occupy all CPU cores."""
    get_program = cache(
        lambda is_cpu: CachedProgram(fn, compiler_options=SINGLE_CORE_OPTIONS if is_cpu else None)
    )
    return lambda *args: get_program(is_cpu_backend())(*args)


def map_in_threads(
    task: Callable[[Any], Any], arguments: Iterable[Any], threads_per_core: int = 2
) -> Iterator[Any]:
    """`map` over a thread pool with bounded prefetching. Nested calls would deadlock.

    A second thread per core works while the first waits for the GIL. Use one if a task needs the
    core's whole cache.
    """
    x64 = jax.config.jax_enable_x64
    default_device = jax.config.jax_default_device

    def run(argument: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(default_device):  # both are thread-local
            return jax.block_until_ready(task(argument))

    thread_count = threads_per_core * count_cores()
    if not is_cpu_backend():
        thread_count = min(thread_count, _MAX_ACCELERATOR_THREADS)
    pending: deque[Future] = deque()
    try:
        for argument in arguments:
            pending.append(_get_thread_pool(thread_count).submit(run, argument))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:  # unlike `Executor.map`, wait for running tasks, which may read a temporary file
        wait([future for future in pending if not future.cancel()])


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array that JAX can use without a copy."""
    byte_count = prod(shape) * dtype.itemsize
    # Whole huge pages halve the cost of the first write.
    alignment = _HUGE_PAGE_BYTES if byte_count >= _HUGE_PAGE_BYTES else _ALIGNMENT
    buffer = np.empty(byte_count + 2 * alignment, np.uint8)
    return buffer[-buffer.ctypes.data % alignment :][:byte_count].view(dtype).reshape(shape)


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


_get_thread_pool = cache(ThreadPoolExecutor)
