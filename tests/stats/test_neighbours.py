"""Nearest neighbours among rows."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from geomjax.stats.inference import neighbours


@pytest.mark.parametrize("max_exhaustive_count", [0, 1000])
def test_neighbours_match_all_pairwise_distances(rng, monkeypatch, max_exhaustive_count):
    monkeypatch.setattr(neighbours, "_MAX_EXHAUSTIVE_COUNT", max_exhaustive_count)
    points = rng.normal(size=(800, 5))
    points[1] = points[0] + 1e-10
    distances, indices = neighbours.find_neighbours(points, 7)
    expected = cdist(points, points)
    np.testing.assert_allclose(distances, np.sort(expected)[:, :7], rtol=1e-12)
    np.testing.assert_array_equal(indices, expected.argsort()[:, :7])
