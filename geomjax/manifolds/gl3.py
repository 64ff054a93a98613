"""The group of 3x3 matrices with positive determinant."""

from math import sqrt

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from geomjax._core.dtypes import cast
from geomjax._core.fusion import materialise, unstack
from geomjax._core.validation import validate_positive
from geomjax.linalg import gl, spd
from geomjax.linalg.algebra import Mat3, Sym3, Vec3
from geomjax.linalg.polar import compute_nearest_rotation
from geomjax.manifolds.base import with_derivative
from geomjax.manifolds.lie_group import LieGroup

_FAR_SQUARED_NORM = 2  # of a body velocity; this is a rotation by one radian


class GL3(LieGroup):
    """GL⁺(3), with the curves P exp(t X) as geodesics and left translation as transport.

    The body velocity X has the norm |X|² = τ |dev sym X|² + ν |skew X|² + κ (tr X)²/3. No metric
    has these geodesics, so d(P, Q) = |log P⁻¹Q| is symmetric and left-invariant, but can violate
    the triangle inequality. A tangent vector lists five shears, three rotations and the dilation.
    See Ambellan's thesis, section 3.3.

    Args:
        tau: The weight τ of shear.
        nu: The weight ν of rotation.
        kappa: The weight κ of dilation.

    Raises:
        InputError: If a weight is not a positive number.

    Examples:
        >>> group = gj.GL3()
        >>> p, q = group.from_matrix(jnp.eye(3)), group.from_matrix(np.e * jnp.eye(3))
        >>> round(float(group.squared_dist(p, q)), 4)
        3.0
    """

    may_lack_mean = True
    tau: Array
    nu: Array
    kappa: Array

    def __init__(self, tau: ArrayLike = 1.0, nu: ArrayLike = 1.0, kappa: ArrayLike = 1.0):
        self.tau = validate_positive("tau", tau)
        self.nu = validate_positive("nu", nu)
        self.kappa = validate_positive("kappa", kappa)

    @property
    def dim(self) -> int:
        return 9

    @jax.jit
    def from_matrix(self, matrix: Array) -> Mat3:
        """Convert a (3, 3) `matrix` of positive determinant to a point."""
        self._validate_single(object, (3, 3), matrix)
        return Mat3.from_array(matrix)

    @jax.jit
    def to_matrix(self, p: Mat3) -> Array:
        """Convert the point `p` to a (3, 3) matrix."""
        self._validate_single(Mat3, (), p)
        return p.to_array()

    @jax.jit
    def exp(self, p: Mat3, v: Array) -> Mat3:
        self._validate_single(Mat3, (), p)
        return p @ materialise(gl.exp(self._build_matrix(v, power=-1)))

    @jax.jit
    def log(self, p: Mat3, q: Mat3) -> Array:
        x = materialise(gl.log(self._compute_relative(p, q)))
        a, b, c = x.a, x.b, x.c
        shear_scale, rotation_scale, dilation_scale = self._compute_scales(a.x, power=1)
        shears = a.x - b.y, (a.x + b.y - 2 * c.z) * sqrt(1 / 3), a.y + b.x, a.z + c.x, b.z + c.y
        rotations = b.z - c.y, c.x - a.z, a.y - b.x
        return jnp.stack(
            [
                *(s * shear_scale for s in shears),
                *(t * rotation_scale for t in rotations),
                x.trace() * dilation_scale,
            ]
        )

    def distance_along(self, p: Mat3, v: Array, q: Mat3) -> Partial:
        operands = (
            self._build_matrix(v, power=-1),
            self._build_matrix(v, power=1),
            self._compute_relative(p, q),
        )
        return with_derivative(_compute_slope, *materialise(operands))

    def squared_rounding_scale(self, p: Mat3) -> Array:
        inverse = p.inverse()
        weight_sum = cast(self.tau + self.nu + self.kappa, p.a.x.dtype)
        return weight_sum * p.dot(p) * inverse.dot(inverse) / 9

    def is_far(self, v: Array) -> Array:
        velocity = self._build_matrix(v, power=-1)
        return velocity.dot(velocity) > _FAR_SQUARED_NORM

    def compute_fallback_term(self, q: Mat3) -> tuple[Mat3, Sym3]:
        rotation = materialise(compute_nearest_rotation(q))
        return rotation, spd.log3(rotation.symmetric_product(q))

    def compute_fallback_mean(self, average: tuple[Mat3, Sym3]) -> Mat3:
        """Return R U for the rotation nearest to the average and the log-Euclidean mean of U."""
        rotation, stretch = materialise(
            (compute_nearest_rotation(average[0]), spd.exp3(average[1]))
        )
        return rotation @ stretch.to_mat3()

    def _compute_relative(self, p: Mat3, q: Mat3) -> Mat3:
        self._validate_single(Mat3, (), p, q)
        return materialise(p.inverse()) @ q

    def _compute_scales(self, like: Array, power: int) -> tuple[Array, Array, Array]:
        tau, nu, kappa = (cast(w, like.dtype) ** power for w in (self.tau, self.nu, self.kappa))
        return jnp.sqrt(tau / 2), jnp.sqrt(nu / 2), jnp.sqrt(kappa / 3)

    def _build_matrix(self, v: Array, power: int) -> Mat3:
        """With power -1, the body velocity X of v. With 1, the W for which ⟨X, Y⟩ = W · Y."""
        shear_scale, rotation_scale, dilation_scale = self._compute_scales(v, power)
        entries = unstack(v)
        plane, axial, xy, xz, yz = (entry * shear_scale for entry in entries[:5])
        x, y, z = (entry * rotation_scale for entry in entries[5:8])
        axial = axial * sqrt(1 / 3)
        return Mat3(
            Vec3(axial + plane, xy + z, xz - y),
            Vec3(xy - z, axial - plane, yz + x),
            Vec3(xz + y, yz - x, -2 * axial),
        ).shift(entries[8] * dilation_scale)


def _compute_slope(velocity: Mat3, weighted: Mat3, relative: Mat3, t: Array) -> Array:
    return -weighted.dot(materialise(gl.log(materialise(gl.exp(velocity * -t)) @ relative)))
