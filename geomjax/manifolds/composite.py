"""Weighted powers and products of manifolds: d² = Σ wᵢ dᵢ².

A tangent vector holds √wᵢ times the tangent vector of each factor.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import get_float_dtype
from geomjax._core.fusion import concatenate, unfused_sum
from geomjax._core.nan_masking import mask_failed_gradients
from geomjax._core.validation import is_traced
from geomjax.errors import InputError
from geomjax.manifolds.base import Manifold, Point

_MAX_UNROLLED_DIM = 9  # of an atom whose coordinates are computed as separate arrays


def _validate_weights(weights: ArrayLike | Sequence[ArrayLike]) -> Array:
    weights = jnp.asarray(weights)
    if weights.ndim != 1 or not (is_traced(weights) or np.all(np.asarray(weights) > 0)):
        raise InputError(f"weights must be a list of positive numbers, got {weights}.")
    return weights


class Power(Manifold):
    """The product of copies of one manifold. A point is a batch of points of `atom`.

    A tangent vector lists the first coordinate of every copy, then the second, and so on.

    Args:
        atom: The manifold of each copy.
        weights: (C,) positive weights of the copies' squared distances.

    Raises:
        InputError: If `weights` is not a vector of positive numbers.

    Examples:
        >>> gj.Power(gj.SO3(), np.ones(10)).dim
        30
    """

    atom: Manifold
    weights: Array

    def __init__(self, atom: Manifold, weights: ArrayLike):
        self.atom = atom
        self.weights = _validate_weights(weights)

    @property
    def dim(self) -> int:
        return self.atom.dim * len(self.weights)

    @property
    def intrinsic_dim(self) -> int:
        return self.atom.intrinsic_dim * len(self.weights)

    def to_tangent(self, p: Point, v: Array) -> Array:
        return jax.vmap(self.atom.to_tangent, (0, 1), 1)(p, v.reshape(self.atom.dim, -1)).ravel()

    @CachedProgram
    def exp(self, p: Point, v: Array) -> Point:
        return jax.vmap(self.atom.exp, (0, 1))(p, self.split_tangent(v))

    @CachedProgram
    @mask_failed_gradients
    def log(self, p: Point, q: Point) -> Array:
        return concatenate(compute_log_blocks(self, p, q))

    @CachedProgram
    def transport(self, p: Point, q: Point, v: Array) -> Array:
        components = v.reshape(self.atom.dim, -1)
        return jax.vmap(self.atom.transport, (0, 0, 1), 1)(p, q, components).ravel()

    def distance_along(self, p: Point, v: Array, q: Point) -> Partial:
        components = jax.vmap(self.atom.distance_along, (0, 1, 0))(p, self.split_tangent(v), q)
        return Partial(Power._sum_distance_derivatives, self, components)

    def _sum_distance_derivatives(self, components: Partial, t: Array) -> tuple[Array, Array]:
        slopes, curvatures = jax.vmap(lambda component: component(t))(components)
        return self._sum_weighted(slopes), self._sum_weighted(curvatures)

    @CachedProgram
    @mask_failed_gradients
    def squared_dist(self, p: Point, q: Point) -> Array:
        return self._sum_weighted(jax.vmap(self.atom.squared_dist)(p, q))

    def squared_rounding_scale(self, p: Point) -> Array:
        return self._sum_weighted(jax.vmap(self.atom.squared_rounding_scale)(p))

    def sum_per_factor(self, values: Array) -> Array:
        return jax.vmap(self.atom.sum_per_factor, 1, 1)(values.reshape(self.atom.dim, -1)).ravel()

    def split_tangent(self, v: Array) -> Array:
        """Split `v` into the (atom.dim, C) unweighted tangent vectors of the copies."""
        return v.reshape(self.atom.dim, -1) / jnp.sqrt(self.weights.astype(v.dtype))

    def _sum_weighted(self, values: Array) -> Array:
        return unfused_sum(self.weights.astype(values.dtype) * values)


class Product(Manifold):
    """The product of several manifolds. A point is a tuple, and a tangent vector a concatenation.

    Args:
        factors: F manifolds.
        weights: (F,) positive weights of the factors' squared distances. By default all are 1.

    Raises:
        InputError: If `weights` does not hold one positive number per factor.

    Examples:
        >>> gj.Product([gj.SO3(), gj.Euclidean(3)], [4.0, 1.0]).dim
        6
    """

    factors: tuple[Manifold, ...]
    weights: Array

    def __init__(
        self, factors: Sequence[Manifold], weights: ArrayLike | Sequence[ArrayLike] | None = None
    ):
        self.factors = tuple(factors)
        self.weights = _validate_weights(np.ones(len(factors)) if weights is None else weights)
        if len(self.weights) != len(factors):
            raise InputError(f"Got {len(self.weights)} weights for {len(factors)} factors.")

    @property
    def dim(self) -> int:
        return sum(factor.dim for factor in self.factors)

    @property
    def intrinsic_dim(self) -> int:
        return sum(factor.intrinsic_dim for factor in self.factors)

    def to_tangent(self, p: Point, v: Array) -> Array:
        if self.intrinsic_dim == self.dim:
            return v
        return jnp.concatenate(
            self.map_factors(
                lambda factor, p, v: factor.to_tangent(p, v), p, self.split_coordinates(v)
            )
        )

    @CachedProgram
    def exp(self, p: Point, v: Array) -> Point:
        return tuple(
            self.map_factors(lambda factor, p, v: factor.exp(p, v), p, self.split_tangent(v))
        )

    @CachedProgram
    @mask_failed_gradients
    def log(self, p: Point, q: Point) -> Array:
        return concatenate(compute_log_blocks(self, p, q))

    @CachedProgram
    def transport(self, p: Point, q: Point, v: Array) -> Array:
        return self._join_tangents(
            self.map_factors(
                lambda factor, *args: factor.transport(*args), p, q, self.split_tangent(v)
            )
        )

    def distance_along(self, p: Point, v: Array, q: Point) -> Partial:
        components = self.map_factors(
            lambda factor, *args: factor.distance_along(*args), p, self.split_tangent(v), q
        )
        return Partial(Product._sum_distance_derivatives, self, components)

    def _sum_distance_derivatives(self, components: list[Partial], t: Array) -> tuple[Array, Array]:
        slopes, curvatures = zip(*(component(t) for component in components), strict=True)
        return self._sum_weighted(slopes), self._sum_weighted(curvatures)

    @CachedProgram
    @mask_failed_gradients
    def squared_dist(self, p: Point, q: Point) -> Array:
        return self._sum_weighted(
            self.map_factors(lambda factor, p, q: factor.squared_dist(p, q), p, q)
        )

    def squared_rounding_scale(self, p: Point) -> Array:
        return self._sum_weighted(
            self.map_factors(lambda factor, p: factor.squared_rounding_scale(p), p)
        )

    def sum_per_factor(self, values: Array) -> Array:
        return jnp.concatenate(
            self.map_factors(
                lambda factor, x: factor.sum_per_factor(x), self.split_coordinates(values)
            )
        )

    def map_factors(self, fn: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
        """Call `fn(factor, *entries)` for each factor, with its entry of each of `arguments`."""
        return [fn(*components) for components in zip(self.factors, *arguments, strict=True)]

    def split_coordinates(self, v: Array) -> list[Array]:
        """Split the (dim,) array `v` into one array per factor."""
        return jnp.split(v, list(accumulate(factor.dim for factor in self.factors[:-1])))

    def split_tangent(self, v: Array) -> list[Array]:
        """Split `v` into the unweighted tangent vector of each factor."""
        components = self.split_coordinates(v)
        scales = 1 / jnp.sqrt(self.weights.astype(v.dtype))
        return [component * scales[i] for i, component in enumerate(components)]

    def _join_tangents(self, components: list[Array]) -> Array:
        scales = jnp.sqrt(self.weights.astype(get_float_dtype(components)))
        return concatenate([component * scales[i] for i, component in enumerate(components)])

    def _sum_weighted(self, values: Sequence[Array]) -> Array:
        return jnp.sum(self.weights.astype(get_float_dtype(values)) * jnp.stack(values))


def append_factor(manifold: Manifold, factor: Manifold, weight: ArrayLike = 1.0) -> Product:
    """Return the product of `manifold` and `factor`. A product is extended rather than nested."""
    if isinstance(manifold, Product):
        return Product([*manifold.factors, factor], jnp.append(manifold.weights, weight))
    return Product([manifold, factor], [1.0, weight])


def append_point(manifold: Manifold, point: Point, last: Point) -> Point:
    """Return the point of `append_factor(manifold, ...)` that consists of `point` and `last`."""
    return (*point, last) if isinstance(manifold, Product) else (point, last)


def split_point(manifold: Manifold, point: Point) -> tuple[Point, Point]:
    """Invert `append_point`."""
    return point[:-1] if isinstance(manifold, Product) else point[0], point[-1]


def compute_log_blocks(manifold: Manifold, p: Point, q: Point, weight: Any = 1.0) -> list[Array]:
    """Return consecutive blocks of √`weight` log(p, q), so that one copy joins all factors."""
    if isinstance(manifold, Product):
        weights = weight * manifold.weights
        return [*chain(*manifold.map_factors(compute_log_blocks, p, q, weights))]
    if not isinstance(manifold, Power):
        tangent = manifold.log(p, q)
        return [tangent * jnp.sqrt(jnp.asarray(weight, tangent.dtype))]
    atom = manifold.atom
    if atom.dim <= _MAX_UNROLLED_DIM:  # XLA cancels this against the atom's `stack`
        rows = jax.vmap(lambda p, q: jnp.unstack(atom.log(p, q)))(p, q)
    else:
        rows = (jax.vmap(atom.log, out_axes=1)(p, q),)
    scales = jnp.sqrt((weight * manifold.weights).astype(rows[0].dtype))
    return [jnp.ravel(row * scales) for row in rows]
