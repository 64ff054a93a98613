"""Rigid alignment of corresponding points."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from geomjax._core.dtypes import matmul
from geomjax._core.fusion import cond_if_any, force_row_major, is_cpu_backend, materialise
from geomjax._core.implicit import implicit_root
from geomjax.linalg.algebra import Mat3
from geomjax.linalg.polar import compute_nearest_rotation

_TINY = 1e-30  # floor that avoids 0/0 for coincident points
_MAX_SVD_BATCH = 64  # matrices; on a CPU, a larger batch uses the closed form


def compute_centroid(points: Array, mask: Array | None = None) -> Array:
    """The (3, 1) mean of (3, n) points, or of those that `mask` selects."""
    return jnp.mean(points, axis=1, keepdims=True, where=mask)


def align(points: Array, target: Array, mask: Array | None = None) -> Array:
    """Rotate and translate (3, n) points onto `target` by least squares.

    With a `mask`, the motion is fitted to the selected points and applied to all.
    """
    points, target = force_row_major(points), force_row_major(target)
    centre = compute_centroid(target, mask)
    points = points - compute_centroid(points, mask)
    target = target - centre if mask is None else (target - centre) * mask
    points, target = materialise((points, target))
    rotation = fit_rotation(points, target)
    return matmul(rotation, points) + centre


def fit_rotation(points: Array, target: Array, reflect: bool = False) -> Array:
    """The rotation about the origin that takes (3, n) or (2, n) points nearest to `target`.

    With `reflect`, it is the best orthogonal matrix. If the optimum is not unique, as for
    collinear points, it is one of the optima, with finite derivatives.
    """
    # XLA's matrix product is 4x slower for so few rows.
    moments = materialise(jnp.sum(target[:, None] * points, axis=2))
    moments = moments / lax.stop_gradient(jnp.maximum(jnp.max(jnp.abs(moments)), _TINY))
    if not reflect:
        return _compute_nearest_rotation(moments)
    reflection = jnp.ones(len(points), moments.dtype)
    reflection = reflection.at[0].set(
        jnp.where(jnp.linalg.det(lax.stop_gradient(moments)) < 0, -1, 1)
    )
    return _compute_nearest_rotation(moments * reflection) * reflection


def project_to_rotation(matrices: np.ndarray) -> np.ndarray:
    """Return the proper rotations nearest to (..., d, d) matrices, on the host."""
    left, _, right = np.linalg.svd(matrices)
    left[..., -1] *= np.linalg.det(left @ right)[..., None]
    return left @ right


def fit_rotation_on_host(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the rotations that best map centred (..., P, d) points to targets (Kabsch)."""
    return project_to_rotation(points.mT @ targets).mT


def solve_angular_velocity(inertia: Array, moments: Array) -> Array:
    """The skew Ω with Ω S + S Ω = M - Mᵀ, for a symmetric S of order 2 or 3.

    In 3D it is K (M - Mᵀ) K/det K for K = (tr S) I - S. K is regularised by eps, which
    keeps Ω finite about an axis that has no inertia.
    """
    eps = jnp.finfo(inertia.dtype).eps
    trace = jnp.maximum(jnp.trace(inertia), eps * jnp.max(jnp.abs(inertia)) + _TINY)
    torque = (moments - moments.T) / trace
    if len(inertia) == 2:
        return torque
    k = (1 + 2 * eps) * jnp.eye(3, dtype=inertia.dtype) - inertia / trace
    det = jnp.sum(k[0] * jnp.cross(k[1], k[2]))
    return matmul(matmul(k, torque), k) / jnp.maximum(det, eps)


def _compute_nearest_rotation(moments: Array) -> Array:
    constant = lax.stop_gradient(moments)
    if len(moments) == 2:
        cos, sin = jnp.trace(constant), constant[1, 0] - constant[0, 1]
        cos = jnp.where(jnp.hypot(cos, sin) == 0, 1, cos)
        rotation = jnp.array([[cos, -sin], [sin, cos]]) / jnp.hypot(cos, sin)
    else:
        rotation = _compute_rotation_3d(constant)
    return implicit_root(_compute_torque, _solve_torque_jacobian, rotation, moments)


@custom_vmap
def _compute_rotation_3d(moments: Array) -> Array:
    """For (..., 3, 3) moments. The closed form is 30x faster than the SVD, but slow to compile."""
    if is_cpu_backend() and moments.size <= 9 * _MAX_SVD_BATCH:
        return _compute_rotation_by_svd(moments)
    return jax.vmap(_compute_rotation_in_closed_form)(moments.reshape(-1, 3, 3)).reshape(
        moments.shape
    )


_compute_rotation_3d.def_vmap(lambda _, __, moments: (_compute_rotation_3d(moments), True))


def _compute_rotation_in_closed_form(moments: Array) -> Array:
    rotation = materialise(compute_nearest_rotation(Mat3.from_array(moments)).to_array())
    # The closed form divides by s₂ + s₃, which vanishes where the optimum is not unique.
    products = jnp.sum(rotation[:, None] * rotation, axis=2)
    error = jnp.abs(products - jnp.eye(3, dtype=moments.dtype)).max()
    is_ambiguous = ~(error <= 32 * jnp.finfo(moments.dtype).eps) & jnp.isfinite(moments).all()
    return cond_if_any(is_ambiguous, _compute_rotation_by_svd, moments, rotation)


def _compute_rotation_by_svd(moments: Array) -> Array:
    is_finite = jnp.isfinite(moments).all(axis=(-2, -1), keepdims=True)
    left, _, right = jnp.linalg.svd(jnp.where(is_finite, moments, 0))
    polar = matmul(left, right)
    is_reflection = jnp.linalg.det(polar)[..., None, None] < 0
    rotation = polar - 2 * is_reflection * left[..., 2:] * right[..., 2:, :]
    # Singular vectors are orthonormal only to about 15 ε, which would rescale the whole shape.
    # One Newton-Schulz step, R + R (I - RᵀR)/2, reduces that to about ε.
    defect = jnp.eye(3, dtype=moments.dtype) - matmul(rotation.mT, rotation)
    return jnp.where(is_finite, rotation + matmul(rotation, defect) / 2, jnp.nan)


# The derivative of the nearest rotation on whole arrays, which compiles faster for one matrix.
def _compute_torque(rotation: Array, moments: Array) -> Array:
    stretch = matmul(moments, rotation.T)
    return (stretch.T - stretch) / 2


def _solve_torque_jacobian(rotation: Array, moments: Array, torque: Array) -> Array:
    return matmul(solve_angular_velocity(matmul(moments, rotation.T), torque), rotation)
