"""A few of the copies in the curved powers of a product, as a manifold of their own."""

import jax
import numpy as np

from geomjax._core.compilation import CachedProgram
from geomjax.manifolds.base import Flat, Manifold, Point
from geomjax.manifolds.composite import Power, Product

# For some positions in a product, the indices of the selected copies of that power.
type Subset = dict[int, np.ndarray]


def list_curved_powers(manifold: Manifold, min_length: int) -> dict[int, Power]:
    """Return the factors of a product that are powers of over `min_length` curved copies."""
    factors = manifold.factors if isinstance(manifold, Product) else ()
    return {
        position: factor
        for position, factor in enumerate(factors)
        if isinstance(factor, Power)
        and not isinstance(factor.atom, Flat)
        and len(factor.weights) > min_length
    }


def get_copy_coordinates(manifold: Manifold, position: int, v: np.ndarray) -> np.ndarray:
    """Return the (atom.dim, C) view of the (dim,) array `v` for the power at `position`."""
    assert isinstance(manifold, Product)
    power, start = manifold.factors[position], sum(f.dim for f in manifold.factors[:position])
    assert isinstance(power, Power)
    return v[start : start + power.dim].reshape(power.atom.dim, -1)


def restrict_manifold(manifold: Manifold, subset: Subset) -> Product:
    """Return the product of the selected copies, with their weights."""
    assert isinstance(manifold, Product)
    powers = list_curved_powers(manifold, 0)
    factors = [Power(powers[i].atom, np.asarray(powers[i].weights)[subset[i]]) for i in subset]
    return Product(factors, np.asarray(manifold.weights)[list(subset)])


def restrict_point(point: Point, subset: Subset) -> Point:
    """Return the selected copies of `point`."""
    return tuple(jax.tree.map(lambda x, i=i: x[subset[i]], point[i]) for i in subset)


@CachedProgram
def replace_copies(point: Point, subset: Subset, restricted: Point) -> Point:
    """Return `point` with the selected copies replaced by those of `restricted`."""
    factors = list(point)
    for i, copies in zip(subset, restricted, strict=True):
        factors[i] = jax.tree.map(lambda x, y, i=i: x.at[subset[i]].set(y), point[i], copies)
    return tuple(factors)
