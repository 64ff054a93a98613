"""Tangent PCA, against NumPy's SVD."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.rounding import assert_within_rounding
from tests.helpers.samples import build_rotations

SO3 = gj.SO3()


@pytest.mark.parametrize("shape", [(30, 200), (200, 10)], ids=["gram", "covariance"])
def test_pca_matches_the_svd(dtype, rng, shape):
    points = (5 + rng.normal(size=shape) * 0.85 ** np.arange(shape[1])).astype(dtype)
    centred = points - points.mean(0, float)
    u, s, _ = np.linalg.svd(centred, full_matrices=False)
    k = min(shape[0] - 1, shape[1])
    expected = (u * s * np.sign(u[np.abs(u).argmax(0), range(len(s))]))[:, :k]

    pca = gj.tangent_pca(gj.Euclidean(shape[1]), points)
    condition = s[0] / s[k - 1]
    assert_within_rounding(pca.variances, s[:k] ** 2 / len(points), multiple=64)
    assert_within_rounding(pca.total_variance, centred.var(0).sum())
    assert_within_rounding(pca.modes @ pca.modes.T, np.eye(k), multiple=64)
    assert_within_rounding(pca.scores(points), expected, np.abs(points).max() * condition)
    assert_within_rounding(pca.point(pca.scores(points[3])), points[3])


def test_modes_beyond_the_rank_are_zero(dtype, rng):
    points = np.tile(rng.normal(size=(3, 50)), (4, 1))
    pca = gj.tangent_pca(gj.Euclidean(50), points)
    assert np.count_nonzero(pca.variances) == np.count_nonzero(pca.modes.any(axis=1)) == 2
    assert_within_rounding(pca.point(pca.scores(points)), points)


def test_pca_limits_and_validates_mode_count(rng):
    points = rng.normal(size=(120, 130))
    assert len(gj.tangent_pca(gj.Euclidean(130), points).variances) == 100
    for n_modes in 120, -1, 0.95:
        with pytest.raises(gj.InputError, match="0 to 119"):
            gj.tangent_pca(gj.Euclidean(130), points, n_modes)


def test_samples_have_the_model_variances(rng):
    pca = gj.tangent_pca(SO3, build_rotations(rng.normal(size=(40, 3)) * [0.3, 0.2, 0.1]))
    scores = pca.scores(pca.sample(jax.random.key(0), 4000))
    assert_allclose(np.var(scores, axis=0), pca.variances, rtol=0.1)
    assert_allclose(np.corrcoef(scores.T), np.eye(3), atol=0.06)
