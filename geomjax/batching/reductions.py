"""Passes that sum over a batch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from geomjax._core.compat import LONG_PRODUCT_OPTIONS
from geomjax._core.compilation import CachedProgram
from geomjax._core.fusion import is_cpu_backend
from geomjax._core.validation import is_traced
from geomjax.batching import distributed, executor
from geomjax.batching.batches import (
    ItemFn,
    LazyBatch,
    count_item_bytes,
    fuse_with_source,
    get_item,
    get_local_mask,
    select_items,
)
from geomjax.batching.chunks import (
    choose_chunk_size,
    sum_in_program,
)
from geomjax.batching.executor import ChunkExecutor
from geomjax.batching.passes import build_item_executor, gather_rows, load_batch, vectorise
from geomjax.batching.resident import StepFn, is_resident, run_resident_pass

_MIN_SUM_CHUNK, _MAX_SUM_CHUNK = 8, 256  # items per dispatch of a weighted sum on a CPU
_BLOCK_BYTES = 2**27  # target size of a block for matrix products on a CPU
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 64, 256  # items per block


def weighted_sum(fn: ItemFn, shared: Any, items: Any, weights: Any) -> Any:
    """Return Σ weights[i] · fn(shared, items[i]), with an error independent of the length."""
    if is_traced((shared, items, weights)):
        fn, shared, items = fuse_with_source(_omit_rows(fn), shared, items)
        return sum_in_program(fn, shared, load_batch(items), weights)[0]
    rows = np.flatnonzero(weights := np.asarray(weights))
    return sum_and_map(_omit_rows(fn), shared, select_items(items, rows), weights[rows])[0]


def sum_and_map(fn: ItemFn, shared: Any, items: Any, weights: np.ndarray) -> tuple[Any, Any]:
    """For `term, row = fn(shared, item)`, return Σ weights[i] · term and the rows, in one pass.

    This pass cannot be traced. The rows are returned on the host.
    """
    fn, shared, items = fuse_with_source(fn, shared, items)
    size = max(choose_chunk_size(items, _MAX_SUM_CHUNK), _MIN_SUM_CHUNK)
    with executor.enter_host_context():
        if is_resident(items):
            total, rows = run_resident_pass(_build_sum_step(fn), shared, items, weights, size)
        else:
            total, rows = _stream_sum(fn, shared, (items, weights), size)
        rows = jax.tree.map(lambda y: gather_rows(items, np.asarray(y)), rows)
        return _sum_over_processes(items, total), rows


def _stream_sum(fn: ItemFn, shared: Any, weighted_items: Any, size: int) -> tuple[Any, Any]:
    runner = ChunkExecutor(_build_chunk_sum(fn), shared, weighted_items, size)
    (layout, row_layout), local = runner.infer_layout(), runner.local_indices
    total = jax.tree.map(lambda y: np.zeros(y.shape[1:]), layout)
    rows = jax.tree.map(lambda y: np.empty((len(local), *y.shape[1:]), y.dtype), row_layout)

    def sum_span(span: slice) -> Any:
        sums, results = runner.run_chunk(local[span], _zero_padding_weights)
        for output, value in zip(*map(jax.tree.leaves, (rows, results)), strict=True):
            output[span] = np.asarray(value)[: span.stop - span.start]
        return jax.tree.map(np.asarray, sums)

    for sums in runner.map_spans(sum_span, len(local)):
        for output, by_device in zip(*map(jax.tree.leaves, (total, sums)), strict=True):
            for value in by_device:
                output += value
    return jax.tree.map(lambda x, y: x.astype(y.dtype), total, layout), rows


@executor.enter_host_context()
def fold_blocks(step: StepFn, shared: Any, batch: LazyBatch, weights: ArrayLike) -> tuple[Any, Any]:
    """Apply `term, rows = step(shared, block, weights)` to large blocks of computed items.

    This pass is for matrix products, and cannot be traced. Padding has zero weight.

    Returns:
        The sum of the terms, and the rows of all items on the host.
    """
    (fn, item_shared, items), weights = fuse_with_source(*batch), np.asarray(weights)
    if is_resident(items):
        operands = (shared, item_shared), items, weights, choose_chunk_size(items)
        total, results = run_resident_pass(_build_fold_step(step, fn), *operands)
        return _sum_over_processes(items, total), gather_rows(items, np.asarray(results))

    runner = build_item_executor(batch)
    size = runner.size
    if is_cpu_backend():
        target_size = np.clip(
            _BLOCK_BYTES // count_item_bytes(batch), _MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE
        )
        size *= max(int(target_size) // size, 1)
    block = jax.tree.map(lambda y: y.update(shape=(size, *y.shape[1:])), runner.infer_layout())
    term, layout = jax.eval_shape(step, shared, block, np.zeros(size, weights.dtype))
    total = jax.tree.map(lambda y: np.zeros(y.shape, y.dtype), term)
    shared, total = jax.device_put(executor.replicate_on_devices((shared, total)))
    add_step = _build_accumulator(step, is_cpu_backend())
    results = [np.empty((0, *layout.shape[1:]), layout.dtype)]
    for start in range(0, len(runner.local_indices), size):
        rows = runner.local_indices[start : start + size]
        pad_width = 0, size - len(rows)
        block = (
            runner.run_and_stack(np.pad(rows, pad_width, "edge")),
            np.pad(weights[rows], pad_width),
        )
        # Waiting only now lets this block be read while the previous one is multiplied.
        results[-1] = np.asarray(results[-1])
        total, result = add_step(shared, total, *executor.shard_over_devices(block))
        results.append(result)
    total = _sum_over_processes(items, executor.release_placement(total))
    return total, gather_rows(items, np.concatenate(results)[: len(runner.local_indices)])


def _sum_over_processes(items: Any, total: Any) -> Any:
    return jax.device_put(
        total if get_local_mask(items) is None else distributed.all_reduce_sum(total)
    )


def _zero_padding_weights(chunk: tuple[Any, np.ndarray], item_count: int) -> tuple[Any, np.ndarray]:
    items, weights = chunk
    return items, weights * (np.arange(len(weights)) < item_count)


@cache
def _build_chunk_sum(fn: ItemFn) -> ItemFn:
    def sum_chunk(shared: Any, chunk: Any) -> tuple[Any, Any]:
        total, rows = sum_in_program(fn, shared, *chunk)
        return get_item(total, None), rows

    return sum_chunk


@cache
def _omit_rows(fn: ItemFn) -> ItemFn:
    return lambda shared, item: (fn(shared, item), None)


@cache
def _build_sum_step(fn: ItemFn) -> StepFn:
    return partial(sum_in_program, fn)


@cache
def _build_fold_step(step: StepFn, fn: ItemFn) -> StepFn:
    compute_items = vectorise(fn, False)
    return lambda shared, chunk, weights: step(shared[0], compute_items(shared[1], chunk), weights)


@cache
def _build_accumulator(step: StepFn, is_cpu: bool) -> Callable[..., tuple[Any, Any]]:
    def add_step(shared: Any, total: Any, block: Any, weights: Any) -> tuple[Any, Any]:
        term, rows = step(shared, block, weights)
        return jax.tree.map(jnp.add, total, term), rows

    options = LONG_PRODUCT_OPTIONS if is_cpu else None
    return CachedProgram(add_step, donate_argnums=1, compiler_options=options)
