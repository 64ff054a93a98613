"""The non-public names of JAX, XLA and Equinox, so that an upgrade has one file to check."""

from typing import Any

from equinox.internal import unvmap_any
from jax._src import compilation_cache
from jax._src.config import trace_context
from jax._src.core import trace_state_clean
from jax._src.lru_cache import LRUCache
from jax.core import Tracer, eval_context, eval_jaxpr
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# Keep each loop on one core, and schedule loops so that they reuse the buffers in its cache.
SINGLE_CORE_OPTIONS = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# Leave matrix products to Eigen, which is 1.5x faster than YNNPACK for very long rows.
LONG_PRODUCT_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}

__all__ = [
    "LONG_PRODUCT_OPTIONS",
    "SINGLE_CORE_OPTIONS",
    "LRUCache",
    "Primitive",
    "Tracer",
    "ad",
    "batching",
    "compilation_cache",
    "eval_context",
    "eval_jaxpr",
    "mlir",
    "trace_context",
    "trace_state_clean",
    "unvmap_any",
]


def get_missing_field() -> Any:
    """Return the sentinel in the tree structure of an Equinox module."""
    from equinox._module._flatten import MISSING

    return MISSING


def get_cache_entries(device: Any) -> Any:
    """Return the store of JAX's persistent compilation cache, or None if it is disabled."""
    return compilation_cache._get_cache(device.client)


def describe_topology(devices: list[Any]) -> bytes:
    """Return what XLA knows of `devices`, which includes a CPU's instruction set."""
    from jax._src.lib import xla_client

    return xla_client.get_topology_for_devices(devices).serialize()
