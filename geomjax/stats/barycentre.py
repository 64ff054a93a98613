"""The iteration for a mean, a median, or any point where a weighted sum of logarithms vanishes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import get_float_dtype
from geomjax._core.implicit import implicit_root
from geomjax.batching import (
    cache_if_fits,
    load_item,
    pad_batch,
    select_items,
    weighted_sum,
)
from geomjax.batching.modes import (
    as_array,
    attach_derivative,
    can_stream,
    detach,
    run_algorithm,
    run_if_any,
)
from geomjax.manifolds import Manifold, Point
from geomjax.manifolds.group_factors import (
    apply_fallback_mean,
    compute_fallback_term,
    find_far_factors,
    may_lack_mean,
)
from geomjax.solvers import Solution
from geomjax.solvers.iterate import iterate_over_batch
from geomjax.solvers.secant import solve_jacobian
from geomjax.stats import samples
from geomjax.stats.samples import normalise_weights, validate_batch

_STALL_CHECK_INTERVAL = 5  # iterations between stall checks
_STALL_RATIO = 0.1  # a factor has stalled if its squared residual falls less in one interval
_MAX_FROZEN_FRACTION = 0.01  # of the coordinates, which may then take the fallback mean
_TOLERANCE = 16  # relative size of the last step, in units of eps
_MIN_OVERSHOOT, _MAX_OVERSHOOT = -0.5, 9  # the damping then changes by a factor of 0.1 to 2

# Maps (manifold, p, points, weights, previous squared error scale) to the step towards the centre
# and the new squared error scale. Rounding in the sum changes the step by about ε times the scale.
type UpdateFn = Callable[[Manifold, Point, Point, Any, Array], tuple[Array, Array]]


class _State(NamedTuple):
    """The (dim,) arrays are constant over the coordinates of each factor."""

    p: Point
    previous_step: Array  # before damping
    damping: Array
    checked_residual: Array  # squared, at the last stall check
    is_frozen: Array
    steps: Array
    squared_error_scale: Array


class _Problem(NamedTuple):
    manifold: Manifold
    centre: Point  # the origin of the chart
    points: Point
    weights: Array
    is_frozen: Array
    squared_error_scale: Array


def compute_barycentre(
    update: UpdateFn, manifold: Manifold, points: Point, weights: ArrayLike | None, max_steps: int
) -> Solution[Point]:
    """Return the point at which `update` vanishes, to rounding. Derivatives are implicit."""
    points = validate_batch(points)
    if not samples.has_small_items(points):
        return find_barycentre(update, manifold, points, weights, max_steps=max_steps)
    return find_barycentre_in_program(update, manifold, points, weights, None, max_steps)


def find_barycentre_in_program(
    update: UpdateFn,
    manifold: Manifold,
    points: Point,
    weights: ArrayLike | None,
    start: Point | None,
    max_steps: int = 100,
) -> Solution[Point]:
    """`find_barycentre` as one compiled program, for loaded points with small items."""
    points, weights = pad_batch(points, normalise_weights(weights, points))
    return run_algorithm(
        _solve, (update, None), points, manifold, weights, start, max_steps, fuse=True
    )


def find_barycentre(
    update: UpdateFn,
    manifold: Manifold,
    points: Point,
    weights: ArrayLike | None = None,
    start: Point | None = None,
    tolerance: float | None = None,
    max_steps: int = 100,
) -> Solution[Point]:
    """`compute_barycentre` without fusing small batches, from a `start` and to a `tolerance`."""
    points = validate_batch(points)
    weights = normalise_weights(weights, points)
    return run_algorithm(_solve, (update, tolerance), points, manifold, weights, start, max_steps)


def _solve(
    options: tuple[UpdateFn, float | None],
    points: Point,
    manifold: Manifold,
    weights: Any,
    start: Point | None,
    max_steps: int,
) -> Solution[Point]:
    update, tolerance = options
    constant_manifold, batch, constant_weights, start = detach((manifold, points, weights, start))

    def step(state: _State) -> tuple[_State, Array]:
        return _advance(
            constant_manifold,
            state,
            *update(constant_manifold, state.p, batch, constant_weights, state.squared_error_scale),
        )

    start = (
        _choose_start(update, constant_manifold, batch, constant_weights)
        if start is None
        else start
    )
    state = _initialise_state(constant_manifold, start)
    solution = iterate_over_batch(batch, step, state, tolerance or get_tolerance(start), max_steps)
    last = jax.device_put(solution.value)
    problem = _Problem(manifold, last.p, points, weights, last.is_frozen, last.squared_error_scale)

    def solve_implicitly() -> Point:
        compute_residual, zero = (
            partial(_compute_residual, update),
            jnp.zeros_like(state.previous_step),
        )
        offset = implicit_root(
            compute_residual, partial(solve_jacobian, compute_residual), zero, problem
        )
        return manifold.exp(problem.centre, offset)

    centre = attach_derivative(last.p, solve_implicitly, problem)
    if may_lack_mean(manifold):
        is_needed = as_array(problem.is_frozen).any()
        centre = run_if_any(is_needed, _replace_frozen_factors, (problem, centre), centre)
    return solution.with_value(centre)


def _choose_start(update: UpdateFn, manifold: Manifold, points: Point, weights: Any) -> Point:
    """Return the point of largest weight or, for a large streamed batch, a sample's barycentre."""
    if not (can_stream(points, weights) and samples.is_large(weights)):
        return load_item(points, weights.argmax())
    return find_sample_barycentre(update, manifold, points, weights)


