"""The group of rigid motions."""

from math import sqrt

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from geomjax._core.dtypes import cast
from geomjax._core.fusion import materialise, materialise_tangent, unstack
from geomjax._core.validation import validate_positive
from geomjax.linalg.algebra import Mat3, Vec3
from geomjax.linalg.rigid_motions import RigidMotion
from geomjax.linalg.rotations import Rotation
from geomjax.manifolds.lie_group import LieGroup


class SE3(LieGroup):
    """Rigid motions, with the screw motions P exp(t X) as geodesics.

    The body twist X = (ω, u) has the norm |X|² = 2 |ω|² + w |u|², so pure rotations have the
    distance of `SO3`. SE(3) has no bi-invariant metric, and these geodesics are those of its
    Cartan-Schouten connection. Means and geodesics therefore depend on neither w nor the choice of
    frames. d(P, Q) = |log P⁻¹Q| is symmetric and left-invariant, but can violate the triangle
    inequality. Transport is left translation. A tangent vector lists √2 ω and then √w u.

    Args:
        translation_weight: The weight w. With w = 2/ℓ², a translation by the length ℓ counts as
            much as a rotation by one radian, in any unit.

    Raises:
        InputError: If `translation_weight` is not a positive number.

    Examples:
        >>> group = gj.SE3()
        >>> p, q = group.from_matrix(jnp.eye(4)), group.from_matrix(jnp.eye(4).at[0, 3].set(3))
        >>> round(float(group.dist(p, q)), 4)
        3.0
    """

    translation_weight: Array

    def __init__(self, translation_weight: ArrayLike = 1.0):
        self.translation_weight = validate_positive("translation_weight", translation_weight)

    @property
    def dim(self) -> int:
        return 6

    @jax.jit
    def from_matrix(self, matrix: Array) -> RigidMotion:
        """Convert a homogeneous (4, 4) `matrix` to a point."""
        self._validate_single(object, (4, 4), matrix)
        rotation = Rotation.from_matrix(Mat3.from_array(matrix[:3, :3]))
        return RigidMotion(rotation, Vec3.from_array(matrix[:3, 3]))

    @jax.jit
    def to_matrix(self, p: RigidMotion) -> Array:
        """Convert the point `p` to a homogeneous (4, 4) matrix."""
        self._validate_single(RigidMotion, (), p)
        rows = jnp.column_stack([p.rotation.to_matrix().to_array(), p.translation.to_array()])
        return jnp.vstack([rows, jnp.array([0, 0, 0, 1], rows.dtype)])

    @jax.jit
    def exp(self, p: RigidMotion, v: Array) -> RigidMotion:
        self._validate_single(RigidMotion, (), p)
        entries = unstack(v)
        angular, linear = Vec3(*entries[:3]) * sqrt(0.5), Vec3(*entries[3:]) / self._get_scale(v)
        return materialise_tangent(p @ materialise(RigidMotion.exp(angular, linear)))

    @jax.jit
    def log(self, p: RigidMotion, q: RigidMotion) -> Array:
        self._validate_single(RigidMotion, (), p, q)
        angular, linear = materialise_tangent(q.relative_to(p)).log()
        return jnp.stack(jax.tree.leaves((angular * sqrt(2), linear * self._get_scale(linear.x))))

    def squared_rounding_scale(self, p: RigidMotion) -> Array:
        translation = p.translation * self._get_scale(p.translation.x)
        return 2 + translation.dot(translation)

    def _get_scale(self, like: Array) -> Array:
        return jnp.sqrt(cast(self.translation_weight, like.dtype))
