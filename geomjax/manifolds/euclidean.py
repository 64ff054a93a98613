"""Euclidean space."""

from math import prod

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from geomjax.manifolds.base import Flat


class Euclidean(Flat):
    """Arrays of one shape, with d(p, q) = |q - p|.

    Args:
        *shape: The array shape of a point.

    Examples:
        >>> float(gj.Euclidean(2).dist(jnp.zeros(2), jnp.array([3.0, 4.0])))
        5.0
    """

    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, *shape: int):
        self.shape = shape

    @property
    def dim(self) -> int:
        return prod(self.shape)

    def exp(self, p: Array, v: Array) -> Array:
        self._validate_single(object, self.shape, p)
        return p + v.reshape(self.shape)

    def log(self, p: Array, q: Array) -> Array:
        self._validate_single(object, self.shape, p, q)
        return jnp.ravel(q - p)
