"""The multifrontal elimination of a sparse positive definite matrix, on the host or traced.

A block's front is the dense matrix on its interior and boundary. It sums entries of the matrix
and the Schur complements of the blocks below it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from geomjax.batching.modes import get_array_module
from geomjax.sparse.dissection import Blocks
from geomjax.sparse.products import sum_by_index


class Fronts(NamedTuple):
    """How one stage's fronts are assembled. This depends on the sparsity pattern alone."""

    blocks: Blocks
    entries: np.ndarray  # the indices of the matrix entries that belong to this stage
    targets: np.ndarray  # the flat index in the fronts of those, and then of the complements


def plan_fronts(row: np.ndarray, col: np.ndarray, plan: list[Blocks]) -> list[Fronts]:
    """Plan the elimination of any matrix whose entries are at `row` and `col`."""
    stage_of_node, block_of_node = np.zeros((2, row.max() + 1), int)
    for stage, (interior, _) in enumerate(plan):
        blocks, columns = np.nonzero(interior >= 0)
        stage_of_node[interior[blocks, columns]] = stage
        block_of_node[interior[blocks, columns]] = blocks
    owner = np.where(stage_of_node[row] <= stage_of_node[col], row, col)

    fronts, child_nodes = [], np.zeros((0, 0), int)
    for stage, (interior, boundary) in enumerate(plan):
        nodes = np.hstack([interior, boundary])
        width = nodes.shape[1] + 1  # the last row and column collect the padding
        entries = np.flatnonzero(stage_of_node[owner] == stage)
        blocks = block_of_node[owner[entries]]
        i, j = (_find_columns(nodes, blocks, x[entries]) for x in (row, col))
        parents = np.arange(len(child_nodes))[:, None] * len(nodes) // max(len(child_nodes), 1)
        k = _find_columns(nodes, parents, child_nodes)
        targets = (
            (blocks * width + i) * width + j,
            ((parents * width + k) * width)[..., None] + k[:, None],
        )
        fronts.append(Fronts(plan[stage], entries, np.concatenate(targets, axis=None)))
        child_nodes = boundary
    return fronts


def eliminate_blocks(fronts: list[Fronts], values: Any) -> Iterator[Any]:
    """Yield each stage's [A_II⁻¹, -W] with W = A_II⁻¹ A_IB, for interiors I and boundaries B."""
    xp, complements = get_array_module(values), values[:0]
    for (interior, boundary), entries, targets in fronts:
        block_count, size = interior.shape
        width = size + boundary.shape[1] + 1
        terms = xp.concatenate([values[entries], complements.ravel()])
        front = sum_by_index(targets, terms, block_count * width**2)
        front = front.reshape(block_count, width, width)[:, :-1, :-1]

        is_used, a_ib = interior[:, None] >= 0, front[:, :size, size:]
        padding = xp.eye(size, dtype=front.dtype) * ~is_used
        inverse = xp.linalg.inv(front[:, :size, :size] + padding) * is_used
        minus_w = -inverse @ a_ib
        complements = front[:, size:, size:] + a_ib.mT @ minus_w
        yield xp.concatenate([inverse, minus_w], axis=2)


def _find_columns(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the column of each value in its row of `table`, or the table's width for -1."""
    stride = np.int64(table.max()) + 2
    keys = (np.arange(len(table))[:, None] * stride + table).ravel()
    order = np.argsort(keys)
    indices = order[np.searchsorted(keys[order], rows * stride + values)]
    return np.where(values < 0, table.shape[1], indices % table.shape[1])
