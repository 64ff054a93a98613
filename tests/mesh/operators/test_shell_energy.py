"""The discrete shells energy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.oracle import Surface, apply_random_poses, assert_derivatives


def test_folded_and_scaled_square_match_closed_form(dtype):
    flat = np.array([[0.0, 0, 0], [2, 0, 0], [1, 1, 0], [1, -1, 0]])

    def fold_square(angle):
        return np.vstack([flat[:3], [1, -np.cos(angle), np.sin(angle)]])

    for faces in [[0, 1, 2], [1, 0, 3]], [[0, 1, 2], [0, 1, 3]]:
        shapes = np.stack([fold_square(0.3), fold_square(-0.9), 1.5 * fold_square(0.3)])
        energies = gj.shell_energy(
            gj.Mesh(fold_square(0.3), faces), apply_random_poses(shapes), bending=0.1
        )
        density = 0.5 * (2 * 1.5**2 - 2) + 0.25 * (1.5**4 - 1) - 0.75 * np.log(1.5**4)
        expected = [0, 0.1 * 2 * 1.2**2 * 2**2 / (2 / 3), 2 * density]  # the area is 2
        assert_allclose(energies, expected, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("unit", "amplitude"), [(1, 1), (1, 1e-2), (1e-9, 1), (1e6, 1)])
def test_matches_numpy_at_any_unit_and_for_small_strains(femurs, unit, amplitude):
    rest, faces = femurs.vertices[0], femurs.faces
    shape = rest + amplitude * np.sin(rest[:, ::-1] / 9)
    surface = Surface(rest, faces)
    c = surface.compute_gradients(shape).mT @ surface.compute_gradients(shape)
    det = np.linalg.det(c)
    membrane = surface.area @ (np.linalg.trace(c) / 2 + det / 4 - 0.75 * np.log(det) - 1.25)
    (angles, lengths), (deformed_angles, _) = map(surface.compute_hinges, (rest, shape))
    bending = np.sum(
        (deformed_angles - angles) ** 2 * lengths**2 / (surface.area[surface.pairs].sum(0) / 3)
    )

    mesh = gj.Mesh(unit * rest, faces)
    assert_allclose(gj.shell_energy(mesh, unit * shape, 0) / unit**2, membrane, rtol=1e-3)
    expected = membrane + 1e-3 * surface.area.sum() * bending
    assert_allclose(gj.shell_energy(mesh, unit * shape) / unit**2, expected, rtol=1e-3)


def test_derivatives_in_both_shapes(x64, femurs):
    def compute_energy(x):
        return gj.shell_energy(gj.Mesh(x[0], femurs.faces), x[1:])

    assert_derivatives(compute_energy, femurs.vertices[[0, 0, 1]], twice=["forward"])


def test_collapsed_triangle_gives_nan_or_error(femurs):
    shapes = femurs.vertices[:3].copy()
    shapes[1, femurs.faces[0, 0]] = shapes[1, femurs.faces[0, 1]]
    assert np.isnan(gj.shell_energy(femurs[0], shapes)).tolist() == [False, True, False]
    with pytest.raises(gj.InputError, match="triangle 0 has collapsed"):
        gj.shell_energy(gj.Mesh(shapes[1], femurs.faces), shapes)
