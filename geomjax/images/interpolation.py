"""Multilinear interpolation in a grid whose shape need not be known at compile time."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from geomjax._core.fusion import materialise


def transform_points(affine: Any, points: Any) -> list[Any]:
    """Return the d components of (..., d) `points` under a (d, d + 1) or square `affine`."""
    axes = range(points.shape[-1])
    return [sum(affine[i, j] * points[..., j] for j in axes) + affine[i, len(axes)] for i in axes]


def interpolate_grid(
    buffer: Float[Array, "M C"], start: Any, grid_shape: Any, indices: list[Array]
) -> Float[Array, "... C"]:
    """Interpolate the row-major grid that begins at row `start` of `buffer`.

    `indices` has one array of continuous indices per axis. The edge values continue outside.
    """
    strides, fractions, corner, stride = [], [], start, 1
    for axis in reversed(range(len(indices))):
        size = grid_shape[axis]
        position = jnp.clip(indices[axis], 0, size - 1)
        lower = jnp.clip(position.astype(jnp.int32), 0, jnp.maximum(size - 2, 0))
        fractions.append((position - lower)[..., None])
        strides.append(stride * (size > 1))
        corner, stride = corner + stride * lower, stride * size

    corner, fractions = materialise((corner, fractions))  # else each gather computes them again

    def blend(row: Array, axis_count: int) -> Array:
        if not axis_count:
            return buffer.at[row].get(mode="promise_in_bounds", wrap_negative_indices=False)
        axis = axis_count - 1
        first, second = blend(row, axis), blend(row + strides[axis], axis)
        return first + fractions[axis] * (second - first)

    return blend(corner, len(indices))


def is_in_grid(grid_shape: Any, indices: list[Any]) -> Any:
    """Return whether continuous `indices`, one array per axis, lie within the grid's voxels."""
    is_inside = True
    for axis, index in enumerate(indices):
        is_inside &= (index >= -0.5) & (index <= grid_shape[axis] - 0.5)
    return is_inside