def find_sample_barycentre(
    update: UpdateFn, manifold: Manifold, points: Point, weights: np.ndarray
) -> Point:
    """Return the barycentre of a sample of the points, whether or not it has converged."""
    rows = samples.sample_rows(weights, samples.SAMPLE_SIZE)
    sample = cache_if_fits(select_items(points, rows))
    return find_barycentre(update, manifold, sample, weights[rows]).value


def _replace_frozen_factors(operands: tuple[_Problem, Point]) -> Point:
    (manifold, _, points, weights, is_frozen, _), centre = operands
    average = weighted_sum(_compute_fallback_term, manifold, points, weights)
    return _apply_fallback_mean_jitted(manifold, average, is_frozen, centre)


def get_tolerance(p: Point) -> float:
    """Return the relative size of a step at which the iteration ends."""
    return _TOLERANCE * float(jnp.finfo(get_float_dtype(p)).eps)


def _initialise_state(manifold: Manifold, p: Point) -> _State:
    zeros = np.zeros(manifold.dim, get_float_dtype(p))
    factor_state = zeros, zeros + 1, zeros + np.inf, zeros > 0
    return _State(*jax.device_put((p, *factor_state, np.int32(0), zeros[0])))


@CachedProgram
def _advance(
    manifold: Manifold, state: _State, v: Array, squared_error_scale: Array
) -> tuple[_State, Array]:
    """Take one damped step along `v`. Return the new state and the relative size of `v`."""
    tiny = jnp.finfo(v.dtype).tiny
    # Rounding error comes from the coordinates of p and from the sum over the points.
    squared_scale = jnp.maximum(
        manifold.squared_rounding_scale(state.p) + squared_error_scale, tiny
    )
    if may_lack_mean(manifold):
        squared_residual = manifold.sum_per_factor(v * v) / squared_scale
        state = _freeze_stalled_factors(state, squared_residual, find_far_factors(manifold, v))
        v = jnp.where(state.is_frozen, 0, v)
    # On negative curvature a step overshoots, and the next reverses it. Damp by that fraction.
    previous_squared_norm = jnp.maximum(manifold.sum_per_factor(state.previous_step**2), tiny)
    overshoot = -manifold.sum_per_factor(v * state.previous_step) / previous_squared_norm
    overshoot = jnp.clip(overshoot, _MIN_OVERSHOOT, _MAX_OVERSHOOT)
    damping = jnp.minimum(state.damping / (1 + overshoot), 1)
    p = manifold.exp(state.p, damping * v)
    state = state._replace(
        p=p, previous_step=v, damping=damping, squared_error_scale=squared_error_scale
    )
    return state, jnp.sqrt(manifold.inner(state.p, v, v) / squared_scale)


def _freeze_stalled_factors(state: _State, squared_residual: Array, is_far: Array) -> _State:
    """Freeze factors whose residual has stalled, or that still take long steps after the second."""
    steps = state.steps + 1
    is_check_due = steps % _STALL_CHECK_INTERVAL == 0
    previous = jnp.maximum(state.checked_residual, get_tolerance(squared_residual) ** 2)
    is_stalled = is_check_due & (squared_residual > _STALL_RATIO * previous)
    candidates = state.is_frozen | is_stalled | (is_far & (steps > 2))
    return state._replace(
        checked_residual=jnp.where(is_check_due, squared_residual, state.checked_residual),
        is_frozen=jnp.where(candidates.mean() <= _MAX_FROZEN_FRACTION, candidates, state.is_frozen),
        steps=steps,
    )


_compute_fallback_term = jax.checkpoint(compute_fallback_term)
_apply_fallback_mean_jitted = CachedProgram(apply_fallback_mean)


def _compute_residual(update: UpdateFn, offset: Array, problem: _Problem) -> Array:
    manifold, centre, points, weights, is_frozen, squared_error_scale = problem
    step, _ = update(manifold, manifold.exp(centre, offset), points, weights, squared_error_scale)
    return jnp.where(is_frozen, offset, manifold.to_normal(centre, offset) - step)
