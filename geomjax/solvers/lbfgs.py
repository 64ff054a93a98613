"""Optax's L-BFGS, in a loop that compiles the objective once and tolerates its rounding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from geomjax.linalg.algebra import select
from geomjax.solvers.conjugate_gradients import inner
from geomjax.solvers.iterate import iterate
from geomjax.solvers.solution import Solution

_MEMORY_SIZE = 30  # gradient differences that approximate the Hessian
_BASE_STEP_LIMIT = 0.25  # in the caller's norm; a longer update may at most double the last one
_MAX_RESIDUAL_DECREASE = 4  # factor per iteration, since one short update does not show convergence


class _State(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    update: Array  # the next trial point is x + update
    memory: Any
    residual: Array


def minimise(
    objective: Callable[[Array], Array],
    start: Array,
    norm: Callable[[Array], Array],
    tolerance: float,
    max_steps: ArrayLike,
) -> Solution[Array]:
    """Minimise `objective` until the `norm` of the updates stays below `tolerance`.

    The Hessian should be near the identity. Each iteration evaluates one trial point, and halves
    the update if the objective does not decrease.
    """
    import optax  # slow to import, and needed nowhere else

    lbfgs = optax.scale_by_lbfgs(memory_size=_MEMORY_SIZE)
    rounding_tolerance = 3 * jnp.finfo(start.dtype).eps ** 0.5

    def step(old: _State) -> tuple[_State, Array]:
        x, is_first = old.x + old.update, jnp.isinf(old.value)
        value, gradient = jax.value_and_grad(objective)(x)
        old_slope, new_slope = inner(old.gradient, old.update), inner(gradient, old.update)
        # If the change in value is within rounding, the slopes still show whether it decreased.
        is_within_rounding = value <= old.value + rounding_tolerance * (1 + jnp.abs(old.value))
        has_decreased = (value < old.value) | (is_within_rounding & (new_slope <= -old_slope))
        is_accepted = jnp.isfinite(value + new_slope) & has_decreased

        scaled_gradient, memory = lbfgs.update(gradient, old.memory, x)
        is_convex = is_first | (new_slope > old_slope)  # the memory needs positive curvature
        update, memory = select(
            is_convex, (-jnp.asarray(scaled_gradient), memory), (2 * old.update, old.memory)
        )
        residual = jnp.maximum(norm(update), old.residual / _MAX_RESIDUAL_DECREASE)
        residual = jnp.where(is_first, norm(gradient), residual)
        max_norm = jnp.maximum(_BASE_STEP_LIMIT, 2 * norm(old.update))
        update = update / jnp.maximum(norm(update) / max_norm, 1)
        new = _State(x, value, gradient, update, memory, residual)
        new = select(is_accepted, new, old._replace(update=0.5 * old.update))
        return new, jnp.where(is_first & ~is_accepted, jnp.nan, new.residual)

    zero, one = jnp.zeros_like(start), jnp.ones((), start.dtype)
    state = _State(start, jnp.inf * one, zero, zero, lbfgs.init(start), one)
    solution = iterate(step, state, one, tolerance, max_steps)
    return solution.with_value(solution.value.x)
