"""Floating-point precision and conversions."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

# By default, accelerators round the factors of a float32 product to three or four digits.
matmul = partial(jnp.matmul, precision="highest")


def get_float_dtype(tree: Any) -> jnp.dtype:
    """Return the common floating-point dtype of the leaves, and at least float32."""
    return jnp.promote_types(jnp.result_type(float, *jax.tree.leaves(tree)), jnp.float32)


def as_floats(tree: Any) -> Any:
    """Convert every leaf to a JAX array of the common floating-point dtype."""
    dtype = get_float_dtype(tree)
    return jax.tree.map(lambda x: x if _has_exact_dtype(x, dtype) else jnp.asarray(x, dtype), tree)


def _has_exact_dtype(x: Any, dtype: DTypeLike) -> bool:
    return isinstance(x, Array) and x.dtype == dtype and not x.weak_type


def centre_and_downcast(vertices: np.ndarray, origin_index: int, dtype: DTypeLike) -> np.ndarray:
    """Subtract one vertex from (..., V, d) vertices, then cast them to `dtype`.

    This preserves as many digits as subtracting the centroid, and needs no reduction.
    """
    centred = np.empty(vertices.shape, dtype)
    with np.errstate(invalid="ignore"):
        for axis in range(vertices.shape[-1]):  # NumPy broadcasts a short last axis slowly
            x = vertices[..., axis]
            np.subtract(x, x[..., origin_index, None], out=centred[..., axis])
    return centred


def safe_sqrt(x: Array) -> Array:
    """Return the square root, with derivative zero at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def cast[Tree](tree: Tree, dtype: DTypeLike) -> Tree:
    """Convert the floating-point leaves, so that an operator follows its input's precision."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if eqx.is_inexact_array(x) else x, tree)
