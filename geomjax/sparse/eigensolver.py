"""The lowest eigenpairs of K x = λ M x, by block Lanczos iteration with thick restarts.

The iteration uses S = (K + M)⁻¹ M, whose eigenvalues are μ = 1 / (1 + λ). The same code runs in
NumPy and under tracing.
"""

from math import ceil
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from geomjax._core.validation import is_traced
from geomjax.batching.modes import get_array_module
from geomjax.solvers import Solution
from geomjax.solvers.iterate import iterate, iterate_on_host
from geomjax.sparse.pencil import GraphPlan, Pencil, build_operators
from geomjax.sparse.products import Operator

# Scale K so that the last requested eigenvalue is near this. A higher value converges faster, but
# K + M is then closer to singular.
LAST_EIGENVALUE = 15.0

_BLOCK_SIZE = 16  # per connected component: the highest multiplicity that is certain to be found
_MAX_RESTARTS = 100
_ROUNDING_MULTIPLE = 16  # of eps; the noise in a Gram matrix, and in a product with S


class _Krylov(NamedTuple):
    basis: Any  # M-orthonormal rows; those that are not computed yet are zero
    projection: Any  # the lower triangle of S in that basis
    previous: Any  # the columns of the block before the last, times their coupling to the last
    block: Any  # the last rows of the basis, as columns
    weighted: Any  # M block


def build_start(is_free: np.ndarray, count: int, component_count: int, dtype: Any) -> np.ndarray:
    """Return the first block: seeded noise, or a complete basis if the graph is small."""
    size, nodes = (
        _BLOCK_SIZE * min(component_count, ceil(count / _BLOCK_SIZE)),
        is_free.nonzero()[0],
    )
    if len(nodes) <= 2 * _choose_basis_size(count, size):
        return (np.arange(len(is_free))[:, None] == nodes).astype(dtype)
    noise = np.random.default_rng(0).random((len(is_free), size), np.float32) - 0.5
    return (noise * is_free[:, None]).astype(dtype, copy=False)


