"""Principal geodesics, against direct minimisation."""

import numpy as np
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.rounding import assert_within_rounding
from tests.helpers.samples import SPHERE, minimise_with_scipy, normalise, sample_spherical_cap


def test_principal_geodesic_is_the_nearest_great_circle(x64):
    points = sample_spherical_cap()[0]
    solution = gj.principal_geodesics(SPHERE, points, 2)
    fit, mean = solution.value, np.asarray(solution.value.mean)

    def compute_residual_variance(v):
        return np.mean(np.arcsin(points @ normalise(np.cross(mean, v))) ** 2)

    optimum = minimise_with_scipy(compute_residual_variance, [1.0, 0, 0])
    assert solution.converged
    assert_allclose(fit.residual_variances, [optimum.fun, 0], atol=1e-12)
    assert compute_residual_variance(gj.tangent_pca(SPHERE, points).modes[0]) > optimum.fun + 1e-8
    assert_within_rounding(fit.point(fit.scores(points)), points)

    line = gj.PrincipalGeodesics(SPHERE, mean, fit.modes[:1], fit.variances[:1], 1.0, None)
    projections = np.arctan2(points @ fit.modes[0], points @ mean)
    assert_within_rounding(line.scores(points)[:, 0], projections)
