"""Manifolds defined outside the package, which rely on the interface's defaults."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.manifolds.group_factors import is_riemannian, may_lack_mean


class PositiveReals(gj.Manifold):
    dim = 2

    def exp(self, p, v):
        return p * jnp.exp(v)

    def log(self, p, q):
        return jnp.log(q / p)

    def transport(self, p, q, v):
        return v


class ScalingGroup(gj.LieGroup):
    dim = 2
    exp, log = PositiveReals.exp, PositiveReals.log


def test_default_methods_give_log_linear_statistics(x64, rng):
    logs, times = rng.normal(size=(9, 2)), np.arange(9.0)
    direction = np.array([1.0, 2.0])
    for manifold in PositiveReals(), ScalingGroup():
        mean = gj.frechet_mean(manifold, np.exp(logs)).value_or_raise()
        assert_allclose(np.log(mean), logs.mean(axis=0))
        time = gj.project_to_geodesic(manifold, np.ones(2), direction, np.exp(logs[0])).value
        assert_allclose(time, logs[0] @ direction / 5)
        trend = gj.geodesic_regression(manifold, np.exp(logs), times).value_or_raise()
        assert_allclose(trend.velocities[0], np.polyfit(times, logs, 1)[0])


def test_group_properties_are_independent_and_propagate_through_products():
    cases = [(gj.SO3(), True, False), (ScalingGroup(), False, False), (gj.GL3(), False, True)]
    for factor, has_metric, can_lack_mean in cases:
        product = gj.Product([gj.Euclidean(2), gj.Power(factor, np.ones(3))])
        assert (is_riemannian(product), may_lack_mean(product)) == (has_metric, can_lack_mean)
