"""Lie groups whose geodesics belong to no Riemannian metric."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from geomjax.manifolds.base import Manifold, Point, with_derivative


class LieGroup(Manifold):
    """A group with the curves p exp(t v) as geodesics, and left translation as transport.

    Tangent vectors are in body coordinates. The mean is bi-invariant and minimises no variance, so
    regressions and principal geodesics solve for uncorrelated residuals instead of least squares.
    A group with a bi-invariant metric, such as `SO3`, is an ordinary Riemannian `Manifold`.

    Attributes:
        may_lack_mean: Whether the mean's equation can have no solution. Such a group overrides the
            last three methods, which define a closed-form fallback.

    Examples:
        >>> isinstance(gj.GL3(), gj.LieGroup), gj.GL3().may_lack_mean
        (True, True)
    """

    may_lack_mean: ClassVar[bool] = False

    def transport(self, p: Point, q: Point, v: Array) -> Array:
        return v

    def distance_along(self, p: Point, v: Array, q: Point) -> Partial:
        return with_derivative(_compute_slope, self, p, v, q)

    def is_far(self, v: Array) -> Array:
        """Return whether `v` is long enough for the logarithm to be unreliable."""
        return jnp.asarray(False)

    def compute_fallback_term(self, q: Point) -> Any:
        """Return the pytree of `q` whose average over the points gives the fallback mean."""
        raise NotImplementedError

    def compute_fallback_mean(self, average: Any) -> Point:
        """Return a closed-form substitute for the mean, from the `average` of the terms."""
        raise NotImplementedError


def _compute_slope(group: LieGroup, p: Point, v: Array, q: Point, t: Array) -> Array:
    point = group.exp(p, t * v)
    return -group.inner(point, group.log(point, q), v)
