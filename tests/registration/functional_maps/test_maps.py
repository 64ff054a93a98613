import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree

import geomjax as gj
from geomjax.registration import compute_functional_map
from tests.helpers.oracle import apply_random_poses
from tests.helpers.solids import build_cube, build_sphere
from tests.helpers.surfaces import to_trimesh


@pytest.fixture(scope="module")
def figurines():
    return [gj.datasets.generate_figurine(count, seed) for seed, count in enumerate([1500, 1700])]


def measure_error(source, rest_images):
    """Return the mean distance from the true images before bending, relative to √area."""
    distances = np.linalg.norm(rest_images - source.values["rest"], axis=1)
    return distances.mean() / np.sqrt(to_trimesh(source).area)


def test_bent_and_remeshed_symmetric_shape_is_mapped_without_a_flip(figurines):
    source, target = figurines
    moved = target.with_vertices(1000 * apply_random_poses(target.vertices[None])[0])
    result = compute_functional_map(source, moved)
    precise_error = measure_error(source, result.transfer_values(target.values["rest"]))
    assert (
        precise_error < measure_error(source, target.values["rest"][result.vertex_indices]) < 0.025
    )
    assert_allclose(result.transfer_values(moved.vertices), result.points)
    assert_array_equal(result.transfer_values(np.arange(1700)), result.vertex_indices)


def test_reversing_map_swaps_left_and_right(figurines):
    source, target = figurines
    result = compute_functional_map(source, target, orientation="reverse")
    assert measure_error(source, result.transfer_values(target.values["rest"]) * [-1, 1, 1]) < 0.025


def test_permutation_is_recovered_whatever_the_winding(figurines, rng):
    source, order = figurines[0], rng.permutation(1500)
    faces = np.argsort(order)[source.faces]
    faces[::3] = faces[::3, ::-1]
    target = gj.Mesh(np.vstack([source.vertices[order], [0, 0, 0]]), faces[:, ::-1])
    result = compute_functional_map(source, target)
    assert_allclose(result.points, source.vertices, atol=0.005)
    assert result.residual < 1e-3


def test_landmarks_choose_among_the_symmetries():
    sphere = build_sphere(3)
    source = sphere.with_vertices(sphere.vertices * [1, 1.5, 2.5])
    tree = KDTree(source.vertices)
    indices = tree.query([[0.6, 0.9, 1.3], [-0.6, 0.9, -1.3]])[1]
    for signs in [1, 1, 1], [-1, -1, 1], [1, -1, -1], [-1, 1, -1]:
        expected = tree.query(source.vertices * signs)[1]
        result = compute_functional_map(
            source, source, np.column_stack([indices, expected[indices]])
        )
        assert np.mean(result.vertex_indices == expected) > 0.98
        assert_array_equal(result.points[indices], source.vertices[expected[indices]])


def test_mirror_images_of_real_bones_are_reported(data):
    left, right = (gj.read_surface(data / "tali" / f"{x}_talus.ply") for x in ("L_01", "R_12"))
    with pytest.raises(gj.InputError, match="mirror images"):
        compute_functional_map(left, right)


def test_invalid_input_is_named(figurines):
    source = figurines[0]
    double = gj.Mesh(
        np.vstack([source.vertices] * 2), np.vstack([source.faces, source.faces + 1500])
    )
    for arguments, message in [
        ((source, double), "target has 2 separate components"),
        ((build_sphere(1), source), "source needs at least 100 vertices"),
        ((build_cube(2), source), "source must be a Mesh of triangles"),
        ((source, source, [[0, 1500]]), r"pair \[0, 1500\]"),
        ((source, source, [[0.5, 1]]), "vertex indices"),
    ]:
        with pytest.raises(gj.InputError, match=message):
            compute_functional_map(*arguments)


def test_register_brings_different_poses_into_correspondence(figurines):
    template, target = figurines
    result = gj.register([target], template, method="functional-map")
    nearest = KDTree(target.vertices).query(result.cohort.vertices[0])[1]
    assert measure_error(template, target.values["rest"][nearest]) < 0.025
