"""Probabilistic PCA, against SciPy's normal distribution."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import geomjax as gj


def test_probabilistic_pca_is_a_normal_distribution(x64, rng):
    x = rng.normal(size=(30, 6)) * [5, 3, 1, 0.5, 0.4, 0.3]
    pca = gj.tangent_pca(gj.Euclidean(6), x)
    model = gj.probabilistic_pca(pca, 2)
    values, vectors = np.linalg.eigh(np.cov(x.T, bias=True))
    noise = values[:4].mean()
    signal = vectors[:, 4:] * (values[4:] - noise) @ vectors[:, 4:].T
    covariance = signal + noise * np.eye(6)
    assert_allclose(
        model.log_likelihood(x), stats.multivariate_normal(x.mean(0), covariance).logpdf(x)
    )
    gain, modes = signal @ np.linalg.inv(covariance), np.asarray(model.pca.modes)
    scores, variances = model.posterior(x)
    assert_allclose(scores, (x - x.mean(0)) @ gain @ modes.T)
    assert_allclose(variances, np.diag(modes @ (signal - gain @ signal) @ modes.T))
    small_pca = gj.tangent_pca(gj.Euclidean(6), x[:3])
    assert gj.probabilistic_pca(small_pca).noise_variance > 0
    with pytest.raises(gj.InputError, match="no variance for the noise"):
        gj.probabilistic_pca(small_pca, 2)
