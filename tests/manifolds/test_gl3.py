"""GL⁺(3), against SciPy's matrix functions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm, logm, polar
from scipy.optimize import brentq
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.oracle import compute_gl_squared_norm
from tests.helpers.rounding import assert_within_rounding

pytestmark = pytest.mark.filterwarnings("ignore:logm result may be inaccurate")


def test_metric_and_transport(x64):
    p, x, y = np.random.default_rng(0).normal(size=(3, 3, 3)) * 0.3 + [
        np.eye(3),
        *np.zeros((2, 3, 3)),
    ]
    m = gj.GL3(tau=2, nu=0.5, kappa=3)
    a, b, c = map(m.from_matrix, (p, p @ expm(x), p @ expm(y)))
    assert_allclose(m.squared_dist(a, b), compute_gl_squared_norm(x, 2, 0.5, 3))
    assert_allclose(m.to_matrix(m.geodesic(a, b, -0.7)), p @ expm(-0.7 * x))
    assert_allclose(m.to_matrix(m.exp(b, m.transport(a, b, m.log(a, c)))), p @ expm(x) @ expm(y))


def test_the_mean_is_bi_invariant(dtype):
    rng, m = np.random.default_rng(0), gj.GL3(tau=5)
    left, right, *samples = expm(0.4 * rng.normal(size=(9, 3, 3)))
    weights = rng.uniform(size=7)

    def compute_mean(samples):
        solution = gj.frechet_mean(m, jax.vmap(m.from_matrix)(np.array(samples)), weights)
        assert solution.converged
        return np.asarray(m.to_matrix(solution.value), float)

    centre, tolerance = compute_mean(samples), {"atol": 1000 * np.finfo(dtype).eps}
    logs = [logm(sample @ np.linalg.inv(centre)) for sample in samples]
    assert_allclose(np.average(logs, axis=0, weights=weights), 0, **tolerance)
    assert_allclose(compute_mean(left @ samples @ right), left @ centre @ right, **tolerance)
    assert_allclose(compute_mean(np.linalg.inv(samples)), np.linalg.inv(centre), **tolerance)


def test_projection_residual_is_orthogonal_to_geodesic(x64):
    x, q = 0.4 * np.random.default_rng(0).normal(size=(2, 3, 3))
    q, m = expm(1.5 * x) @ expm(q), gj.GL3(2, 0.5, 3)

    def compute_slope(t):
        residual = logm(expm(-t * x) @ q)
        return compute_gl_squared_norm(residual + x, 2, 0.5, 3) - compute_gl_squared_norm(
            residual - x, 2, 0.5, 3
        )

    start, end, target = map(m.from_matrix, (np.eye(3), expm(x), q))
    solution = gj.project_to_geodesic(m, start, m.log(start, end), target)
    assert solution.converged
    assert_allclose(solution.value, brentq(compute_slope, 0, 3, xtol=1e-13))


@pytest.mark.slow
def test_factor_without_mean_uses_polar_fallback(x64):
    rng = np.random.default_rng(0)
    samples = expm(0.2 * rng.normal(size=(40, 120, 3, 3)))
    rotations = Rotation.from_rotvec(1.6 * rng.normal(size=(40, 1)) * [0, 0, 1]).as_matrix()
    samples[:, 0] = rotations @ expm(0.5 * rng.normal(size=(40, 3, 3)) * np.eye(3))

    def compute_mean(samples):
        m = gj.Power(gj.GL3(), np.ones(samples.shape[1]))
        solution = gj.frechet_mean(m, jax.vmap(jax.vmap(m.atom.from_matrix))(samples))
        return solution.with_value(np.moveaxis(solution.value.to_array(), -1, 0))

    solution = compute_mean(samples)
    assert solution.converged
    rotations, stretches = zip(*map(polar, samples[:, 0]), strict=True)
    expected = polar(sum(rotations))[0] @ expm(np.mean([*map(logm, stretches)], axis=0))
    assert_within_rounding(solution.value[0], expected)
    assert_within_rounding(
        sum(map(logm, np.linalg.inv(solution.value[1]) @ samples[:, 1])), 0, len(samples)
    )

    power = gj.Power(gj.GL3(), np.ones(120))
    points = jax.vmap(jax.vmap(power.atom.from_matrix))(samples), samples[:, 1, 0]
    product_solution = gj.frechet_mean(gj.Product([power, gj.Euclidean(3)]), points)
    assert product_solution.converged
    assert_within_rounding(product_solution.value[0].to_array()[..., 0], expected)

    samples[:, :10] = samples[:, :1]
    assert not compute_mean(samples).converged
