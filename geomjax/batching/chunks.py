"""Chunk sizes, and passes that run inside one compiled program."""

from functools import partial
from math import ceil, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax._core.fusion import is_cpu_backend
from geomjax.batching.batches import ItemFn, count_items, get_item
from geomjax.batching.sharding import map_over_shards

CPU_ELEMENTS = 2**15  # input elements per chunk; the intermediates then fit in a core's cache
ACCELERATOR_ELEMENTS = 2**24  # input elements per chunk, enough to saturate an accelerator
MAX_CPU_CHUNK = 32  # items; limits the padding of a short batch of small items
MAX_TRACED_CHUNK = 128  # items; under tracing, chunks are sized to need almost no padding

_LONG_BATCH = 512  # items; a longer batch of small items uses chunks of up to this size
_LONG_ELEMENTS = 2**17  # input elements per chunk of such a batch
_MAX_PLAIN_TERMS = 32  # terms; a longer sum uses Kahan compensation


def choose_chunk_size(items: Any, max_cpu_size: int = MAX_CPU_CHUNK) -> int:
    """Return the number of items to compute at once."""
    if is_cpu_backend():
        return min(max(CPU_ELEMENTS // _count_item_elements(items), 1), max_cpu_size)
    return max(ACCELERATOR_ELEMENTS // _count_item_elements(items), 1)


def choose_dispatch_size(items: Any) -> int:
    """Return the size of chunks that are dispatched separately.

    A dispatch costs more than 32 small items, so these use larger chunks, in only three sizes to
    limit recompilation.
    """
    size, item_count = choose_chunk_size(items), count_items(items)
    if not is_cpu_backend() or size < MAX_CPU_CHUNK or item_count <= size:
        return size
    return (
        2 * size
        if item_count <= _LONG_BATCH
        else min(_LONG_ELEMENTS // _count_item_elements(items), _LONG_BATCH)
    )


def _count_item_elements(items: Any) -> int:
    return max(sum(prod(x.shape[1:]) for x in jax.tree.leaves(items)), 1)


@partial(jax.jit, static_argnums=(0, 3))
def map_in_program(fn: ItemFn, shared: Any, items: Any, size: int | None) -> Any:
    """Run `fn` on chunks of up to `size` items, or on bare items if `size` is None."""
    return map_over_shards(partial(_map_locally, fn, size), shared, items)


def _map_locally(fn: ItemFn, size: int | None, shared: Any, items: Any) -> Any:
    if size is None:
        return lax.map(partial(fn, shared), items)
    item_count = count_items(items)
    results = lax.map(
        partial(fn, shared), _split_into_chunks(items, _choose_even_size(item_count, size))
    )
    return jax.tree.map(lambda y: y.reshape(prod(y.shape[:2]), *y.shape[2:])[:item_count], results)


def sum_in_program(fn: ItemFn, shared: Any, items: Any, weights: Array) -> tuple[Any, Any]:
    """For `term, row = fn(shared, item)`, return Σ weights[i] · term and the stacked rows."""
    size = _choose_even_size(count_items(items), choose_chunk_size(items, MAX_TRACED_CHUNK))

    def sum_chunk(chunk: Any, weights: Array) -> tuple[Any, Any]:
        if size == 1:
            term, row = fn(shared, chunk)
            return jax.tree.map(lambda y: weights * y, term), get_item(row, None)
        terms, rows = jax.vmap(partial(fn, shared))(chunk)
        # A matrix product sums sequentially, so use several partial sums to limit rounding.
        sum_count = ceil(min(size, MAX_TRACED_CHUNK) / _MAX_PLAIN_TERMS)
        factors = weights * (np.arange(size) % sum_count == np.arange(sum_count)[:, None])
        contract = partial(jnp.tensordot, factors, axes=1, precision="highest")
        return jax.tree.map(lambda y: sum(contract(y)), terms), rows

    def add(total: Any, chunk: Any) -> tuple[Any, Any]:
        term, rows = sum_chunk(*chunk)
        return jax.tree.map(jnp.add, total, term), rows

    def add_compensated(sums: tuple[Any, Any], chunk: Any) -> tuple[Any, Any]:
        """Kahan summation: add the rounding error of the total to the next term."""
        total, compensation = sums
        term, rows = add(compensation, chunk)
        updated = jax.tree.map(jnp.add, total, term)
        return (updated, jax.tree.map(lambda t, a, b: t - (b - a), term, total, updated)), rows

    chunks = items, weights
    if size == count_items(items) > 1:
        return sum_chunk(*chunks)
    if size > 1:
        chunks = _split_into_chunks(items, size), _split_into_chunks(weights, size, "constant")
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_chunk, *get_item(chunks, 0))[0])
    if count_items(chunks) <= _MAX_PLAIN_TERMS:
        total, rows = lax.scan(add, zero, chunks)
    else:
        (total, _), rows = lax.scan(add_compensated, (zero, zero), chunks)
    return total, jax.tree.map(lambda y: lax.collapse(y, 0, 2)[: len(weights)], rows)


def _choose_even_size(item_count: int, limit: int) -> int:
    """Return a chunk size up to `limit` that needs little padding, or none: padding copies."""
    if not item_count:
        return 1
    min_chunk_count = ceil(item_count / limit)
    divisors = (n for n in range(min_chunk_count, 2 * min_chunk_count) if item_count % n == 0)
    return ceil(item_count / next(divisors, min_chunk_count))


def _split_into_chunks(items: Any, size: int, padding: str = "edge") -> Any:
    def split(x: Array) -> Array:
        if padding_count := -len(x) % size:
            x = jnp.pad(x, [(0, padding_count)] + [(0, 0)] * (x.ndim - 1), padding)
        return x.reshape(len(x) // size, size, *x.shape[1:])

    return jax.tree.map(split, items)
