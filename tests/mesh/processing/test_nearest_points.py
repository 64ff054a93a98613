"""The exhaustive search on the device."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import KDTree

from geomjax.mesh.processing import nearest_points


@pytest.mark.parametrize("is_cpu", [True, False], ids=["loop", "reduction"])
@pytest.mark.parametrize("point_count", [1, 100, 20_000])
def test_nearest_points_match_scipy(point_count, is_cpu, monkeypatch):
    monkeypatch.setattr(nearest_points, "is_cpu_backend", lambda: is_cpu)
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(point_count, 3)), rng.normal(size=(2, 30, 3))
    indices = jax.jit(lambda *x: nearest_points.find_nearest_points(*x))(queries, points)
    distances = np.linalg.norm(points[np.asarray(indices)] - queries, axis=2)
    assert_allclose(distances, KDTree(points).query(queries)[0], rtol=2e-3)
