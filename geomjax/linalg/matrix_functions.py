"""Matrix functions on ordinary arrays, with any leading batch axes."""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from geomjax._core.dtypes import as_floats
from geomjax._core.fusion import cond_if_any, materialise, serialise_on_cpu
from geomjax.batching import map_chunks
from geomjax.errors import InputError
from geomjax.linalg import gl, spd
from geomjax.linalg.algebra import Mat3, Mat32, Sym2, Vec3
from geomjax.linalg.polar import (
    attach_rotation_derivative,
    compute_nearest_rotation,
    compute_rotation_iteratively,
    polar32,
)
from geomjax.linalg.rotations import Rotation

_MatrixFn = Callable[[Array], Any]

_CHUNK_SIZE = 2**15  # matrices per dispatch
_POLAR_TOLERANCE = 64  # relative error of R U, in units of eps, above which R is recomputed


def polar(
    matrix: Float[ArrayLike, "*batch 3 n"],
) -> tuple[Float[Array, "*batch 3 n"], Float[Array, "*batch n n"]]:
    """Compute the polar decomposition M = R U, in closed form.

    For a 3x3 matrix, R is a nearest proper rotation, so U has one negative eigenvalue where the
    determinant is negative. If the nearest rotation is not unique, R is one of them.

    Args:
        matrix: (..., 3, 3) or (..., 3, 2) matrices.

    Returns:
        R, with orthonormal columns and the shape of `matrix`, and the symmetric U.

    Raises:
        InputError: If the trailing axes have another shape.

    Examples:
        >>> np.allclose(gj.polar(2 * np.eye(3))[0], np.eye(3), atol=1e-6)
        True
    """
    return _map_over_batch(matrix, {(3, 3): _polar33, (3, 2): _polar32})


def so3_exp(vector: Float[ArrayLike, "*batch 3"]) -> Float[Array, "*batch 3 3"]:
    """Compute the rotation matrices of rotation vectors.

    Args:
        vector: (..., 3) rotation axes, scaled by the angle in radians.

    Returns:
        (..., 3, 3) rotation matrices.

    Raises:
        InputError: If the trailing axes have another shape.

    Examples:
        >>> np.allclose(gj.so3_exp(np.array([0, 0, np.pi / 2]))[:, 0], [0, 1, 0], atol=1e-6)
        True
    """
    return _map_over_batch(vector, {(3,): _so3_exp})


def so3_log(rotation: Float[ArrayLike, "*batch 3 3"]) -> Float[Array, "*batch 3"]:
    """Compute the rotation vectors of rotation matrices.

    Args:
        rotation: (..., 3, 3) rotation matrices.

    Returns:
        (..., 3) rotation axes, scaled by an angle in [0, π].

    Raises:
        InputError: If the trailing axes have another shape.

    Examples:
        >>> np.allclose(gj.so3_log(gj.so3_exp(np.array([0.0, 0, 1]))), [0, 0, 1], atol=1e-6)
        True
    """
    return _map_over_batch(rotation, {(3, 3): _so3_log})


