"""The scalar part of a matrix function f, which needs no eigenvectors.

A 2x2 matrix is m I + N with N traceless and N² = r² I, so f(m I + N) = even I + odd N, where
even = (f(m + r) + f(m - r))/2 and odd = (f(m + r) - f(m - r))/2r are smooth in r².

A traceless 3x3 matrix obeys D³ = p D + q I, so f(D) is a combination of I, D and adj D = D² - p I.
Near a triple eigenvalue, its coefficients come from f's series. Elsewhere, D is split into its most
isolated eigenvalue x and a 2x2 part with m = -x/2. Repeated eigenvalues are thus no special case,
for values or for derivatives.
"""

from collections.abc import Sequence
from math import factorial

import jax.numpy as jnp
from jax import Array

from geomjax.linalg.series import compute_arcsinh_ratio, compute_cos_sinc, select_by_precision

type Coefficients = tuple[Array, Array, Array]  # of I, D and adj D


def get_exp_series(like: Array) -> list[float]:
    """The series of exp x, for |x| ≤ 1/8 in the precision of `like`."""
    return [1 / factorial(k) for k in range(select_by_precision(like, 7, 13))]


def get_log_series(like: Array) -> list[float]:
    """The series of log(1 + x), for |x| ≤ 1/8 in the precision of `like`."""
    return [0.0, *((-1) ** (k + 1) / k for k in range(1, select_by_precision(like, 10, 21)))]


def sum_series(series: Sequence[float], p: Array, q: Array) -> Coefficients:
    """Σ cₖ Dᵏ, by Horner's rule."""
    c0, c1, c2 = (jnp.full_like(p, c) for c in series[-3:])
    for c in series[-4::-1]:
        c0, c1, c2 = c + q * c2, c0 + p * c2, c1
    return c0 + p * c2, c1, c2


def interpolate(
    x: Array, scale: Array, isolated_value: Array, even: Array, odd: Array
) -> Coefficients:
    """Return f(D) from f(x) and the 2x2 part. The projector of x is adj(D - x I) · `scale`."""
    projector_weight = (isolated_value - even - 1.5 * x * odd) * scale
    return (
        even + x * (0.5 * odd + x * projector_weight),
        odd + x * projector_weight,
        projector_weight,
    )


def compute_exp_pair(m: Array, r2: Array) -> tuple[Array, Array]:
    """`even` and `odd` of the exponential, for r² > -1."""
    is_small = r2 < 1
    cosh, sinhc = compute_cos_sinc(-jnp.where(is_small, r2, 0))
    r = jnp.sqrt(jnp.where(is_small, 1, r2))
    exponential = jnp.exp(m + jnp.where(is_small, 0, r))
    ratio = jnp.exp(-2 * r)
    even = jnp.where(is_small, cosh, 0.5 * (1 + ratio))
    return exponential * even, exponential * jnp.where(is_small, sinhc, 0.5 * (1 - ratio) / r)


def compute_log_pair(root_det: Array, r2: Array) -> tuple[Array, Array]:
    """`even` and `odd` of the logarithm, for positive eigenvalues with the product `root_det`²."""
    # ½ log((m + r)/(m - r)) = arcsinh(r / √det)
    return jnp.log(root_det), compute_arcsinh_ratio(r2 / root_det**2) / root_det
