"""Pairwise distances, against SciPy."""

from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import geomjax as gj


def test_pairwise_distances(rng):
    x, y = rng.normal(size=(70, 5)), rng.normal(size=(3, 5))
    assert_allclose(gj.pairwise_distances(gj.Euclidean(5), x, y), cdist(x, y), rtol=1e-5)
