"""Checks of sharded batches. They run in a child process, which has several CPU devices."""

import re
from contextlib import nullcontext

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

import geomjax as gj
from geomjax import batching
from geomjax.batching import chunks, resident
from geomjax.stats.pca import tangent


def check_sharded_batch(space_name, mode, chunking, derivative):
    """Compare results on a mesh of 2x2 devices with those on one device."""
    if chunking == "single":  # as for a large mesh
        chunks.CPU_ELEMENTS = 1
    cohort = gj.datasets.femur_cohort(8, 150)
    model = gj.fit_model(gj.spaces.SPACES[space_name](cohort[0]), cohort, 3, atlas=False)
    bscore = gj.fit_bscore(model.space, cohort, np.arange(8) % 2 == 1)
    models, vertices = jax.device_get((model, bscore)), jnp.asarray(cohort.vertices)

    def predict(models, vertices):
        shapes = models[0].shape(models[0].scores(vertices))
        return shapes, models[1].score(shapes)

    def compute_loss(operands):
        shapes, scores = predict(*operands)
        return jnp.sum(shapes**2) * 1e-4 + jnp.sum(scores**2)

    def differentiate(*operands):
        (model, bscore), vertices = eqx.filter_grad(compute_loss)(operands)
        return vertices, (model.pca.modes, bscore.directions)

    function = differentiate if derivative == "gradient" else predict
    expected = jax.jit(function)(models, vertices)

    axis_type = AxisType.Auto if mode == "automatic" else AxisType.Explicit
    mesh, batch = jax.make_mesh((2, 2), ("batch", "other"), (axis_type,) * 2), jax.P("batch")
    if mode == "manual":
        out_specs = batch, jax.P() if derivative == "gradient" else batch
        function = jax.shard_map(
            function, mesh=mesh, in_specs=(jax.P(), batch), out_specs=out_specs
        )
    sharded = jax.device_put(vertices, NamedSharding(mesh, batch))
    compiled = jax.jit(function).lower(models, sharded).compile()
    actual = compiled(models, sharded)

    assert not actual[0].is_fully_replicated
    assert not re.search(rf"\[{len(vertices)},[^=]* all-gather", compiled.as_text())
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        tolerance = 5e-3 if derivative == "gradient" else 1e-4
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(), equal_nan=False)


def check_eager_calls(mode, context):
    """Fit to a sharded cohort and score it without `jit`, as on a single device."""
    cohort, diseased = gj.datasets.femur_cohort(8, 150), np.arange(8) % 2 == 1

    def fit_and_predict(vertices):
        model = gj.fit_model(gj.PointDistribution(cohort[0]), vertices, 3)
        bscore = gj.fit_bscore(model.space, vertices, diseased)
        is_committed = [getattr(x, "committed", False) for x in jax.tree.leaves((model, bscore))]
        assert context == "context" or not any(is_committed)
        return model.shape(model.scores(vertices)), bscore.score(vertices)

    expected = fit_and_predict(jnp.asarray(cohort.vertices))
    axis_type = AxisType.Auto if mode == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((2, 2), ("batch", "other"), (axis_type,) * 2)
    sharded = jax.device_put(cohort.vertices, NamedSharding(mesh, jax.P("batch")))
    with jax.set_mesh(mesh) if context == "context" else nullcontext():
        actual = fit_and_predict(sharded)
    for a, b in zip(actual, expected, strict=True):
        assert not a.is_fully_replicated
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max(), equal_nan=False)


def check_resident_fit():
    """Compare a fit in the accelerator's schedule, on all devices, with one on a single device."""
    cohort, diseased = gj.datasets.femur_cohort(230, 150), np.arange(230) % 2 == 1
    tangent.MAX_EXACT_ELEMENTS = 0

    def fit_and_score():
        model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort, 3)
        bscore = gj.fit_bscore(model.space, cohort, diseased)
        assert not model.pca.modes.committed
        return model.scores(batching.make_resident(cohort.vertices)), bscore.score(cohort)

    with jax.default_device(jax.devices()[0]):
        expected = fit_and_score()
    jax.clear_caches()
    jax.default_backend, chunks.ACCELERATOR_ELEMENTS = lambda: "gpu", 8 * 450
    assert resident.is_resident(batching.make_resident(cohort.vertices))
    for a, b in zip(fit_and_score(), expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max(), equal_nan=False)
