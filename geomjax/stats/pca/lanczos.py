"""Block Lanczos iteration for the principal axes of tangent vectors that exceed memory.

The basis is a few blocks of orthonormal rows. Each pass gives the vectors' coordinates along the
newest block Q, and C Q, whose component outside the basis is the next block. The modes are the
principal axes of those coordinates, so each variance is exactly that of its scores. The basis
stays on the device; small projected matrices are decomposed on the host, in float64.
"""

from functools import partial
from math import ceil
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import matmul
from geomjax._core.fusion import materialise
from geomjax.batching import (
    LazyBatch,
    broadcast_if_distributed,
    fold_blocks,
    infer_item_layout,
    load_batch,
    select_items,
)
from geomjax.solvers import Solution
from geomjax.solvers.iterate import iterate_on_host
from geomjax.stats.pca.eigenvectors import compute_signs, is_above_rounding
from geomjax.stats.samples import sample_rows

_MAX_BLOCK_COUNT = 3  # a full basis restarts from its leading Ritz vectors, with one block fewer
_MAX_PASSES = 200  # over the batch
_START_NOISE = 0.1  # norm of the noise in each initial row, for directions that the sample lacks


class _State(NamedTuple):
    blocks: list[Array]
    loadings: np.ndarray  # √wᵢ times each vector's coordinates along the rows of the blocks
    variances: np.ndarray  # the Ritz values
    axes: np.ndarray  # the Ritz vectors, as columns of coefficients of the basis rows
    residual_block: Array  # spans the next block
    total: float


def get_basis_size(mode_count: int) -> int:
    """Return the number of basis rows that `mode_count` modes need."""
    return _MAX_BLOCK_COUNT * _choose_block_size(mode_count)


def compute_leading_axes(
    tangents: LazyBatch, weights: np.ndarray, mode_count: int
) -> Solution[tuple[Array, ...]]:
    """Return the modes, variances and total, with the variances' relative error as residual."""
    size, eps = _choose_block_size(mode_count), float(np.finfo(weights.dtype).eps)
    root_weights = np.sqrt(weights.astype(float))[:, None]

    def step(state: _State) -> tuple[_State, float]:
        blocks, loadings = state.blocks, state.loadings
        block = _orthonormalise(state.residual_block, blocks, tangents)
        if len(blocks) == _MAX_BLOCK_COUNT:
            leading_axes = state.axes[:, :-size]
            restarted = [
                _combine_blocks(coefficients, blocks)
                for coefficients in np.hsplit(leading_axes, _MAX_BLOCK_COUNT - 1)
            ]
            blocks[:] = restarted  # in place, to free the old blocks now
            loadings = loadings @ leading_axes
        blocks.append(block)

        product, rows = fold_blocks(multiply_by_covariance, block, tangents, weights)
        if not np.isfinite(rows).all():
            return state, np.nan
        loadings = np.hstack([loadings, root_weights * rows[:, 1:]])
        variances, axes = broadcast_if_distributed(
            tangents, _compute_spectrum(loadings.T @ loadings)
        )
        residual_block = _orthogonalise_against(product.T, blocks)
        last_block_axes = axes[-size:, :mode_count]
        squared_residuals = np.abs(
            np.sum(last_block_axes * (_compute_gram(residual_block) @ last_block_axes), axis=0)
        )
        error = (
            _estimate_error(variances, squared_residuals, size, weights.dtype)
            if len(blocks) > 1
            else np.inf
        )
        total = float(root_weights[:, 0] ** 2 @ rows[:, 0])
        state = _State(blocks, loadings, variances, axes, residual_block, total)
        return state, broadcast_if_distributed(tangents, error)

    empty = np.empty((len(weights), 0))
    solution = iterate_on_host(
        step,
        _State([], empty, empty, empty, _build_initial_block(tangents, weights, size), np.nan),
        eps**0.5,
        _MAX_PASSES,
    )
    if not solution.converged:
        return solution.with_value(())
    state = solution.value
    axes, variances = state.axes[:, :mode_count], state.variances[:mode_count].astype(weights.dtype)
    is_nonzero = is_above_rounding(variances)
    sign = broadcast_if_distributed(
        tangents, is_nonzero * np.asarray(compute_signs(state.loadings @ axes, weights))
    )
    modes = _combine_blocks(axes * sign, state.blocks)
    return solution.with_value((modes, is_nonzero * variances, weights.dtype.type(state.total)))


def _choose_block_size(mode_count: int) -> int:
    """Oversample, so that the last mode is separated from the spectrum outside a block."""
    return 32 * ceil(1.5 * mode_count / 32 + 1)


