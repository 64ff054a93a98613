"""Geodesic regression, on one covariate or several."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import cast, get_float_dtype, matmul
from geomjax._core.fusion import materialise
from geomjax._core.module import Module
from geomjax.batching import count_items, map_items, pad_batch, pair_items, weighted_sum
from geomjax.batching.modes import as_array, detach, run_algorithm
from geomjax.errors import InputError
from geomjax.manifolds import Manifold, Point
from geomjax.manifolds.group_factors import find_far_factors, is_riemannian
from geomjax.solvers import Solution, secant
from geomjax.stats.covariates import as_numbers, validate_covariates
from geomjax.stats.mean import (
    SUM_ERROR_FACTOR,
    compute_group_residual,
    compute_mean_step,
    find_mean,
    log_at,
)
from geomjax.stats.samples import (
    has_small_items,
    is_batch,
    normalise_weights,
    validate_batch,
)


class Regression(Module):
    """The trend x ↦ exp(point, (x - centre) · velocities).

    Attributes:
        manifold: The manifold of the points.
        point: The trend at the covariates' mean.
        velocities: (C, dim) tangent vectors there: the change for one unit of each covariate.
        centre: The (C,) mean of the covariates.
        residual_variance: The mean squared distance of the points from the trend.
        total_variance: The mean squared distance of the points from their mean.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [2.0, 1.0], [4.0, 0.0], [6.0, 1.0]])
        >>> trend = gj.geodesic_regression(gj.Euclidean(2), points, np.arange(4)).value
        >>> round(float(trend.predict(10)[0]), 3)
        20.0
    """

    manifold: Manifold
    point: Point
    velocities: Float[Array, "C dim"]
    centre: Float[Array, " C"]
    residual_variance: Array
    total_variance: Array
    scalar: bool = eqx.field(static=True)  # whether a subject's covariates have no axis

    @property
    def r_squared(self) -> Array:
        """The fraction of the variance that the trend explains."""
        return 1 - self.residual_variance / self.total_variance

    def predict(self, covariates: ArrayLike) -> Point:
        """Return the trend's point for one subject's `covariates`, or a batch of points."""
        x = self._centre_covariates(covariates)
        return map_items(_predict_one, self, x, batched=x.ndim == 2)

    def residuals(self, points: Point, covariates: ArrayLike) -> Array:
        """Return the (dim,) or (N, dim) vectors from prediction to point, transported to `point`.

        Args:
            points: A point or a batch.
            covariates: Their covariates, with the layout used in the fit.
        """
        return self._map_samples(_compute_residual, None, points, covariates)

    def adjust(self, points: Point, covariates: ArrayLike, to: ArrayLike | None = None) -> Point:
        """Remove the effect of the covariates from a point or a batch.

        Args:
            points: A point or a batch.
            covariates: Their covariates, with the layout used in the fit.
            to: The covariates of one subject, to which all are adjusted. By default the mean.
        """
        target = self.point if to is None else self.predict(to)
        if is_batch(target, self.point):
            raise InputError("`to` must be the covariates of one subject.")
        return self._map_samples(_adjust_one, target, points, covariates)

    def _map_samples(self, fn: Any, target: Point, points: Point, covariates: ArrayLike) -> Any:
        x = self._centre_covariates(covariates)
        if not is_batch(points, self.point):
            if x.ndim == 1:
                return map_items(fn, (self, target), (points, x), batched=False)
        elif x.shape[:-1] == (count_items(points),):
            return map_items(fn, (self, target), pair_items(points, x))
        raise InputError("Expected the covariates of each point, in the same order.")

    def _centre_covariates(self, covariates: ArrayLike) -> Any:
        x = as_numbers(covariates)
        x = x[..., None] if self.scalar else x
        if x.ndim not in (1, 2) or x.shape[-1] != len(self.centre):
            raise InputError(
                f"Expected {len(self.centre)} covariates for each subject, laid out as in the fit."
            )
        return jnp.asarray(x - as_array(self.centre), self.velocities.dtype)


class _Problem(NamedTuple):
    """The unknowns are rows: an offset from the mean, then velocities of whitened covariates."""

    manifold: Manifold
    mean: Point
    samples: Any  # each point with its covariates
    weights: Any
    is_far: Array | None  # on a Lie group, the factors in which any point is far from the mean


def geodesic_regression(
    manifold: Manifold,
    points: Point,
    covariates: Any,
    weights: Float[ArrayLike, " N"] | None = None,
    *,
    max_steps: int = 200,
) -> Solution[Regression]:
    """Fit the trend that minimises Σ wᵢ d(trend(xᵢ), pᵢ)².

    With one covariate the trend is a geodesic. The first step gives the linear regression in the
    tangent space at the mean, and later steps correct it for curvature. On `GL3`, the logarithms of
    the residuals are made uncorrelated with the covariates instead.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        covariates: (N,) or (N, C) numbers, or a `DesignMatrix`.
        weights: (N,) non-negative weights, which are scaled to sum to 1. By default all are equal.
        max_steps: The maximum number of iterations.

    Returns:
        A `Solution` whose value is a `Regression`.

    Raises:
        InputError: If a covariate is missing, constant or collinear with the others.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [2.0, 1.0], [4.0, 0.0], [6.0, 1.0]])
        >>> trend = gj.geodesic_regression(gj.Euclidean(2), points, np.arange(4)).value_or_raise()
        >>> round(float(trend.velocities[0, 0]), 3)
        2.0
    """
    points = validate_batch(points)
    weights = normalise_weights(weights, points)
    x = validate_covariates(covariates, len(weights), weights)
    is_scalar = as_numbers(covariates).ndim == 1
    origin = detach(x).mean(axis=0).astype(weights.dtype)
    x = (x - origin).astype(weights.dtype)  # centre before the downcast, to keep years accurate
    if is_small := has_small_items(points):
        (points, x), weights = pad_batch((points, x), weights)
    operands = manifold, x, weights, origin, max_steps
    return run_algorithm(_fit_regression, is_scalar, points, *operands, fuse=is_small)


def _fit_regression(
    is_scalar: bool,
    points: Point,
    manifold: Manifold,
    x: Array,
    weights: Array,
    origin: np.ndarray,
    max_steps: int,
) -> Solution[Regression]:
    mean = find_mean(manifold, points, weights)
    variance = compute_mean_step(manifold, mean.value, points, weights)[1]
    centre, whitening, whitened = _whiten_covariates(x, weights, origin)
    is_far = find_far_group_factors(manifold, mean.value, points, weights)
    problem = _Problem(manifold, mean.value, pair_items(points, whitened), weights, is_far)

    start = jnp.zeros((1 + x.shape[1], manifold.dim), weights.dtype)
    squared_scale = manifold.squared_rounding_scale(mean.value) + SUM_ERROR_FACTOR * variance
    solution = secant.find_root(_compute_gradient, start, problem, squared_scale, max_steps)
    point, velocities = _compute_trend(manifold, mean.value, solution.value)
    trend = manifold, point, velocities
    residual_variance = weighted_sum(_compute_squared_error, trend, problem.samples, weights)
    velocities = matmul(whitening.T, velocities)
    fit = Regression(
        manifold, point, velocities, origin + centre, residual_variance, variance, is_scalar
    )
    return Solution(fit, solution.converged & mean.converged, solution.steps, solution.residual)


@jax.jit
def _whiten_covariates(x: Array, weights: Array, origin: Array) -> tuple[Array, Array, Array]:
    """Return the mean, W and W (x - mean), which makes the Hessian nearly the identity."""
    centre = (origin + matmul(weights, x)) - origin  # rounded as the stored centre will be
    scale = jax.lax.stop_gradient(jnp.max(jnp.abs(x - centre) * (weights > 0)[:, None], axis=0))
    x = (x - centre) / scale
    whitening = jnp.diag(1 / scale)
    for _ in range(2):  # a second Cholesky QR step recovers the accuracy lost by squaring
        lower = jnp.linalg.cholesky(matmul(x.T * weights, x))
        x, whitening = (solve_triangular(lower, y, lower=True) for y in (x.T, whitening))
        x = x.T
    return centre, whitening, x


@jax.jit
def _compute_trend(manifold: Manifold, mean: Point, unknowns: Array) -> tuple[Point, Array]:
    point = manifold.exp(mean, unknowns[0])
    return point, jax.vmap(partial(manifold.to_tangent, point))(unknowns[1:])


def _compute_gradient(unknowns: Array, problem: _Problem) -> Array:
    manifold, mean, samples, weights, is_far = problem
    trend = manifold, *_compute_trend(manifold, mean, unknowns)
    if not is_riemannian(manifold):
        return weighted_sum(
            _compute_group_gradient, (trend, mean, unknowns[0], is_far), samples, weights
        )
    return _pull_back_gradient(
        manifold, mean, unknowns, weighted_sum(_compute_sample_gradient, trend, samples, weights)
    )


@jax.jit
def _pull_back_gradient(manifold: Manifold, mean: Point, unknowns: Array, gradient: Any) -> Array:
    """Return the gradient in the unknowns, plus their normal components, which must vanish."""
    (_, velocities), pull_back = jax.vjp(partial(_compute_trend, manifold, mean), unknowns)
    normal_components = jnp.vstack(
        [manifold.to_normal(mean, unknowns[0]), unknowns[1:] - velocities]
    )
    return pull_back(gradient)[0] / 2 + normal_components


def _compute_squared_error(
    trend: tuple[Manifold, Point, Array], sample: tuple[Point, Array]
) -> Array:
    (manifold, point, velocities), (q, x) = trend, sample
    return manifold.squared_dist(
        materialise(manifold.exp(point, _combine_velocities(x, velocities))), q
    )


@jax.checkpoint
def _compute_sample_gradient(
    trend: tuple[Manifold, Point, Array], sample: tuple[Point, Array]
) -> Any:
    manifold, point, velocities = trend
    return jax.grad(lambda p, v: _compute_squared_error((manifold, p, v), sample), (0, 1))(
        point, velocities
    )


def find_far_group_factors(
    manifold: Manifold, mean: Point, points: Point, weights: Array
) -> Array | None:
    """Return the factors of a Lie group in which any point is far from `mean`, or else None."""
    if is_riemannian(manifold):
        return None
    return weighted_sum(_find_far_factors, (manifold, mean), points, weights) > 0


def _find_far_factors(base: tuple[Manifold, Point], q: Point) -> Array:
    v = log_at(*jax.lax.stop_gradient((base, q)))
    return find_far_factors(base[0], v).astype(v.dtype)


@jax.checkpoint
def _compute_group_gradient(
    shared: tuple[Any, Point, Array, Array], sample: tuple[Point, Array]
) -> Array:
    ((manifold, point, velocities), mean, offset, is_far), (q, x) = shared, sample
    v = _combine_velocities(x, velocities)
    residual = compute_group_residual(
        (manifold, mean), offset + v, manifold.exp(point, v), q, is_far
    )
    return -jnp.outer(jnp.pad(x, (1, 0), constant_values=1), residual)


def _combine_velocities(x: Array, velocities: Array) -> Array:
    return jnp.sum(x[:, None] * velocities, axis=0)


def _predict_one(fit: Regression, x: Array) -> Point:
    return fit.manifold.exp(fit.point, _combine_velocities(x, fit.velocities))


def _compute_residual(shared: tuple[Regression, Point], sample: tuple[Point, Array]) -> Array:
    (fit, target), (q, x) = cast((shared, sample), get_float_dtype(sample[0]))
    expected = _predict_one(fit, x)
    target = fit.point if target is None else target
    return fit.manifold.transport(expected, target, fit.manifold.log(expected, q))


def _adjust_one(shared: tuple[Regression, Point], sample: tuple[Point, Array]) -> Point:
    residual = _compute_residual(shared, sample)
    return shared[0].manifold.exp(cast(shared[1], residual.dtype), residual)
