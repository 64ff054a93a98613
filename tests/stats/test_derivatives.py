"""Derivatives of the mean, the projection and PCA, against finite differences."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.batching import get_item
from tests.helpers.oracle import assert_derivatives, compile_quickly


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manifold", "origin"),
    [
        (lambda w: gj.Product([gj.SO3()], [w]), lambda: (gj.SO3().from_matrix(np.eye(3)),)),
        (lambda w: gj.AffineInvariantSPD(2), lambda: gj.SPD(2).from_matrix(np.eye(2))),
    ],
    ids=["so3", "affine-invariant"],
)
def test_mean_and_projection_derivatives(x64, manifold, origin):
    """Differentiate in the samples, their weights and the metric. The first sample is the mean."""
    v = 0.4 * np.random.default_rng(0).normal(size=(2, 3))
    x = np.column_stack([np.vstack([np.zeros(3), v, -v]), [1, 2, 3, 2, 3]])

    def compute_outputs(origin, x):
        space_manifold = manifold(1 + x[0, 3])
        points = jax.vmap(partial(space_manifold.exp, origin))(x[:, :3])
        mean = gj.frechet_mean(space_manifold, points, x[:, 3]).value
        return mean, gj.project_to_geodesic(
            space_manifold, mean, x[1, :3], get_item(points, 2)
        ).value

    assert_derivatives(compute_outputs, x, origin())


@pytest.mark.slow
def test_bi_invariant_mean_whose_jacobian_is_not_symmetric(x64):
    rng = np.random.default_rng(0)
    x = np.hstack([np.eye(3).ravel() + 0.25 * rng.normal(size=(5, 9)), rng.uniform(1, 2, (5, 1))])

    def compute_outputs(x):
        points = jax.vmap(gj.GL3().from_matrix)(x[:, :9].reshape(-1, 3, 3))
        return gj.frechet_mean(gj.GL3(), points, x[:, 9]).value

    assert_derivatives(compute_outputs, x, twice=())


@pytest.mark.parametrize("shape", [(8, 12), (12, 5)], ids=["gram", "covariance"])
def test_pca_where_the_variances_that_are_left_out_tie(x64, shape):
    rng = np.random.default_rng(0)
    points = np.tile(rng.normal(size=(4, shape[1])), (shape[0] // 4, 1))  # of rank 3
    x = np.column_stack([points, rng.uniform(1, 2, len(points))])

    def compute_outputs(x):
        pca = gj.tangent_pca(gj.Euclidean(shape[1]), x[:, :-1], 2, x[:, -1])
        return pca.modes, pca.variances, pca.total_variance, pca.scores(x[:3, :-1])

    assert_derivatives(compute_outputs, x)


def test_pca_at_a_weight_of_zero_with_tied_and_empty_modes(x64):
    points = np.vstack([np.diag([2.0, 1, 1, 0, 0, 0, 0, 0])[:3], np.zeros((4, 8))])
    points[3:6], points[6] = -points[:3], np.arange(8)
    weights = np.array([1.0] * 6 + [0])

    def compute_outputs(points, weights):
        pca = gj.tangent_pca(gj.Euclidean(8), points, 5, weights)
        return pca.variances[:3].sum() + pca.modes[0, 1], pca.sample(jax.random.key(0))

    value, _ = compute_outputs(points, weights)
    jacobians = compile_quickly(jax.jacrev(compute_outputs, (0, 1)))(points, weights)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jacobians))
    derivative = (compute_outputs(points, weights + 1e-8 * (weights == 0))[0] - value) / 1e-8
    assert_allclose(jacobians[0][1][6], derivative, rtol=1e-5)
