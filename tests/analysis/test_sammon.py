"""Sammon's mapping, against its definition."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist

import geomjax as gj


def test_sammon_preserves_planar_distances_and_minimises_stress():
    rng = np.random.default_rng(0)
    plane = rng.normal(size=(500, 2)) @ rng.normal(size=(2, 5))
    assert_allclose(pdist(gj.sammon(plane).value_or_nan()), pdist(plane), atol=1e-6)

    def compute_stress(y):
        return np.sum((pdist(y) - pdist(x)) ** 2 / pdist(x)) / pdist(x).sum()

    x = rng.normal(size=(40, 5))
    result = gj.sammon(x)
    assert result.converged
    assert_allclose(result.residual, compute_stress(result.value))
    assert all(
        compute_stress(result.value + 0.01 * rng.normal(size=(40, 2))) > result.residual
        for _ in range(20)
    )
