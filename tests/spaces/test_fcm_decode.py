"""FCM decoding of non-integrable coordinates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.spaces.fcm_energy import ReconstructionEnergy
from geomjax.spaces.fcm_frames import chain_frames
from tests.helpers.oracle import (
    Surface,
    compile_quickly,
    compute_finite_difference,
    measure_relative_gap,
)
from tests.helpers.rounding import assert_congruent


def interpolate_shapes(space, shapes, t):
    return space.manifold.geodesic(space.encode(shapes[0]), space.encode(shapes[1]), t)


def test_decode_matches_scipy_minimiser(dtype, femurs):
    surface = Surface(femurs.vertices[0], femurs.faces)
    mean = surface.compute_fcm_mean(femurs.vertices)

    def compute_objective(x):
        energy, gradient = surface.compute_fcm_energy(mean, x.reshape(-1, 3))
        return 1e6 * energy, 1e6 * gradient.ravel()

    options = {"ftol": 0, "gtol": 1e-9, "maxiter": 3000}
    optimum = minimize(
        compute_objective, surface.vertices.ravel(), jac=True, method="L-BFGS-B", options=options
    )

    space = gj.FundamentalCoordinates(femurs[0])
    solution = space.reconstruct(gj.frechet_mean(space.manifold, space.encode(femurs)).value)
    assert solution.converged
    assert measure_relative_gap(solution.value, optimum.x.reshape(-1, 3)) < (
        5e-5 if dtype == np.float32 else 1e-7
    )


@pytest.mark.parametrize("t", [0.5, 3.0])
def test_decode_is_invariant_to_vertex_and_face_order(femurs, t):
    rng = np.random.default_rng(1)
    order = rng.permutation(femurs.vertices.shape[1])
    faces = np.argsort(order)[np.roll(rng.permutation(femurs.faces), 1, axis=1)]
    results = []
    for cohort in femurs, gj.Cohort(femurs.vertices[:, order], faces):
        space = gj.FundamentalCoordinates(cohort[0])
        results.append(np.asarray(space.decode(interpolate_shapes(space, cohort.vertices[1:], t))))
    assert_congruent(results[0][order], results[1])


@pytest.mark.slow
def test_gradient_and_hessian_match_the_oracle(x64, femurs):
    surface = Surface(femurs.vertices[0], femurs.faces)
    point = surface.compute_fcm_mean(femurs.vertices)
    space = gj.FundamentalCoordinates(femurs[0])
    mean = gj.frechet_mean(space.manifold, space.encode(femurs)).value
    x, direction = femurs.vertices[3], np.random.default_rng(0).normal(size=(150, 3))
    x, direction = x - x[0], direction - direction[0]  # the Laplacian pins vertex 0

    @compile_quickly
    def compute_derivatives(space, mean):
        energy = ReconstructionEnergy(space.poisson, space.dual, *mean)
        gradient, linearisation = energy.compute_gradient(x.T)
        return gradient.T, energy.build_hessian(*linearisation)(direction.T).T

    def compute_gradient(x):
        return surface.compute_fcm_energy(point, x)[1] * surface.area.sum() / 2

    expected = compute_gradient(x), compute_finite_difference(compute_gradient, x, direction)
    assert_allclose(compute_derivatives(space, mean), expected, atol=1e-7)


def test_point_with_large_seams_decodes_to_a_stationary_point(femurs):
    surface, t = Surface(femurs.vertices[0], femurs.faces), 10.0
    (p, s), (q, u) = map(surface.encode_fcm, femurs.vertices[1:3])
    expected = p * Rotation.from_rotvec(t * (p.inv() * q).as_rotvec()), s + t * (u - s)
    space = gj.FundamentalCoordinates(femurs[0])
    point = interpolate_shapes(space, femurs.vertices[1:], t)
    assert not compile_quickly(chain_frames)(space.dual, point[0])[1]

    def measure_gradient(vertices):
        return np.linalg.norm(surface.compute_fcm_energy(expected, np.asarray(vertices, float))[1])

    assert measure_gradient(space.decode(point)) < 1e-3 * measure_gradient(surface.vertices)


@pytest.mark.slow
def test_repeatedly_twisted_pipe_decodes_exactly():
    straight, coiled = gj.datasets.pipe()
    rings = coiled.vertices.reshape(60, 12, 3)
    twisted = np.stack([np.roll(ring, i, axis=0) for i, ring in enumerate(rings)]).reshape(-1, 3)
    space = gj.FundamentalCoordinates(straight)
    assert_congruent(space.decode(space.encode(twisted)), twisted)


@pytest.mark.slow
def test_pipe_midpoint_keeps_its_length_and_cross_section():
    pipes = gj.datasets.pipe()

    def measure_midpoint(space_type):
        space = space_type(pipes[0])
        rings = np.reshape(
            space.decode(interpolate_shapes(space, pipes.vertices, 0.5)), (60, 12, 3)
        )
        centres = rings.mean(axis=1, keepdims=True)
        length = np.linalg.norm(np.diff(centres, axis=0), axis=2).sum()
        return length, np.linalg.norm(rings - centres, axis=2)

    length, radii = measure_midpoint(gj.FundamentalCoordinates)
    assert_allclose(length, 20, rtol=0.01)
    assert_allclose(radii, 0.5, rtol=0.03)
    length, radii = measure_midpoint(gj.PointDistribution)
    assert length < 0.85 * 20
    assert radii.min() < 0.5 * 0.5


def test_warm_start_reaches_the_same_shape_in_fewer_steps(femurs):
    space = gj.fit_atlas(gj.FundamentalCoordinates(femurs[0]), femurs).value
    mean = gj.frechet_mean(space.manifold, space.encode(femurs)).value
    cold, warm = space.reconstruct(mean), space.with_warm_start().reconstruct(mean)
    assert warm.converged
    assert warm.steps < cold.steps
    assert measure_relative_gap(warm.value, np.asarray(cold.value)) < 5e-5
