"""Regression by Bézier splines on a manifold, which de Casteljau's algorithm builds from geodesics.

The unknowns are the free control points. Above degree 1, the joint of two segments is not free: it
divides the geodesic between its two neighbours in the ratio of the segments' durations, which makes
the velocity continuous. In Euclidean space, the free points are B-spline coefficients.
"""

from functools import partial
from math import comb
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import matmul
from geomjax._core.fusion import materialise
from geomjax._core.module import Module
from geomjax._core.validation import is_traced, validate_integer, validate_positive
from geomjax.batching import map_items, pair_items, weighted_sum
from geomjax.batching.modes import get_array_module, run_algorithm
from geomjax.errors import InputError
from geomjax.manifolds import Manifold, Point
from geomjax.solvers import Solution, secant
from geomjax.stats.covariates import as_numbers, validate_covariates
from geomjax.stats.mean import (
    SUM_ERROR_FACTOR,
    compute_group_residual,
    compute_mean_step,
    find_mean,
)
from geomjax.stats.regression import find_far_group_factors
from geomjax.stats.samples import normalise_weights, validate_batch

_MIN_EIGENVALUE_RATIO = 1e-8  # of the basis's Gram matrix; below it, the spline is undetermined


class BezierSpline(Module):
    """A curve of S Bézier segments on a manifold.

    Attributes:
        manifold: The manifold of the points.
        control_points: A pytree of points with the leading axes (S, degree + 1).
        knots: The (S + 1,) times at which the segments start and end.
        residual_variance: The mean squared distance of the points from the curve at their times.
        total_variance: The mean squared distance of the points from their mean.
        closed: Whether the curve is periodic.

    Examples:
        >>> times = np.arange(5.0)
        >>> spline = gj.stats.fit_bezier_spline(gj.Euclidean(), times**2, times, degree=2).value
        >>> round(float(spline.predict(2.5)), 3)
        6.25
    """

    manifold: Manifold
    control_points: Point
    knots: Any
    residual_variance: Array
    total_variance: Array
    closed: bool = eqx.field(static=True)

    @property
    def r_squared(self) -> Array:
        """The fraction of the variance that the curve explains."""
        return 1 - self.residual_variance / self.total_variance

    def predict(self, times: ArrayLike) -> Point:
        """Return the point at one time, or a batch for (N,) `times`. This can be traced.

        Beyond the knots, an open spline continues its first or its last segment.
        """
        if (values := as_numbers(times)).ndim > 1:
            raise InputError(f"times must be a number or have shape (N,), got {values.shape}.")
        locations = _locate_times(values, self.knots, self.closed)
        locations = jnp.asarray(locations, self.total_variance.dtype)
        curve = self.manifold, self.control_points
        return map_items(_evaluate_spline, curve, locations, batched=values.ndim == 1)


class _Layout(NamedTuple):
    """The (S, degree + 1) control points, as fractions of the way between two free ones."""

    starts: Any
    ends: Any
    fractions: Any


class _Problem(NamedTuple):
    """The free points are exp(mean, `whitening` @ unknowns), for a Hessian near the identity."""

    manifold: Manifold
    mean: Point
    layout: _Layout
    whitening: Array
    samples: Any  # each point with its location and its whitened basis values
    weights: Array
    is_far: Array | None


