"""Distance maps, zero levels and smoothing, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.images import Image, compute_signed_distance, extract_zero_level
from geomjax.images.distance_transform import compute_level_distance
from geomjax.images.filters import smooth_grid
from geomjax.images.regions import Region
from tests.helpers.regions import build_grid, draw_ellipsoid, measure_radii

GRIDS = {
    "2d": build_grid((40, 60), [1.0, 0.5]),
    "3d": build_grid((30, 20, 40), [1.0, 1.5, 0.7], Rotation.from_rotvec([1, 2, 3]).as_matrix()),
}


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_distance_from_a_ball_is_accurate_on_anisotropic_voxels(grid):
    expected, voxel_size = measure_radii(grid) - 10, grid.spacing.max()
    distances = compute_signed_distance(draw_ellipsoid(grid, 10)).voxels
    assert_array_equal(distances < 0, expected < 0)
    assert np.abs(distances - expected).max() < 0.6 * voxel_size
    assert np.abs(distances - expected).mean() < 0.2 * voxel_size
    # A smooth field locates its level between the voxels.
    distances = compute_level_distance(grid.with_voxels(np.tanh(expected / 5))).voxels
    assert np.abs(distances - expected).mean() < 0.08 * voxel_size


@pytest.mark.parametrize("handedness", [1, -1])
def test_zero_level_of_a_shell_encloses_its_volume(handedness):
    grid = build_grid((30, 30, 30), [handedness, 1, 1])
    mesh = extract_zero_level(grid.with_voxels(np.abs(measure_radii(grid) - 9) - 3))
    volume = np.linalg.det(mesh.vertices[mesh.faces]).sum() / 6
    assert_allclose(volume, 4 / 3 * np.pi * (12**3 - 6**3), rtol=0.01)
    region = Region.from_shape(mesh).mask
    assert_allclose(region.voxels.sum() * region.spacing.prod(), volume, rtol=0.01)


@pytest.mark.parametrize("handedness", [1, -1])
def test_zero_level_of_a_ring_has_opposite_orientations(handedness):
    grid = build_grid((30, 40), [handedness, 1])
    mesh = extract_zero_level(grid.with_voxels(np.abs(measure_radii(grid) - 9) - 3))
    polygons = np.split(mesh.vertices, [mesh.structures[0][1]])
    areas = [np.linalg.det(np.stack([x, np.roll(x, -1, 0)], 1)).sum() / 2 for x in polygons]
    assert_allclose(sorted(areas), [-np.pi * 6**2, np.pi * 12**2], rtol=0.01)


def test_zero_level_is_closed_at_the_sides_of_the_image():
    mesh = extract_zero_level(Image(-np.ones((3, 4, 5))))
    assert_allclose(np.ptp(mesh.vertices, axis=0), [3, 4, 5])


@pytest.mark.parametrize("variance", [0.3, 4.0])
def test_smoothing_has_the_requested_variance(variance):
    kernel = smooth_grid(np.eye(41)[20], [variance])
    assert_allclose([kernel.sum(), kernel @ np.arange(-20, 21) ** 2], [1, variance])


@pytest.mark.parametrize(
    ("function", "voxels", "message"),
    [
        (compute_signed_distance, np.zeros((4, 4)), "constant"),
        (compute_signed_distance, np.full((4, 4), np.nan), "finite"),
        (extract_zero_level, np.ones((4, 4)), "negative somewhere"),
    ],
)
def test_fields_without_a_boundary_are_rejected(function, voxels, message):
    with pytest.raises(gj.InputError, match=message):
        function(Image(voxels))
