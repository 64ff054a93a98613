"""Projections onto the principal axes of the other rows."""

import numpy as np
import pytest

from geomjax.analysis.downdates import LeftOutProjector


@pytest.mark.parametrize("rows", [[3], [0, 7, 8]])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize(
    "deviations",
    [np.ones(99), 0.8 ** np.arange(99), 1.0 * (np.arange(99) < 7), np.ones(12)],
    ids=["flat", "decaying", "low rank", "no tail"],
)
def test_projection_equals_that_of_a_refitted_pca(rng, deviations, unit, rows):
    scores = unit * (3 + rng.normal(size=(100, len(deviations))) * deviations)
    counts = np.array([1, 4, 10])
    others = np.delete(scores, rows, axis=0)
    mean = others.mean(axis=0)
    axes = np.linalg.svd(others - mean, full_matrices=False)[2]
    expected = [mean + (scores[rows] - mean) @ axes[:k].T @ axes[:k] for k in counts]
    actual = LeftOutProjector(scores, counts, 3).project_block(np.array(rows))
    np.testing.assert_allclose(actual, np.stack(expected, axis=1), atol=1e-8 * unit, rtol=0)
