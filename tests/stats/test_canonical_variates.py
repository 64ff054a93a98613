import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris

import geomjax as gj
from geomjax.stats import compute_canonical_variates


@pytest.mark.parametrize("manifold", [None, gj.Euclidean(4)], ids=["descriptors", "points"])
def test_iris_matches_generalised_eigenproblem(manifold):
    points, groups = load_iris(return_X_y=True)
    points = points * ([1e6, 1, 1e-6, 1] if manifold is None else 1)
    result = compute_canonical_variates(manifold, points, groups)
    units = points.std(axis=0)
    centred = (points - points.mean(axis=0)) / units
    means = np.array([centred[groups == i].mean(axis=0) for i in range(3)])
    within = np.cov((centred - means[groups]).T, ddof=3)
    values, vectors = eigh(50 * means.T @ means / 147, within)
    assert_allclose(result.eigenvalues, values[:1:-1], rtol=1e-4)
    assert_allclose(abs(result.scores), abs(centred @ vectors[:, :1:-1]), atol=1e-3)
    expected = cdist(means, means, "mahalanobis", VI=np.linalg.inv(within))
    assert_allclose(result.distances, expected, rtol=1e-4)
    assert_allclose(result.transform(points), result.scores, atol=1e-3)
    assert_allclose(
        result.directions / units, np.linalg.lstsq(result.scores, centred)[0], atol=1e-4
    )


def test_shapes_along_axes_have_those_scores(rng):
    groups, angles = np.arange(32) % 3, np.arange(8) * np.pi / 4
    shapes = rng.normal(np.column_stack([2 * np.cos(angles), np.sin(angles)]), 0.02, (32, 8, 2))
    shapes[:, 2, 1] += 0.2 * groups
    space = gj.Kendall(8, 2)
    result = compute_canonical_variates(space.manifold, space.encode(shapes), groups)
    assert result.n_modes == 9
    assert np.linalg.norm(result.directions[0].reshape(2, 8), axis=0).argmax() == 2
    assert_allclose(result.transform(result.predict([3, -1])), [3, -1], atol=0.01)


def test_singular_spread_is_rejected(rng):
    groups = np.arange(12) % 2
    with pytest.raises(gj.InputError, match="n_modes must be an integer from 1 to 10, got 11"):
        compute_canonical_variates(None, rng.normal(size=(12, 20)), groups, n_modes=11)
    with pytest.raises(gj.InputError, match="varies only between the groups"):
        compute_canonical_variates(None, np.column_stack([groups, rng.normal(size=12)]), groups)
