"""Passes over a batch that is in accelerator memory, each as one program.

The program loops over a table of row indices, and accumulates on the device. The length of the
loop is an argument, so all subsets of an array share one compilation.
"""

from collections.abc import Callable
from functools import cache, partial
from math import ceil, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax._core.fusion import is_cpu_backend
from geomjax.batching import executor
from geomjax.batching.batches import ItemFn, count_items, get_local_mask, infer_layout_cached
from geomjax.batching.lazy_array import LazyArray, get_local_indices
from geomjax.events import ProgressEvent, emit_event

# Maps (shared, chunk, weights) to the chunk's term of a sum and its rows. Either may be None.
type StepFn = Callable[[Any, Any, Array], tuple[Any, Any]]

_MEMORY_FRACTION = 0.25  # of an accelerator's memory, which a resident array may use
_DEFAULT_MEMORY_BYTES = 2**31  # of a device that reports no limit
_UPLOAD_BYTES = 2**24  # per transfer, so that reading and transfers overlap
_MAX_SMALL_ROW_BYTES = 2**12  # of rows whose padding costs little memory
_MIN_TABLE_LENGTH = 32  # chunks per device, if the results have small rows


def make_resident(array: Any) -> Any:
    """Return `array` on every local accelerator if it fits, read by all cores. Else unchanged."""
    if is_cpu_backend() or _is_replicated(source := LazyArray.from_array(array)):
        return array
    local, statistics = source.local_indices, executor.get_local_devices()[0].memory_stats() or {}
    limit = _MEMORY_FRACTION * statistics.get("bytes_limit", _DEFAULT_MEMORY_BYTES)
    if not 0 < len(local) * source.row_bytes <= limit:
        return array
    block_count = 1 if source.resident else ceil(len(local) * source.row_bytes / _UPLOAD_BYTES)

    def upload(rows: np.ndarray) -> Array:
        return jax.device_put(source.read(rows).astype(source.dtype, copy=False))

    with executor.enter_host_context():
        blocks = [*executor.map_in_threads(upload, np.array_split(local, block_count))]
        values = executor.replicate_on_devices(jnp.concatenate(blocks))
    return LazyArray.from_local_rows(values, source.local_mask)


def is_resident(items: Any) -> bool:
    """Return whether every local accelerator holds `items`, except for leaves with small rows."""
    if is_cpu_backend():
        return False
    leaves = [*map(LazyArray.from_array, jax.tree.leaves(items))]
    others = [leaf for leaf in leaves if not _is_replicated(leaf)]
    has_small_others = all(leaf.row_bytes <= _MAX_SMALL_ROW_BYTES for leaf in others)
    return len(others) < len(leaves) and has_small_others and len(leaves[0].local_indices) > 0


def run_resident_pass(
    step: StepFn, shared: Any, items: Any, weights: np.ndarray, size: int
) -> tuple[Any, Any]:
    """Return the sum of the terms of `step`, and its rows, over this process's items."""
    leaves, structure = jax.tree.flatten(jax.tree.map(LazyArray.from_array, items))
    local = get_local_indices(get_local_mask(items), count_items(items))
    device_count = len(executor.get_local_devices())
    source_length = max(len(leaf.resident[0]) for leaf in leaves if leaf.resident)
    size = executor.limit_accelerator_chunk(size, source_length)
    chunk_count = ceil(len(local) / (size * device_count))
    table_length = 1 << (chunk_count - 1).bit_length()
    if _has_small_rows(step, shared, items, weights, size):
        table_length = max(table_length, _MIN_TABLE_LENGTH)

    # Chunk i of device d is row i · device_count + d. Padding repeats an item, with zero weight.
    by_chunk = np.arange(table_length * device_count * size).reshape(-1, device_count, size)
    positions = by_chunk.swapaxes(0, 1).reshape(-1, size)
    rows = local.take(positions, mode="clip")
    arrays, tables = [], []
    for leaf in leaves:
        if leaf.resident and _is_replicated(leaf):
            array, indices = leaf.resident[0], leaf.resident[1][rows]
        else:
            array, indices = leaf.read(rows.ravel()).astype(leaf.dtype), np.arange(rows.size)
        arrays.append(array)
        tables.append(indices.reshape(rows.shape).astype(np.int32))
    shared = shared, jax.tree.unflatten(structure, arrays), np.int32(chunk_count)
    chunks = jax.tree.unflatten(structure, tables), weights[rows] * (positions < len(local))
    totals, results = executor.call_on_devices(_build_loop(step), shared, chunks)
    emit_event(ProgressEvent(count_items(items)))
    return executor.release_placement(_join_devices(totals, results, len(local)))


def _is_replicated(array: LazyArray) -> bool:
    if not array.resident:
        return False
    sharding = array.resident[0].sharding
    return sharding.is_fully_replicated and sharding.device_set == {*executor.get_local_devices()}


def _has_small_rows(step: StepFn, shared: Any, items: Any, weights: Any, size: int) -> bool:
    def describe_chunk(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((size, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))

    chunk = jax.tree.map(describe_chunk, (items, weights))
    _, rows = infer_layout_cached(jax.jit(step).eval_shape, step, shared, *chunk)
    row_bytes = sum(prod(y.shape[1:]) * y.dtype.itemsize for y in jax.tree.leaves(rows))
    return row_bytes <= _MAX_SMALL_ROW_BYTES


@cache
def _build_loop(step: StepFn) -> ItemFn:
    jitted_step = jax.jit(step)

    def run_loop(operands: Any, chunks: tuple[Any, Array]) -> tuple[Any, Any]:
        (shared, arrays, chunk_count), (tables, weights) = operands, chunks

        def run_chunk(index: Any) -> tuple[Any, Any]:
            chunk = jax.tree.map(
                lambda x, table: x.at[table[index]].get(mode="promise_in_bounds"), arrays, tables
            )
            return jitted_step(shared, chunk, weights[index])

        def add_chunk(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            (total, results), (term, rows) = carry, run_chunk(index)
            results = jax.tree.map(lambda y, x: y.at[index].set(x), results, rows)
            return jax.tree.map(jnp.add, total, term), results

        term, rows = jax.eval_shape(run_chunk, 0)
        start = (
            jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), term),
            jax.tree.map(lambda y: jnp.zeros((len(weights), *y.shape), y.dtype), rows),
        )
        return jax.tree.map(lambda y: y[None], lax.fori_loop(0, chunk_count, add_chunk, start))

    return run_loop


def _join_devices(totals: Any, results: Any, row_count: int) -> tuple[Any, Any]:
    """Return the sum over the devices, and the first `row_count` rows in the order of the items."""
    totals = jax.tree.map(lambda y: y.sum(axis=0), totals)
    return totals, None if results is None else _interleave_chunks(results, row_count)


@partial(jax.jit, static_argnums=1)
def _interleave_chunks(results: Any, row_count: int) -> Any:
    return jax.tree.map(lambda y: lax.collapse(y.swapaxes(0, 1), 0, 3)[:row_count], results)
