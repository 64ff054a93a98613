"""The geometric median, a centre that is robust to outliers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import cast, get_float_dtype
from geomjax.batching import weighted_sum
from geomjax.manifolds import Manifold, Point
from geomjax.solvers import Solution
from geomjax.stats.barycentre import compute_barycentre

# In units of eps. Nearer to a sample, the distance is smoothed to a parabola.
_SMOOTHING_RADIUS = 64


def geometric_median(
    manifold: Manifold,
    points: Point,
    weights: Float[ArrayLike, " N"] | None = None,
    *,
    max_steps: int = 2000,
) -> Solution[Point]:
    """Compute the point μ that minimises Σ wᵢ d(μ, pᵢ), by Weiszfeld's iteration.

    The median remains bounded until outliers hold half of the weight. Within rounding error of a
    sample the distance is smoothed to a parabola, so that the iteration can converge to a sample.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        weights: (N,) non-negative weights, which are scaled to sum to 1. By default all are equal.
        max_steps: The maximum number of iterations.

    Returns:
        A `Solution` whose value is the median.

    Raises:
        InputError: If `points` is not a batch, or `weights` is invalid.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [1.0, 0.0], [100.0, 0.0]])
        >>> round(float(gj.geometric_median(gj.Euclidean(2), points).value[0]), 2)
        1.0
    """
    return compute_barycentre(_compute_update, manifold, points, weights, max_steps)


def _compute_update(
    manifold: Manifold, p: Point, points: Point, weights: Any, squared_error_scale: Array
) -> tuple[Array, Array]:
    return _normalise_step(
        *weighted_sum(_compute_term, (manifold, p, squared_error_scale), points, weights)
    )


@jax.checkpoint
def _compute_term(shared: tuple[Manifold, Point, Array], q: Point) -> tuple[Array, Array]:
    manifold, p, squared_error_scale = cast(shared, get_float_dtype(q))
    v, squared_distance = manifold.log_and_square(p, q)
    squared_scale = lax.stop_gradient(manifold.squared_rounding_scale(p) + squared_error_scale)
    squared_radius = (_SMOOTHING_RADIUS * jnp.finfo(v.dtype).eps) ** 2 * squared_scale
    is_distinct = squared_distance > squared_radius
    # The first step, whose error scale is zero, ignores the sample at which it starts.
    is_included = is_distinct | ((squared_error_scale > 0) & (squared_radius > 0))
    squared_distance = jnp.where(
        is_distinct, squared_distance, jnp.where(is_included, squared_radius, 1)
    )
    weight = is_included / jnp.sqrt(squared_distance)
    return weight * v, jnp.stack([weight, is_distinct * jnp.log(squared_distance), is_distinct])


@jax.jit
def _normalise_step(weighted_tangent: Array, sums: Array) -> tuple[Array, Array]:
    """Return the step, and the geometric mean of the distances as a robust error scale."""
    weight, log_sum, distinct_weight = sums
    mean_log = log_sum / jnp.where(distinct_weight > 0, distinct_weight, 1)
    squared_error_scale = jnp.where(distinct_weight > 0, jnp.exp(mean_log), 0)
    return weighted_tangent / jnp.where(weight > 0, weight, 1), squared_error_scale
