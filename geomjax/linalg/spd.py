"""Exponentials and logarithms of symmetric matrices, in closed form and without eigenvectors."""

from collections.abc import Callable, Sequence
from math import sqrt

import jax.numpy as jnp
from jax import Array

from geomjax._core.fusion import materialise
from geomjax.linalg.algebra import Sym2, Sym3, select
from geomjax.linalg.series import select_by_precision
from geomjax.linalg.spectral import (
    compute_exp_pair,
    compute_log_pair,
    get_exp_series,
    get_log_series,
    interpolate,
    sum_series,
)

_Pair = Callable[[Array, Array], tuple[Array, Array]]

_MAX_CLUSTER_SPREAD = 1 / 256  # squared; eigenvalues within 1/8 of their mean use the series


def symmetrise(matrix: Array) -> Sym2 | Sym3:
    """The symmetric part of a 2x2 or 3x3 array."""
    return Sym2.from_array(matrix) if len(matrix) == 2 else Sym3.from_array(matrix)


def exp(s: Sym2 | Sym3) -> Sym2 | Sym3:
    return exp2(s) if isinstance(s, Sym2) else exp3(s)


def log(s: Sym2 | Sym3) -> Sym2 | Sym3:
    return log2(s) if isinstance(s, Sym2) else log3(s)


def exp2(s: Sym2) -> Sym2:
    """The exponential of a symmetric 2x2 matrix."""
    return _apply_function_2x2(s, compute_exp_pair)


def log2(s: Sym2, root_det: Array | None = None) -> Sym2:
    """The logarithm of a positive definite 2x2 matrix, given √det if that is more accurate."""
    if root_det is None:
        root_det = jnp.sqrt(jnp.where(s.xx > 0, s.xx * s.yy - s.xy * s.xy, jnp.nan))
    return _apply_function_2x2(s, lambda _, r2: compute_log_pair(root_det, r2))


def exp3(s: Sym3) -> Sym3:
    """The exponential of a symmetric 3x3 matrix."""
    mean = s.trace() / 3
    return _apply_function_3x3(
        s.shift(-mean), get_exp_series(mean), jnp.exp, compute_exp_pair
    ) * jnp.exp(mean)


def log3(s: Sym3) -> Sym3:
    """The logarithm of a positive definite 3x3 matrix."""
    mean = s.trace() / 3

    def pair(m: Array, r2: Array) -> tuple[Array, Array]:
        return compute_log_pair(jnp.sqrt(jnp.where(m > -1, (1 + m) ** 2 - r2, jnp.nan)), r2)

    d = s.shift(-mean) * (1 / mean)
    return _apply_function_3x3(d, get_log_series(mean), lambda x: jnp.log(1 + x), pair).shift(
        jnp.log(mean)
    )


def find_isolated_root(half_det: Array) -> Array:
    """The root of x³ - 3x - 2 half_det that is furthest from the others; √3 ≤ |x| ≤ 2.

    This is the characteristic polynomial of a traceless symmetric B with |B|² = 6.
    """
    magnitude = jnp.where(half_det < 0, -half_det, half_det)
    x = sqrt(3) + magnitude * (0.3290 - 0.0615 * magnitude)  # within 1e-3
    for _ in range(select_by_precision(x, 2, 3)):
        x = 2 * (x**3 + magnitude) / (3 * (x * x - 1))
    return jnp.where(half_det < 0, -x, x)


def _apply_function_2x2(s: Sym2, pair: _Pair) -> Sym2:
    d = 0.5 * (s.xx - s.yy)
    even, odd = pair(0.5 * (s.xx + s.yy), d * d + s.xy * s.xy)
    return Sym2(even + odd * d, even - odd * d, odd * s.xy)


def _apply_function_3x3(
    d: Sym3, series: Sequence[float], scalar_function: Callable[[Array], Array], pair: _Pair
) -> Sym3:
    """f(D) for a traceless D, given f's Taylor series, f itself, and its 2x2 form."""
    d = materialise(d)
    squared_spread = d.dot(d) / 6  # every eigenvalue lies within 2 √squared_spread of zero
    is_clustered = squared_spread < _MAX_CLUSTER_SPREAD
    adjugate, det = d.adjugate(), d.det()

    series_coefficients = sum_series(
        series, jnp.where(is_clustered, 3 * squared_spread, 0), jnp.where(is_clustered, det, 0)
    )

    spread = jnp.sqrt(jnp.where(is_clustered, _MAX_CLUSTER_SPREAD, squared_spread))
    x = spread * find_isolated_root(jnp.where(is_clustered, 0, 0.5 * det / spread**3))
    x, scale = materialise((x, 1 / (3 * (x * x - spread * spread))))
    remainder = d.shift(0.5 * x) - d.shift(-x).adjugate() * (1.5 * x * scale)
    even, odd = pair(-0.5 * x, materialise(0.5 * remainder.dot(remainder)))
    split_coefficients = interpolate(x, scale, scalar_function(x), even, odd)

    c0, c1, c2 = materialise(select(is_clustered, series_coefficients, split_coefficients))
    return (d * c1 + adjugate * c2).shift(c0)
