"""Preconditioned conjugate gradients."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from geomjax._core.dtypes import as_floats
from geomjax._core.fusion import unfused_sum
from geomjax.solvers.iterate import iterate
from geomjax.solvers.solution import Solution

type Operator = Callable[[Array], Array]
type ErrorEstimate = Callable[[Array, Array], Array]  # of x, given x and its residual


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    energy: Array  # r·Pr for the residual r and the preconditioner P
    initial_energy: Array
    squared_update: Array  # of the last update, relative to x
    steps: Array


def inner(a: Array, b: Array) -> Array:
    """Return the dot product of two arrays, in full precision on every device."""
    return unfused_sum(a * b)


def get_default_tolerance(rhs: Array) -> float:
    return 1e-11 if rhs.dtype == jnp.float64 else 1e-5


def normalise_magnitude(rhs: Array) -> tuple[Array, Array]:
    """Return `rhs / scale` and `scale`, so that squares cannot overflow or underflow."""
    scale = jnp.maximum(jnp.max(jnp.abs(rhs)), jnp.finfo(rhs.dtype).tiny)
    return rhs / scale, scale


def _run_cg(
    operator: Operator,
    rhs: Array,
    precondition: Operator,
    tolerance: ArrayLike,
    max_steps: int,
    settle: bool,
    estimate_error: ErrorEstimate | None,
) -> Solution[Array]:
    """Minimise ½ x·Ax - rhs·x from zero. This has no derivative.

    The residual r is measured as √(r·Pr / rhs·P rhs), which for P ≈ A⁻¹ is the relative error in
    the energy norm. At negative curvature the iteration stops unconverged. Each iteration measures
    the residual first and then updates x, so that A and P are compiled only once.
    """

    def step(state: _State) -> tuple[_State, Array]:
        preconditioned = precondition(state.residual)
        energy = jnp.abs(inner(state.residual, preconditioned))
        initial_energy = jnp.where(state.steps == 0, energy, state.initial_energy)
        squared_error = jnp.where(energy == 0, 0, energy / initial_energy)
        if settle:
            # Estimate the error of x as 10x the last update, clipped to 1-1000x the residual.
            squared_error = jnp.clip(100 * state.squared_update, squared_error, 1e6 * squared_error)
        error = jnp.sqrt(squared_error)
        is_active = (error > tolerance) & (state.steps < max_steps)

        direction = preconditioned + energy / state.energy * state.direction
        product = operator(direction)
        curvature = inner(direction, product)
        length = jnp.where(is_active & (curvature > 0), energy / curvature, 0)
        x, residual = state.x + length * direction, state.residual - length * product
        squared_update = length**2 * inner(direction, direction) / inner(x, x) if settle else zero
        scalars = energy, initial_energy, squared_update, state.steps + is_active
        if estimate_error:
            error = jnp.minimum(error, estimate_error(x, residual))
        error = jnp.where(is_active & ~(curvature > 0), jnp.nan, error)
        return _State(x, residual, direction, *scalars), error

    zero, zeros = jnp.zeros((), rhs.dtype), jnp.zeros_like(rhs)
    start = _State(zeros, rhs, zeros, zero + 1, zero, zero, jnp.int32(0))
    solution = iterate(step, start, zero + jnp.inf, tolerance, max_steps + 1)
    return Solution(solution.value.x, solution.converged, solution.value.steps, solution.residual)


def cg(
    operator: Operator,
    rhs: Float[Array, "*shape"],
    precondition: Operator | None = None,
    *,
    tolerance: float | None = None,
    max_steps: int = 1000,
    settle: bool = False,
) -> Solution[Array]:
    """Solve A x = rhs for a symmetric positive definite A, by conjugate gradients.

    Derivatives are implicit, and each costs one more solve. A solve that does not converge gives
    NaN, so that the failure of a derivative's solve is also visible.

    Args:
        operator: The linear function x ↦ A x.
        rhs: The right-hand side, of any shape.
        precondition: A symmetric positive definite approximation of A⁻¹, or None.
        tolerance: The relative residual to reach. By default 1e-5 in float32, 1e-11 in float64.
        max_steps: The maximum number of iterations.
        settle: Whether the estimated error of x must also be below `tolerance`. With a poor
            preconditioner, a small residual can hide a large error.

    Returns:
        A `Solution` whose value has the shape of `rhs`.

    Examples:
        >>> solution = gj.cg(lambda x: jnp.array([2.0, 4.0]) * x, jnp.array([2.0, 2.0]))
        >>> np.round(solution.value, 3).tolist()
        [1.0, 0.5]
    """
    preconditioner = precondition or (lambda r: r)
    return solve_by_cg(operator, as_floats(rhs), preconditioner, tolerance, max_steps, settle)


def solve_by_cg(
    operator: Operator,
    rhs: Array,
    precondition: Operator,
    tolerance: float | None = None,
    max_steps: int = 1000,
    settle: bool = False,
    estimate_error: ErrorEstimate | None = None,
) -> Solution[Array]:
    """`cg`, which also stops once `estimate_error` is below `tolerance`.

    That saves the application of the preconditioner that would measure the last residual.
    """
    if tolerance is None:
        tolerance = get_default_tolerance(rhs)

    def solve(operator: Operator, rhs: Array) -> tuple[Array, Array]:
        rhs, scale = normalise_magnitude(rhs)
        solution = _run_cg(
            operator, rhs, precondition, tolerance, max_steps, settle, estimate_error
        )
        report = jnp.stack([solution.steps.astype(rhs.dtype), solution.residual])
        return scale * solution.value_or_nan(), report

    x, report = lax.custom_linear_solve(operator, rhs, solve, symmetric=True, has_aux=True)
    steps, residual = lax.stop_gradient(report)
    return Solution(x, residual <= tolerance, steps.astype(jnp.int32), residual)