def fit_bezier_spline(
    manifold: Manifold,
    points: Point,
    times: Float[ArrayLike, " N"],
    weights: Float[ArrayLike, " N"] | None = None,
    *,
    degree: int = 3,
    segments: int | Float[ArrayLike, " knots"] = 1,
    period: float | None = None,
    max_steps: int = 200,
) -> Solution[BezierSpline]:
    """Fit the spline that minimises Σ wᵢ d(spline(tᵢ), pᵢ)² (Hanik et al., 2020).

    Above degree 1, its velocity is continuous. One segment of degree 1 is `geodesic_regression`,
    and `GL3` is treated as it is there. The fit can be traced and differentiated in `points`.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        times: (N,) concrete values of the covariate.
        weights: (N,) concrete non-negative weights. By default all are equal.
        degree: The degree of each segment.
        segments: The number of segments of equal duration, or the increasing times of their ends.
        period: The period of a closed spline, which starts at the earliest time. If `segments`
            gives the knots, they must span one period.
        max_steps: The maximum number of iterations.

    Returns:
        A `Solution` whose value is a `BezierSpline`.

    Raises:
        InputError: If an option is invalid, or the times are too few to determine the spline.

    Examples:
        >>> times = np.arange(5.0)
        >>> spline = gj.stats.fit_bezier_spline(gj.Euclidean(), times**2, times, degree=2)
        >>> round(float(spline.value_or_raise().r_squared), 3)
        1.0
    """
    if is_traced((times, weights, segments, period)):
        raise InputError("times, weights, segments and period must be concrete. Trace only points.")
    validate_integer("degree", degree, 1)
    points = validate_batch(points)
    weights = normalise_weights(weights, points)
    if (values := validate_covariates(times, len(weights), weights)).shape[1] != 1:
        raise InputError(f"times must have shape ({len(weights)},), got {values.shape}.")
    knots, closed = _place_knots(values[weights > 0, 0], segments, period), period is not None
    layout = _build_layout(np.diff(knots), degree, closed)
    locations = _locate_times(values[:, 0], knots, closed)
    basis = _evaluate_basis(layout, locations)
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T * weights @ basis)
    if eigenvalues[0] < _MIN_EIGENVALUE_RATIO * eigenvalues[-1]:
        raise InputError(
            f"The times do not determine the {len(eigenvalues)} free control points of "
            f"{len(knots) - 1} segments of degree {degree}. Lower either, or move the knots."
        )
    whitening = eigenvectors / np.sqrt(eigenvalues)
    rows = np.hstack([locations, basis @ whitening]).astype(weights.dtype)
    layout = layout._replace(fractions=layout.fractions.astype(weights.dtype))
    operands = manifold, layout, whitening.astype(weights.dtype), rows, weights, max_steps
    solution = run_algorithm(_fit_spline, None, points, *operands)
    control_points, *variances = solution.value
    return solution.with_value(BezierSpline(manifold, control_points, knots, *variances, closed))


def _place_knots(times: np.ndarray, segments: Any, period: float | None) -> np.ndarray:
    if period is not None:
        validate_positive("period", period)
    if not np.ndim(segments):
        validate_integer("segments", segments, 1)
        end = times.max() if period is None else times.min() + period
        return np.linspace(times.min(), end, segments + 1)
    knots = np.asarray(segments, float)
    if knots.ndim != 1 or len(knots) < 2 or not 0 < np.diff(knots).min() <= np.ptp(knots) < np.inf:
        raise InputError(f"segments must be a count, or increasing knots; got {segments!r}.")
    if period is not None and not np.isclose(np.ptp(knots), period, atol=0):
        raise InputError(f"The knots must span the period {period}, got {np.ptp(knots)}.")
    return knots


def _build_layout(durations: np.ndarray, degree: int, closed: bool) -> _Layout:
    segment_count, stride = len(durations), max(degree - 1, 1)
    starts = stride * np.arange(segment_count)[:, None] + np.arange(degree + 1)
    ends, fractions = starts.copy(), np.zeros(starts.shape)
    if degree > 1:
        # A segment's first two indices are the previous segment's last two, around their joint.
        ends[:, 0], starts[:, -1] = starts[:, 1], starts[:, -2]
        fractions[:, -1] = durations / (durations + np.roll(durations, -1))
        fractions[:, 0] = np.roll(fractions[:, -1], 1)
        if not closed:
            fractions[0, 0], fractions[-1, -1] = 0, 1
    if closed:
        starts, ends = starts % (stride * segment_count), ends % (stride * segment_count)
    return _Layout(starts, ends, fractions)


def _locate_times(times: Any, knots: Any, closed: bool) -> Any:
    """Return the (..., 2) index of each time's segment, and its fraction of that segment."""
    xp = get_array_module(times, knots)
    knots = xp.asarray(knots)
    if closed:
        times = knots[0] + (times - knots[0]) % (knots[-1] - knots[0])
    index = (times[..., None] >= knots[1:-1]).sum(axis=-1)
    return xp.stack([index, (times - knots[index]) / xp.diff(knots)[index]], axis=-1)


def _evaluate_basis(layout: _Layout, locations: np.ndarray) -> np.ndarray:
    """Return the (N, F) weights of the free points in the Euclidean spline."""
    identity, fractions = np.eye(layout.ends.max() + 1), layout.fractions[..., None]
    controls = (1 - fractions) * identity[layout.starts] + fractions * identity[layout.ends]
    orders, t = np.arange(controls.shape[1]), locations[:, 1:]
    bernstein = t**orders * (1 - t) ** orders[::-1] * [comb(orders[-1], k) for k in orders]
    return np.einsum("nk,nkf->nf", bernstein, controls[locations[:, 0].astype(int)])


