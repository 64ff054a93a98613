"""The unit sphere."""

from math import prod

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from geomjax.errors import InputError
from geomjax.linalg.rotations import compute_angle_ratio, compute_half_angle
from geomjax.manifolds.base import Embedded


class Sphere(Embedded):
    """Arrays of unit norm, with the angle between them as their distance.

    A tangent vector at p has ambient coordinates, and is orthogonal to p.

    Args:
        *shape: The array shape of a point. `Sphere(3)` is the two-dimensional sphere.

    Raises:
        InputError: If a point has fewer than 2 coordinates.

    Examples:
        >>> round(float(gj.Sphere(3).dist(*jnp.eye(3)[:2])), 4)
        1.5708
    """

    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, *shape: int):
        if prod(shape) < 2:
            raise InputError(
                f"shape must have at least 2 coordinates, as in Sphere(3), got {shape}."
            )
        self.shape = shape

    @property
    def dim(self) -> int:
        return prod(self.shape)

    @property
    def intrinsic_dim(self) -> int:
        return self.dim - 1

    def to_tangent(self, p: Array, v: Array) -> Array:
        return v - jnp.sum(v * p.ravel()) * p.ravel()

    @jax.jit
    def exp(self, p: Array, v: Array) -> Array:
        self._validate_single(object, self.shape, p)
        v = self.to_tangent(p, v)
        cos, sinc = compute_cos_and_sinc(jnp.sum(v * v))
        q = cos * p + sinc * v.reshape(self.shape)
        return q / jnp.linalg.norm(q)

    @jax.jit
    def log(self, p: Array, q: Array) -> Array:
        """Return the tangent vector at `p` towards `q`, or NaN if they are antipodal."""
        return self._compute_arc(p, q)[0]

    def squared_dist(self, p: Array, q: Array) -> Array:
        return self._compute_arc(p, q)[1]

    @jax.jit
    def transport(self, p: Array, q: Array, v: Array) -> Array:
        """Transport `v` from `p` to `q`, by the reflection that swaps p and -q."""
        midpoint = jnp.ravel(p + q)
        return v - 2 * jnp.sum(v * midpoint) / jnp.sum(midpoint**2) * midpoint

    def _compute_arc(self, p: Array, q: Array) -> tuple[Array, Array]:
        self._validate_single(object, self.shape, p, q)
        return compute_arc(p, q - p, jnp.sum((q - p) ** 2) / 4, jnp.sum((q + p) ** 2) / 4)


def compute_cos_and_sinc(angle2: Array) -> tuple[Array, Array]:
    """cos θ and sin(θ)/θ, from θ²."""
    cos, sin = compute_half_angle(angle2)
    return 1 - 2 * angle2 * sin * sin, 2 * cos * sin


def compute_arc(p: Array, chord: Array, sine2: Array, cosine2: Array) -> tuple[Array, Array]:
    """The logarithm of p + chord and its squared length, given sin² and cos² of half the angle.

    The chord avoids the cancellation in the cosine of a small angle.
    """
    cosine = jnp.sqrt(cosine2)
    ratio = compute_angle_ratio(cosine)
    return jnp.ravel(chord + 2 * sine2 * p) * (ratio / (2 * cosine)), sine2 * ratio**2
