"""Smooth and damped covariances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.models.covariances import build_windows
from tests.helpers.marks import mark_slow
from tests.helpers.rounding import assert_within_rounding
from tests.helpers.surfaces import generate_landmarks


def compute_covariance(model):
    modes = np.asarray(model.pca.modes, float)
    return modes.T * np.asarray(model.variances) @ modes


def test_windows_approximate_gaussian_of_geodesic_distance():
    """The mesh is a strip that is bent into an almost closed circle."""
    arc_length = np.repeat(np.linspace(0, 6, 121), 2)
    strip = np.column_stack([np.cos(arc_length), np.sin(arc_length), 0.02 * (np.arange(242) % 2)])
    faces = np.arange(240)[:, None] + [0, 1, 2]
    windows = build_windows(strip, faces, 1.0, geodesic=True)
    products = windows.T @ windows
    assert_allclose(np.diag(products), 1)
    assert_allclose(products[121], np.exp(-((arc_length - 3) ** 2)), atol=0.06)
    assert products[0, -1] < 1e-6
    euclidean = build_windows(strip, faces, 1.0, geodesic=False)
    assert euclidean[:, 0] @ euclidean[:, -1] > 0.85


def test_covariances_at_extreme_widths_match_closed_form():
    shapes = generate_landmarks(5, 3, 0)
    model = gj.fit_model(gj.PointDistribution(gj.Mesh(shapes[0])), shapes)
    original, mean = compute_covariance(model), np.asarray(model.mean_shape)
    rigid = [np.cross(axis, mean) for axis in np.eye(3)] + [0 * mean + axis for axis in np.eye(3)]
    rigid = np.reshape(rigid, (6, -1))
    remove_pose = np.eye(36) - np.linalg.pinv(rigid) @ rigid

    assert_within_rounding(
        compute_covariance(gj.damp_covariance(model, 1e4)), original, multiple=64
    )
    block_diagonal = original * np.kron(np.eye(12), np.ones((3, 3)))
    assert_within_rounding(
        compute_covariance(gj.damp_covariance(model, 1e-3)),
        remove_pose @ block_diagonal @ remove_pose,
        multiple=64,
    )
    with_white_noise = gj.add_smooth_covariance(model, 0.1, 1e-3)
    assert_within_rounding(
        compute_covariance(with_white_noise), original + 0.01 * remove_pose, multiple=64
    )


@pytest.mark.parametrize("space_type", [mark_slow("fcm"), "pdm"], indirect=True)
def test_augmented_covariances_reduce_reconstruction_error(space_type, femurs):
    """The unseen shape follows the model's modes, with opposite signs at its two ends."""
    model = gj.fit_model(space_type(femurs[0]), femurs, 3)
    mean = np.asarray(model.mean_shape)
    height = (mean - mean.mean(axis=0)) @ np.linalg.svd(mean - mean.mean(axis=0))[2][0]
    displacement = model.shape(model.pca.deviations) - mean
    unseen = mean + np.tanh(height / height.std())[:, None] * displacement

    def measure_error(model):
        return gj.procrustes_distance(model.shape(model.scores(unseen)), unseen, "size-and-shape")

    assert measure_error(gj.damp_covariance(model)) < 0.5 * measure_error(model)
    assert measure_error(gj.add_smooth_covariance(model)) < 0.5 * measure_error(model)
