"""The interface of all manifolds."""

from abc import abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from geomjax._core.dtypes import safe_sqrt
from geomjax._core.module import Module
from geomjax._core.nan_masking import mask_failed_gradients
from geomjax.errors import InputError

type Point = Any  # a pytree, whose structure each manifold documents
type Tangent = Float[Array, " dim"]


class Manifold(Module):
    """A manifold with geodesics and a metric. Methods take single points; `jax.vmap` batches them.

    A tangent vector is a flat array of length `dim` whose dot product is the metric. If `dim`
    exceeds `intrinsic_dim`, only some such arrays are tangent: see `to_tangent`. A subclass defines
    `dim`, `exp`, `log` and `transport`, and then works with every statistic.

    Examples:
        >>> sphere = gj.Sphere(3)
        >>> p, q = jnp.eye(3)[:2]
        >>> np.allclose(sphere.exp(p, sphere.log(p, q)), q, atol=1e-6)
        True
    """

    @property
    @abstractmethod
    def dim(self) -> int:
        """The length of a tangent vector."""

    @property
    def intrinsic_dim(self) -> int:
        """The dimension: the number of independent directions at a point."""
        return self.dim

    def to_tangent(self, p: Point, v: Tangent) -> Tangent:
        """Project the (dim,) array `v` onto the tangent space at `p`."""
        return v

    def to_normal(self, p: Point, v: Tangent) -> Tangent:
        """Return the component of `v` normal to the tangent space at `p`."""
        return v - self.to_tangent(p, v)

    @abstractmethod
    def exp(self, p: Point, v: Tangent) -> Point:
        """Return the point at time 1 of the geodesic from `p` with velocity `v`."""

    @abstractmethod
    def log(self, p: Point, q: Point) -> Tangent:
        """Return the shortest tangent vector v at `p` with exp(p, v) = `q`."""

    @abstractmethod
    def transport(self, p: Point, q: Point, v: Tangent) -> Tangent:
        """Transport `v` from `p` to `q` along the shortest geodesic, preserving inner products."""

    def distance_along(self, p: Point, v: Array, q: Point) -> Partial:
        """Return the function t ↦ (-⟨log(γ, q), γ'⟩, its derivative), for γ = exp(p, t v).

        On a Riemannian manifold, these are the first two derivatives of ½ d(γ, q)², which the
        default computes by automatic differentiation. An override can precompute what does not
        depend on t. The result is a pytree, so that it passes through `vmap`.
        """
        return with_derivative(_differentiate_distance, self, p, v, q)

    def squared_rounding_scale(self, p: Point) -> Array:
        """Return m², where a relative rounding error ε in `p` displaces it by about ε m."""
        return reduce(jnp.add, (jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(p)))

    def sum_per_factor(self, values: Array) -> Array:
        """Replace each of the (dim,) `values` by their sum over the coordinate's factor."""
        return jnp.full_like(values, jnp.sum(values))

    @jax.jit
    def is_rounding_error(self, p: Point, squared_length: Array) -> Array:
        """Return whether `squared_length` at `p` is within accumulated rounding error."""
        eps = jnp.finfo(squared_length.dtype).eps
        return squared_length <= (1000 * eps) ** 2 * self.squared_rounding_scale(p)

    def _validate_single(self, kind: Any, shape: tuple[int, ...], *values: Any) -> None:
        """Reject batches and raw matrices, which would broadcast to wrong results."""
        for value in values:
            shapes = {jnp.shape(leaf) for leaf in jax.tree.leaves(value)}
            if not isinstance(value, kind) or shapes != {shape}:
                raise InputError(
                    f"{type(self).__name__} got a {type(value).__name__} with leaves of shape "
                    f"{max(shapes, default=())}. Manifold methods take one point or matrix at a "
                    "time: use jax.vmap for batches, and `from_matrix` to convert matrices."
                )

    def squared_dist(self, p: Point, q: Point) -> Array:
        """Return the squared distance of `p` and `q`, which is smooth where they coincide."""
        return self.log_and_square(p, q)[1]

    def log_and_square(self, p: Point, q: Point) -> tuple[Array, Array]:
        """Return log(`p`, `q`) and its squared norm."""
        v = self.log(p, q)
        return v, self.inner(p, v, v)

    @jax.jit
    def inner(self, p: Point, u: Tangent, v: Tangent) -> Array:
        """Return the inner product of the tangent vectors `u` and `v` at `p`."""
        return jnp.sum(u * v)

    @jax.jit
    @mask_failed_gradients
    def dist(self, p: Point, q: Point) -> Array:
        """Return the geodesic distance of `p` and `q`, with derivative zero where they coincide."""
        return safe_sqrt(self.squared_dist(p, q))

    @jax.jit
    def geodesic(self, p: Point, q: Point, t: ArrayLike) -> Point:
        """Return the point at time `t` on the geodesic from `p` (t = 0) to `q` (t = 1)."""
        return self.exp(p, self.log(p, q) * t)


class Flat(Manifold):
    """A manifold whose tangent vectors are differences of coordinates."""

    def transport(self, p: Point, q: Point, v: Tangent) -> Tangent:
        return v

    def distance_along(self, p: Point, v: Array, q: Point) -> Partial:
        return Partial(evaluate_parabola, self.inner(p, v, v), self.inner(p, self.log(p, q), v))


class Embedded(Manifold):
    """A submanifold of Euclidean space, with tangent vectors in ambient coordinates."""

    def distance_along(self, p: Array, v: Array, q: Array) -> Partial:
        return with_derivative(Embedded._compute_slope, self, p, v, q)

    def _compute_slope(self, p: Array, v: Array, q: Array, t: Array) -> Array:
        point, velocity = jax.jvp(lambda t: self.exp(p, t * v), [t], [jnp.ones_like(t)])
        return -self.inner(point, self.log(point, q), velocity.ravel())


def evaluate_parabola(squared_speed: Array, projection: Array, t: Array) -> tuple[Array, Array]:
    """`distance_along` for a straight line."""
    return t * squared_speed - projection, squared_speed


def with_derivative(slope: Callable[..., Array], *arguments: Any) -> Partial:
    """`distance_along` from `slope(*arguments, t)` alone."""
    return Partial(_value_and_derivative, Partial(slope, *arguments))


def _differentiate_distance(manifold: Manifold, p: Point, v: Array, q: Point, t: Array) -> Array:
    def compute_energy(t: Array) -> Array:
        return manifold.squared_dist(manifold.exp(p, t * v), q) / 2

    return jax.jvp(compute_energy, [t], [jnp.ones_like(t)])[1]


def _value_and_derivative(f: Partial, t: Array) -> tuple[Array, Array]:
    return jax.jvp(f, [t], [jnp.ones_like(t)])
