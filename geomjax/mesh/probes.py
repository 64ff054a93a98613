"""Small, deterministic samples of each shape's vertices, for checks on the host."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np

from geomjax._core.compat import eval_context
from geomjax._core.fusion import is_cpu_backend
from geomjax.batching import LazyArray
from geomjax.mesh.mesh import Structures

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def list_structure_indices(
    vertex_count: int, used: Any, structures: Structures
) -> list[tuple[str, np.ndarray]]:
    """Return each structure's name and the indices of its `used` vertices (all, if None)."""
    results, start = [], 0
    for name, count in structures if len(structures) > 1 else [("", vertex_count)]:
        indices = np.arange(start, start := start + count)
        results.append((name, indices if used is None else indices[np.asarray(used)[indices]]))
    return results


@lru_cache(maxsize=64)
def select_probe_indices(vertex_count: int, probe_count: int) -> np.ndarray:
    """Return up to `probe_count` quasi-random indices. A fixed stride could alias with a grid."""
    if vertex_count <= probe_count:
        return np.arange(vertex_count)
    return np.unique((np.arange(probe_count) * _GOLDEN_RATIO % 1 * vertex_count).astype(int))


def gather_vertices(shapes: Any, indices: np.ndarray) -> np.ndarray:
    """Return the vertices `indices` of concrete (..., V, d) shapes, without loading the rest."""
    if isinstance(shapes, LazyArray):
        return shapes.map_blocks(lambda block: np.asarray(block[:, indices]))
    if isinstance(shapes, jax.Array) and not is_cpu_backend():
        with eval_context():
            return np.asarray(_gather_on_device(shapes, indices))
    return np.asarray(shapes).take(indices, axis=-2)


_gather_on_device = jax.jit(lambda shapes, indices: shapes[..., indices, :])
