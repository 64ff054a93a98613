"""Preconditioned nonlinear conjugate gradients, with one gradient evaluation per iteration."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from geomjax.solvers.conjugate_gradients import Operator, inner
from geomjax.solvers.iterate import iterate
from geomjax.solvers.solution import Solution

_MIN_FRACTION, _MAX_FRACTION = 0.1, 2  # of a trial step; the range in which to interpolate
_MAX_GROWTH = 16  # of a trial step, when it is repeated
_TRUST_RADIUS = 0.1  # in the norm of P⁻¹; limits trial steps that exceed the direction itself


class _State(NamedTuple):
    """The iterate x lies on the last search line, near the last trial point."""

    objective: Any  # the caller's state at the trial point
    displacement: Array  # from the start to the next trial point, or to the converged one
    step: Array  # from the trial point to the next one
    preconditioned: Array  # z = P g, for the gradient g at x
    direction: Array  # d
    length: Array  # α: the next trial point is x + α d
    energy: Array  # g·z
    slope: Array  # g·d, or zero to restart at the next trial point
    squared_norm: Array  # d·P⁻¹d
    is_retry: Array  # whether the next trial point is the second on its line


def minimise[Objective](
    advance: Callable[[Objective, Array], tuple[Objective, Array]],
    precondition: Operator,
    objective: Objective,
    start: Array,
    tolerance: ArrayLike,
    max_steps: int,
) -> Solution[Array]:
    """Minimise a function whose Hessian is at most P⁻¹, until its gradient has √(g·Pg) ≤ tolerance.

    Each iteration evaluates one trial point. The secant method gives the minimum on the search
    line, where the gradient is interpolated. For a quadratic, these are the iterates of linear
    conjugate gradients. Convergence is only accepted at an evaluated point.

    Args:
        advance: Maps the `objective` at one point and a step to the `objective` and the gradient
            after that step. Given differences, it can avoid the rounding error of whole positions.
        precondition: The linear function g ↦ P g.
        objective: The state of `advance` at the origin.
        start: The starting point.
        tolerance: The residual to reach.
        max_steps: The maximum number of gradient evaluations.
    """

    def update(state: _State) -> tuple[_State, Array]:
        objective, gradient = advance(state.objective, state.step)
        preconditioned = precondition(gradient)
        trial_energy = jnp.abs(inner(gradient, preconditioned))
        residual = jnp.sqrt(trial_energy)
        trial_slope = inner(gradient, state.direction)
        mixed_energy = inner(gradient, state.preconditioned)

        # The new iterate is x + t α d. If α was far off, t = 0 repeats the search, once.
        is_restart, slope_change = state.slope == 0, trial_slope - state.slope
        secant = jnp.where(slope_change > 0, -state.slope / slope_change, jnp.inf)
        secant = jnp.where(is_restart, 1, jnp.minimum(secant, _MAX_GROWTH))
        is_retry = ~state.is_retry & ((secant < _MIN_FRACTION) | (secant > _MAX_FRACTION))
        t = jnp.where(is_retry, 0, jnp.minimum(secant, _MAX_FRACTION))
        preconditioned = (1 - t) * state.preconditioned + t * preconditioned
        overlap = (1 - t) * state.energy + t * mixed_energy  # previous g · new z
        energy = (1 - t) * overlap + t * ((1 - t) * mixed_energy + t * trial_energy)
        old_slope = state.slope + t * slope_change  # zero unless t was limited

        # The new direction is β d - γ z, with Polak and Ribière's β if that gives descent.
        beta = (energy - overlap) / state.energy
        beta = jnp.where(~is_restart & (beta > 0) & (beta * old_slope < energy), beta, 0)
        beta, gamma = jnp.where(is_retry, 1, beta), jnp.where(is_retry, 0, 1)
        direction = beta * state.direction - gamma * preconditioned
        slope = beta * old_slope - gamma * energy
        squared_norm = beta**2 * state.squared_norm + gamma * (energy - 2 * beta * old_slope)
        max_length = jnp.maximum(_TRUST_RADIUS / jnp.sqrt(jnp.abs(squared_norm)), 1)
        length = state.length * jnp.where(is_retry, secant, jnp.sqrt(t))
        length = jnp.minimum(length, max_length)

        # If the interpolated gradient is small enough, evaluate the iterate itself.
        is_searching = energy > tolerance**2
        step = (t - 1) * state.length * state.direction + is_searching * length * direction
        slope = jnp.where(is_searching, slope, 0)
        vectors = (
            state.displacement + jnp.where(residual > tolerance, step, 0),
            step,
            preconditioned,
            direction,
        )
        scalars = length, energy, slope, squared_norm, is_retry
        return _State(objective, *vectors, *scalars), residual

    zero, one = jnp.zeros_like(start), jnp.ones((), start.dtype)
    state = _State(objective, zero, start, zero, zero, one, one, 0 * one, one, jnp.asarray(False))
    solution = iterate(update, state, jnp.inf * one, tolerance, max_steps)
    return solution.with_value(start + solution.value.displacement)
