"""The rotation group."""

from math import sqrt

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from geomjax._core.fusion import materialise, materialise_tangent
from geomjax.linalg.algebra import Mat3, Vec3
from geomjax.linalg.rotations import Rotation, compute_angle_ratio, compute_half_angle
from geomjax.linalg.series import compute_arccos_ratio_slope
from geomjax.manifolds.base import Manifold


class SO3(Manifold):
    """Rotations with d(P, Q) = |log PᵀQ|, the Frobenius norm: √2 times the angle between them.

    A point is a unit quaternion: see `from_matrix`. A tangent vector is √2 times a rotation vector
    in body coordinates. See Ambellan's thesis, chapter 2.

    Examples:
        >>> group = gj.SO3()
        >>> p = group.from_matrix(jnp.eye(3))
        >>> q = group.from_matrix(gj.so3_exp(np.array([0.0, 0, 1])))
        >>> round(float(group.squared_dist(p, q)), 4)
        2.0
    """

    @property
    def dim(self) -> int:
        return 3

    @jax.jit
    def from_matrix(self, matrix: Array) -> Rotation:
        """Convert a (3, 3) rotation `matrix` to a point."""
        self._validate_single(object, (3, 3), matrix)
        return Rotation.from_matrix(Mat3.from_array(matrix))

    @jax.jit
    def to_matrix(self, p: Rotation) -> Array:
        """Convert the point `p` to a (3, 3) rotation matrix."""
        self._validate_single(Rotation, (), p)
        return p.to_matrix().to_array()

    @jax.jit
    def exp(self, p: Rotation, v: Array) -> Rotation:
        self._validate_single(Rotation, (), p)
        return materialise_tangent(
            p @ materialise_tangent(Rotation.exp(Vec3.from_array(v) * sqrt(0.5)))
        )

    @jax.jit
    def log(self, p: Rotation, q: Rotation) -> Array:
        return jnp.stack(jax.tree.leaves(self._compute_relative(p, q).log() * sqrt(2)))

    def squared_dist(self, p: Rotation, q: Rotation) -> Array:
        r = self._compute_relative(p, q).log()
        return 2 * r.dot(r)

    @jax.jit
    def transport(self, p: Rotation, q: Rotation, v: Array) -> Array:
        """Transport `v` from `p` to `q` = p exp(a), which rotates body coordinates by exp(-a/2)."""
        rotation = Rotation.exp(self._compute_relative(p, q).log() * -0.5)
        return rotation.to_matrix().apply(Vec3.from_array(v)).to_array()

    def distance_along(self, p: Rotation, v: Array, q: Rotation) -> Partial:
        a, relative = Vec3.from_array(v) * sqrt(0.5), self._compute_relative(p, q)
        return Partial(
            _compute_distance_derivatives, *materialise((a.dot(a), relative.w, relative.v.dot(a)))
        )

    def squared_rounding_scale(self, p: Rotation) -> Array:
        return jnp.full_like(p.w, 2)

    def _compute_relative(self, p: Rotation, q: Rotation) -> Rotation:
        self._validate_single(Rotation, (), p, q)
        return materialise_tangent(p.inverse() @ q)


def _compute_distance_derivatives(
    squared_speed: Array, w: Array, va: Array, t: Array
) -> tuple[Array, Array]:
    """Along exp(-t a) (w, v), only w and v·a change: they rotate into each other.

    At an angle θ from q, the Hessian is 1 towards q and (θ/2) cot(θ/2) perpendicular to that.
    """
    squared_moment = squared_speed * (1 - w * w) - va * va  # |v × a|², which is constant
    cos, sin = materialise(compute_half_angle(squared_speed * t * t))
    w, va = materialise(w * cos + va * sin * t), va * cos - w * squared_speed * sin * t
    excess = compute_arccos_ratio_slope(1 - jnp.where(w < 0, -w, w))
    return -2 * compute_angle_ratio(w) * va, 2 * (squared_speed - excess * squared_moment)