def _fit_spline(
    _: None,
    points: Point,
    manifold: Manifold,
    layout: _Layout,
    whitening: Array,
    rows: Array,
    weights: Array,
    max_steps: int,
) -> Solution[tuple[Point, Array, Array]]:
    mean = find_mean(manifold, points, weights)
    variance = compute_mean_step(manifold, mean.value, points, weights)[1]
    is_far, samples = (
        find_far_group_factors(manifold, mean.value, points, weights),
        pair_items(points, rows),
    )
    problem = _Problem(manifold, mean.value, layout, whitening, samples, weights, is_far)
    start = jnp.zeros((len(whitening), manifold.dim), weights.dtype)
    squared_scale = manifold.squared_rounding_scale(mean.value) + SUM_ERROR_FACTOR * variance
    solution = secant.find_root(_compute_gradient, start, problem, squared_scale, max_steps)
    control_points = _compute_control_points(*problem[:4], solution.value)
    residual = weighted_sum(_compute_squared_error, (manifold, control_points), samples, weights)
    converged = solution.converged & mean.converged
    return Solution(
        (control_points, residual, variance), converged, solution.steps, solution.residual
    )


@jax.jit
def _compute_control_points(
    manifold: Manifold, mean: Point, layout: _Layout, whitening: Array, unknowns: Array
) -> Point:
    free = jax.vmap(partial(manifold.exp, mean))(matmul(whitening, unknowns))
    starts, ends = (jax.tree.map(partial(jnp.take, indices=i, axis=0), free) for i in layout[:2])
    return jax.vmap(jax.vmap(manifold.geodesic))(starts, ends, layout.fractions)


def _evaluate_spline(curve: tuple[Manifold, Point], location: Array) -> Point:
    """De Casteljau's algorithm. Every level keeps the same length, so that one is compiled."""
    manifold, control_points = curve
    points = jax.tree.map(lambda x: jnp.asarray(x)[location[0].astype(int)], control_points)

    def interpolate(points: Point, _: None) -> tuple[Point, None]:
        starts, ends = jax.tree.map(lambda x: x[:-1], points), jax.tree.map(lambda x: x[1:], points)
        level = jax.vmap(manifold.geodesic, (0, 0, None))(starts, ends, location[1])
        return jax.tree.map(lambda x: jnp.concatenate([x, x[-1:]]), level), None

    degree = len(jax.tree.leaves(points)[0]) - 1
    return jax.tree.map(lambda x: x[0], jax.lax.scan(interpolate, points, length=degree)[0])


def _compute_squared_error(curve: tuple[Manifold, Point], sample: tuple[Point, Array]) -> Array:
    return curve[0].squared_dist(materialise(_evaluate_spline(curve, sample[1])), sample[0])


def _compute_gradient(unknowns: Array, problem: _Problem) -> Array:
    manifold, mean, _, _, samples, weights, is_far = problem
    curve = manifold, _compute_control_points(*problem[:4], unknowns)
    if is_far is not None:
        shared = curve, mean, unknowns, is_far
        return weighted_sum(_compute_group_gradient, shared, samples, weights)
    gradient = weighted_sum(_compute_sample_gradient, curve, samples, weights)
    return _pull_back_gradient(problem[:4], unknowns, gradient)


@jax.jit
def _pull_back_gradient(chart: Any, unknowns: Array, gradient: Point) -> Array:
    """Return the gradient in the unknowns, plus their normal components, which must vanish."""
    manifold, mean = chart[:2]

    def compute_points(unknowns: Array) -> Point:
        tangents = jax.vmap(partial(manifold.to_tangent, mean))(unknowns)
        return _compute_control_points(*chart, tangents)

    [pulled] = jax.vjp(compute_points, unknowns)[1](gradient)
    return pulled / 2 + jax.vmap(partial(manifold.to_normal, mean))(unknowns)


@jax.checkpoint
def _compute_sample_gradient(curve: tuple[Manifold, Point], sample: tuple[Point, Array]) -> Point:
    return jax.grad(lambda points: _compute_squared_error((curve[0], points), sample))(curve[1])


@jax.checkpoint
def _compute_group_gradient(shared: Any, sample: tuple[Point, Array]) -> Array:
    (curve, mean, unknowns, is_far), (q, row) = shared, sample
    basis, fitted = row[2:], _evaluate_spline(curve, row)
    residual = compute_group_residual((curve[0], mean), matmul(basis, unknowns), fitted, q, is_far)
    return -jnp.outer(basis, residual)
