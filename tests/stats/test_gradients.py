"""Gradients of the statistics, against finite differences."""

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.samples import SPHERE, sample_spherical_cap

STATISTICS = {
    "median": lambda x, t: gj.geometric_median(SPHERE, x).value[0],
    "regression": lambda x, t: gj.geodesic_regression(SPHERE, x, t).value.predict(0.7)[1],
    "geodesics": lambda x, t: gj.principal_geodesics(SPHERE, x, 1).value.modes[0, 1],
    "pls": lambda x, t: gj.partial_least_squares(SPHERE, x, t[:, None]).correlations[0],
    "distances": lambda x, t: gj.pairwise_distances(SPHERE, x).sum(),
    "likelihood": lambda x, t: gj.probabilistic_pca(gj.tangent_pca(SPHERE, x), 1).log_likelihood(
        x[0]
    ),
    "procrustes": lambda x, t: (
        gj.generalised_procrustes(x[:, :2].reshape(5, 8, 2)).value.aligned.var(0).sum()
    ),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_gradients_match_finite_differences(x64, rng, name):
    points, t = sample_spherical_cap()
    perturbations, shifts = rng.normal(size=(40, 3)), rng.normal(size=40)

    @jax.jit
    @jax.value_and_grad
    def evaluate_perturbed(h):
        x = points + h * perturbations
        return STATISTICS[name](x / jnp.linalg.norm(x, axis=1, keepdims=True), t + h * shifts)

    assert_allclose(
        evaluate_perturbed(0.0)[1],
        (evaluate_perturbed(1e-6)[0] - evaluate_perturbed(-1e-6)[0]) / 2e-6,
        rtol=1e-5,
    )
