"""The leading eigenvectors of C = Σ wᵢ tᵢ tᵢᵀ, and their derivatives."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import matmul
from geomjax._core.implicit import implicit_root

_TIE_RATIO = 0.999  # of the most extreme score; the first row above it decides a mode's sign


class _Spectrum(NamedTuple):
    """The eigenpairs of the smaller of the Gram and covariance matrices, largest first."""

    rows: Array  # √wᵢ tᵢ
    values: Array
    vectors: Array


class _Problem(NamedTuple):
    tangents: Array
    weights: Array
    inverse: Array  # 1/λ of each mode, or 0 for a mode of zeros; a constant, like `spectrum`
    spectrum: _Spectrum


@partial(CachedProgram, static_argnums=2)
def compute_principal_axes(
    tangents: Array, weights: Array, mode_count: int
) -> tuple[Array, Array, Array]:
    """Return the leading modes and variances of (N, dim) `tangents`, and the total variance."""
    modes, variances, spectrum = _decompose(*lax.stop_gradient((tangents, weights)), mode_count)
    inverse = jnp.where(variances == 0, 0, 1 / variances)
    problem = _Problem(tangents, weights, inverse, spectrum)
    modes = implicit_root(_compute_gradient, _solve_hessian, modes, problem)
    squared_norms = jnp.where(variances == 0, 1, jnp.sum(modes * modes, axis=1))
    total = matmul(weights, jnp.sum(tangents * tangents, axis=1))
    return modes * lax.rsqrt(squared_norms)[:, None], variances * squared_norms, total


def _decompose(tangents: Array, weights: Array, mode_count: int) -> tuple[Array, Array, _Spectrum]:
    row_count, dim = tangents.shape
    rows = jnp.sqrt(weights)[:, None] * tangents
    values, vectors = jnp.linalg.eigh(
        matmul(rows, rows.T) if row_count <= dim else matmul(rows.T, rows)
    )
    values, vectors = values[::-1], vectors[:, ::-1]
    leading = vectors[:, :mode_count]
    is_nonzero = is_above_rounding(values[:mode_count])
    if row_count > dim:
        modes, variances, loadings = (
            leading.T,
            is_nonzero * values[:mode_count],
            matmul(rows, leading),
        )
    else:
        modes, variances, rotation = _refine_modes(matmul(leading.T, rows), is_nonzero)
        loadings = matmul(leading, rotation)
        values, vectors = (
            values.at[:mode_count].set(variances),
            vectors.at[:, :mode_count].set(loadings),
        )

    sign = is_nonzero * compute_signs(loadings, weights)
    return modes * sign[:, None], variances, _Spectrum(rows, values, vectors)


def is_above_rounding(variances: Any) -> Any:
    """Return the mask of the descending `variances` that exceed rounding error, or are NaN."""
    return ~(variances <= 4 * jnp.finfo(variances.dtype).eps * variances[:1])


@CachedProgram
def compute_signs(loadings: Array, weights: Array) -> Array:
    """For each column of √wᵢ times the scores, return the sign of the most extreme score."""
    magnitudes = jnp.abs(loadings) * jnp.where(weights > 0, lax.rsqrt(weights), 0)[:, None]
    extreme_rows = jnp.argmax(magnitudes >= _TIE_RATIO * magnitudes.max(axis=0), axis=0)
    return jnp.sign(loadings[extreme_rows, jnp.arange(loadings.shape[1])])


def _refine_modes(rows: Array, is_nonzero: Array) -> tuple[Array, Array, Array]:
    """The SVD of nearly orthogonal rows: the modes, the variances and the left factor.

    The Gram matrix squares the condition number, which degrades the minor modes. Scaled to unit
    length, these rows have a Gram matrix near I, from which they are recovered accurately.
    """
    moments = matmul(rows, rows.T) * jnp.outer(is_nonzero, is_nonzero)
    norms = jnp.sqrt(jnp.where(is_nonzero, jnp.diag(moments), 1))
    lower = jnp.linalg.cholesky(moments / jnp.outer(norms, norms) + jnp.diag(~is_nonzero))
    left, values, right = jnp.linalg.svd((is_nonzero * norms)[:, None] * lower, full_matrices=False)
    mixing = solve_triangular(lower, right.T, trans="T", lower=True).T * (is_nonzero / norms)
    return matmul(mixing, rows), is_nonzero * values**2, left


def _compute_gradient(modes: Array, problem: _Problem) -> Array:
    """|m|² m - C m/λ for each row m: it vanishes at an eigenvector with the eigenvalue λ |m|²."""
    tangents, weights, inverse, _ = problem
    covariance_products = matmul(matmul(modes, tangents.T) * inverse[:, None] * weights, tangents)
    return jnp.sum(modes * modes, axis=1, keepdims=True) * modes - covariance_products


def _solve_hessian(modes: Array, problem: _Problem, rhs: Array) -> Array:
    """Along an eigenvector with the eigenvalue ρ λ, the Hessian is 1 - ρ; along the mode, 2."""
    rows, values, vectors = problem.spectrum
    inverse = problem.inverse[:, None]
    gap = 1 - values * inverse
    # Where variances tie, the modes are undefined. Their mutual rotation is set to zero.
    is_tied = jnp.abs(gap) <= 32 * jnp.finfo(gap.dtype).eps * jnp.sqrt(values[0] * inverse)
    identity = jnp.eye(len(modes), len(values), dtype=gap.dtype)

    def solve(_: object, rhs: Array) -> Array:
        if len(vectors) < len(rows):
            gain = jnp.where(is_tied, 0.5 * identity, 1 / gap)
            return matmul(matmul(rhs, vectors) * gain, vectors.T)
        gain = jnp.where(is_tied, 0.5 * identity - 1, 1 / gap)  # by Woodbury's identity
        coefficients = matmul(matmul(rhs, rows.T) * inverse, vectors)
        return rhs + matmul(matmul(coefficients * gain, vectors.T), rows)

    def apply_hessian(tangent: Array) -> Array:
        return jax.jvp(lambda m: _compute_gradient(m, problem), [modes], [tangent])[1]

    return lax.custom_linear_solve(apply_hessian, rhs, solve, symmetric=True)
