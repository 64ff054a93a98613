"""The synthetic cohorts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.mesh.topology import find_edges
from tests.helpers.oracle import Surface


@pytest.mark.parametrize("n_vertices", [20, 333, gj.datasets.KNEE_VERTICES])
def test_femurs_are_outward_oriented_discs_without_slivers(n_vertices):
    cohort = gj.datasets.femur_cohort(4, n_vertices)
    assert cohort.vertices.shape == (4, n_vertices, 3)
    assert n_vertices - find_edges(cohort.faces)[0].shape[1] + len(cohort.faces) == 1
    for mesh in cohort:
        corners = (mesh.vertices - mesh.vertices.mean(axis=0))[mesh.faces]
        max_lengths = np.linalg.norm(corners - corners[:, [1, 2, 0]], axis=2).max(axis=1)
        assert np.linalg.det(corners).sum() > 0
        assert np.min(Surface(mesh.vertices, mesh.faces).area / max_lengths**2) > 0.01


def test_knee_vertex_count_gives_17830_triangles():
    assert len(gj.datasets.femur_cohort(1, gj.datasets.KNEE_VERTICES).faces) == 17830


def test_cohort_is_reproducible_and_males_are_larger():
    cohort, same_seed, other_seed = (gj.datasets.femur_cohort(20, 50, seed) for seed in (0, 0, 1))
    assert np.array_equal(cohort.vertices, same_seed.vertices)
    assert not np.allclose(cohort.vertices, other_seed.vertices)
    size, is_male = cohort.vertices.var(axis=1).sum(axis=1), cohort.columns["sex"] == "M"
    assert size[is_male].mean() > 1.15 * size[~is_male].mean()


def test_pipes_have_documented_radius_and_length():
    rings = gj.datasets.pipe(200, 8).vertices.reshape(2, 200, 8, 3)
    centres = rings.mean(axis=2, keepdims=True)
    assert_allclose(np.linalg.norm(rings - centres, axis=3), 0.5)
    assert_allclose(np.linalg.norm(np.diff(centres, axis=1), axis=3).sum(axis=1), 20, rtol=1e-3)
