"""A solver for systems that are near the identity, but not symmetric."""

import jax.numpy as jnp
from jax import Array, lax

from geomjax.solvers.conjugate_gradients import (
    Operator,
    get_default_tolerance,
    inner,
    normalise_magnitude,
)
from geomjax.solvers.iterate import iterate

_MAX_STEPS = 1000  # iterations; a system near the identity needs about ten


def solve_near_identity(operator: Operator, rhs: Array) -> Array:
    """Solve A x = rhs where A + Aᵀ is positive definite; NaN if that does not converge.

    Each step follows the residual, with the length that minimises the next residual.
    """

    def solve(operator: Operator, rhs: Array) -> Array:
        rhs, scale = normalise_magnitude(rhs)
        initial_squared_norm = inner(rhs, rhs)

        def step(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            x, residual = state
            product = operator(residual)
            step_length = inner(residual, product) / inner(product, product)
            x, residual = x + step_length * residual, residual - step_length * product
            return (x, residual), jnp.sqrt(inner(residual, residual) / initial_squared_norm)

        start = jnp.zeros_like(rhs), rhs
        solution = iterate(
            step, start, jnp.sign(initial_squared_norm), get_default_tolerance(rhs), _MAX_STEPS
        )
        return scale * solution.value_or_nan()[0]

    return lax.custom_linear_solve(operator, rhs, solve, solve)
