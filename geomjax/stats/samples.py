"""Validation and subsampling of batches of points and their weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from geomjax._core.dtypes import as_floats, get_float_dtype
from geomjax._core.validation import is_traced
from geomjax.batching import LazyArray, LazyBatch, count_items, infer_item_layout
from geomjax.batching.batches import count_item_bytes
from geomjax.batching.modes import as_array
from geomjax.errors import InputError
from geomjax.manifolds import Euclidean, Manifold, Point
from geomjax.stats.covariates import as_numbers

SAMPLE_SIZE = 256  # points of a large batch that the early iterations use
MAX_RESIDENT_ELEMENTS = 2**27  # of all tangent vectors; above this, tests use the leading modes

_MAX_SMALL_ITEM_BYTES = 2**13  # per point; batches of such points run as one compiled program


def validate_batch(points: Point) -> Point:
    """Return a non-empty batch as floating-point arrays with a common leading axis."""
    leaves = jax.tree.leaves(points)
    if isinstance(points, LazyBatch) or any(isinstance(leaf, LazyArray) for leaf in leaves):
        return points
    lengths = {jnp.shape(leaf)[:1] for leaf in leaves}
    if isinstance(points, list) or len(lengths) != 1 or lengths & {(), (0,)}:
        raise InputError(
            "Expected a batch of at least one point, with a leading axis on every leaf. Encode the "
            "shapes together, or stack points with jax.tree.map."
        )
    return as_floats(points)


def validate_two_blocks(
    manifold: Manifold, points: Point, other_manifold: Manifold | None, others: Point
) -> list[tuple[Manifold, Point]]:
    """Validate two batches of the same subjects. Without a manifold, `others` are numbers."""
    if other_manifold is None:
        others = as_numbers(others)
        other_manifold = Euclidean(*others.shape[1:])
    points, others = validate_batch(points), validate_batch(others)
    if count_items(points) != count_items(others):
        raise InputError(
            f"points and others must have equal lengths, got {count_items(points)} and "
            f"{count_items(others)} subjects."
        )
    return [(manifold, points), (other_manifold, others)]


def is_batch(points: Point, example: Point) -> bool:
    """Return whether `points` has one more axis than the single point `example`."""
    if isinstance(points, LazyBatch):
        return True
    return np.ndim(jax.tree.leaves(points)[0]) > np.ndim(jax.tree.leaves(example)[0])


def has_small_items(points: Point) -> bool:
    """Return whether `points` is loaded, with items so small that dispatch would dominate."""
    is_loaded = all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(points))
    return is_loaded and count_item_bytes(points) <= _MAX_SMALL_ITEM_BYTES


def validate_weights(weights: ArrayLike | None, point_count: int) -> Any:
    """Return one floating-point weight per point, on the host unless they are traced."""
    array = as_array(np.ones(point_count) if weights is None else weights, float) * 1.0
    if array.shape != (point_count,):
        raise InputError(
            f"weights must hold one weight for each of {point_count} points, got shape "
            f"{array.shape}."
        )
    if not is_traced(array) and not (np.min(array) >= 0 and 0 < np.sum(array) < np.inf):
        raise InputError("weights must be finite and not negative, and not all zero.")
    return array


def normalise_weights(weights: ArrayLike | None, points: Point) -> Any:
    """Return one validated weight per point, scaled to sum to 1."""
    weights = validate_weights(weights, count_items(points))
    return (weights / weights.sum()).astype(get_float_dtype(infer_item_layout(points)))


def sample_rows(weights: np.ndarray, size: int) -> np.ndarray:
    """Return up to `size` sorted indices of nonzero weight, drawn with a fixed seed."""
    rows = np.flatnonzero(weights)
    return np.sort(np.random.default_rng(0).permutation(rows)[:size])


def is_large(weights: np.ndarray) -> bool:
    """Return whether the batch is large enough to start an iteration from a subsample."""
    return int(np.count_nonzero(weights)) > 2 * SAMPLE_SIZE
