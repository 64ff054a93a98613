"""Gaussian mixtures of scores, against SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import geomjax as gj
from tests.helpers.rounding import assert_within_rounding


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_mixture_finds_planted_clusters(rng, scale):
    centres, second = np.array([[0.0, 0], [6, 2]]), np.arange(300) < 100
    scores = scale * (centres[1 * second] + rng.normal(size=(300, 2)))
    solution = gj.fit_mixture(scores)
    mixture = solution.value
    assert solution.converged
    assert_allclose(mixture.weights, [2 / 3, 1 / 3], atol=0.02)
    assert_allclose(mixture.means / scale, centres, atol=0.3)
    assert np.mean((mixture.memberships(scores)[:, 1] > 0.5) == second) > 0.98
    components = zip(mixture.weights, mixture.means, mixture.covariances, strict=True)
    density = sum(
        w * stats.multivariate_normal(manifold, c).pdf(scores) for w, manifold, c in components
    )
    assert_within_rounding(mixture.log_density(scores), np.log(density))
    assert_allclose(mixture.sample(jax.random.key(0), 4000).std(0), scores.std(0), rtol=0.05)
    with pytest.raises(gj.InputError, match="fewer"):
        gj.fit_mixture(scores[:7], 2)
