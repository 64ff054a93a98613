"""Rigid motions, with the exponential and the logarithm of SE(3)."""

from dataclasses import dataclass
from math import factorial

import jax.numpy as jnp

from geomjax._core.fusion import materialise
from geomjax.linalg.algebra import Vec3, register_pytree
from geomjax.linalg.rotations import Rotation, compute_half_angle
from geomjax.linalg.series import (
    compute_arccos_ratio_slope,
    evaluate_polynomial,
    select_by_precision,
)

_MAX_SERIES_ANGLE2 = 4  # squared radians, below which θ - sin θ would lose digits


@register_pytree
@dataclass(frozen=True)
class RigidMotion:
    """The map x ↦ rotation x + translation."""

    rotation: Rotation
    translation: Vec3

    @classmethod
    def exp(cls, angular: Vec3, linear: Vec3) -> RigidMotion:
        """The screw motion of the twist (ω, u), whose translation is u + a ω×u + b ω×(ω×u).

        With θ = |ω|, a = (1 - cos θ)/θ² and b = (θ - sin θ)/θ³.
        """
        angle2 = angular.dot(angular)
        cos, sin = materialise(compute_half_angle(angle2))
        is_small = angle2 < _MAX_SERIES_ANGLE2
        terms = range(select_by_precision(angle2, 7, 12))
        series = evaluate_polynomial(
            jnp.where(is_small, angle2, 0), [(-1) ** k / factorial(2 * k + 3) for k in terms]
        )
        b = jnp.where(is_small, series, (1 - 2 * sin * cos) / jnp.where(is_small, 1, angle2))
        moment = angular.cross(linear)
        translation = linear + moment * (2 * sin * sin) + angular.cross(moment) * b
        return cls(Rotation(cos, angular * sin), translation)

    def log(self) -> tuple[Vec3, Vec3]:
        """The twist (ω, u), with u = t - ω×t/2 + (1 - (θ/2) cot(θ/2)) ω×(ω×t)/θ²."""
        w, v, t = self.rotation.w, self.rotation.v, self.translation
        angular = self.rotation.log()
        excess = materialise(compute_arccos_ratio_slope(1 - jnp.where(w < 0, -w, w)))
        return angular, t - angular.cross(t) * 0.5 + v.cross(v.cross(t)) * excess

    def apply(self, point: Vec3) -> Vec3:
        return _rotate(self.rotation, point) + self.translation

    def relative_to(self, base: RigidMotion) -> RigidMotion:
        """base⁻¹ self. Subtracting the translations first keeps a small difference exact."""
        inverse = base.rotation.inverse()
        offset = _rotate(inverse, self.translation - base.translation)
        return RigidMotion(inverse @ self.rotation, offset)

    def __matmul__(self, other: RigidMotion) -> RigidMotion:
        return RigidMotion(self.rotation @ other.rotation, self.apply(other.translation))


def _rotate(rotation: Rotation, x: Vec3) -> Vec3:
    moment = rotation.v.cross(x) * 2
    return x + moment * rotation.w + rotation.v.cross(moment)
