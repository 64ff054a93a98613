"""Passes over a batch: within one program while tracing, and otherwise chunk by chunk."""

from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from geomjax._core.fusion import is_cpu_backend
from geomjax._core.nan_masking import mask_failed_gradients
from geomjax._core.validation import is_traced
from geomjax.batching import executor
from geomjax.batching.batches import (
    ItemFn,
    LazyBatch,
    call_jitted,
    count_item_bytes,
    count_items,
    fuse_with_source,
    get_item,
    get_local_mask,
    select_items,
)
from geomjax.batching.chunks import (
    MAX_CPU_CHUNK,
    MAX_TRACED_CHUNK,
    choose_chunk_size,
    choose_dispatch_size,
    map_in_program,
)
from geomjax.batching.executor import ChunkExecutor
from geomjax.batching.lazy_array import LazyArray, get_local_indices
from geomjax.batching.resident import StepFn, is_resident, make_resident, run_resident_pass

MAX_CACHE_BYTES = 2**29  # of computed items, on a CPU


def map_items(
    fn: ItemFn, shared: Any, items: Any, *, batched: bool = True, is_expensive: bool = False
) -> Any:
    """Return the stacked `fn(shared, item)` of a batch, or of one item if not `batched`.

    A failed item does not affect the gradients of the others: see `mask_failed_gradients`. If an
    item `is_expensive` for its size, a CPU core takes one at a time, so that none is computed as
    padding.
    """
    if not batched:
        return call_jitted(mask_failed_gradients(fn), shared, items)
    fn, shared, items = fuse_with_source(fn, shared, items)
    if not _runs_in_program(shared, items):
        size = 1 if is_expensive and is_cpu_backend() else choose_dispatch_size(items)
        return _map_on_host(vectorise(fn, size == 1), shared, items, size)
    size = choose_chunk_size(items, MAX_TRACED_CHUNK)
    if size == 1 or count_items(items) == 1:
        return map_in_program(mask_failed_gradients(fn), shared, load_batch(items), None)
    return map_in_program(
        vectorise(mask_failed_gradients(fn), False), shared, load_batch(items), size
    )


def map_chunks(fn: ItemFn, shared: Any, items: Any, min_size: int) -> Any:
    """Apply `fn(shared, chunk)` to chunks of at least `min_size` items, and stack the results."""
    size = max(choose_chunk_size(items), min_size)
    if _runs_in_program(shared, items):
        return map_in_program(fn, shared, load_batch(items), size)
    if is_cpu_backend() and size > MAX_CPU_CHUNK:
        size = min(size, count_items(items) or 1)
    return _map_on_host(fn, shared, items, size)


def load_batch(batch: Any) -> Any:
    """Return the whole batch as plain arrays, on every process."""
    if isinstance(batch, LazyBatch):
        return map_items(*batch)
    return jax.tree.map(_load_leaf, batch)


def load_item(batch: Any, index: Any) -> Any:
    """Return one item of any batch as plain arrays."""
    if is_traced((batch, index)):
        return get_item(load_batch(batch), index)
    single = load_batch(select_items(batch, np.array([index])))
    return jax.device_put(jax.tree.map(lambda x: np.asarray(x)[0], single))


def cache_if_fits(batch: Any) -> Any:
    """Return the batch, cached for repeated passes if it fits in memory.

    A CPU caches the computed items. An accelerator is limited by transfers, and caches the source.
    """
    if not isinstance(batch, LazyBatch):
        return batch
    if not is_cpu_backend():
        if isinstance(batch.items, LazyBatch):
            return batch
        return batch._replace(items=jax.tree.map(make_resident, batch.items))
    local_mask = get_local_mask(batch)
    local = get_local_indices(local_mask, count_items(batch))
    if len(local) * count_item_bytes(batch) > MAX_CACHE_BYTES:
        return batch
    with executor.enter_host_context():
        values = build_item_executor(batch).run_and_stack(local)
    if local_mask is None:
        return values
    return jax.tree.map(partial(LazyArray.from_local_rows, local_mask=local_mask), values)


def _runs_in_program(shared: Any, items: Any) -> bool:
    """Return whether the operands are traced, or the caller has sharded the items on a mesh."""
    shardings = (x.sharding for x in jax.tree.leaves(items) if isinstance(x, jax.Array))
    return is_traced((shared, items)) or any(
        isinstance(s, NamedSharding) and not s.is_fully_replicated for s in shardings
    )


def build_item_executor(batch: LazyBatch) -> ChunkExecutor:
    fn, shared, items = fuse_with_source(*batch)
    size = choose_dispatch_size(items)
    return ChunkExecutor(vectorise(fn, size == 1), shared, items, size)


def _load_leaf(array: Any) -> Any:
    return np.asarray(array) if isinstance(array, LazyArray) else array


def _map_on_host(fn: ItemFn, shared: Any, items: Any, size: int) -> Any:
    with executor.enter_host_context():
        is_single_device = len(executor.get_local_devices()) == 1 and get_local_mask(items) is None
        if is_single_device and count_items(items) == size:
            return executor.call_on_chunk(fn, shared, load_batch(items))
        if is_resident(items):
            weights = np.ones(count_items(items), np.float32)
            _, results = run_resident_pass(_build_map_step(fn), shared, items, weights, size)
        else:
            runner = ChunkExecutor(fn, shared, items, size)
            results = executor.release_placement(runner.run_and_stack(runner.local_indices))
        if get_local_mask(items) is None:
            return results
        return jax.device_put(jax.tree.map(partial(gather_rows, items), results))


def gather_rows(items: Any, local: Any) -> Any:
    """Return the rows of all processes, given the `local` ones."""
    if (local_mask := get_local_mask(items)) is None:
        return local
    return np.asarray(LazyArray.from_local_rows(np.asarray(local), local_mask))


@cache
def vectorise(fn: ItemFn, is_single_item: bool) -> ItemFn:
    if not is_single_item:
        return jax.vmap(fn, in_axes=(None, 0))
    return lambda shared, chunk: get_item(fn(shared, get_item(chunk, 0)), None)


@cache
def _build_map_step(fn: ItemFn) -> StepFn:
    return lambda shared, chunk, _: (None, fn(shared, chunk))
