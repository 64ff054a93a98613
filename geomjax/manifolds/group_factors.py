"""The methods of `LieGroup`, applied to the group factors of any power or product."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from geomjax.linalg.algebra import select
from geomjax.manifolds.base import Manifold, Point
from geomjax.manifolds.composite import Power, Product
from geomjax.manifolds.lie_group import LieGroup


def is_riemannian(manifold: Manifold) -> bool:
    """Return whether the geodesics of all factors are those of their metric."""
    return not _list_groups(manifold)


def may_lack_mean(manifold: Manifold) -> bool:
    """Return whether the mean's equation can have no solution on some factor."""
    return any(group.may_lack_mean for group in _list_groups(manifold))


def find_far_factors(manifold: Manifold, v: Array) -> Array:
    """Return the (dim,) mask of the group factors in which `v` is long."""
    match manifold:
        case LieGroup():
            return jnp.full(v.shape, manifold.is_far(v))
        case Power():
            find_in_atom = partial(find_far_factors, manifold.atom)
            return jax.vmap(find_in_atom, 1, 1)(manifold.split_tangent(v)).ravel()
        case Product():
            return jnp.concatenate(
                manifold.map_factors(find_far_factors, manifold.split_tangent(v))
            )
    return jnp.zeros(v.shape, bool)


def compute_fallback_term(manifold: Manifold, q: Point) -> Any:
    """Return the pytree that `apply_fallback_mean` needs averaged over the points."""
    match manifold:
        case LieGroup(may_lack_mean=True):
            return manifold.compute_fallback_term(q)
        case Power():
            return jax.vmap(partial(compute_fallback_term, manifold.atom))(q)
        case Product():
            return manifold.map_factors(compute_fallback_term, q)
    return ()


def apply_fallback_mean(manifold: Manifold, average: Any, mask: Array, mean: Point) -> Point:
    """Replace `mean` by the fallback mean on the factors that the (dim,) `mask` selects."""
    match manifold:
        case LieGroup(may_lack_mean=True):
            return select(mask[0], manifold.compute_fallback_mean(average), mean)
        case Power():
            apply_to_atom = partial(apply_fallback_mean, manifold.atom)
            masks = mask.reshape(manifold.atom.dim, -1)
            return jax.vmap(apply_to_atom, (0, 1, 0))(average, masks, mean)
        case Product():
            factor_masks = manifold.split_coordinates(mask)
            return tuple(manifold.map_factors(apply_fallback_mean, average, factor_masks, mean))
    return mean


def _list_groups(manifold: Manifold) -> list[LieGroup]:
    match manifold:
        case LieGroup():
            return [manifold]
        case Power():
            return _list_groups(manifold.atom)
        case Product():
            return [group for factor in manifold.factors for group in _list_groups(factor)]
    return []
