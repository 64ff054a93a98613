"""Polar decompositions, in closed form and without singular vectors."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.implicit import implicit_root
from geomjax.linalg.algebra import Mat3, Mat32, Sym2, Vec3
from geomjax.linalg.rotations import Rotation
from geomjax.linalg.spd import find_isolated_root


def polar32(f: Mat32) -> tuple[Mat3, Sym2, Array]:
    """Factor F = R U: the frame [R, normal], the metric U² = FᵀF, and the area ratio det U."""
    normal = f.a.cross(f.b)
    area = jnp.sqrt(normal.dot(normal))
    normal = normal / area
    metric = Sym2(f.a.dot(f.a), f.b.dot(f.b), f.a.dot(f.b))
    # F + cof F = R tr U, and (tr U)² = tr U² + 2 det U.
    first = (f.a + f.b.cross(normal)) / jnp.sqrt(metric.xx + metric.yy + 2 * area)
    return Mat3(first, normal.cross(first), normal), metric, area


def compute_nearest_rotation(m: Mat3) -> Mat3:
    """The proper rotation R that maximises tr RᵀM: the polar factor, if det M > 0.

    With singular values s₁ ≥ s₂ ≥ |s₃|, s₃ signed as det M, it is unique where s₂ + s₃ > 0.
    That includes rank 2. The rounding error is about ε s₁/(s₂ + s₃), as for an SVD.
    """
    return attach_rotation_derivative(_compute_rotation_in_closed_form(lax.stop_gradient(m)), m)


def attach_rotation_derivative(rotation: Mat3, m: Mat3) -> Mat3:
    """Give the nearest `rotation` of `m`, however it was computed, its derivatives in `m`."""
    return implicit_root(_compute_torque, _solve_torque_jacobian, rotation, m)


def linearise_nearest_rotation(m: Mat3, r: Mat3) -> Callable[[Mat3], Mat3]:
    """Return the derivative of `compute_nearest_rotation` at `m`, where its value is `r`."""
    compliance = compute_rotation_compliance(m, r)
    return lambda tangent: _apply_angular_velocity(compliance.apply(_compute_torque(tangent, r)), r)


def compute_rotation_iteratively(m: Array) -> Array:
    """Return a nearest proper rotation of a (3, 3) array, also where it is not unique.

    Its quaternion q maximises qᵀKq = tr RᵀM (Horn, 1987). Repeated squaring of the shifted K
    converges to the projector onto the leading eigenspace.
    """
    precision, identity = jnp.finfo(m.dtype), jnp.eye(4, dtype=m.dtype)
    m = m / jnp.maximum(jnp.abs(m).max(), precision.tiny)
    axial = jnp.stack([m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1]])
    lower = jnp.column_stack([axial, m + m.T - m.trace() * identity[1:, 1:]])
    k = jnp.vstack([jnp.append(m.trace(), axial), lower])

    def square(_: int, power: Array) -> Array:
        power = jnp.sum(power[:, None] * power, axis=-1)
        return power / power.trace()

    # |K| ≤ 3√3, so the shift makes K positive definite. Each squaring resolves one bit of a gap.
    projector = lax.fori_loop(0, precision.nmant + 8, square, k + 6 * identity)
    q = projector[projector.diagonal().argmax()]
    q = q / jnp.linalg.norm(q)
    return Rotation(q[0], Vec3.from_array(q[1:])).to_matrix().to_array()


def _compute_rotation_in_closed_form(m: Mat3) -> Mat3:
    # The formulas are for the M of unit norm, which is `m * scale`.
    squared_scale = 1 / m.dot(m)  # 1 / sqrt would become rsqrt, which is slow on the CPU
    scale, cof = jnp.sqrt(squared_scale), m.cofactors() * squared_scale
    cof2 = cof.dot(cof)
    # cof cof M = M det M, which keeps a small determinant accurate.
    det = cof.cofactors().dot(m) * scale

    # λ = s₁ + s₂ + s₃ and κ = s₁s₂ + s₁s₃ + s₂s₃ solve λ² = 1 + 2κ and κ² = |cof M|² + 2λ det M.
    singular_sum, pair_sum = _estimate_singular_sums(cof2, det)
    for _ in range(2):  # Newton steps
        residual = 0.5 * (pair_sum * pair_sum - cof2) - singular_sum * det
        step = residual / (pair_sum * singular_sum - det)
        singular_sum, pair_sum = singular_sum - step, pair_sum - step * (singular_sum - 0.5 * step)

    # R = ∂λ/∂M. `mixed` is half the derivative of |cof M|².
    mixed = Mat32(m.b.cross(cof.c) - m.c.cross(cof.b), m.c.cross(cof.a) - m.a.cross(cof.c))
    plane = (m.get_plane_columns() * pair_sum + mixed) * scale
    plane = (plane + cof.get_plane_columns() * singular_sum) / (pair_sum * singular_sum - det)
    return Mat3(plane.a, plane.b, plane.a.cross(plane.b))


def compute_rotation_compliance(m: Mat3, rotation: Mat3) -> Mat3:
    """K⁻¹ for K = tr(MRᵀ) I - MRᵀ: it maps a torque on M to the angular velocity of R."""
    stretch = m.transpose().symmetric_product(rotation.transpose())
    trace = stretch.trace()
    return ((stretch / -trace).shift(1).inverse() / trace).to_mat3()


def _compute_torque(r: Mat3, m: Mat3) -> Vec3:
    return m.a.cross(r.a) + m.b.cross(r.b) + m.c.cross(r.c)


def _solve_torque_jacobian(r: Mat3, m: Mat3, torque: Vec3) -> Mat3:
    return _apply_angular_velocity(compute_rotation_compliance(m, r).apply(torque), r)


def _apply_angular_velocity(angular_velocity: Vec3, r: Mat3) -> Mat3:
    """Return the velocity of the frame `r`."""
    return Mat3(
        angular_velocity.cross(r.a), angular_velocity.cross(r.b), angular_velocity.cross(r.c)
    )


def _estimate_singular_sums(cof2: Array, det: Array) -> tuple[Array, Array]:
    """Estimate λ and κ of a matrix of unit norm from the largest eigenvalue of MᵀM."""
    tiny = jnp.finfo(det.dtype).eps
    spread = jnp.sqrt(jnp.maximum(1 - 3 * cof2, tiny**2)) / 3
    half_det = (det * det - cof2 / 3 + 2 / 27) / (2 * spread**3)
    x = find_isolated_root(jnp.clip(half_det, -1, 1))
    largest = jnp.where(x > 0, x, jnp.sqrt(jnp.maximum(3 - 0.75 * x * x, 0)) - 0.5 * x)
    s1 = jnp.sqrt(1 / 3 + spread * largest)
    product = det / s1  # s₂ s₃
    minor_sum = jnp.sqrt(jnp.maximum((cof2 - product * product) / (s1 * s1) + 2 * product, 0))
    pair_sum = s1 * minor_sum + product
    return jnp.sqrt(1 + 2 * pair_sum), pair_sum
