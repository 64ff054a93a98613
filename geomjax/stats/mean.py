"""The weighted mean of points on a manifold."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import cast, get_float_dtype
from geomjax.batching import weighted_sum
from geomjax.batching.modes import as_array
from geomjax.manifolds import Manifold, Point
from geomjax.manifolds.group_factors import find_far_factors
from geomjax.solvers import Solution
from geomjax.stats.barycentre import compute_barycentre, find_barycentre

SUM_ERROR_FACTOR = 1000  # squared error scale of a sum of logarithms, as a multiple of the variance
NO_MEAN_REMEDY = "The samples hold NaN, or lie too far apart to have one mean."


def frechet_mean(
    manifold: Manifold,
    points: Point,
    weights: Float[ArrayLike, " N"] | None = None,
    *,
    max_steps: int = 100,
) -> Solution[Point]:
    """Compute the weighted mean: the point μ with Σ wᵢ log(μ, pᵢ) = 0.

    On a Riemannian manifold this is the Fréchet mean, which minimises Σ wᵢ d(μ, pᵢ)² (Karcher,
    1977). On `GL3` it is the bi-invariant mean (Pennec and Arsigny, 2013). The iteration μ ← exp(μ,
    Σ wᵢ log(μ, pᵢ)) runs until its step is at the level of rounding error. Derivatives are
    implicit.

    On `GL3` the equation can lack a solution, as for a thin triangle that flips in some shapes. In
    a power of `GL3`, up to 1% of the factors may then take the mean of their polar factors instead.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        weights: (N,) non-negative weights, which are scaled to sum to 1. By default all are equal.
        max_steps: The maximum number of iterations.

    Returns:
        A `Solution` whose value is the mean.

    Raises:
        InputError: If `points` is not a batch, or `weights` is invalid.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [2.0, 1.0], [4.0, 0.0], [6.0, 1.0]])
        >>> gj.frechet_mean(gj.Euclidean(2), points).value_or_raise().tolist()
        [3.0, 0.5]
    """
    return compute_barycentre(compute_mean_update, manifold, points, weights, max_steps)


def find_mean(manifold: Manifold, points: Point, weights: Any, **options: Any) -> Solution[Point]:
    """`frechet_mean` with the options of `find_barycentre`."""
    return find_barycentre(compute_mean_update, manifold, points, weights, **options)


def find_mean_or_raise(
    manifold: Manifold,
    points: Point,
    weights: ArrayLike | None = None,
    name: str = "The mean",
    **options: Any,
) -> Point:
    """Return the mean, or raise a `ConvergenceError` that calls it `name`."""
    return find_mean(manifold, points, weights, **options).value_or_raise(name, NO_MEAN_REMEDY)


def compute_mean_step(
    manifold: Manifold, p: Point, points: Point, weights: Any
) -> tuple[Array, Array]:
    """Return Σ wᵢ log(p, pᵢ), which is minus the gradient at `p`, and Σ wᵢ d(p, pᵢ)²."""
    return weighted_sum(_compute_log_and_square, (manifold, p), points, weights)


def log_at(base: tuple[Manifold, Point], q: Point) -> Array:
    return base[0].log(cast(base[1], get_float_dtype(q)), q)


def compute_group_residual(
    base: tuple[Manifold, Point], x: Array, fitted: Point, q: Point, is_far: Any = False
) -> Array:
    """Return the residual of a fit on a `LieGroup`: the logarithm of `q` at `fitted`.

    That is discontinuous at a rotation by π. Factors that are far from the mean, or marked in
    `is_far`, use the tangent space at the mean instead, in which `fitted` has the coordinates `x`.
    """
    manifold, tangent = base[0], log_at(base, q)
    is_far = is_far | find_far_factors(manifold, tangent)
    return jnp.where(is_far, tangent - x, manifold.log(fitted, q))


@jax.checkpoint
def _compute_log_and_square(base: tuple[Manifold, Point], q: Point) -> tuple[Array, Array]:
    return base[0].log_and_square(cast(base[1], get_float_dtype(q)), q)


def compute_mean_update(
    manifold: Manifold, p: Point, points: Point, weights: Any, _: Array
) -> tuple[Array, Array]:
    """The mean's `UpdateFn`."""
    step, variance = compute_mean_step(manifold, p, points, weights)
    return step, SUM_ERROR_FACTOR * as_array(variance)
