"""Exact principal geodesic analysis."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import cast, get_float_dtype, matmul
from geomjax.batching import count_items, load_batch, map_items
from geomjax.manifolds import Manifold, Point
from geomjax.manifolds.group_factors import is_riemannian
from geomjax.solvers import Solution, secant
from geomjax.stats.mean import SUM_ERROR_FACTOR, compute_group_residual, find_mean, log_at
from geomjax.stats.pca.eigenvectors import compute_principal_axes
from geomjax.stats.pca.tangent import TangentPCA, validate_mode_count
from geomjax.stats.samples import is_batch, normalise_weights, validate_batch

_MAX_STEPS = 200  # iterations per mode, and per projection


class PrincipalGeodesics(TangentPCA):
    """A `TangentPCA` whose scores locate the nearest point of exp(mean, span of the modes).

    Attributes:
        residual_variances: (K,) mean squared distances from the submanifolds of 1 to K modes.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [2.0, 1.0], [4.0, 0.0], [6.0, 1.0]])
        >>> pga = gj.principal_geodesics(gj.Euclidean(2), points, 1).value_or_raise()
        >>> pga.scores(points).shape
        (4, 1)
    """

    residual_variances: Float[Array, " K"]

    def scores(self, points: Point) -> Array:
        """Return the (K,) or (N, K) scores of `points`, with NaN where the projection fails."""
        return map_items(_project_point, self, points, batched=is_batch(points, self.mean))


class _Problem(NamedTuple):
    base: tuple[Manifold, Point]
    points: Point
    weights: Array
    previous_modes: Array  # the modes so far, then zeros


def principal_geodesics(
    manifold: Manifold,
    points: Point,
    n_modes: int,
    weights: Float[ArrayLike, " N"] | None = None,
    *,
    max_steps: int = _MAX_STEPS,
) -> Solution[PrincipalGeodesics]:
    """Fit nested geodesic submanifolds that minimise the squared distances to the points.

    This is exact principal geodesic analysis (Fletcher et al., 2004), which tangent PCA
    approximates. Each logarithm is replaced by its projection x minus the gradient of ½ d(exp(mean,
    x), p)², and the PCA is repeated to a fixed point. All logarithms are held in memory.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        n_modes: The number K of modes.
        weights: (N,) non-negative weights, which are scaled to sum to 1. By default all are equal.
        max_steps: The maximum number of iterations per mode.

    Returns:
        A `Solution` whose value is `PrincipalGeodesics`, with the report of the worst mode.

    Raises:
        InputError: If `n_modes` exceeds N - 1 or the dimension, or `weights` is invalid.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [2.0, 1.0], [4.0, 0.0], [6.0, 1.0]])
        >>> pga = gj.principal_geodesics(gj.Euclidean(2), points, 1).value_or_raise()
        >>> pga.modes.shape
        (1, 2)
    """
    points = validate_batch(points)
    n_modes = validate_mode_count(n_modes, count_items(points), manifold.intrinsic_dim)
    return _fit_modes(
        manifold, load_batch(points), normalise_weights(weights, points), max_steps, n_modes
    )


@partial(jax.jit, static_argnums=4)
def _fit_modes(
    manifold: Manifold, points: Point, weights: Array, max_steps: int, mode_count: int
) -> Solution[PrincipalGeodesics]:
    mean = find_mean(manifold, points, weights)
    base = manifold, mean.value
    tangents = map_items(log_at, base, points)
    total = matmul(weights, jnp.sum(tangents * tangents, axis=1))
    squared_scale = len(tangents) * (
        manifold.squared_rounding_scale(mean.value) + SUM_ERROR_FACTOR * total
    )

    def add_mode(state: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Solution]:
        targets, modes = state
        problem = _Problem(base, points, weights, modes)
        solution = secant.find_root(_compute_residual, targets, problem, squared_scale, max_steps)
        mode, projections = _compute_next_mode(solution.value, problem)
        residual_variance = matmul(
            weights, map_items(_compute_squared_error, base, (projections, points))
        )
        return (solution.value, modes.at[i].set(mode)), solution.with_value(residual_variance)

    start = tangents, jnp.zeros((mode_count, manifold.dim), tangents.dtype)
    (targets, modes), solution = lax.scan(add_mode, start, jnp.arange(mode_count))
    variances = matmul(weights, matmul(targets, modes.T) ** 2)
    return Solution(
        PrincipalGeodesics(manifold, mean.value, modes, variances, total, solution.value),
        solution.converged.all() & mean.converged,
        solution.steps.max(initial=0),
        solution.residual.max(initial=0),
    )


def _compute_next_mode(targets: Array, problem: _Problem) -> tuple[Array, Array]:
    """Return the next mode, and the projections of `targets` onto all modes so far."""
    previous_projections = matmul(matmul(targets, problem.previous_modes.T), problem.previous_modes)
    mode = compute_principal_axes(targets - previous_projections, problem.weights, 1)[0][0]
    return mode, previous_projections + jnp.outer(
        matmul(targets - previous_projections, mode), mode
    )


def _compute_residual(targets: Array, problem: _Problem) -> Array:
    _, projections = _compute_next_mode(targets, problem)
    return (
        targets
        - projections
        + map_items(_compute_gradient, problem.base, (projections, problem.points))
    )


def _compute_squared_error(base: tuple[Manifold, Point], sample: tuple[Array, Point]) -> Array:
    (manifold, mean), (x, q) = base, sample
    return manifold.squared_dist(manifold.exp(mean, x), q)


def _compute_gradient(base: tuple[Manifold, Point], sample: tuple[Array, Point]) -> Array:
    """Return the gradient of the squared error in x, plus the normal component of x."""
    (manifold, mean), (x, q) = base, sample
    if not is_riemannian(manifold):
        return -compute_group_residual(base, x, manifold.exp(mean, x), q)
    return jax.grad(lambda x: _compute_squared_error(base, (x, q)))(x) / 2 + manifold.to_normal(
        mean, x
    )


def _compute_score_gradient(scores: Array, operands: tuple[PrincipalGeodesics, Point]) -> Array:
    fit, q = operands
    return matmul(
        fit.modes, _compute_gradient((fit.manifold, fit.mean), (matmul(scores, fit.modes), q))
    )


def _project_point(fit: PrincipalGeodesics, q: Point) -> Array:
    fit = cast(fit, get_float_dtype(q))
    squared_scale = (
        fit.manifold.squared_rounding_scale(fit.mean) + SUM_ERROR_FACTOR * fit.total_variance
    )
    start = jnp.zeros_like(fit.variances)
    return secant.find_root(
        _compute_score_gradient, start, (fit, q), squared_scale, _MAX_STEPS
    ).value_or_nan()
