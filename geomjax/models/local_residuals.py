"""The per-vertex residual test, for spikes and swapped vertices.

A vertex's residual is the mean absolute change of the distances to its nearest neighbours in the
mean shape, at equal size. It does not depend on pose, and hardly on bending.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.dtypes import cast
from geomjax._core.fusion import materialise, unfused_sum
from geomjax.batching import LazyArray, map_items, select_items
from geomjax.mesh import Cohort
from geomjax.mesh.probes import list_structure_indices
from geomjax.spaces import ShapeSpace
from geomjax.sparse.segment_sum import put_indices, take
from geomjax.stats import samples

_NEIGHBOUR_COUNT = 6  # nearest vertices in the mean shape
_MIN_SCALE = 1e-3  # of a vertex's usual residual, relative to the mean neighbour distance
MIN_SWAP_GAIN = 2  # above which two landmarks count as swapped
# With fewer landmarks an exchange often fits by chance. With more, the residual suffices.
_SWAP_TEST_COUNTS = range(5, 65)


class LocalResiduals(NamedTuple):
    """For each shape: the largest residual over its usual value, and its worst vertex.

    `swap_gains` are the factors by which the best exchange of two landmarks reduces the squared
    error of all distances, or 1 where that is not tested.
    """

    ratios: np.ndarray
    vertex_indices: np.ndarray
    swap_gains: np.ndarray


class ResidualTest:
    """The neighbourhoods of `mean_shape`, against which shapes of `space` are compared."""

    def __init__(self, space: ShapeSpace, mean_shape: Any):
        from scipy.spatial import KDTree

        self._space, mean = space, np.asarray(mean_shape, float)
        self._mean = mean
        neighbours = np.tile(np.arange(len(mean)), (_NEIGHBOUR_COUNT, 1))
        for _, members in list_structure_indices(len(mean), space.used, space.structures):
            count = min(_NEIGHBOUR_COUNT, len(members) - 1)
            ranks = list(range(1, count + 2))
            nearest = KDTree(mean[members]).query(mean[members], ranks)[1]
            neighbours[:count, members] = members[nearest[:, 1:].T]
        lengths = np.linalg.norm(mean[neighbours] - mean, axis=-1)
        expected = jax.device_put((lengths / lengths.mean()).astype(np.float32))
        self._shared = put_indices(neighbours), expected

    def estimate_scales(self, cohort: Cohort) -> np.ndarray:
        """Return each vertex's usual residual: its median over a sample, plus the overall one."""
        rows = samples.sample_rows(np.ones(len(cohort)), samples.SAMPLE_SIZE)
        sample = select_items(self._space.prepare(cohort), rows)
        residuals = np.asarray(map_items(_compute_residuals, self._shared, sample))
        residuals = residuals[np.isfinite(residuals).all(axis=1)]
        medians = np.median(residuals, axis=0) if len(residuals) else np.zeros(residuals.shape[1])
        overall = np.median(medians[medians > 0]) if medians.any() else 0
        return np.maximum(medians + overall, _MIN_SCALE).astype(float).round(6)  # stored as JSON

    def measure(self, cohort: Cohort, scales: Any) -> LocalResiduals:
        """Return the worst vertex of each shape, given the (V,) usual residuals `scales`."""
        worst = map_items(find_worst_vertex, self.prepare(scales), self._space.prepare(cohort))
        ratios, vertex_indices = np.asarray(worst[0], float), np.asarray(worst[1], int)
        return self.add_swaps(cohort, LocalResiduals(ratios, vertex_indices, np.ones(len(cohort))))

    def prepare(self, scales: Any) -> tuple[Any, Any]:
        """Return the first argument of `find_worst_vertex`."""
        return self._shared, jax.device_put(np.asarray(scales, np.float32))

    def add_swaps(self, cohort: Cohort, residuals: LocalResiduals) -> LocalResiduals:
        """Return `residuals` with the results of the swap test, where that applies."""
        ratios, vertex_indices, gains = residuals
        if not len(self._space.faces) and len(self._mean) in _SWAP_TEST_COUNTS:
            shapes = LazyArray.from_array(self._space.prepare(cohort))
            gains, landmarks = shapes.map_blocks(partial(_test_swaps, self._mean)).T
            vertex_indices = np.where(gains > MIN_SWAP_GAIN, landmarks, vertex_indices).astype(int)
        return LocalResiduals(ratios, vertex_indices, gains)


def find_worst_vertex(test: tuple[Any, Array], vertices: Array) -> tuple[Array, Array]:
    """Return one shape's largest residual over its usual value, and its worst vertex."""
    residuals = materialise(_compute_residuals(test[0], vertices))
    relative = materialise(residuals / test[1].astype(residuals.dtype))
    # A large spike displaces its vertex in the mean, which inflates that vertex's scale.
    return relative.max(), jnp.argmax(relative * residuals)


def _compute_residuals(shared: tuple[Array, Array], vertices: Array) -> Array:
    neighbours, expected = cast(shared, vertices.dtype)
    x, y, *z = ((take(axis, neighbours) - axis) ** 2 for axis in jnp.unstack(vertices, axis=1))
    lengths = materialise(jnp.sqrt(sum(z, x + y)))
    residuals = jnp.abs(lengths * (lengths.size / unfused_sum(lengths)) - expected)
    return sum(jnp.unstack(residuals), jnp.zeros((), residuals.dtype)) / len(residuals)


def _test_swaps(mean: np.ndarray, shapes: Any) -> np.ndarray:
    """Return (N, 2): the largest gain from exchanging two landmarks, and the first of the two."""

    def compute_distances(x: np.ndarray) -> np.ndarray:
        x = x - x.mean(axis=1, keepdims=True)
        squares = np.vecdot(x, x)
        distances = np.sqrt(np.abs(squares[:, None] + squares[..., None] - 2 * x @ x.mT))
        return distances / distances.mean(axis=(1, 2), keepdims=True)

    with np.errstate(all="ignore"):
        actual, expected = map(compute_distances, (np.asarray(shapes, float), mean[None]))
        errors = np.square(actual - expected).sum(axis=(1, 2))
        # Exchanging i and j changes the error by 4 Σₖ (dᵢₖ - dⱼₖ)(Dᵢₖ - Dⱼₖ), over k ≠ i, j.
        products = actual @ expected
        diagonal = np.einsum("nii->ni", products)
        sums = diagonal[:, None] + diagonal[..., None] - products - products.mT
        changes = 4 * (sums - 2 * actual * expected).reshape(len(shapes), len(mean) ** 2)
        gains = errors / np.maximum(errors + changes.min(axis=1), _MIN_SCALE**2)
    return np.column_stack([np.fmax(gains, 1), changes.argmin(axis=1) // len(mean)])
