"""Joint-space maps, against closed forms."""

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.analysis import measure_joint_space


def build_sphere(radius, height=0):
    sphere = trimesh.creation.icosphere(4, radius)
    return gj.Mesh(sphere.vertices + np.array([0, 0, height]), sphere.faces)


def build_cup(radius):
    sphere = build_sphere(radius)
    faces = sphere.faces[(sphere.vertices[sphere.faces, 2] < -0.2 * radius).all(axis=1)]
    indices, faces = np.unique(faces, return_inverse=True)
    return gj.Mesh(sphere.vertices[indices], faces.reshape(-1, 3))


def build_patch(compute_height, size=16, count=41):
    x, y = np.mgrid[-1 : 1 : count * 1j, -1 : 1 : count * 1j].reshape(2, -1) * size / 2
    a = np.arange(count**2).reshape(count, count)[:-1, :-1].ravel()
    faces = np.hstack([[a, a + count, a + 1], [a + 1, a + count, a + count + 1]]).T
    return gj.Mesh(np.column_stack([x, y, compute_height(x, y)]), faces)


def reverse_faces(mesh):
    return gj.Mesh(mesh.vertices, mesh.faces[:, ::-1])


def measure_pair(first, second):
    """Return the width and the congruence on each of the two structures."""
    maps = measure_joint_space(gj.join_structures({"first": first, "second": second}))
    return np.split(np.array([maps.width, maps.congruence]), [len(first.vertices)], axis=1)


@pytest.mark.parametrize("orient", [lambda mesh: mesh, reverse_faces])
@pytest.mark.parametrize("build_socket", [build_sphere, build_cup])
def test_concentric_spheres(build_socket, orient):
    ball, socket = measure_pair(build_sphere(10), orient(build_socket(12)))
    assert np.isfinite(socket).all()
    for width, congruence in ball[:, np.isfinite(ball[0])], socket:
        assert_allclose(width, 2, rtol=0.01)
        assert_allclose(congruence, 1 / 10 - 1 / 12, atol=0.01 / 12)  # 1% of a curvature
    if build_socket is build_cup:
        heights = build_sphere(10).vertices[:, 2]
        assert np.isnan(ball[:, heights > -1]).all()
        assert np.isfinite(ball[:, heights < -4]).all()


def test_ball_that_is_larger_than_its_socket_has_negative_width():
    assert_allclose(measure_pair(build_sphere(10.5), build_cup(10))[1][0], -0.5, rtol=0.03)


@pytest.mark.parametrize("orient", [lambda mesh: mesh, reverse_faces])
@pytest.mark.parametrize("gap", [1.5, -1])
def test_sphere_on_plane(gap, orient):
    sphere, plane = build_sphere(10, 10 + gap), orient(build_patch(lambda x, y: 0 * x, 30))
    on_sphere, on_plane = measure_pair(sphere, plane)
    distances = np.linalg.norm(plane.vertices - [0, 0, 10 + gap], axis=1) - 10
    for (width, congruence), expected in (on_sphere, sphere.vertices[:, 2]), (on_plane, distances):
        is_articular = np.isfinite(width)
        assert is_articular[expected < gap + 1.5].all()
        assert not is_articular[expected > gap + 4].any()
        assert_allclose(width[is_articular], expected[is_articular], atol=0.02)
        assert_allclose(congruence[is_articular], 1 / 10, rtol=0.02)


@pytest.mark.parametrize("angle", [0, 30, 90])
def test_cylinder_in_a_trough_follows_the_formula_of_ateshian(angle):
    roller = reverse_faces(build_patch(lambda x, y: 11 - np.sqrt(10**2 - x**2), 10))
    roller = roller.with_vertices(Rotation.from_euler("z", angle, True).apply(roller.vertices))
    trough = build_patch(lambda x, y: 25 - np.sqrt(25**2 - x**2))
    width, congruence = measure_pair(roller, trough)[0][:, len(roller.vertices) // 2]
    first, second = 1 / 10, -1 / 25
    spread = np.sqrt(first**2 + second**2 + 2 * first * second * np.cos(np.radians(2 * angle)))
    curvatures = (first + second) / 2 + np.array([-spread, spread]) / 2
    assert_allclose(width, 1, rtol=1e-3)
    assert_allclose(congruence, np.sqrt(np.mean(curvatures**2)), rtol=0.01)


def test_cohort_maps_scale_with_the_unit_and_name_the_facing_structure():
    parts = {
        name: build_sphere(10, height) for name, height in zip("abc", [0, 21, 43], strict=True)
    }
    joint = gj.join_structures(parts)
    moved = Rotation.from_rotvec([1, 2, 0]).apply(joint.vertices) / 1000 + 5
    maps = measure_joint_space(gj.Cohort(np.array([joint.vertices, moved]), joint.faces))
    assert_allclose(1000 * maps.width[1], maps.width[0], rtol=1e-6)
    assert_allclose(maps.congruence[1] / 1000, maps.congruence[0], rtol=1e-3)
    assert_allclose(np.nanmedian(maps.congruence[0]), 2 / 10, rtol=0.02)
    assert [set(x.tolist()) for x in np.split(maps.facing[0], 3)] == [{-1, 1}, {-1, 0, 2}, {-1, 1}]
    assert_allclose(np.nanmin(maps.width[0].reshape(3, -1), axis=1), [1, 1, 2], atol=0.02)


def test_distant_structures_have_no_joint_and_invalid_input_is_rejected():
    assert np.isnan(np.hstack(measure_pair(build_sphere(10), build_sphere(10, 60)))).all()
    for shape, message in [
        (build_sphere(1), "at least two structures"),
        (gj.Mesh(np.eye(3)), "got landmarks"),
        (gj.Mesh(np.eye(3) * np.nan, [[0, 1, 2]]), "not finite"),
        (np.eye(3), "must be a Mesh"),
    ]:
        with pytest.raises(gj.InputError, match=message):
            measure_joint_space(shape)
