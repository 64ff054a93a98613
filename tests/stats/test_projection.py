"""Projection onto geodesics, against direct minimisation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.samples import build_rotations

SO3 = gj.SO3()


@pytest.mark.parametrize("time", [-1.5, 0.0, 0.4, 2.5])
def test_projection_finds_one_time_for_all_factors(dtype, rng, time):
    weights = np.array([1.0, 2.0, 0.5])
    p, a, noise = (scale * rng.normal(size=(3, 3)) for scale in (1, 0.3, 0.6))
    target = Rotation.from_rotvec(p) * Rotation.from_rotvec(time * a) * Rotation.from_rotvec(noise)

    def compute_squared_distance(t):
        on_geodesic = Rotation.from_rotvec(p) * Rotation.from_rotvec(t * a)
        return weights @ (on_geodesic.inv() * target).magnitude() ** 2

    expected = minimize_scalar(compute_squared_distance, (time - 0.1, time + 0.1), tol=1e-12).x
    v = (np.sqrt(2 * weights) * a.T).ravel()
    manifold = gj.Power(SO3, weights)
    solution = gj.project_to_geodesic(
        manifold, build_rotations(p), v, build_rotations(target.as_rotvec())
    )
    assert solution.converged
    assert solution.steps <= 5  # quadratic convergence
    assert_allclose(solution.value, expected, atol=1e-5 if dtype == np.float32 else 1e-7)


def test_projection_onto_a_point_has_not_converged():
    assert not gj.project_to_geodesic(
        gj.Euclidean(2), np.zeros(2), np.zeros(2), np.ones(2)
    ).converged