def _estimate_error(
    variances: np.ndarray, squared_residuals: np.ndarray, size: int, dtype: np.dtype
) -> float:
    """Bound the relative error: 2r²/(g + √(g² + 4r²)) for the residual r and the gap g."""
    requested = variances[: len(squared_residuals)]
    rounding = float(np.finfo(dtype).eps) * variances[0]
    is_unresolved = is_above_rounding(requested.astype(dtype)) & (squared_residuals > rounding**2)
    gap, r2 = (requested - variances[size - 1])[is_unresolved], squared_residuals[is_unresolved]
    return np.max(2 * r2 / (gap + np.sqrt(gap**2 + 4 * r2)) / requested[is_unresolved], initial=0.0)


def _build_initial_block(tangents: LazyBatch, weights: np.ndarray, size: int) -> Array:
    """Return the leading axes of a subsample, which saves about one pass."""
    rows = sample_rows(weights, 2 * size)
    sample = jnp.asarray(load_batch(select_items(tangents, np.resize(rows, 2 * size))))
    root_weights = np.pad(np.sqrt(weights[rows]), (0, 2 * size - len(rows)))
    moments = np.nan_to_num(
        _compute_gram(sample) * np.outer(root_weights, root_weights), posinf=0, neginf=0
    )
    values, vectors = broadcast_if_distributed(tangents, _compute_spectrum(moments))
    min_variance = 1e-6 * values[0]
    squares = np.maximum(values[:size], min_variance)
    lengths = np.sqrt(squares)
    mixing = root_weights[:, None] * vectors[:, :size] / np.where(lengths > 0, lengths, 1)
    dim = infer_item_layout(tangents).shape[0]
    noise = np.random.default_rng(0).random((size, dim), np.float32)
    noise -= 0.5
    noise *= _START_NOISE * (12 / dim) ** 0.5
    return _add_product(jnp.asarray(noise, sample.dtype), mixing.T, sample)


def _orthonormalise(rows: Array, blocks: list[Array], tangents: LazyBatch) -> Array:
    """Orthonormalise `rows` against `blocks` and each other. Dependent rows become zero.

    A Gram matrix resolves only half of the digits, so this takes three rounds.
    """
    for is_last in False, False, True:
        moments = np.nan_to_num(_compute_gram(rows), posinf=0, neginf=0)
        values, vectors = broadcast_if_distributed(tangents, _compute_spectrum(moments))
        floor = 0.1 if is_last else 8 * np.finfo(rows.dtype).eps * values[0]
        gains = np.maximum(values, max(floor, 1e-300)) ** -0.5 * (
            values > (floor if is_last else -1)
        )
        rows = _combine_blocks(vectors * gains * (values[0] > 0), [rows])
        rows = rows if is_last else _orthogonalise_against(rows, blocks)
    return rows


def _compute_spectrum(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(moments)
    return np.maximum(values[::-1], 0), vectors[:, ::-1]


def _compute_gram(rows: Array) -> np.ndarray:
    moments, scale = _compute_scaled_gram(rows)
    return np.asarray(moments, float) * float(scale) ** 2


def _combine_blocks(mixing: np.ndarray, blocks: list[Array]) -> Array:
    """Return mixingᵀ Q, where Q stacks the blocks."""
    total = jnp.zeros((mixing.shape[1], blocks[0].shape[1]), blocks[0].dtype)
    for coefficients, block in zip(np.vsplit(mixing, len(blocks)), blocks, strict=True):
        total = _add_product(total, coefficients.T.astype(block.dtype), block)
    return total


def _orthogonalise_against(rows: Array, blocks: list[Array]) -> Array:
    for block in blocks:
        rows = _subtract_projection(rows, block)
    return rows


@CachedProgram
def _compute_scaled_gram(rows: Array) -> tuple[Array, Array]:
    """C Q has the square of the unit, and its Gram matrix could leave float32's range."""
    scale = jnp.maximum(jnp.max(jnp.abs(rows)), jnp.finfo(rows.dtype).tiny)
    rows = rows / scale
    return matmul(rows, rows.T), scale


@partial(CachedProgram, donate_argnums=0)
def _add_product(total: Array, mixing: Array, block: Array) -> Array:
    return total + matmul(mixing.astype(block.dtype), block)


@partial(CachedProgram, donate_argnums=0)
def _subtract_projection(rows: Array, block: Array) -> Array:
    return rows - matmul(matmul(rows, block.T), block)


def multiply_by_covariance(block: Array, tangents: Array, weights: Array) -> tuple[Array, Array]:
    """Return these vectors' (dim, K) term of C Q, and their squared norms and coordinates."""
    coordinates = matmul(tangents, block.T)
    squares = jnp.sum(tangents * tangents, axis=1, keepdims=True)
    # On a CPU, the product is 1.6x faster with the long axis first.
    product = matmul(tangents.T, materialise(coordinates * weights[:, None]))
    return product, jnp.hstack([squares, coordinates])
