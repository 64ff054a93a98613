"""The geometric median, against direct minimisation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.samples import (
    KENDALL,
    SPHERE,
    compute_angles,
    generate_points_around,
    minimise_with_scipy,
    normalise,
    sample_spherical_cap,
)


def test_median_minimises_the_distances(x64, rng):
    points, weights = sample_spherical_cap()[0], rng.uniform(0, 2, 40)
    solution = gj.geometric_median(SPHERE, points, weights)
    optimum = minimise_with_scipy(
        lambda x: weights @ compute_angles(normalise(x), points), [0.0, 0, 1]
    )
    assert solution.converged
    assert_allclose(solution.value, normalise(optimum.x), atol=1e-7)


@pytest.mark.parametrize(
    ("values", "median"),
    [([0, -6, 1, 2, 3], 1), ([5, 0, 0, 0, 1e6], 0), ([2, 2, 2, 2, 2], 2), ([0, -1, 9, -1e5, 3], 0)],
)
@pytest.mark.parametrize("scale", [1, 1e-9])
def test_median_on_a_line_is_a_sample(values, median, scale):
    solution = gj.geometric_median(gj.Euclidean(), scale * np.array(values, np.float32))
    assert solution.converged
    assert_allclose(solution.value / scale, median, atol=1e-3)


def test_median_is_robust_to_forty_percent_outliers(base, rng):
    vectors = 0.005 * rng.normal(size=(40, 24))
    vectors[:16] += normalise(KENDALL.to_tangent(base, rng.normal(size=24)))
    points = generate_points_around(base, vectors)
    assert KENDALL.dist(gj.geometric_median(KENDALL, points).value, base) < 0.025
    assert KENDALL.dist(gj.frechet_mean(KENDALL, points).value, base) > 0.35
