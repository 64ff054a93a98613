"""Fitting a model to landmarks, points and custom losses."""

from dataclasses import replace
from unittest.mock import create_autospec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.marks import mark_slow
from tests.helpers.oracle import (
    align_rigidly,
    apply_random_poses,
    assert_derivatives,
    compile_quickly,
    measure_diagonal,
)
from tests.helpers.rounding import assert_within_rounding
from tests.helpers.scans import cut_mesh, generate_chiral_shapes
from tests.helpers.surfaces import sample_surface

LANDMARKS = np.arange(0, 150, 10)


def fit_small_model(space_type, femurs):
    return gj.fit_model(space_type(femurs[0]), femurs, 4, atlas=False)


def generate_true_shape(model):
    scores = np.array([1.5, -1, 0.5, 1]) * np.sqrt(model.variances)
    return scores, apply_random_poses(np.asarray(model.shape(scores), float)[None], shift=300)[0]


def test_landmark_fit_matches_scipy_posterior_mode(dtype, femurs):
    model, targets = fit_small_model(gj.PointDistribution, femurs), femurs.vertices[5, LANDMARKS]
    deviations = np.sqrt(model.variances)
    mean, modes = np.asarray(model.pca.mean, float), np.reshape(model.pca.modes, (4, -1, 3))

    def compute_residuals(z):
        shape = (mean + np.tensordot(z * deviations, modes, 1))[LANDMARKS]
        return np.append((align_rigidly(shape, targets) - targets) / 2, z)

    expected_scores = least_squares(
        compute_residuals, np.zeros(4), "3-point", xtol=1e-14, ftol=1e-14, gtol=1e-14
    ).x
    solution = gj.fit_landmarks(model, LANDMARKS, targets, noise=2)
    fit = solution.value
    assert solution.converged
    assert_allclose(
        fit.scores / deviations, expected_scores, atol=1e-3 if dtype == np.float32 else 1e-6
    )
    assert_within_rounding(fit.vertices, model.shape(fit.scores) @ fit.rotation.T + fit.translation)
    assert not gj.fit_landmarks(model, LANDMARKS, targets, noise=2, max_steps=2).converged


@pytest.mark.slow
def test_landmark_fit_recovers_shape_in_nonlinear_space(femurs):
    model = fit_small_model(gj.FundamentalCoordinates, femurs)
    _, truth = generate_true_shape(model)
    solution = gj.fit_landmarks(model, LANDMARKS, truth[LANDMARKS], noise=0.01)
    assert solution.converged
    assert_allclose(solution.value.vertices, truth, atol=2e-4 * measure_diagonal(truth))


@pytest.mark.parametrize(
    ("space_type", "unit"),
    [("pdm", 1), mark_slow("dcm", 1e-3)],
    indirect=["space_type"],
)
def test_point_fit_recovers_shape_in_any_pose(femurs, space_type, unit):
    model = fit_small_model(space_type, gj.Cohort(unit * femurs.vertices, femurs.faces))
    _, truth = generate_true_shape(model)
    cloud = sample_surface(truth, femurs.faces, 400)
    solution = gj.fit_points(model, cloud, noise=0.02 * unit)
    assert solution.converged
    assert_allclose(solution.value.vertices, truth, atol=2e-4 * measure_diagonal(truth))

    partial_cloud = sample_surface(truth, femurs.faces[:140], 400)
    pose = solution.value.rotation, solution.value.translation + unit
    partial = gj.fit_points(model, partial_cloud, noise=0.02 * unit, pose=pose)
    assert_allclose(partial.value.vertices, truth, atol=2e-3 * measure_diagonal(truth))


def test_point_fit_finds_the_pose_of_a_part_and_rejects_its_mirror_image():
    shapes, faces = generate_chiral_shapes(13)
    model = fit_small_model(gj.PointDistribution, gj.Cohort(shapes[:12], faces))
    truth = apply_random_poses(shapes[12:], shift=300)[0]
    scan = cut_mesh(truth, faces, np.array([1, 0, 0]), 0.5)
    points = sample_surface(scan.vertices, scan.faces, 400)
    errors = np.linalg.norm(gj.fit_points(model, points).value_or_raise().vertices - truth, axis=1)
    assert errors.mean() < 0.02 * measure_diagonal(truth)
    mirrored = gj.fit_points(model, points * [-1, 1, 1])
    assert not mirrored.converged
    assert "mirror image" in mirrored.value.cause


def test_fit_shape_handles_pose_invariant_nonsmooth_and_nan_losses(femurs):
    model = fit_small_model(gj.PointDistribution, femurs)
    width = np.linalg.norm(model.mean_shape[3] - model.mean_shape[140]) + 2
    solution = gj.fit_shape(model, lambda x: 1e3 * (jnp.linalg.norm(x[3] - x[140]) - width) ** 2)
    assert solution.converged
    assert_allclose(
        np.linalg.norm(solution.value.vertices[3] - solution.value.vertices[140]), width, 1e-4
    )

    rotation = Rotation.from_rotvec([0.2, 0.1, 0]).as_matrix()
    truth = model.shape(generate_true_shape(model)[0]) @ rotation + 5
    solution = gj.fit_shape(model, lambda x: jnp.sum(jnp.abs(x - truth)))
    assert_allclose(solution.value.vertices, truth, atol=0.05)
    assert not gj.fit_shape(model, lambda x: jnp.log(-jnp.sum(x**2))).converged


