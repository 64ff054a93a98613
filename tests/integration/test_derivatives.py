"""Derivatives to second order, in every mode, against finite differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax._core.dtypes import cast
from geomjax.batching import get_item
from tests.helpers.marks import in_spaces, mark_slow
from tests.helpers.oracle import (
    assert_derivatives,
    compile_quickly,
    compute_finite_difference,
    perturb_space,
)


@pytest.mark.slow
def test_fit_derivatives(x64, femurs, diseased):
    """Differentiate in the training shapes, their weights, the reference and the metric."""

    def compute_outputs(space, x):
        space, weights = perturb_space(space, x[0]), 1 + x[:, 0, 0] ** 2 / 1000
        model = gj.fit_model(space, x, 2, atlas=False, weights=weights)
        bscore = gj.fit_bscore(space, x, diseased, weights=weights)
        scores = model.scores(x[:2])
        return scores, model.shape(scores[0]), bscore.score(x[2])

    space = gj.DifferentialCoordinates(femurs[0])
    assert_derivatives(compute_outputs, femurs.vertices, space, step=1e-4, twice=["forward"])


@pytest.mark.slow
@in_spaces("pdm", "dcm", "fcm")  # test_optimised.py checks GLM's gradient in float32
def test_float32_gradients_match_float64_at_the_reference(space_type, femurs):
    weights, direction = np.random.default_rng(0).normal(size=(2, 150, 3))

    @compile_quickly
    def compute_gradients(bscore, x, weights):
        space = bscore.space

        def compute_decoded_loss(x):
            return jnp.sum(
                weights * space.decode(space.manifold.exp(space.encode(x), displacement))
            )

        displacement = bscore.directions[0]
        zero_distance_gradient = jax.grad(
            lambda y: space.manifold.squared_dist(*map(space.encode, (x, y)))
        )(x)
        return (
            *jax.value_and_grad(bscore.score)(x),
            jax.grad(compute_decoded_loss)(x),
            zero_distance_gradient,
        )

    x = femurs.vertices[0]
    with jax.enable_x64(True):
        space = space_type(femurs[0])
        origins, end = space.encode(femurs[1:2]), space.encode(femurs[2])
        disease = compile_quickly(space.manifold.log)(get_item(origins, 0), end)
        bscore = gj.BScore(space, origins, disease[None], jnp.ones(1), None)
        _, *exact, _ = jax.device_get(compute_gradients(bscore, x, weights))
        expected = compute_finite_difference(
            lambda x: compute_gradients(bscore, x, weights)[0], x, direction
        )
        assert_allclose(np.vdot(exact[0], direction), expected, rtol=1e-6)
    _, *single, zero_distance_gradient = compute_gradients(
        cast(bscore, np.float32), x.astype("f4"), weights.astype("f4")
    )
    assert_allclose(zero_distance_gradient, 0, atol=1e-4)
    for a, b in zip(single, exact, strict=True):
        assert a.dtype == np.float32
        assert np.linalg.norm(a - b) < 3e-3 * np.linalg.norm(b)


@pytest.mark.parametrize(
    "space_type", [gj.PointDistribution, mark_slow(gj.DifferentialCoordinates)]
)
def test_invalid_shape_does_not_affect_other_gradients(space_type, femurs, diseased):
    model = gj.fit_model(space_type(femurs[0]), femurs, 3, atlas=False)
    fitted = model, gj.fit_bscore(model.space, femurs, diseased)

    @compile_quickly
    @partial(jax.grad, argnums=(0, 1), allow_int=True)
    def compute_gradients(fitted, shapes, is_included):
        model, bscore = fitted
        results = bscore.score(shapes), model.shape(model.scores(shapes))[:, 0, 0]
        return sum(jnp.sum(jnp.where(is_included, result, 0)) for result in results)

    valid, is_included = femurs.vertices[:3].astype("f4"), np.array([True, False, True])
    invalid = valid.copy()
    invalid[1, 40] = np.nan
    pairs = (
        jax.tree.leaves(compute_gradients(fitted, shapes, is_included))
        for shapes in (invalid, valid)
    )
    for actual, expected in zip(*pairs, strict=True):
        if actual.dtype != jax.float0:
            assert_allclose(actual, expected, rtol=1e-6, equal_nan=False)

    (_, bscore_gradient), shape_gradient = compute_gradients(fitted, invalid, np.ones(3, bool))
    assert np.isnan(bscore_gradient.spreads).all()
    assert np.isnan(shape_gradient[1]).all()
    assert_allclose(
        shape_gradient[::2], compute_gradients(fitted, valid, is_included)[1][::2], rtol=1e-6
    )
