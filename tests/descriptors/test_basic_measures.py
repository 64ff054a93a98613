import jax
import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.descriptors.basic_measures import compute_basic_measures, compute_solidity
from tests.helpers.solids import build_cube


def test_outline_measures_match_closed_forms():
    rectangle = np.array([[0, 0], [0, 1], [2, 1], [3, 1], [3, 0]]) @ [[0.6, 0.8], [-0.8, 0.6]] + 1e4
    dart = np.array([[0, 0], [2, 1], [4, 0], [2, 4]])
    measures = compute_basic_measures([rectangle, dart])
    assert_allclose([x[0] for x in measures.values()], [3, 8, 12 * np.pi / 64, 3])
    assert_allclose(compute_solidity([rectangle, dart]), [1, 0.75])
    assert compute_basic_measures([[0, 0], [3, 0], [3, 4]], closed=False) == pytest.approx(
        {"length": 7, "chord": 5, "sinuosity": 1.4}
    )


@pytest.mark.parametrize("is_solid", [False, True])
def test_box_measures_match_closed_forms(is_solid):
    box = build_cube(2) if is_solid else trimesh.creation.box()
    mesh = gj.Mesh(np.array(box.vertices) * [1, 6, 2] + 100, np.array(box.faces))
    sphericity = (36 * np.pi * 144) ** (1 / 3) / 40
    expected = {"area": 40, "volume": 12, "sphericity": sphericity, "elongation": 3, "flatness": 2}
    assert compute_basic_measures(mesh) == pytest.approx(expected)
    assert compute_solidity(mesh) == pytest.approx(1)


def test_open_surface_has_no_volume():
    mesh = gj.Mesh([[0, 0, 0], [4, 0, 0], [4, 1, 0], [0, 1, 0]], [[0, 1, 2], [0, 2, 3]])
    measures = compute_basic_measures(mesh)
    assert_allclose([measures["area"], measures["elongation"]], [4, 4])
    assert np.isnan([measures["volume"], measures["sphericity"], compute_solidity(mesh)]).all()


def test_cohort_and_gradient_match_trimesh(femurs):
    expected = [trimesh.Trimesh(x, femurs.faces).area for x in np.asarray(femurs.vertices)]
    assert_allclose(compute_basic_measures(femurs)["area"], expected)
    box = trimesh.creation.box([1, 2, 3])
    vertices, faces = np.array(box.vertices), np.array(box.faces)
    gradient = jax.jit(jax.grad(lambda x: compute_basic_measures(gj.Mesh(x, faces))["volume"]))
    assert_allclose(np.vdot(gradient(vertices), vertices), 3 * 6, rtol=1e-5)  # Euler's theorem
