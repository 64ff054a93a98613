import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation
from scipy.special import sph_harm_y

import geomjax as gj
from geomjax._core.spherical_harmonics import evaluate_basis, triangulate_sphere
from geomjax.descriptors.spharm import (
    Spharm,
    SphericalMap,
    compute_spharm_coefficients,
    compute_spharm_power,
    evaluate_spharm,
    fit_spharm,
)
from geomjax.descriptors.spharm.transform import rotate_parameters
from tests.helpers.closed_surfaces import build_bean


def test_basis_matches_scipy(rng):
    directions = np.vstack([triangulate_sphere(30)[0], [0, 0, 1]])
    polar, azimuth = np.arccos(directions[:, 2]), np.arctan2(directions[:, 1], directions[:, 0])
    expected = []
    for degree in range(61):
        for order in range(-degree, degree + 1):
            value = (-1) ** order * sph_harm_y(degree, abs(order), polar, azimuth)
            expected.append((2**0.5 if order else 1) * (value.imag if order < 0 else value.real))
    assert_allclose(evaluate_basis(directions, 60), expected, atol=1e-10)


def test_coefficients_invert_evaluation(rng):
    coefficients = rng.normal(size=(2, 16, 3))
    directions, faces = triangulate_sphere(6000)
    vertices = evaluate_spharm(coefficients, directions)
    sphere = SphericalMap(gj.Mesh(vertices[0], faces), directions)
    result = compute_spharm_coefficients(vertices, sphere, 4)
    assert_allclose(result, np.pad(coefficients, [(0, 0), (0, 9), (0, 0)]), atol=0.01)


def test_expansion_approaches_surface_in_its_coordinates():
    mesh = build_bean(1000, seed=40)
    distances = [gj.surface_distance(fit_spharm(mesh, n).to_mesh(), mesh).mean for n in (1, 4, 12)]
    assert distances[0] > 3 * distances[1] > 9 * distances[2]
    assert distances[2] < 0.01


def test_power_is_invariant_and_sums_to_squared_radius(rng):
    coefficients, rotations = rng.normal(size=(25, 3)), Rotation.random(2, rng=0).as_matrix()
    [rotated] = rotate_parameters(coefficients, rotations[:1])
    directions = triangulate_sphere(4000)[0]
    points = evaluate_spharm(coefficients, directions @ rotations[0].T)
    assert_allclose(evaluate_spharm(rotated, directions), points, atol=1e-12)
    power = compute_spharm_power(coefficients)
    assert_allclose(compute_spharm_power(rotated @ rotations[1]), power)
    assert_allclose(power[1:].sum(), points.var(axis=0).sum(), rtol=1e-3)


def test_derivatives_match_finite_differences(rng):
    sphere = fit_spharm(build_bean(100), 2).spherical_map
    arguments = np.stack([sphere.mesh.vertices, sphere.mesh.vertices**2]), np.eye(3)

    def compute_loss(vertices, directions):
        coefficients = compute_spharm_coefficients(vertices, sphere, 3)
        points = evaluate_spharm(coefficients, directions)  # at a pole too
        return compute_spharm_power(coefficients)[:, 2].sum() + (points**2).sum()

    gradients = jax.jit(jax.grad(compute_loss, (0, 1)))(*arguments)
    tangents = [rng.normal(size=x.shape) for x in arguments]
    plus, minus = (
        compute_loss(*(x + h * t for x, t in zip(arguments, tangents, strict=True)))
        for h in (1e-6, -1e-6)
    )
    assert_allclose(
        sum(map(np.vdot, gradients, tangents, strict=True)), (plus - minus) / 2e-6, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_spharm(build_bean(), 0), "degree must be an integer from 1 to 60, got 0"),
        (lambda: fit_spharm(build_bean(), 2.5), "degree must be an integer"),
        (lambda: fit_spharm(gj.Mesh(np.eye(3))), "must be a Mesh of triangles"),
        (lambda: compute_spharm_power(np.ones((5, 3))), r"got \(5, 3\)"),
        (lambda: evaluate_spharm(np.ones((4, 3)), np.ones(3)), "directions must have shape"),
        (lambda: Spharm(np.ones((4, 3))).to_mesh(3), "n_vertices must be"),
    ],
)
def test_invalid_argument_raises_error(call, message):
    with pytest.raises(gj.InputError, match=message):
        call()
