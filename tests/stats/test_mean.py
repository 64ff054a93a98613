import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.batching import get_item
from geomjax.stats.mean import compute_mean_step
from tests.helpers.oracle import apply_symmetric_function
from tests.helpers.rounding import assert_within_rounding
from tests.helpers.samples import build_rotations

SO3 = gj.SO3()


def test_mean_of_rotations_about_one_axis_has_the_mean_angle(dtype):
    angles, weights = np.array([2.5, 3.0, 3.6]), np.array([1, 2, 5])  # across the rotation by π
    axis = np.array([2, -1, 2]) / 3
    solution = gj.frechet_mean(SO3, build_rotations(angles[:, None] * axis), weights)
    expected = Rotation.from_rotvec(np.average(angles, weights=weights) * axis).as_matrix()
    assert solution.converged
    assert_within_rounding(SO3.to_matrix(solution.value), expected, multiple=20)


def test_mean_of_rotations_has_zero_mean_logarithm(dtype, rng):
    vectors, weights = 0.6 * rng.normal(size=(50, 3)), rng.uniform(size=50)
    solution = gj.frechet_mean(SO3, build_rotations(vectors), weights)
    logs = Rotation.from_matrix(SO3.to_matrix(solution.value)).inv() * Rotation.from_rotvec(vectors)
    assert solution.converged
    assert_within_rounding(weights @ logs.as_rotvec() / weights.sum(), 0, 1, multiple=20)
    assert not gj.frechet_mean(SO3, build_rotations(vectors), weights, max_steps=2).converged


@pytest.mark.parametrize(("offset", "spread"), [(0, 1), (0, 1e-9), (1e6, 1), (0, 0), (3, 0)])
def test_mean_converges_at_any_scale(rng, offset, spread):
    points = (offset + spread * rng.normal(size=(5000, 2))).astype("f4")
    solution = gj.frechet_mean(gj.Euclidean(2), points)
    assert solution.converged
    assert_allclose(solution.value, points.mean(0, float), rtol=2e-7, atol=1e-6 * spread)


def test_mean_converges_where_negative_curvature_makes_a_full_step_diverge(x64, rng):
    manifold, logs = gj.AffineInvariantSPD(2), 2 * rng.normal(size=(9, 2, 2))
    matrices = apply_symmetric_function(np.exp, logs + logs.mT)
    solution = gj.frechet_mean(manifold, jax.vmap(manifold.from_matrix)(matrices))
    root = apply_symmetric_function(
        lambda x: x**-0.5, np.asarray(manifold.to_matrix(solution.value))
    )
    assert solution.converged
    assert_allclose(apply_symmetric_function(np.log, root @ matrices @ root).mean(0), 0, atol=1e-8)


def test_mean_step_is_a_newton_step(x64, rng):
    """Its gradient is exact, and the Hessian differs from I only by curvature times variance."""
    manifold = gj.Power(SO3, [0.5, 2.0])
    vectors, weights = 0.2 * rng.normal(size=(6, 2, 3)), jnp.arange(1, 7) / 21
    points = jax.vmap(build_rotations)(vectors)
    p = get_item(points, 0)

    def compute_objective(v):
        return (
            0.5 * weights @ jax.vmap(lambda q: manifold.squared_dist(manifold.exp(p, v), q))(points)
        )

    step, variance = compute_mean_step(manifold, p, points, weights)
    zero = jnp.zeros(manifold.dim)
    assert_within_rounding(step, -jax.jit(jax.grad(compute_objective))(zero), 1)
    assert_allclose(variance, 2 * compute_objective(zero))

    hessian = jax.jit(jax.hessian(compute_objective))(zero).reshape(3, 2, 3, 2)
    for k in range(2):
        r = (
            Rotation.from_rotvec(vectors[0, k]).inv() * Rotation.from_rotvec(vectors[1:, k])
        ).as_rotvec()
        angle = np.linalg.norm(r, axis=1)[:, None, None]
        perpendicular = np.eye(3) - r[:, None] * r[:, :, None] / angle**2
        deficit = np.tensordot(weights[1:], (1 - angle / 2 / np.tan(angle / 2)) * perpendicular, 1)
        assert_within_rounding(hessian[:, k, :, k], np.eye(3) - deficit, 1, multiple=32)


@pytest.mark.parametrize("weights", [[1, 1], [0, 0, 0], [1, -1, 1], [1, np.nan, 1]])
def test_mean_rejects_invalid_weights(weights):
    with pytest.raises(gj.InputError, match="eight"):
        gj.frechet_mean(gj.Euclidean(2), np.ones((3, 2)), weights)


def test_mean_of_integers(dtype):
    mean = gj.frechet_mean(gj.Euclidean(2), np.array([[0, 0], [1, 3]])).value
    assert (mean.tolist(), mean.dtype) == ([0.5, 1.5], dtype)


def test_mean_with_nan_has_not_converged():
    assert not gj.frechet_mean(gj.Euclidean(1), np.array([[0], [np.nan]])).converged
