"""Lazy batches, and queries on a batch that do not compute it."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from geomjax._core.compilation import CachedProgram
from geomjax._core.fusion import materialise
from geomjax._core.validation import is_traced
from geomjax.batching import distributed
from geomjax.batching.lazy_array import LazyArray

ItemFn = Callable[[Any, Any], Any]

_MIN_PADDED_LENGTH = 64  # items


class LazyBatch(NamedTuple):
    """The batch of `fn(shared, item)`, recomputed in each pass and never stored."""

    fn: ItemFn
    shared: Any
    items: Any


def count_items(batch: Any) -> int:
    """Return the number of items."""
    return len(jax.tree.leaves(get_source(batch))[0])


def get_item(batch: Any, index: Any) -> Any:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda x: x[index], batch)


def select_items(batch: Any, rows: np.ndarray) -> Any:
    """Return the batch of the items at `rows`, without a copy unless it is traced."""
    if isinstance(batch, LazyBatch):
        return batch._replace(items=select_items(batch.items, rows))
    return get_item(batch if is_traced(batch) else jax.tree.map(LazyArray.from_array, batch), rows)


def pair_items(batch: Any, others: Any) -> Any:
    """Return the batch of pairs of an item and its row of `others`."""
    if isinstance(batch, LazyBatch):
        return LazyBatch(_apply_to_first(batch.fn), batch.shared, pair_items(batch.items, others))
    return batch, others


def pad_batch(batch: Any, weights: Any, *operands: Any) -> tuple[Any, Any]:
    """Pad a batch with copies of zero weight, so that many lengths share one compilation.

    Lengths become multiples of 64 with at most three significant bits. Nothing is padded if the
    batch, its weights or the other `operands` of the computation are traced.
    """
    item_count = len(weights)
    multiple = max(1 << max(item_count.bit_length() - 3, 0), _MIN_PADDED_LENGTH)
    if is_traced((batch, weights, operands)) or not (padding_count := -item_count % multiple):
        return batch, weights
    rows = np.append(np.arange(item_count), np.full(padding_count, weights.argmax()))
    padded = jax.tree.map(lambda x: np.asarray(x).take(rows, axis=0), batch)
    return padded, np.append(weights, np.zeros(padding_count, weights.dtype))


def get_source(batch: Any) -> Any:
    """Return the pytree from which a batch is computed, or the batch itself."""
    return get_source(batch.items) if isinstance(batch, LazyBatch) else batch


def fuse_with_source(fn: ItemFn, shared: Any, batch: Any) -> LazyBatch:
    """Express `fn` over a batch as one function over the batch's source."""
    if isinstance(batch, LazyBatch):
        return fuse_with_source(_compose(fn, batch.fn), (shared, batch.shared), batch.items)
    return LazyBatch(fn, shared, batch)


def infer_item_layout(batch: Any) -> Any:
    """Return the pytree of one item, with the shape and dtype of each leaf."""
    if isinstance(batch, LazyBatch):
        return infer_result_layout(batch.fn, batch.shared, infer_item_layout(batch.items))
    canonical = jax.dtypes.canonicalize_dtype
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], canonical(x.dtype)), batch)


def infer_result_layout(fn: ItemFn, shared: Any, item: Any) -> Any:
    """Return the layout of `fn(shared, item)`."""
    return infer_layout_cached(partial(call_jitted.eval_shape, fn), fn, shared, item)


def infer_layout_cached(eval_shape: Callable[..., Any], key: Any, *args: Any) -> Any:
    """Return `eval_shape(*args)`, cached under `key`: it is slower than a small pass."""
    leaves, structure = jax.tree.flatten(args)
    types: Any = tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves)
    slot = _get_layout_slot(key, structure, types, jax.dtypes.canonicalize_dtype(float))
    if not slot:
        slot.append(eval_shape(*args))
    return slot[0]


@lru_cache(maxsize=1024)
def _get_layout_slot(*key: Any) -> list[Any]:
    return []


def count_item_bytes(batch: Any) -> int:
    return sum(prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(infer_item_layout(batch)))


def get_local_mask(batch: Any) -> np.ndarray | None:
    """Return the mask of this process's items, or None if the batch is not distributed."""
    masks = (x.local_mask for x in jax.tree.leaves(get_source(batch)) if isinstance(x, LazyArray))
    return next((mask for mask in masks if mask is not None), None)


def broadcast_if_distributed[Tree](batch: Any, tree: Tree) -> Tree:
    """Broadcast `tree` from process 0 if `batch` is distributed.

    Different processors round differently, and all processes must take the same branch.
    """
    if get_local_mask(batch) is None or is_traced(tree):
        return tree
    return distributed.broadcast_from_main(tree)


@partial(CachedProgram, static_argnums=0)
def call_jitted(fn: ItemFn, shared: Any, item: Any) -> Any:
    return fn(shared, item)


@cache
def _compose(outer: ItemFn, inner: ItemFn) -> ItemFn:
    return lambda shared, item: outer(shared[0], materialise(inner(shared[1], item)))


@cache
def _apply_to_first(fn: ItemFn) -> ItemFn:
    return lambda shared, pair: (fn(shared, pair[0]), pair[1])
