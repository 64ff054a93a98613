"""Completion of partially observed shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.marks import mark_slow
from tests.helpers.surfaces import generate_landmarks

ROTATION = Rotation.from_rotvec([0, 0, 2.0]).as_matrix()


def compute_rms(vectors):
    return np.sqrt(np.mean(np.sum(np.square(vectors), axis=-1)))


@pytest.mark.parametrize(
    ("space_class", "d"), [(gj.Kendall, 2), mark_slow(gj.PointDistribution, 3)]
)
def test_missing_landmarks_are_recovered_with_calibrated_deviations(space_class, d):
    shapes = generate_landmarks(300, d, 0.005)
    model = gj.fit_model(space_class(gj.Mesh(shapes[0])), shapes[:200], 3)
    size = 7 if space_class is gj.Kendall else 1
    truth = size * shapes[200:] @ ROTATION[:d, :d] + 1e5
    missing = np.random.default_rng(0).random((100, 12)).argsort(axis=1) < 3
    given = np.where(missing[..., None], np.nan, truth)
    given[-1, d - 1 :] = np.nan  # too few for a pose

    solution = gj.complete(model, given)
    assert solution.converged.tolist() == [True] * 99 + [False]
    completion, missing, truth = solution.value, missing[:-1], truth[:-1]
    assert (completion.vertices[:-1][~missing] == truth[~missing]).all()
    errors, expected = (
        (completion.vertices[:-1] - truth)[missing],
        completion.deviations[:-1][missing],
    )
    assert compute_rms(errors) < 1.5 * size * 0.005 * np.sqrt(d)  # the noise cannot be predicted
    assert 0.3 < compute_rms(errors / expected[:, None]) < 1.2


def test_posterior_matches_linear_model(x64):
    shapes, noise = generate_landmarks(30, 3, 0.01), 0.03
    model = gj.fit_model(gj.PointDistribution(gj.Mesh(shapes[0])), shapes, 5)
    mean = np.asarray(model.shape([0.0]))
    given = mean + 1e-4 * np.random.default_rng(1).normal(size=(12, 3))
    completion = gj.complete(model, given, [0, 1, 2], noise=noise).value

    rigid = [np.cross(axis, mean) for axis in np.eye(3)] + [0 * mean + axis for axis in np.eye(3)]
    jacobian = np.concatenate([np.reshape(model.pca.modes, (5, 12, 3)), rigid])
    observed_jacobian = jacobian[:, 3:].reshape(11, -1)
    covariance = np.linalg.inv(
        observed_jacobian @ observed_jacobian.T / noise**2
        + np.diag(np.pad(1 / model.variances, (0, 6)))
    )
    unknowns = covariance @ observed_jacobian @ np.ravel((given - mean)[3:]) / noise**2
    assert_allclose(completion.covariance, covariance[:5, :5], atol=1e-7)
    assert_allclose(
        completion.vertices[:3], (mean + np.tensordot(unknowns, jacobian, 1))[:3], atol=1e-7
    )
    variances = np.einsum("ivx,ij,jvx->v", jacobian, covariance, jacobian) + 3 * noise**2
    assert_allclose(completion.deviations, np.sqrt(variances) * (np.arange(12) < 3), rtol=1e-3)

    compute_value_and_gradient = jax.jit(
        jax.value_and_grad(lambda x: gj.complete(model, x, [0, 1, 2]).value.vertices[0, 0])
    )
    direction = np.random.default_rng(2).normal(size=(12, 3))
    forward, backward = (
        compute_value_and_gradient(shapes[0] + h * direction)[0] for h in (1e-4, -1e-4)
    )
    assert_allclose(
        jnp.vdot(compute_value_and_gradient(shapes[0])[1], direction),
        (forward - backward) / 2e-4,
        rtol=1e-3,
    )


@pytest.mark.parametrize(
    "space_class", [mark_slow(gj.FundamentalCoordinates), gj.PointDistribution]
)
def test_missing_region_is_recovered(space_class, femurs):
    model = gj.fit_model(space_class(femurs[0]), femurs)
    truth = np.asarray(model.sample(jax.random.key(0)), float) @ ROTATION + 100
    height = model.mean_shape[:, np.ptp(model.mean_shape, axis=0).argmax()]
    missing = np.asarray(height < np.quantile(height, 0.3))
    solution = gj.complete(model, truth, missing)
    baseline = gj.procrustes(model.mean_shape, truth).vertices
    assert solution.converged
    assert compute_rms((solution.value.vertices - truth)[missing]) < 0.1 * compute_rms(
        (baseline - truth)[missing]
    )


def test_one_structure_predicts_another():
    shapes = generate_landmarks(40, 3, 0.001)
    joined = gj.join_structures(
        {"skull": gj.Cohort(shapes[:, :8]), "Jaw": gj.Cohort(shapes[:, 8:])}
    )
    model = gj.fit_model(gj.PointDistribution(joined[0]), joined[1:], 3)
    completion = gj.complete(model, {"Skull": gj.Mesh(shapes[0, :8])}).value
    assert_allclose(completion.vertices, shapes[0], atol=0.01)
    for arguments in (
        [{"femur": shapes[0]}],
        [{"jaw": shapes[0]}],
        [shapes[0], [12]],
        [shapes[0, 1:]],
    ):
        with pytest.raises(gj.InputError):
            gj.complete(model, *arguments)


@pytest.mark.slow
def test_deviations_are_calibrated_on_real_condyles(data):
    condyles = gj.read_cohort(data / "condyles/subjects.csv")
    model = gj.fit_model(gj.PointDistribution(condyles[0]), condyles[10:])
    truth, mean = condyles.vertices[:10], np.asarray(model.mean_shape)
    missing = cdist(mean[500:501], mean)[0].argsort()[:200]
    completion = gj.complete(model, truth, missing).value
    errors = (completion.vertices - truth)[:, missing]
    baseline = gj.complete(model, truth, missing, noise=1e4).value.vertices
    assert compute_rms(errors) < 0.9 * compute_rms((baseline - truth)[:, missing])
    assert 0.4 < compute_rms(errors / completion.deviations[:, missing, None]) < 1.5
