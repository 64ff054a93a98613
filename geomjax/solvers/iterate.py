"""The iteration loop of every solver."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from geomjax._core.dtypes import get_float_dtype
from geomjax._core.varying_axes import run_while_loop
from geomjax.batching.modes import as_array, run_while
from geomjax.solvers.solution import Solution


def iterate[State](
    step: Callable[[State], tuple[State, Array]],
    state: State,
    residual: Array,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
) -> Solution[State]:
    """Repeat `state, residual = step(state)` until the residual is at most `tolerance`.

    A NaN residual ends the loop at once, unconverged, so that it does not delay a batch.
    """
    start = state, residual, jnp.int32(0)
    state, residual, steps = _run_loop(run_while_loop, step, start, tolerance, max_steps)
    return Solution(state, residual <= tolerance, steps, residual)


def iterate_over_batch[State](
    batch: Any,
    step: Callable[[State], tuple[State, Array]],
    state: State,
    tolerance: float,
    max_steps: ArrayLike,
) -> Solution[State]:
    """`iterate`, for a `step` that passes over `batch`, in either execution mode."""
    start = state, np.array(np.inf, get_float_dtype(state)), np.int32(0)
    state, residual, steps = _run_loop(partial(run_while, batch), step, start, tolerance, max_steps)
    return Solution(state, as_array(residual) <= tolerance, steps, as_array(residual)[()])


def iterate_on_host[State](
    step: Callable[[State], tuple[State, Any]], state: State, tolerance: float, max_steps: int
) -> Solution[State]:
    """`iterate`, for steps that cannot be traced, such as a pass over a cohort on disk."""
    residual: Any = np.inf
    steps = 0
    while residual > tolerance and steps < max_steps:
        state, new_residual = step(state)
        residual, steps = np.asarray(new_residual)[()], steps + 1
    report: Any = np.less_equal(residual, tolerance), np.int32(steps), residual
    return Solution(state, *report)


def _run_loop(
    while_loop: Callable[..., Any],
    step: Callable[[Any], tuple[Any, Array]],
    start: tuple[Any, Any, Any],
    tolerance: ArrayLike,
    max_steps: ArrayLike,
) -> tuple[Any, Any, Any]:
    """Return the last (state, residual, step count), given the first as `start`."""

    def is_unfinished(carry: tuple[Any, Any, Any]) -> Any:
        _, residual, steps = carry
        return (residual > tolerance) & (steps < max_steps)

    def advance(carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        state, _, steps = carry
        return *step(state), steps + 1

    return while_loop(is_unfinished, advance, start)
