"""The exponential and the real logarithm of any 3x3 matrix, in the notation of `spectral`.

The 2x2 part may now have complex eigenvalues, which makes r² negative.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.fusion import cond_if_any, materialise
from geomjax._core.implicit import implicit_root
from geomjax.linalg import spd
from geomjax.linalg.algebra import Mat3, Vec3, select
from geomjax.linalg.polar import compute_nearest_rotation
from geomjax.linalg.rotations import Rotation, compute_angle_ratio, compute_half_angle
from geomjax.linalg.series import select_by_precision
from geomjax.linalg.spectral import (
    Coefficients,
    compute_exp_pair,
    compute_log_pair,
    get_exp_series,
    get_log_series,
    interpolate,
    sum_series,
)

# Relative to the matrix's norm. Below either limit, `log` uses the slower, accurate projector form.
_MIN_EIGENVALUE = 1e-3
_MIN_CUT_DISTANCE = 1 / 4  # of the eigenvalue pair from the branch cut


@jax.jit
def exp(m: Mat3) -> Mat3:
    """The matrix exponential."""
    mean, d, p, q = _compute_invariants(m)
    is_clustered = _is_clustered(p, q, 1.0)
    series_coefficients = sum_series(get_exp_series(p), *select(is_clustered, (p, q), (0, 0)))

    x, r2, scale = _split_spectrum(*select(is_clustered, (1, 0), (p, q)))
    is_complex = r2 < 0
    angle2 = jnp.where(is_complex, -r2, 0)
    cos, sin = compute_half_angle(angle2)
    even, odd = compute_exp_pair(mean - 0.5 * x, jnp.where(is_complex, 0, r2))
    even, odd = even * (1 - 2 * sin * sin * angle2), odd * (2 * cos * sin)
    split_coefficients = interpolate(x, scale, jnp.exp(mean + x), even, odd)
    return _evaluate_polynomial(
        d,
        select(
            is_clustered, tuple(c * jnp.exp(mean) for c in series_coefficients), split_coefficients
        ),
    )


@jax.jit
def log(m: Mat3) -> Mat3:
    """The principal logarithm; where that is not real, the pseudo-logarithm; NaN if det ≤ 0."""
    m = materialise(m)
    magnitude = lax.stop_gradient(jnp.sqrt(m.dot(m) / 3))
    m = materialise(m * (1 / magnitude))
    mean, d, p, q = _compute_invariants(m)
    is_clustered = _is_clustered(p, q, mean)
    series_centre = jnp.where(is_clustered, mean, 1)
    c0, c1, c2 = sum_series(
        get_log_series(p),
        *select(is_clustered, (p / series_centre**2, q / series_centre**3), (0, 0)),
    )
    series_coefficients = c0 + jnp.log(series_centre), c1 / series_centre, c2 / series_centre**2

    x, r2, scale = _split_spectrum(*select(is_clustered, (1, 0), (p, q)))
    isolated, centre = mean + x, mean - 0.5 * x
    # r² is a difference of large numbers. That matters only near the cut along the negative axis.
    squared_cut_distance = jnp.where(centre > 0, centre * centre, 0) - r2
    is_far_from_cut = (
        ~is_clustered & (isolated > _MIN_EIGENVALUE) & (squared_cut_distance > _MIN_CUT_DISTANCE**2)
    )
    isolated, centre, r2 = select(is_far_from_cut, (isolated, centre, r2), (1, 1, 0))
    split_coefficients = interpolate(x, scale, jnp.log(isolated), *_log_pair(centre, r2))

    regular_result = _evaluate_polynomial(
        d, select(is_clustered, series_coefficients, split_coefficients)
    )
    is_near_cut = ~is_clustered & ~is_far_from_cut & jnp.isfinite(mean)
    # Replaces the matrices far from the cut: `_log_near_cut` has finite derivatives at it.
    placeholder = Mat3.from_array(jnp.diag(jnp.array([2, 1, 1], mean.dtype)))
    result = cond_if_any(
        is_near_cut, lambda m: _log_near_cut(select(is_near_cut, m, placeholder)), m, regular_result
    )
    return result.shift(jnp.log(magnitude))


def pseudo_log(m: Mat3) -> Mat3:
    """log R + log U for the polar factors M = R U. It is a logarithm of M if they commute."""
    rotation = materialise(compute_nearest_rotation(m))
    rotation_vector = Rotation.from_matrix(rotation).log()
    zero = jnp.zeros_like(rotation_vector.x)
    skew = Mat3(
        Vec3(zero, rotation_vector.z, -rotation_vector.y),
        Vec3(-rotation_vector.z, zero, rotation_vector.x),
        Vec3(rotation_vector.y, -rotation_vector.x, zero),
    )
    return skew + spd.log3(rotation.symmetric_product(m)).to_mat3()


def _log_near_cut(m: Mat3) -> Mat3:
    """The logarithm from the projectors themselves, which keeps a small 2x2 part accurate."""
    mean, d, p, q = _compute_invariants(m)
    x, _, scale = _split_spectrum(p, q)
    isolated, centre = mean + x, mean - 0.5 * x
    projector = materialise(d.shift(-x).adjugate() * scale)
    complement = (projector * -1).shift(1)
    # N is divided by r. Projecting twice keeps its rounding error inside the invariant plane.
    n = materialise(d.shift(0.5 * x) - projector * (1.5 * x))
    n = materialise(complement @ materialise(n @ complement))
    n = materialise(n - complement * (0.5 * n.trace()))
    r2 = 0.5 * n.dot(n.transpose())

    rounding = 16 * jnp.finfo(x.dtype).eps * jnp.sqrt(lax.stop_gradient(n.dot(n)))
    has_real_log = (isolated > 0) & jnp.where(centre > 0, r2 < centre * centre, r2 < -rounding)
    isolated, centre, r2 = materialise(select(has_real_log, (isolated, centre, r2), (1, 1, 0)))
    even, odd = materialise(_log_pair(centre, r2))
    principal = projector * jnp.log(isolated) + complement * even + n * odd
    return select(has_real_log, principal, pseudo_log(m)) * jnp.where(m.det() > 0, 1, jnp.nan)


def _log_pair(m: Array, r2: Array) -> tuple[Array, Array]:
    modulus = jnp.sqrt(m * m - r2)
    is_complex = r2 < 0
    even, odd = compute_log_pair(modulus, jnp.where(is_complex, 0, r2))
    # For eigenvalues at the angles ±θ, odd = θ/(modulus sin θ).
    larger = 0.5 + 0.5 * jnp.where(m < 0, -m, m) / modulus
    smaller = jnp.where(is_complex, -r2, 0) / (4 * modulus * modulus * larger)
    cos = jnp.sqrt(jnp.where(m < 0, smaller, larger))  # of θ/2
    return even, jnp.where(is_complex, compute_angle_ratio(cos) / (2 * cos * modulus), odd)


def _compute_invariants(m: Mat3) -> tuple[Array, Mat3, Array, Array]:
    """The mean eigenvalue, the traceless part D, and its p and q."""
    mean = m.trace() / 3
    d = materialise(m.shift(-mean))
    return mean, d, *materialise((0.5 * d.dot(d.transpose()), d.det()))


def _is_clustered(p: Array, q: Array, magnitude: Array | float) -> Array:
    """Whether every root of x³ = p x + q provably lies within magnitude/8 of zero."""
    radius = magnitude / 8
    return (radius > 0) & (jnp.abs(p) * radius + jnp.abs(q) < radius**3)


def _split_spectrum(p: Array, q: Array) -> tuple[Array, Array, Array]:
    """The isolated eigenvalue x, r² of the other two, and the scale of x's projector."""
    x = _find_isolated_root(*lax.stop_gradient((p, q)))
    x = implicit_root(
        lambda x, c: x**3 - c[0] * x - c[1], lambda x, c, rhs: rhs / (3 * x * x - c[0]), x, (p, q)
    )
    return materialise((x, p - 0.75 * x * x, 1 / (3 * x * x - p)))


def _find_isolated_root(p: Array, q: Array) -> Array:
    """The real root of x³ = p x + q that is furthest from the others."""
    magnitude = jnp.abs(q)
    x = materialise(jnp.sqrt(jnp.maximum(p, 0)) + jnp.exp(jnp.log(magnitude) / 3))  # an upper bound
    for _ in range(select_by_precision(x, 3, 4)):  # Halley's steps
        value, slope = x * (x * x - p) - magnitude, 3 * x * x - p
        x = materialise(x - value / (slope - 3 * x * value / slope))
    return jnp.where(q < 0, -x, x)


def _evaluate_polynomial(d: Mat3, coefficients: Coefficients) -> Mat3:
    c0, c1, c2 = materialise(coefficients)
    return (d * c1 + d.adjugate() * c2).shift(c0)
