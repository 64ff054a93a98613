import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax import batching
from geomjax.batching import LazyArray
from tests.helpers.rounding import assert_within_rounding


def scale_and_sum(factor, x):
    return {"scaled": factor * x, "sum": x.sum()}


@pytest.mark.parametrize(
    "width", [3, 5000, 40000], ids=["long chunks", "short chunks", "single items"]
)
@pytest.mark.parametrize("item_count", [0, 1, 7, 35])
def test_map_items_matches_numpy_for_all_chunk_sizes(dtype, width, item_count):
    x = np.random.default_rng(0).uniform(size=(item_count, width)).astype(dtype)

    def run(x):
        return batching.map_items(scale_and_sum, 2.0, x)

    for result in run(x), jax.jit(run)(x):
        assert result["sum"].dtype == dtype
        assert_allclose(result["scaled"], 2 * x)
        assert_allclose(result["sum"], x.sum(axis=1), rtol=1e-5)


def square(_, x):
    return x * x


@pytest.mark.parametrize("width", [3, 40000])
def test_weighted_sum_ignores_padding(width):
    rng = np.random.default_rng(0)
    x, weights = (rng.uniform(size=size).astype("f4") for size in [(35, width), 35])
    result = jax.jit(lambda x, w: batching.weighted_sum(square, None, x, w))(x, weights)
    assert_allclose(result, weights @ x**2, rtol=1e-5)


def test_new_batch_length_does_not_retrace():
    traces = []

    def record_trace(_, x):
        traces.append(x.shape)
        return x

    for item_count in 5, 40, 77:
        batching.map_items(record_trace, None, np.zeros((item_count, 2000), "f4"))
    assert traces == [(2000,)]


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda fn: jax.jit(jax.grad(fn))])
def test_concrete_batch_works_inside_traced_function(transform):
    x = np.ones((4, 3), "f4")

    def compute_loss(t):
        by_item = batching.map_items(scale_and_sum, 2.0, x)["scaled"]
        by_chunk = batching.map_chunks(jnp.multiply, 2.0, x, min_size=4)
        return t * (by_item + by_chunk).sum()

    assert transform(compute_loss)(1.0) == 48


def test_batches_of_small_items_share_three_programs():
    traces = []

    def record_trace(_, x):
        traces.append(x.shape)
        return 2 * x

    for item_count in 1, 32, 33, 200, 512, 513, 2001:
        x = np.arange(3 * item_count, dtype="f4").reshape(item_count, 3)
        assert_allclose(batching.map_items(record_trace, None, x), 2 * x)
    assert len(traces) == 3


def test_statistics_of_small_points_compile_once_for_many_lengths():
    x = np.random.default_rng(0).normal(size=(64, 70)).astype("f4")
    space, compilations = gj.Euclidean(70), []

    def record_compilation(event, *_, **__):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    def check_statistics(item_count):
        pca, t = gj.tangent_pca(space, x[:item_count]), np.arange(item_count)
        expected_variances = (
            np.linalg.svd(x[:item_count] - x[:item_count].mean(axis=0), compute_uv=False)[
                : item_count - 1
            ]
            ** 2
            / item_count
        )
        assert_allclose(pca.variances, expected_variances, rtol=1e-4)
        assert_within_rounding(
            gj.frechet_mean(space, x[:item_count]).value,
            x[:item_count].mean(axis=0),
            np.abs(x).max(),
            multiple=2,
        )
        trend = gj.geodesic_regression(space, x[:item_count], t).value
        assert_within_rounding(
            np.asarray(trend.velocities)[0],
            np.polyfit(t, x[:item_count], 1)[0],
            np.abs(x).max(),
            multiple=2,
        )

    check_statistics(5)
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for item_count in 6, 41, 63:
            check_statistics(item_count)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert not compilations


def test_map_blocks_bounds_the_input_that_it_loads():
    block_sizes = []

    def read_rows(indices):
        block_sizes.append(len(indices))
        return np.broadcast_to(indices[:, None].astype(float), (len(indices), 2**16))

    rows = LazyArray(read_rows, (100, 2**16), np.dtype(float))
    assert rows.map_blocks(lambda block: block[:, 0]).tolist() == list(range(100))
    assert max(block_sizes) * 2**19 <= 2**24
