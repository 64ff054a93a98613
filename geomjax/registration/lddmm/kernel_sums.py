"""Gaussian kernel sums over all pairs of two point sets, in blocks and in linear memory."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import as_floats, matmul
from geomjax._core.fusion import is_cpu_backend, materialise
from geomjax._core.validation import validate_positive
from geomjax.batching.chunks import map_in_program
from geomjax.errors import InputError

_CPU_PAIRS, _ACCELERATOR_PAIRS = 2**20, 2**24  # point pairs per block; bounds the memory
_MIN_BLOCK_ROWS = 32  # rows of x per block, however many points y has


def gaussian_sum(
    x: Float[ArrayLike, "N d"],
    y: Float[ArrayLike, "M d"],
    values: Float[ArrayLike, "M ..."],
    width: ArrayLike,
) -> Float[Array, "N ..."]:
    """Compute Σⱼ exp(−|xᵢ − yⱼ|² / width²) valuesⱼ for each point xᵢ.

    The sum and its derivatives in all arguments need memory linear in N + M.

    Args:
        x: (N, d) points at which to evaluate the sum.
        y: (M, d) centres of the kernels.
        values: (M, ...) coefficients.
        width: The positive width of the kernel.

    Returns:
        The (N, ...) sums.

    Raises:
        InputError: If the shapes are inconsistent, or `width` is not positive.

    Examples:
        >>> gj.gaussian_sum(np.zeros((1, 3)), np.zeros((2, 3)), np.array([1.0, 2.0]), 1.0).tolist()
        [3.0]
    """
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and x.shape[1:] == y.shape[1:]:
        x, y = x - y.mean(axis=0), y - y.mean(axis=0)  # centre before a cast to float32
    x, y, values = as_floats([jnp.asarray(a) for a in (x, y, values)])
    if x.ndim != 2 or x.shape[1:] != y.shape[1:] or values.shape[:1] != y.shape[:1]:
        raise InputError(
            "x, y and values must have the shapes (N, d), (M, d) and (M, ...), "
            f"got {x.shape}, {y.shape} and {values.shape}."
        )
    return _sum_gaussians(x, y, values, validate_positive("width", width).astype(x.dtype))


@jax.jit
def _sum_gaussians(x: Array, y: Array, values: Array, width: Array) -> Array:
    centre = lax.stop_gradient(y.mean(axis=0))  # avoids cancellation in the derivative
    sums = sum_unit_gaussians(
        (x - centre) / width, (y - centre) / width, values.reshape(len(y), -1)
    )
    return sums.reshape(len(x), *values.shape[1:])


@jax.custom_jvp
def sum_unit_gaussians(x: Array, y: Array, values: Array) -> Array:
    """Return `gaussian_sum` of (M, D) `values` at width 1."""
    return _sum_in_blocks(x, y, values)


def compute_sum_and_gradient(x: Array, y: Array, values: Array) -> tuple[Array, Array]:
    """Return `sum_unit_gaussians` and its (N, d, D) derivative in `x`, in one pass."""
    moments = _prepend_ones(y)[:, :, None] * values[:, None]
    sums = sum_unit_gaussians(x, y, moments.reshape(len(y), -1)).reshape(len(x), *moments.shape[1:])
    return sums[:, 0], 2 * (sums[:, 1:] - x[:, :, None] * sums[:, :1])


@partial(sum_unit_gaussians.defjvp, symbolic_zeros=True)
def _differentiate_sum(
    primals: tuple[Array, Array, Array], tangents: tuple[Any, Any, Any]
) -> tuple[Array, Array]:
    """A Gaussian's derivative is the Gaussian times x − y, so it is a sum with more columns."""
    x, y, values = primals
    dx, dy, dvalues = (None if isinstance(t, SymbolicZero) else t for t in tangents)
    if dx is None:
        sums = sum_unit_gaussians(x, y, values)
        tangent = jnp.zeros_like(sums)
    else:
        sums, gradient = compute_sum_and_gradient(x, y, values)
        tangent = jnp.sum(dx[:, :, None] * gradient, axis=1)
    if dy is not None:
        factors = 2 * jnp.column_stack([-jnp.sum(y * dy, axis=1), dy])
        moments = factors[:, :, None] * values[:, None]
        if dvalues is not None:
            moments += jnp.pad(dvalues[:, None], [(0, 0), (0, y.shape[1]), (0, 0)])
        moment_sums = _sum_in_blocks(x, y, moments.reshape(len(y), -1)).reshape(
            len(x), *moments.shape[1:]
        )
        tangent += jnp.sum(_prepend_ones(x)[:, :, None] * moment_sums, axis=1)
    elif dvalues is not None:
        tangent += _sum_in_blocks(x, y, dvalues)
    return sums, tangent


def _prepend_ones(points: Array) -> Array:
    return jnp.pad(points, [(0, 0), (1, 0)], constant_values=1)


def _sum_in_blocks(x: Array, y: Array, values: Array) -> Array:
    block_rows = max(
        (_CPU_PAIRS if is_cpu_backend() else _ACCELERATOR_PAIRS) // len(y), _MIN_BLOCK_ROWS
    )
    shared = materialise((jnp.unstack(y, axis=1), values))
    return (
        _sum_block(shared, x)
        if len(x) <= block_rows
        else map_in_program(_sum_block, shared, x, block_rows)
    )


@jax.checkpoint
def _sum_block(shared: tuple[list[Array], Array], x: Array) -> Array:
    """Use explicit differences: |x|² − 2 x·y + |y|² would cancel for a narrow kernel."""
    y, values = shared
    exponents = sum(-jnp.square(x[:, i, None] - y[i]) for i in range(len(y)))
    return matmul(materialise(jnp.exp(exponents)), values)
