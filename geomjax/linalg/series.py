"""Even functions of x, evaluated from x², so that they are smooth at zero.

They are polynomials wherever possible: XLA vectorises those, but not `arctan2`, `sin` or `cos`.
The number of terms follows the precision.
"""

from collections.abc import Sequence
from functools import cache, partial
from math import comb, factorial

import jax
import jax.numpy as jnp
from jax import Array

from geomjax._core.fusion import materialise, materialise_tangent


def select_by_precision(x: Array, float32_count: int, float64_count: int) -> int:
    """Select a number of terms or steps by the dtype of `x`."""
    return float64_count if x.dtype == jnp.float64 else float32_count


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def evaluate_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Σ cₖ xᵏ."""
    total = coefficients[-1] * x + coefficients[-2]
    for c in coefficients[-3::-1]:
        total = total * x + c
    return total


@evaluate_polynomial.defjvp
def _(
    coefficients: Sequence[float], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # Evaluate the derivative polynomial, because reverse mode would store every partial sum.
    x = materialise_tangent(*primals)
    value = materialise_tangent(evaluate_polynomial(x, coefficients))
    return value, materialise(
        evaluate_polynomial(x, _differentiate_polynomial(coefficients))
    ) * tangents[0]


def compute_cos_sinc(x2: Array) -> tuple[Array, Array]:
    """cos x and sin(x)/x for |x| ≤ π/2. With -x² as the argument, cosh x and sinh(x)/x."""
    terms = range(select_by_precision(x2, 7, 12))
    return (
        evaluate_polynomial(x2, [(-1) ** k / factorial(2 * k) for k in terms]),
        evaluate_polynomial(x2, [(-1) ** k / factorial(2 * k + 1) for k in terms]),
    )


def compute_arccos_ratio(versine: Array) -> Array:
    """x/sin x from the versine 1 - cos x, for |x| ≤ π/2."""
    return evaluate_polynomial(versine, _compute_arccos_coefficients(versine.dtype == jnp.float64))


def compute_arccos_ratio_slope(versine: Array) -> Array:
    """The derivative of `compute_arccos_ratio`, which is (1 - x cot x)/sin² x."""
    coefficients = _compute_arccos_coefficients(versine.dtype == jnp.float64)
    return evaluate_polynomial(versine, _differentiate_polynomial(coefficients))


@cache
def _compute_arccos_coefficients(is_float64: bool) -> list[float]:
    """Economise the Taylor series Σ k!/(2k + 1)!! uᵏ on [0, 1]."""
    series = [2**k * factorial(k) ** 2 / factorial(2 * k + 1) for k in range(60)]
    for degree in range(len(series) - 1, 21 if is_float64 else 10, -1):
        # The shifted Chebyshev polynomial of this degree is at most 1 in magnitude.
        leading = series.pop() / 2 ** (2 * degree - 1)
        for k in range(degree):
            count = degree * comb(degree + k, 2 * k) * 4**k / (degree + k)
            series[k] -= leading * (-1) ** (degree - k) * count
    return series


def _differentiate_polynomial(coefficients: Sequence[float]) -> list[float]:
    return [k * c for k, c in enumerate(coefficients)][1:] + [0.0] * (len(coefficients) == 2)


def compute_arcsinh_ratio(x2: Array) -> Array:
    """arcsinh(x)/x."""
    is_small = x2 < 1 / 16
    terms = range(select_by_precision(x2, 6, 13))
    series = [
        (-1) ** k * factorial(2 * k) / (4**k * factorial(k) ** 2 * (2 * k + 1)) for k in terms
    ]
    safe = jnp.where(is_small, 1, x2)
    x = jnp.sqrt(safe)
    exact = jnp.log(x + jnp.sqrt(1 + safe)) / x
    return jnp.where(is_small, evaluate_polynomial(jnp.where(is_small, x2, 0), series), exact)
