"""Partial least squares, against NumPy's SVD."""

import numpy as np
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.rounding import assert_within_rounding


def test_pls_is_the_svd_of_the_cross_covariance(x64, rng):
    x = rng.normal(size=(20, 30))
    y = x[:, :4] @ rng.normal(size=(4, 6)) + rng.normal(size=(20, 6))
    covariation = gj.partial_least_squares(gj.Euclidean(30), x, y, n_pairs=3)
    left, values, right = np.linalg.svd(np.cov(x.T, y.T, bias=True)[:30, 30:])
    assert_allclose(covariation.covariances, values[:3])
    assert_allclose(covariation.shares, values[:3] ** 2 / np.sum(values**2))
    assert_within_rounding(np.abs(covariation.first.modes), np.abs(left.T[:3]), 1, multiple=64)
    assert_within_rounding(np.abs(covariation.second.modes), np.abs(right[:3]), 1, multiple=64)
    pairs = np.corrcoef(covariation.first.scores(x).T, covariation.second.scores(y).T)
    assert_allclose(covariation.correlations, np.diag(pairs, 3))