def spd_exp(symmetric: Float[ArrayLike, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """Compute the exponentials of symmetric matrices, in closed form.

    Args:
        symmetric: (..., 2, 2) or (..., 3, 3) matrices.

    Returns:
        Positive definite matrices of the same shape.

    Raises:
        InputError: If the trailing axes have another shape.

    Examples:
        >>> np.allclose(gj.spd_exp(np.zeros((2, 2))), np.eye(2))
        True
    """
    return _map_over_batch(symmetric, {(2, 2): _spd_exp, (3, 3): _spd_exp})


def spd_log(positive: Float[ArrayLike, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """Compute the logarithms of positive definite matrices, in closed form.

    Args:
        positive: (..., 2, 2) or (..., 3, 3) symmetric matrices.

    Returns:
        Symmetric matrices of the same shape, with NaN where the input is not positive definite.

    Raises:
        InputError: If the trailing axes have another shape.

    Examples:
        >>> np.allclose(gj.spd_log(np.e * np.eye(2)), np.eye(2))
        True
    """
    return _map_over_batch(positive, {(2, 2): _spd_log, (3, 3): _spd_log})


def gl_exp(matrix: Float[ArrayLike, "*batch 3 3"]) -> Float[Array, "*batch 3 3"]:
    """Compute the exponentials of general 3x3 matrices, in closed form.

    Args:
        matrix: (..., 3, 3) matrices.

    Returns:
        (..., 3, 3) matrices of positive determinant.

    Raises:
        InputError: If the trailing axes have another shape.

    Examples:
        >>> np.allclose(gj.gl_exp(np.eye(3)), np.e * np.eye(3))
        True
    """
    return _map_over_batch(matrix, {(3, 3): _gl_exp})


def gl_log(matrix: Float[ArrayLike, "*batch 3 3"]) -> Float[Array, "*batch 3 3"]:
    """Compute the principal logarithms of 3x3 matrices, in closed form.

    A matrix with negative eigenvalues has no real principal logarithm. Its result is the
    pseudo-logarithm log R + log U of its polar factors (Ambellan's thesis, section 3.3), which is a
    true logarithm if they commute, as for a rotation by π.

    Args:
        matrix: (..., 3, 3) matrices.

    Returns:
        (..., 3, 3) logarithms, with NaN where the determinant is not positive.

    Raises:
        InputError: If the trailing axes have another shape.

    Examples:
        >>> np.allclose(gj.gl_log(np.e * np.eye(3)), np.eye(3))
        True
    """
    return _map_over_batch(matrix, {(3, 3): _gl_log})


def _polar33(a: Array) -> tuple[Array, Array]:
    m = materialise(Mat3.from_array(a))
    constant = lax.stop_gradient(m)
    r = materialise(compute_nearest_rotation(constant))
    # The closed form divides by s₂ + s₃, which vanishes for a reflection and for rank 1.
    error = r @ r.symmetric_product(constant).to_mat3() - constant
    tolerance = _POLAR_TOLERANCE * jnp.finfo(a.dtype).eps
    is_inaccurate = ~(error.dot(error) / constant.dot(constant) <= tolerance**2)
    r = cond_if_any(
        is_inaccurate, serialise_on_cpu(_recompute_rotation), (is_inaccurate, constant), r
    )
    r = attach_rotation_derivative(r, m)
    return r.to_array(), r.symmetric_product(m).to_array()


def _recompute_rotation(operands: tuple[Array, Mat3]) -> Mat3:
    is_needed, m = operands
    return Mat3.from_array(
        lax.cond(is_needed, compute_rotation_iteratively, jnp.zeros_like, m.to_array())
    )


def _polar32(a: Array) -> tuple[Array, Array]:
    frame, c, area = polar32(Mat32(Vec3.from_array(a[:, 0]), Vec3.from_array(a[:, 1])))
    stretch = Sym2(c.xx + area, c.yy + area, c.xy) / jnp.sqrt(c.xx + c.yy + 2 * area)
    return frame.to_array()[:, :2], stretch.to_array()


def _so3_exp(v: Array) -> Array:
    return Rotation.exp(Vec3.from_array(v)).to_matrix().to_array()


def _so3_log(r: Array) -> Array:
    return Rotation.from_matrix(Mat3.from_array(r)).log().to_array()


def _spd_exp(a: Array) -> Array:
    return spd.exp(materialise(spd.symmetrise(a))).to_array()


def _spd_log(a: Array) -> Array:
    return spd.log(materialise(spd.symmetrise(a))).to_array()


def _gl_exp(a: Array) -> Array:
    return gl.exp(materialise(Mat3.from_array(a))).to_array()


def _gl_log(a: Array) -> Array:
    return gl.log(Mat3.from_array(a)).to_array()


def _map_over_batch(array: Any, functions: dict[tuple[int, ...], _MatrixFn]) -> Any:
    """Select the function for the array's trailing shape, and map it over the leading axes."""
    if not isinstance(array, Array) or array.dtype not in (jnp.float32, jnp.float64):
        array = as_floats(jnp.asarray(array))
    shape = array.shape[-len(next(iter(functions))) :]
    if shape not in functions:
        expected = " or ".join(map(str, functions))
        raise InputError(f"Expected trailing axes {expected}, got shape {array.shape}.")
    run = partial(map_chunks, _vectorise(functions[shape]), None, min_size=_CHUNK_SIZE)
    batch = array.shape[: -len(shape)]
    if len(batch) == 1:
        return run(array)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), run(array.reshape(-1, *shape)))


@cache
def _vectorise(function: _MatrixFn) -> Callable[[None, Array], Any]:
    return lambda _, chunk: jax.tree.map(
        _move_batch_axis_first, jax.vmap(function, out_axes=-1)(chunk)
    )


def _move_batch_axis_first(x: Array) -> Array:
    """Move the last axis to the front, as a plain transpose: XLA's fastest kind."""
    *shape, n = x.shape
    return materialise(x.reshape(prod(shape), n).T).reshape(n, *shape)
