"""Segment sums and graph Laplacians, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.linalg import spsolve

from geomjax.sparse.graph import build_adjacency
from geomjax.sparse.laplacian import GraphLaplacian
from geomjax.sparse.segment_sum import SegmentSum
from tests.helpers.rounding import assert_within_rounding


def test_segment_sum_limits_padding_for_high_valence():
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.r_[rng.integers(-1, 99, 500), np.full(300, 7)])
    values, segments = rng.normal(size=800).astype("f4"), SegmentSum(owners, 100)
    expected = np.bincount(owners[owners >= 0], values[owners >= 0], 100)
    absolute_sums = np.bincount(owners[owners >= 0], np.abs(values[owners >= 0]), 100)
    assert_within_rounding(segments.sum(values), expected, absolute_sums, multiple=4)
    assert segments.items.size < 3 * len(owners)


@pytest.mark.slow
@settings(max_examples=6)
@given(n=st.integers(2, 1500), seed=st.integers(0, 99))
def test_preconditioner_inverts_any_graph(x64, n, seed):
    """Sparse random graphs have many components, isolated nodes and no good separators."""
    rng = np.random.default_rng(seed)
    edges = np.unique(np.sort([rng.choice(n, 2, replace=False) for _ in range(n)]), axis=0).T
    weights, rhs = rng.uniform(0.1, 2, edges.shape[1]), rng.normal(size=(3, n))
    graph = GraphLaplacian(edges, n, weights)
    matrix = sparse.csgraph.laplacian(build_adjacency(edges, n, weights))
    matrix = (matrix + sparse.diags_array(np.asarray(graph.pinned, float))).tocsc()
    applied, solved = jax.jit(lambda g: (g.apply(rhs), g.precondition(rhs)))(graph)
    assert_within_rounding(applied, rhs @ matrix)
    assert_within_rounding(
        solved, spsolve(matrix, rhs.T).T, np.linalg.cond(matrix.toarray()) * np.abs(solved).max()
    )


def test_solve_corrects_a_smooth_change_of_the_factorised_weights():
    """On a long path, the error of the old factor is too smooth for a Jacobi step to show."""
    n, change = 2000, 1 + 1e-3 * np.linspace(-1, 1, 1999)
    graph = GraphLaplacian(np.stack([np.arange(n - 1), np.arange(1, n)]), n, np.ones(n - 1))
    rhs = np.zeros((3, n), np.float32)
    rhs[:, [0, -1]] = -1, 1  # a unit flow, so that each edge's difference is 1 / weight
    solve = jax.jit(lambda weights: graph.with_weights(weights).solve(rhs))
    for weights, is_direct in (np.ones(n - 1), True), (change, False):
        solution = solve(weights)
        assert solution.converged
        assert (solution.steps == 1) == is_direct
        expected = np.cumsum(1 / weights)
        np.testing.assert_allclose(solution.value[0, 1:], expected, atol=1e-5 * n)
