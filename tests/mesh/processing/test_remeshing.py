"""Isotropic remeshing."""

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.surfaces import to_trimesh


@pytest.mark.parametrize("n", [150, 2001])
@pytest.mark.parametrize("kind", ["sphere", "torus", "cap"])
def test_remesh_preserves_geometry_and_topology(kind, n):
    original = trimesh.creation.torus(1, 0.4) if kind == "torus" else trimesh.creation.uv_sphere()
    if kind == "cap":
        original = original.submesh([original.triangles_center[:, 2] > 0], append=True)
    mesh = gj.remesh(gj.Mesh(original.vertices, original.faces), n)
    remeshed = to_trimesh(mesh)
    assert (len(remeshed.vertices), remeshed.euler_number) == (n, original.euler_number)
    assert remeshed.is_winding_consistent
    assert np.degrees(remeshed.face_angles.min()) > 22
    assert trimesh.proximity.closest_point_naive(original, remeshed.vertices[::9])[1].max() < 1e-6
    assert_allclose(remeshed.area, original.area, rtol=0.05 if n == 150 else 0.005)


def test_remesh_closes_thin_handle():
    angle = np.linspace(0, np.pi, 40)
    profile = np.column_stack([0.01 + np.sin(angle), -0.4 * np.cos(angle)])
    torus = trimesh.creation.revolve(np.vstack([profile, profile[0]]))
    assert torus.euler_number == 0
    assert to_trimesh(gj.remesh(gj.Mesh(torus.vertices, torus.faces), 300)).euler_number == 2


def test_remesh_keeps_a_surface_of_long_slivers():
    cylinder = trimesh.creation.cylinder(1, 30, sections=48)
    result = gj.remesh(gj.Mesh(cylinder.vertices, cylinder.faces), 1000)
    distance = gj.surface_distance(result, gj.Mesh(cylinder.vertices, cylinder.faces))
    assert distance.most < to_trimesh(result).edges_unique_length.mean()


def test_remesh_interpolates_numbers_and_keeps_labels_and_gaps():
    sphere = trimesh.creation.icosphere(2)
    x, y, z = sphere.vertices.T
    values = {"position": sphere.vertices, "label": 7 * (x > 0), "gap": np.where(z > 0, y, np.nan)}
    result = gj.remesh(gj.Mesh(sphere.vertices, sphere.faces, values), 300)
    assert_allclose(result.values["position"], result.vertices, atol=1e-9)
    assert set(result.values["label"]) == {0, 7}
    is_clear = np.abs(result.vertices[:, 2]) > 0.3
    is_missing = np.isnan(result.values["gap"])
    assert (is_missing == (result.vertices[:, 2] < 0))[is_clear].all()