def find_lowest_eigenvectors(
    plan: GraphPlan, pencil: Pencil, start: Any, count: int, is_complete: bool
) -> Solution[Any]:
    """Return the `count` lowest eigenvectors, as M-orthonormal columns. This has no derivative.

    The residual is the largest |S x - μ x| / μ. The tolerance is √eps, which leaves errors of the
    order of eps in the Rayleigh quotients.
    """
    xp, dtype = get_array_module(pencil), start.dtype
    apply_mass, solve = build_operators(plan, pencil, dtype)
    if is_complete:
        weighted = _orthonormalise_columns(
            _orthonormalise_columns(start, apply_mass)[0], apply_mass
        )[1]
        images = solve(weighted)
        values, mixing = _decompose_projection(weighted.T @ images)
        report = xp.isfinite(values).all(), xp.asarray(0, np.int32), xp.zeros((), dtype)
        return Solution(images @ (mixing[:, :count] / values[:count]), *report)

    (node_count, width), eps = start.shape, float(np.finfo(dtype).eps)
    size, kept_count = _choose_basis_size(count, width), width * ceil(count / width + 1)

    def extend_basis(row: Any, state: _Krylov) -> _Krylov:
        image = solve(state.weighted)
        diagonal = state.weighted.T @ image
        image -= state.block @ diagonal
        image -= state.previous
        # Normalise first, so that even a block of mere rounding errors ends up orthogonal.
        block, weighted = _orthonormalise_columns(image, apply_mass)
        rows = state.basis if is_traced(row) else state.basis[: row + width]
        block -= rows.T @ (rows @ weighted)
        block, weighted = _orthonormalise_columns(block, apply_mass)
        coupling = weighted.T @ image
        projection = _set_block(state.projection, xp.vstack([diagonal, coupling]), row, row)
        basis = _set_block(state.basis, block.T, row + width, 0)
        return _Krylov(basis, projection, state.block @ coupling.T, block, weighted)

    def restart_basis(carry: tuple[_Krylov, Any]) -> tuple[tuple[_Krylov, Any], Any]:
        """Fill the basis, and replace it by its leading Ritz vectors and its last block."""
        state, first_row = carry
        if is_traced(state):
            blocks = first_row // width, size // width
            state = lax.fori_loop(*blocks, lambda i, x: extend_basis(i * width, x), state)
        else:
            for row in range(first_row, size, width):
                state = extend_basis(row, state)
        values, mixing = (
            x[..., :kept_count] for x in _decompose_projection(state.projection[:size])
        )
        couplings, vectors = state.projection[size:] @ mixing, mixing.T @ state.basis[:size]
        errors = xp.linalg.norm(couplings[:, :count], axis=0)
        residual = xp.max(errors / (xp.abs(values[:count]) + _ROUNDING_MULTIPLE * eps**0.5))
        projection = xp.zeros_like(state.projection)
        projection = _set_block(projection, xp.vstack([xp.diag(values), couplings]), 0, 0)
        basis = _set_block(_clear_rows(state.basis), vectors, 0, 0)
        basis = _set_block(basis, state.block.T, kept_count, 0)
        state = _Krylov(basis, projection, vectors.T @ couplings.T, state.block, state.weighted)
        return (state, kept_count), residual

    block, weighted = _orthonormalise_columns(solve(apply_mass(start)), apply_mass)
    basis = _set_block(xp.zeros((size + width, node_count), dtype), block.T, 0, 0)
    projection = xp.zeros((size + width, size), dtype)
    first = _Krylov(basis, projection, xp.zeros_like(block), block, weighted), 0
    if is_traced(pencil):
        solution = iterate(restart_basis, first, xp.asarray(np.inf, dtype), eps**0.5, _MAX_RESTARTS)
    else:
        solution = iterate_on_host(restart_basis, first, eps**0.5, _MAX_RESTARTS)
    # Return S x / μ, which lacks the noise of high frequency that would dominate a quotient.
    state = solution.value[0]
    couplings = state.projection[kept_count : kept_count + width, :count]
    corrections = state.block @ (couplings / xp.diagonal(state.projection)[:count])
    return solution.with_value(corrections + state.basis[:count].T)


def _choose_basis_size(count: int, width: int) -> int:
    """With this many rows, a surface's eigenpairs usually converge in float32 without a restart."""
    return width * ceil(2.5 * count / width + 5)


def _orthonormalise_columns(block: Any, apply_mass: Operator) -> tuple[Any, Any]:
    """Return M-orthonormal columns that span `block`, and their product with M."""
    xp, weighted = get_array_module(block), apply_mass(block)
    squares, axes = xp.linalg.eigh(block.T @ weighted)
    floor = _ROUNDING_MULTIPLE * xp.finfo(block.dtype).eps * squares[-1]
    whitening = axes / xp.sqrt(xp.maximum(squares, floor))
    return block @ whitening, weighted @ whitening


def _decompose_projection(lower: Any) -> tuple[Any, Any]:
    """Return the descending eigenpairs of the symmetric matrix with this lower triangle."""
    xp = get_array_module(lower)
    values, vectors = xp.linalg.eigh(-xp.tril(lower) - xp.tril(lower, -1).T)
    return -values, vectors


def _set_block(matrix: Any, block: Any, row: Any, column: Any) -> Any:
    """Write `block` into `matrix`: in place, unless traced."""
    if is_traced(block):
        return lax.dynamic_update_slice(matrix, block, (row, column))
    matrix[row : row + len(block), column : column + block.shape[1]] = block
    return matrix


def _clear_rows(basis: Any) -> Any:
    """A traced iteration multiplies by all rows, but the host skips those that are unused."""
    return get_array_module(basis).zeros_like(basis) if is_traced(basis) else basis
