"""Multi-start ICP."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from geomjax.linalg.algebra import Vec3
from geomjax.mesh.processing.surface import Surface
from geomjax.registration.icp import IcpLoss, IcpSurface, SampleGrid, build_starts, run_icp
from geomjax.registration.transforms import SimilarityTransform

POSE = SimilarityTransform(Rotation.from_rotvec([0.1, 0, 3]).as_matrix(), np.full(3, 0.03))
# The identity is far from the inverse of POSE, and the half turn is near it.
STARTS = build_starts(np.eye(3), np.eye(3), np.diag([-1, -1, 1])[None])
LOSS = IcpLoss(damping=1e-3, point_weight=0.02, score_weight=1e-6)

run_compiled_icp = jax.jit(run_icp, static_argnums=(3, 4))


@pytest.fixture(scope="module")
def surface(femurs):
    points, normals = Surface(femurs.vertices[0], femurs.faces).sample_points(256)
    points -= points.mean(axis=0)
    return IcpSurface(points / np.sqrt(points.var(axis=0).sum()), normals)


def test_weights_or_robust_loss_exclude_outliers(surface):
    expected = surface.points[::2]
    is_outlier = np.arange(len(expected)) % 4 == 0
    points = POSE.apply(expected + 0.5 * is_outlier[:, None])

    def measure_error(loss, weights):
        result = run_compiled_icp(points, surface, STARTS, loss, 15, weights)
        aligned = result.transform.apply(points)[result.loss.argmin()]
        return np.abs(aligned - expected)[~is_outlier].max()

    uniform = np.ones(len(points))
    assert measure_error(LOSS, 1.0 * ~is_outlier) < 1e-5
    assert measure_error(LOSS, uniform) > 0.02
    assert measure_error(LOSS._replace(outlier_distance=0.03), uniform) < 0.005


def test_pose_scale_and_scores_are_recovered(surface):
    modes = 0.1 * surface.points[:, :, None] * np.eye(3)[:, :2]  # stretches along x and y
    surface, scores = surface._replace(modes=modes), np.array([0.5, -0.3])
    points = POSE._replace(scale=1.05).apply(surface.points + modes @ scores)[::2]
    result = run_compiled_icp(points, surface, STARTS, LOSS._replace(scale_weight=1e-6), 15)
    assert result.loss.argmin() == 1
    assert_allclose(result.scores[1], scores, atol=1e-3)
    assert_allclose(result.transform.rotation[1], POSE.rotation.T, atol=1e-4)
    assert_allclose(result.transform.scale[1], 1 / 1.05, atol=1e-4)


def test_grid_lookup_is_within_a_cell_diagonal_of_the_nearest_sample(surface):
    queries = surface.points + np.random.default_rng(0).uniform(-0.15, 0.15, surface.points.shape)

    @jax.jit
    def look_up(samples, queries):
        grid = SampleGrid.from_samples(samples, 0.2, 2**15)
        return grid.look_up(Vec3(*queries.T)), grid.spacing

    indices, spacing = look_up(jnp.asarray(surface.points), queries)
    distances = np.linalg.norm(surface.points[indices] - queries, axis=1)
    excess = distances - KDTree(surface.points).query(queries)[0]
    assert spacing < 0.1
    assert excess.max() < np.sqrt(3) * spacing
    assert np.median(excess) < 1e-6
