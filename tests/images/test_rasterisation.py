from itertools import product

import numpy as np
import pytest
from matplotlib.path import Path
from scipy.spatial import ConvexHull, Delaunay

from geomjax.images import Image
from geomjax.images.rasterisation import rasterise_boundary
from geomjax.mesh.topology import orient_faces


@pytest.mark.parametrize("offset", [0, 9, -60], ids=["inside", "partly outside", "outside"])
def test_polyhedron_matches_its_tetrahedra(offset, rng):
    vertices = rng.normal(offset, 4, (40, 3))
    affine = np.array([[0, 1.5, 0.2, -12], [-0.9, 0, 0, 11], [0, 0.1, 2, -10], [0, 0, 0, 1]])
    image = Image(np.zeros((24, 16, 11)), affine)
    actual = rasterise_boundary(vertices, orient_faces(ConvexHull(vertices).simplices), image)
    expected = Delaunay(vertices).find_simplex(image.compute_grid_points()) >= 0
    np.testing.assert_array_equal(actual, expected)


def test_box_with_corners_on_voxel_centres_has_its_volume():
    vertices = np.array([*product([2.0, 7], [1, 4], [3, 9])])
    faces = orient_faces(ConvexHull(vertices).simplices)
    assert rasterise_boundary(vertices, faces, Image(np.zeros((12, 12, 12)))).sum() == 5 * 3 * 6


def test_concave_polygon_matches_matplotlib():
    angles = np.linspace(0, 2 * np.pi, 50, endpoint=False)
    vertices = 15.3 + (12 + 6 * np.cos(5 * angles))[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    image, cells = Image(np.zeros((30, 40))), np.c_[np.arange(50), np.roll(np.arange(50), -1)]
    expected = Path(vertices).contains_points(image.compute_grid_points().reshape(-1, 2))
    np.testing.assert_array_equal(rasterise_boundary(vertices, cells, image).ravel(), expected)