def test_reused_loss_reads_updated_closure(femurs):
    model = fit_small_model(gj.PointDistribution, femurs)

    def compute_loss(x):
        return jnp.sum((x - target) ** 2)

    for shift in 0, 5000:
        target = model.mean_shape + shift
        solution = gj.fit_shape(model, compute_loss)
        assert solution.converged
        assert_allclose(solution.value.vertices, target, atol=0.02)


def test_underdetermined_fit_is_stable_as_noise_vanishes(femurs):
    model, indices = fit_small_model(gj.PointDistribution, femurs), LANDMARKS[[0, 7, 14]]
    targets = generate_true_shape(model)[1][indices]
    moderate_noise = gj.fit_landmarks(model, indices, targets, 0.005)
    assert moderate_noise.converged
    for noise in 1e-3, 1e-5:
        low_noise = gj.fit_landmarks(model, indices, targets, noise)
        assert low_noise.converged
        assert_allclose(low_noise.value.vertices, moderate_noise.value.vertices, atol=0.1)


def test_failed_fit_does_not_propagate_nan_to_shared_gradient(femurs):
    model, targets = fit_small_model(gj.PointDistribution, femurs), femurs.vertices[:2, LANDMARKS]

    @compile_quickly
    @jax.grad
    def compute_gradient(prior, targets):
        def fit_one(y):
            return gj.fit_shape(model, lambda x: jnp.sum((x[LANDMARKS] - y) ** 2), prior=prior)

        return jax.vmap(fit_one)(targets).value.scores[0, 0]

    expected = compute_gradient(1.0, targets)
    assert_allclose(compute_gradient(1.0, targets * [[[1]], [[np.nan]]]), expected, equal_nan=False)


@pytest.mark.slow
def test_batched_fit_derivatives_match_finite_differences(x64, femurs):
    model = fit_small_model(gj.PointDistribution, femurs)

    def fit_batch(model, targets):
        def fit_one(y):
            return gj.fit_shape(model, lambda x: jnp.sum((x[::10] - y) ** 2)).value.vertices

        return jax.vmap(fit_one)(targets)

    targets = np.array(
        [align_rigidly(v, femurs.vertices[0])[LANDMARKS] for v in femurs.vertices[1:3]]
    )
    assert_derivatives(fit_batch, targets, model, step=1e-3, twice=())


def test_invalid_input_is_rejected(femurs):
    model, points = fit_small_model(gj.PointDistribution, femurs), femurs.vertices[0, :3]
    for call, message in [
        (lambda: gj.fit_landmarks(model, [0, 1, 150], points), "from 0 to 149"),
        (lambda: gj.fit_landmarks(model, [0, 1], points[:2]), "at least 3 points"),
        (lambda: gj.fit_points(model, points * [[1], [np.nan], [1]]), r"points\[1\] is not finite"),
        (lambda: gj.fit_points(model, points, noise=0), "noise must be"),
        (lambda: gj.fit_points(model, points, pose=np.eye(4)), "must be a pair"),
        (lambda: gj.fit_shape(model, jnp.sum, pose=(-np.eye(3), np.zeros(3))), "mirrors"),
        (lambda: gj.fit_shape(model, lambda x: x), "one number"),
        (lambda: gj.fit_shape(model.space, jnp.sum), "model must be a ShapeModel"),
    ]:
        with pytest.raises(gj.InputError, match=message):
            call()


@pytest.mark.parametrize(
    "call",
    [
        lambda model: gj.fit_shape(model, jnp.sum),
        lambda model: gj.fit_landmarks(model, [0, 1, 2], np.eye(3)),
        lambda model: gj.fit_points(model, np.eye(3)),
        lambda model: gj.complete(model, np.eye(3)),
        gj.damp_covariance,
        gj.add_smooth_covariance,
    ],
)
def test_model_without_vertices_is_rejected(femurs, call):
    model = fit_small_model(gj.PointDistribution, femurs)
    model = replace(model, space=create_autospec(gj.Representation, instance=True))
    with pytest.raises(gj.InputError, match="shapes are vertices"):
        call(model)


def test_implausible_landmark_fit_is_a_failure_with_a_cause(femurs):
    model, targets = fit_small_model(gj.PointDistribution, femurs), femurs.vertices[5, LANDMARKS]
    assert gj.fit_landmarks(model, LANDMARKS, targets).value.cause == ""
    shuffled = gj.fit_landmarks(model, np.roll(LANDMARKS, 4), targets)
    assert not shuffled.converged
    with pytest.raises(gj.ConvergenceError, match="no plausible shape"):
        shuffled.value_or_raise()

    extreme = np.asarray(model.shape(np.array([0, 0, 0, 15]) * model.pca.deviations))
    solution = gj.fit_landmarks(model, LANDMARKS, extreme[LANDMARKS])
    assert not solution.converged
    assert "scores are implausibly far" in solution.value.cause
