"""The root of a function whose Jacobian is near the identity."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from geomjax._core.implicit import implicit_root
from geomjax.batching.modes import attach_derivative, detach
from geomjax.solvers.conjugate_gradients import inner
from geomjax.solvers.iterate import iterate_over_batch
from geomjax.solvers.minimal_residual import solve_near_identity
from geomjax.solvers.solution import Solution

type Equation = Callable[[Array, Any], Array]

_TOLERANCE = 64  # relative size of the last step, in units of eps
_MIN_STEP_LENGTH, _MAX_STEP_LENGTH = 0.01, 4  # multiples of the function's value
_MAX_STEP_GROWTH = 4  # factor per iteration


class _State(NamedTuple):
    x: Array
    previous_value: Array
    step_length: Array


def find_root(
    equation: Equation, start: Array, args: Any, squared_scale: Array, max_steps: int
) -> Solution[Array]:
    """Repeat x ← x - α equation(x, args), with Barzilai and Borwein's α, down to rounding error.

    `squared_scale` is the squared magnitude of the numbers that are rounded. Derivatives are
    implicit, so `equation` must not close over a tracer. `args` may hold a lazy batch.
    """
    constant_args, squared_scale, start = operands = detach((args, squared_scale, start))
    tolerance = _TOLERANCE * float(jnp.finfo(start.dtype).eps)

    def step(state: _State) -> tuple[_State, Array]:
        return _advance(state, equation(state.x, constant_args), squared_scale)

    state = _State(start, jnp.zeros_like(start), jnp.ones((), start.dtype))
    solution = iterate_over_batch(operands, step, state, tolerance, max_steps)
    root, solve = solution.value.x, partial(solve_jacobian, equation)
    return solution.with_value(
        attach_derivative(root, lambda: implicit_root(equation, solve, root, args), args)
    )


def solve_jacobian(equation: Equation, x: Array, args: Any, rhs: Array) -> Array:
    """Apply the inverse of ∂equation/∂x to `rhs`."""
    return solve_near_identity(lambda v: jax.jvp(lambda x: equation(x, args), [x], [v])[1], rhs)


@jax.jit
def _advance(state: _State, value: Array, squared_scale: Array) -> tuple[_State, Array]:
    tiny, previous = jnp.finfo(value.dtype).tiny, state.previous_value
    remaining_fraction = inner(value, previous) / jnp.maximum(inner(previous, previous), tiny)
    step_length = state.step_length / jnp.maximum(1 - remaining_fraction, 1 / _MAX_STEP_GROWTH)
    step_length = jnp.clip(step_length, _MIN_STEP_LENGTH, _MAX_STEP_LENGTH)
    residual = jnp.sqrt(inner(value, value) / jnp.maximum(squared_scale, tiny))
    return _State(state.x - step_length * value, value, step_length), residual
