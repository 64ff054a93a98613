import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax._core.isosurface import extract_mask_surface
from geomjax._core.spherical_harmonics import triangulate_sphere
from geomjax.descriptors.spharm import compute_spherical_map, fit_spharm, minimisation
from geomjax.descriptors.spharm.distortion_energy import DistortionEnergy
from geomjax.mesh.processing.surface import Surface
from tests.helpers.closed_surfaces import build_bean


def to_trimesh(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)


def to_mesh(surface):
    return gj.Mesh(surface.vertices, surface.faces)


def assert_bijective(solution):
    """Positive triangles whose solid angles (by Girard's theorem) sum to 4π cover the sphere."""
    corners = solution.value.directions[solution.value.mesh.faces]
    assert solution.converged
    assert np.linalg.det(corners).min() > 0
    first, second = (np.cross(corners, np.roll(corners, k, axis=1)) for k in (1, 2))
    angles = np.arctan2(np.linalg.norm(np.cross(first, second), axis=2), np.vecdot(first, second))
    excesses = angles.sum(axis=1) - np.pi
    assert_allclose(excesses.sum(), 4 * np.pi, rtol=1e-6)
    areas = to_trimesh(solution.value.mesh).area_faces
    return excesses / (4 * np.pi) * areas.sum() / areas


def test_map_preserves_area_and_vertex_order():
    solution = compute_spherical_map(mesh := build_bean(1500))
    ratios = assert_bijective(solution)
    assert np.percentile(np.abs(ratios - 1), 90) < 0.05
    assert_allclose(solution.value.area_ratios, ratios, rtol=1e-6)
    assert_allclose(solution.value.mesh.vertices[:1500], mesh.vertices)


def test_map_of_sphere_is_rotation():
    directions, faces = triangulate_sphere(500)
    result = compute_spherical_map(gj.Mesh(directions, faces)).value.directions
    rotation, _ = Rotation.align_vectors(result, directions)
    assert np.abs(rotation.apply(directions.copy()) - result).max() < 0.02


@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_map_does_not_depend_on_pose_or_unit(scale):
    mesh = build_bean(seed=1)
    moved = mesh.with_vertices(scale * (Rotation.from_rotvec([1, 2, 3]).apply(mesh.vertices) + 9))
    first, second = (compute_spherical_map(x).value.directions for x in (mesh, moved))
    assert_allclose(first, second, atol=1e-3)


@pytest.mark.parametrize(
    "mesh",
    [
        to_mesh(trimesh.creation.box()),
        gj.Mesh(np.eye(4, 3), [[0, 1, 2, 3]]),
        gj.Mesh(triangulate_sphere(800)[0] * [20, 1, 1], triangulate_sphere(800)[1]),
        gj.Mesh(triangulate_sphere(800)[0] * [1, 1, 0.02], triangulate_sphere(800)[1]),
    ],
    ids=["cube", "tetrahedron", "needle", "disc"],
)
def test_map_of_coarse_or_thin_shape_is_bijective(mesh):
    assert_bijective(compute_spherical_map(mesh))


def test_map_of_branching_shape_is_untangled():
    mask = np.zeros((36, 36, 20), bool)
    mask[2:34, 16:20, 2:6] = mask[16:20, 2:34, 2:6] = mask[16:20, 16:20, 2:18] = True
    ratios = assert_bijective(compute_spherical_map(gj.Mesh(*extract_mask_surface(mask))))
    assert ratios.min() > 0.5


def test_sparse_and_banded_factorisations_agree(monkeypatch):
    banded = compute_spherical_map(build_bean()).value.directions
    monkeypatch.setattr(minimisation, "_MAX_BAND_ENTRIES", 0)
    assert_allclose(compute_spherical_map(build_bean()).value.directions, banded, atol=1e-2)


@pytest.mark.parametrize("softness", [0, 2])
def test_energy_gradient_matches_finite_differences(softness, rng):
    mesh, points = build_bean(60), triangulate_sphere(60)[0].T
    energy = DistortionEnergy(Surface(mesh.vertices, mesh.faces))
    tangent = np.cross(points, rng.normal(size=points.shape), axis=0)
    plus, minus = (
        energy.compute_value(energy.measure_map(points + h * tangent), softness)
        for h in (1e-6, -1e-6)
    )
    gradient = energy.compute_gradient(energy.measure_map(points), softness)
    assert_allclose(np.vdot(gradient, tangent), (plus - minus) / 2e-6, rtol=1e-6)


def test_non_convergence_is_reported(monkeypatch):
    solution = compute_spherical_map(build_bean(), max_steps=2)
    assert (bool(solution.converged), int(solution.steps)) == (False, 2)
    monkeypatch.setattr(minimisation, "_search_line", lambda *arguments: None)
    with pytest.raises(gj.ConvergenceError, match="map to the sphere did not converge"):
        fit_spharm(build_bean(100))


def test_small_tunnels_and_bridges_are_removed():
    mask = np.zeros((30, 20, 18), bool)
    mask[2:28, 2:18, 2:7] = True
    mask[6:8, 6:8] = mask[12:14, 12:14] = False
    mask[18:21, 8:11, 7:13] = mask[24:27, 8:11, 7:13] = mask[18:27, 8:11, 10:13] = True
    mesh = gj.Mesh(*extract_mask_surface(mask))
    assert to_trimesh(mesh).euler_number == 2 - 2 * 3
    solution = compute_spherical_map(mesh)
    assert_bijective(solution)
    assert_allclose(to_trimesh(solution.value.mesh).volume, to_trimesh(mesh).volume, rtol=0.03)
    with pytest.raises(gj.InputError, match="genus 3"):
        compute_spherical_map(mesh, max_handle_area=0)


@pytest.mark.parametrize("minor_radius", [0.02, 0.3])
def test_large_handle_raises_error_with_genus(minor_radius):
    torus = to_mesh(trimesh.creation.torus(1, minor_radius))
    with pytest.raises(gj.InputError, match="genus 1, with a handle that is too large"):
        fit_spharm(torus)


def test_holes_pinches_fragments_and_inverted_faces_are_repaired():
    mesh = build_bean()
    vertices, faces = mesh.vertices.copy(), mesh.faces
    vertices[300] = vertices[305]  # merged into a non-manifold vertex
    faces = faces[~(faces == 100).any(axis=1), ::-1]
    vertices = np.vstack([vertices, 0.05 * mesh.vertices + 9])
    assert_bijective(compute_spherical_map(gj.Mesh(vertices, np.vstack([faces, mesh.faces + 600]))))


def test_open_or_disconnected_surface_raises_error():
    mesh = build_bean()
    with pytest.raises(gj.InputError, match="is open"):
        fit_spharm(gj.Mesh(mesh.vertices, mesh.faces[mesh.faces.min(axis=1) > 200]))
    pair = np.vstack([mesh.vertices, mesh.vertices + 9]), np.vstack([mesh.faces, mesh.faces + 600])
    with pytest.raises(gj.InputError, match="2 connected components"):
        fit_spharm(gj.Mesh(*pair))


@pytest.mark.parametrize("number", ["001", "014"])
def test_hippocampus_is_approximated_at_degree_15(data, number):
    mesh = gj.read_surface(data / f"hippocampi/hippocampus_{number}.nii.gz")
    expansion = fit_spharm(mesh, 15)
    assert expansion.spherical_map.area_ratios.min() > 0.5
    assert gj.surface_distance(expansion.to_mesh(), mesh).mean < 0.12
