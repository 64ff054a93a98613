"""Figures of fine meshes."""

import numpy as np
from numpy.testing import assert_allclose

import geomjax as gj


def test_figure_decimation_preserves_area_and_values():
    mesh = gj.datasets.femur_cohort(1, 50_000)[0]
    [trace] = gj.viz.shape(mesh, mesh.vertices[:, 0]).data
    points, faces = (
        np.transpose([trace.x, trace.y, trace.z]),
        np.transpose([trace.i, trace.j, trace.k]),
    )
    assert 10_000 < len(points) < 16_000

    def compute_area(vertices, faces):
        a, b, c = (vertices / np.linalg.norm(vertices.std(axis=0)))[faces.T]
        return np.linalg.norm(np.cross(b - a, c - a), axis=1).sum()

    assert_allclose(compute_area(points, faces), compute_area(mesh.vertices, mesh.faces), rtol=0.15)
    affine = np.column_stack([points, np.ones(len(points))])
    assert_allclose(
        affine @ np.linalg.lstsq(affine, trace.intensity)[0], trace.intensity, atol=0.01
    )
