"""Chunked execution of batches over devices and processes.

A batch is a `LazyBatch`, or a pytree whose leaves share a leading axis. A leaf may be a
`LazyArray`. Functions are called as `fn(shared, item)` and their compiled programs are cached by
identity, so they must be defined at the top level of a module or class.
"""

from geomjax.batching import distributed
from geomjax.batching.batches import (
    LazyBatch,
    broadcast_if_distributed,
    count_items,
    get_item,
    infer_item_layout,
    pad_batch,
    pair_items,
    select_items,
)
from geomjax.batching.executor import map_in_threads
from geomjax.batching.lazy_array import LazyArray
from geomjax.batching.passes import (
    cache_if_fits,
    load_batch,
    load_item,
    map_chunks,
    map_items,
)
from geomjax.batching.reductions import fold_blocks, sum_and_map, weighted_sum
from geomjax.batching.resident import make_resident

__all__ = [
    "LazyArray",
    "LazyBatch",
    "broadcast_if_distributed",
    "cache_if_fits",
    "count_items",
    "distributed",
    "fold_blocks",
    "get_item",
    "infer_item_layout",
    "load_batch",
    "load_item",
    "make_resident",
    "map_chunks",
    "map_in_threads",
    "map_items",
    "pad_batch",
    "pair_items",
    "select_items",
    "sum_and_map",
    "weighted_sum",
]
