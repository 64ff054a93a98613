"""Shapes that are inconsistent with their cohort."""

import numpy as np
import pytest

import geomjax as gj
from tests.helpers.cohort_files import MIRROR, collect_errors, write_meshes


def test_large_deformations_are_accepted(femurs, tmp_path):
    straight, coiled = pipes = gj.datasets.pipe()
    assert not collect_errors(write_meshes(tmp_path / "pipes", [coiled, straight, straight]))
    mirrored = gj.Mesh(coiled.vertices * MIRROR, pipes.faces)
    assert [*collect_errors(write_meshes(tmp_path / "pipes", [straight, straight, mirrored]))] == [
        2
    ]

    scaled = [femurs[0].with_vertices(femurs.vertices[0] * size) for size in (0.4, 1, 3, 30)]
    assert [*collect_errors(write_meshes(tmp_path / "grown", scaled))] == [3]
    assert not collect_errors(tmp_path / "grown", allow=["size"])

    x, y = np.mgrid[-1:1:6j, -1:1:6j].reshape(2, -1)
    corner = np.arange(36).reshape(6, 6)[:-1, :-1].reshape(-1, 1)
    faces = np.vstack([corner + np.array([0, 1, 6]), corner + np.array([1, 7, 6])])
    sheets = [gj.Mesh(np.c_[x, y, k * (x * x - y * y)], faces) for k in np.linspace(-0.3, 0.3, 9)]
    assert not collect_errors(write_meshes(tmp_path / "sheets", sheets))
    saddles = [sheets[-1], sheets[0], sheets[-2]]
    assert [*collect_errors(write_meshes(tmp_path / "saddles", saddles))] == [1]


def test_inverted_tetrahedron_is_reported_for_its_file(tmp_path):
    points = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, -1.0]])
    shapes = np.stack([points] * 3 + [points * MIRROR])
    shapes[0, 4, 2] = 0.5
    errors = collect_errors(
        write_meshes(tmp_path, gj.Cohort(shapes, [[0, 1, 2, 3], [0, 1, 2, 4]]), ".vtu")
    )
    assert [*errors] == [0, 3]
    assert "tetrahedron 1 has turned inside out" in errors[0]
    assert "mirror image" in errors[3]


@pytest.mark.parametrize("name", ["condyles", "heart/right_ventricle.npz"])
def test_one_mirrored_real_shape_is_detected(data, tmp_path, name):
    cohort = gj.read_cohort(data / name)
    cohort.vertices[4] *= MIRROR
    np.savez(tmp_path / "a.npz", vertices=cohort.vertices, faces=cohort.faces)
    assert [*collect_errors(tmp_path / "a.npz")] == [4]
