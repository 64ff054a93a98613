"""Distances between all pairs of points."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from geomjax._core.dtypes import safe_sqrt
from geomjax.batching import load_batch, map_chunks, map_items
from geomjax.manifolds import Manifold, Point
from geomjax.stats.samples import validate_batch


def pairwise_distances(
    manifold: Manifold, points: Point, others: Point | None = None
) -> Float[Array, "N M"]:
    """Compute the geodesic distances between all pairs of points, which are loaded into memory.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        others: A batch of M points. By default `points`, which gives an exactly symmetric matrix
            with a zero diagonal.

    Returns:
        (N, M) distances.

    Raises:
        InputError: If `points` or `others` is not a batch.

    Examples:
        >>> gj.pairwise_distances(gj.Euclidean(2), jnp.array([[0.0, 0.0], [3.0, 4.0]])).tolist()
        [[0.0, 5.0], [5.0, 0.0]]
    """
    points = validate_batch(points)
    columns = load_batch(points if others is None else validate_batch(others))
    squared_distances = map_chunks(
        _compute_rows, (manifold, columns), columns if others is None else load_batch(points), 1
    )
    if others is None:
        squared_distances = (squared_distances + squared_distances.T) * (
            0.5 - 0.5 * jnp.eye(len(squared_distances), dtype=squared_distances.dtype)
        )
    return safe_sqrt(squared_distances)


def _compute_rows(shared: tuple[Manifold, Point], chunk: Point) -> Array:
    manifold, columns = shared
    return lax.map(lambda p: map_items(_compute_squared_distance, (manifold, p), columns), chunk)


def _compute_squared_distance(base: tuple[Manifold, Point], q: Point) -> Array:
    return base[0].squared_dist(base[1], q)
