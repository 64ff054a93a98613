"""Intensities on meshes."""

import numpy as np

import geomjax as gj


def test_linear_intensities_are_exact_inside_and_nan_outside():
    grid = gj.images.Image(np.zeros((5, 6, 7)), np.diag([-2, 1, 3, 1]))
    image = grid.with_voxels(grid.compute_grid_points() @ [[1, 0], [10, 0], [100, 1]])
    mesh = gj.Mesh([[-1.5, 2.25, 4], [-7, 0.5, 17], [5, 0, 0]], [[0, 1, 2]], {"other": [1, 2, 3]})
    values = gj.images.sample_intensities(image, mesh).values
    np.testing.assert_allclose(values["intensity"], [[421, 4], [1698, 17], [np.nan] * 2], rtol=1e-6)
    assert "other" in values
