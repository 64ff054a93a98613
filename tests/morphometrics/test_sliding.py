import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.spatial import procrustes
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.morphometrics import compute_bending_energy, slide_semilandmarks

CRITERIA = "bending-energy", "procrustes"
CURVE = np.arange(10)


def build_arch(parameters, height=1.0, skew=0.0):
    return np.column_stack([parameters, height * (1 - parameters**2) * (1 + skew * parameters)])


def add_fixed_landmarks(points):
    return np.vstack([points, [[-0.5, -1], [0.7, -0.8]]])


@pytest.mark.parametrize("criterion", CRITERIA)
def test_curve_sliding_finds_minimum_of_criterion(criterion):
    even = np.linspace(-1, 1, 10)
    reference = add_fixed_landmarks(build_arch(even))

    def build_shape(parameters):
        return add_fixed_landmarks(build_arch(np.hstack([-1, parameters, 1]), 0.8, 0.3))

    def compute_criterion(shape):
        if criterion == "procrustes":
            return procrustes(reference, shape)[2]
        return compute_bending_energy(reference, shape)

    expected = build_shape(minimize(lambda x: compute_criterion(build_shape(x)), even[1:-1]).x)
    start, outline = build_shape(even[1:-1] ** 3), build_arch(np.linspace(1, -1, 999), 0.8, 0.3)
    solution = slide_semilandmarks(
        [1e3 * start + 5],
        curves=[CURVE],
        outlines=[[1e3 * outline + 5]],
        criterion=criterion,
        reference=reference,
    )
    result = (solution.value_or_raise()[0] - 5) / 1e3
    assert_allclose(result, expected, atol=3e-3)
    assert compute_criterion(result) < 1.001 * compute_criterion(expected)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("has_outline", [False, True])
def test_sliding_removes_spacing_noise_on_closed_curve(criterion, has_outline, rng):
    def build_egg(angles):
        radii = 1 + 0.2 * np.cos(3 * angles) + 0.1 * np.sin(2 * angles)
        return np.stack([2 * radii * np.cos(angles), radii * np.sin(angles)], axis=-1)

    angles = np.linspace(0, 2 * np.pi, 30, endpoint=False) + rng.uniform(-0.08, 0.08, (5, 30))
    angles[:, [0, 10, 20]] = np.array([0, 2, 4]) * np.pi / 3
    shapes, outline = build_egg(angles), build_egg(np.linspace(9, 9 - 2 * np.pi, 2000)[1:])
    curves = [[*range(30), 0]] if has_outline else [range(11), range(10, 21), [*range(20, 30), 0]]
    outlines = [[outline]] * 5 if has_outline else None
    solution = slide_semilandmarks(shapes, curves=curves, outlines=outlines, criterion=criterion)
    result = solution.value_or_raise()
    assert result.var(axis=0).sum() < 2e-3 * shapes.var(axis=0).sum()
    assert_allclose(result[:, 0], shapes[:, 0])


@pytest.mark.parametrize("criterion", CRITERIA)
def test_surface_sliding_recovers_similar_configuration(criterion, rng):
    sphere = trimesh.creation.icosphere(3)
    surface = trimesh.Trimesh(sphere.vertices * [3, 2, 1], sphere.faces, process=False)
    reference = np.array(surface.vertices[:42])
    start = reference + (np.arange(42) >= 6)[:, None] * rng.normal(0, 0.1, (42, 3))
    rotation = Rotation.random(rng=0).as_matrix() / 1e3
    solution = slide_semilandmarks(
        [start @ rotation],
        surface_points=range(6, 42),
        surfaces=[gj.Mesh(surface.vertices @ rotation, surface.faces)],
        criterion=criterion,
        reference=reference,
    )
    assert_allclose(solution.value_or_raise()[0], reference @ rotation, atol=1e-6)


def test_non_convergence_is_reported():
    even = np.linspace(-1, 1, 10)
    shapes = [add_fixed_landmarks(build_arch(x)) for x in (even, even**3)]
    solution = slide_semilandmarks(shapes, curves=[CURVE], reference=shapes[0], max_steps=1)
    assert solution.converged.tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no semilandmarks"),
        ({"curves": [0, 1, 2]}, "list of index lists"),
        ({"curves": [[0, 1, 12]]}, "integers from 0 to 11"),
        ({"curves": [[0, 1, 2], [1, 3, 4]]}, "index 1 is listed twice"),
        ({"surface_points": [1]}, "requires 3D landmarks"),
        ({"curves": [CURVE], "criterion": "other"}, "criterion must be"),
        ({"curves": [CURVE], "outlines": [[]]}, "1 lists of 1 polylines"),
        ({"curves": [CURVE], "outlines": [[[[-1, 9], [1, 9]]]]}, "same coordinate system"),
        ({"curves": [[0, 5, 2, 9]], "outlines": [[[[-1, 0], [1, 0]]]]}, "not in order"),
    ],
)
def test_invalid_argument_raises_error(options, message):
    with pytest.raises(gj.InputError, match=message):
        slide_semilandmarks([add_fixed_landmarks(build_arch(np.linspace(-1, 1, 10)))], **options)
