"""Distances from points to surfaces, and between surfaces."""

import jax
import numpy as np
import trimesh
from numpy.testing import assert_allclose
from scipy.optimize import nnls

import geomjax as gj
from geomjax.mesh.processing import point_distances
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.surface import Surface
from tests.helpers.surfaces import sample_surface


def test_closest_points_are_exact_for_mixed_triangle_sizes():
    sphere = trimesh.creation.icosphere(2).apply_translation([3, 0, 0])
    mesh = trimesh.creation.cylinder(1, 12, 24) + sphere
    points = mesh.sample(300, seed=0) + np.random.default_rng(0).normal(0, 0.1, (300, 3))
    expected = trimesh.proximity.closest_point_naive(mesh, points)[1]
    query = ClosestPointQuery(Surface(mesh.vertices, mesh.faces))
    assert_allclose(query.compute_distances(points), expected, atol=1e-9)


def test_device_distances_match_exhaustive_search(x64):
    mesh = gj.datasets.femur_cohort(1, 500)[0]
    vertices, rng = mesh.vertices.astype(float), np.random.default_rng(0)
    points = sample_surface(vertices, mesh.faces, 30) + 3 * rng.normal(size=(30, 3))

    def compute_distance(point, corners):  # the last row makes the weights sum to 1
        return nnls(np.vstack([(corners - point).T, np.full(3, 1e5)]), [0, 0, 0, 1e5])[1]

    expected = [min(compute_distance(p, c) for c in vertices[mesh.faces]) for p in points]
    patches = point_distances.partition_faces(vertices, mesh.faces)
    squares = jax.jit(point_distances.compute_squared_distances)(points, vertices, patches)
    assert_allclose(np.sqrt(squares), expected, atol=1e-6)


def test_surface_distance_of_concentric_spheres():
    sphere = trimesh.creation.icosphere(4)
    inner, outer = (gj.Mesh(radius * sphere.vertices, sphere.faces) for radius in (1, 1.1))
    assert_allclose(gj.surface_distance(inner, outer), 0.1, atol=1e-3)


def test_triangle_of_no_area_is_not_taken_for_the_closest():
    rng = np.random.default_rng(0)
    for start, end in rng.normal(size=(50, 2, 3)):
        line = Surface([start, start + 40 * end, start + end], [[0, 1, 2]])
        points = start + rng.uniform(0, 40, (20, 1)) * end
        assert ClosestPointQuery(line).compute_distances(points).max() < 1e-4
