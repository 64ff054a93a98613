"""Sparse sums and products, by SciPy for concrete operands and by XLA for traced ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from geomjax._core.validation import is_traced

type Operator = Callable[[Any], Any]


class Pattern(NamedTuple):
    """The positions of a sparse matrix's entries, sorted by row."""

    rows: np.ndarray
    columns: np.ndarray
    row_starts: np.ndarray
    order: np.ndarray  # the index of each entry before sorting


def build_pattern(rows: np.ndarray, columns: np.ndarray, row_count: int) -> Pattern:
    """Sort the entries of a matrix by row."""
    order = np.argsort(rows, kind="stable")
    row_starts = np.append(0, np.bincount(rows, minlength=row_count).cumsum())
    return Pattern(*(x.astype(np.int32) for x in (rows[order], columns[order], row_starts, order)))


def build_product(pattern: Pattern, values: Any, column_count: int) -> Operator:
    """Return the product of a matrix, whose `values` are sorted by row, with a dense array."""
    row_count = len(pattern.row_starts) - 1
    if not is_traced((pattern, values)):
        entries = values, pattern.columns, pattern.row_starts
        return sparse.csr_array(entries, shape=(row_count, column_count)).dot

    def multiply_block(block: Any) -> Any:
        terms = values[:, None] * block[pattern.columns]
        return jax.ops.segment_sum(terms, pattern.rows, row_count, indices_are_sorted=True)

    return multiply_block


def sum_by_index(indices: Any, values: Any, length: int) -> Any:
    """Return the (length,) sums of the `values` that share an index."""
    if is_traced((indices, values)):
        return jax.ops.segment_sum(values, indices, length)
    return np.bincount(indices, values, length)
