"""Clipping, the detection of flat caps, and depths within a boundary."""

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from geomjax.mesh.processing.clipping import clip_surface
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.cuts import find_caps, remove_caps
from geomjax.mesh.processing.repair import describe_topology
from geomjax.mesh.processing.surface import Surface
from tests.helpers.long_bones import create_long_bone, cut_surface


def to_surface(mesh):
    return Surface(mesh.vertices, mesh.faces)


@pytest.mark.parametrize("height", [-0.5, 0, 0.3])
def test_clipped_sphere_has_the_area_of_its_zone(height):
    sphere = to_surface(trimesh.creation.icosphere(4))
    zone = clip_surface(sphere, height - sphere.vertices[:, 2])
    assert_allclose(zone.area, 2 * np.pi * (1 + height), rtol=3e-3)
    assert describe_topology(zone) == (1, 1, 0)
    assert np.sum(zone.normals * zone.centres, axis=1).min() > 0.99


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_oblique_cap_is_found_in_any_pose_and_unit(unit):
    normal, rotation = np.array([0.6, 0, 0.8]), Rotation.from_rotvec([1, 2, 3])
    surface = cut_surface(create_long_bone(), 80, normal=normal)
    surface = surface.with_vertices(unit * rotation.apply(surface.vertices))
    [cap] = find_caps(surface)
    assert_allclose(cap.plane[1], rotation.apply(normal), atol=0.01)
    expected = cut_surface(create_long_bone(), 80, False, normal).area
    assert_allclose(remove_caps(surface).area / unit**2, expected, rtol=0.01)


def test_smooth_shapes_and_polyhedra_have_no_caps():
    sphere = to_surface(trimesh.creation.icosphere(3))
    plate = sphere.with_vertices(sphere.vertices * [1, 0.8, 0.3])
    box = to_surface(trimesh.creation.box([1, 2, 3]).subdivide().subdivide())
    assert [find_caps(x) for x in (sphere, plate, box, create_long_bone())] == [[]] * 4


@pytest.mark.parametrize(("pattern", "cap_count"), [("tibiae/*.ply", 1), ("tali/*.ply", 0)])
def test_real_caps_are_found(data, pattern, cap_count):
    surfaces = [to_surface(trimesh.load(path)) for path in sorted(data.glob(pattern))]
    assert [len(find_caps(surface)) for surface in surfaces] == [cap_count] * 27


def test_boundary_depth_on_a_tube_is_the_axial_distance():
    capsule = to_surface(trimesh.creation.capsule(8, 1).subdivide_to_size(0.5))
    query = ClosestPointQuery(cut_surface(capsule, 2, is_capped=False))
    heights, angles = np.linspace(-1, 5, 25), np.arange(25)
    points = np.column_stack([1.2 * np.cos(angles), 1.2 * np.sin(angles), heights])
    assert_allclose(query.measure_boundary_depths(points), 2 - heights, atol=0.03)
