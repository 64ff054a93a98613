"""The accelerator's schedule, which runs on the CPU if there is no accelerator."""

from contextlib import contextmanager

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax import batching
from geomjax.batching import chunks, resident
from geomjax.stats.pca import tangent


@contextmanager
def use_accelerator_schedule(chunk_elements=2**24, clear_caches=True):
    """Cached traces hold one schedule, so a test that reuses library functions clears them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(chunks, "ACCELERATOR_ELEMENTS", chunk_elements)
        patch.setattr(resident, "_UPLOAD_BYTES", 2**12)
        try:
            if clear_caches:
                jax.clear_caches()
            yield
        finally:
            if clear_caches:
                jax.clear_caches()


def test_resident_passes_match_numpy_and_share_one_program_for_all_subsets():
    rng, traces = np.random.default_rng(0), []
    x, factors = rng.normal(size=(700, 5)).astype("f4"), rng.random(700).astype("f4")

    def scale_row(_, item):
        traces.append(None)
        return item[0] * item[1], item[0][:2]

    with use_accelerator_schedule(chunk_elements=64 * 6, clear_caches=False):
        batch, trace_counts = (batching.make_resident(x), factors), set()
        for rows in np.arange(700), rng.permutation(700)[:130], np.array([3]):
            weights, subset = rng.random(len(rows)).astype("f4"), batching.select_items(batch, rows)
            assert resident.is_resident(subset)
            total, results = batching.sum_and_map(scale_row, None, subset, weights)
            assert_allclose(total, (weights * factors[rows]).astype(float) @ x[rows], atol=1e-4)
            assert_allclose(results, x[rows, :2])
            trace_counts.add(len(traces))
        assert_allclose(batching.map_items(scale_row, None, batch)[0], x * factors[:, None])
    assert len(trace_counts) == 1


def fit_study(cohort, vertices):
    diseased = cohort.columns["group"] == "diseased"
    model = gj.fit_model(gj.FundamentalCoordinates(cohort[0]), vertices, 3)
    bscores = gj.fit_bscore(model.space, vertices, diseased).score(vertices)
    return np.column_stack([model.scores(vertices) / model.pca.deviations, bscores])


@pytest.mark.slow
def test_resident_fit_matches_cpu_and_its_transfers_do_not_grow(monkeypatch, capfd):
    monkeypatch.setattr(tangent, "MAX_EXACT_ELEMENTS", 0)
    cohort, downloads, convert = gj.datasets.femur_cohort(4400, 150), [], np.asarray

    def record_download(array, *args, **kwargs):  # a CPU's arrays bypass the transfer guard
        downloads.append(isinstance(array, jax.Array))
        return convert(array, *args, **kwargs)

    def count_transfers(subjects):
        vertices = jax.device_put(subjects.vertices)
        results = fit_study(subjects, vertices)  # compiles
        capfd.readouterr(), downloads.clear()
        with monkeypatch.context() as patch, jax.transfer_guard("log"):
            patch.setattr(np, "asarray", record_download)
            fit_study(subjects, vertices)
        return results, np.array([capfd.readouterr().err.count("transfer"), sum(downloads)])

    expected = fit_study(cohort[:1100], cohort.vertices[:1100])
    with use_accelerator_schedule(chunk_elements=16 * 450):
        actual, small_counts = count_transfers(cohort[:1100])
        _, large_counts = count_transfers(cohort)
    assert_allclose(actual, expected, atol=1e-3)
    # One transfer per chunk would add 200 in every pass. An iteration may take another step.
    assert small_counts.all()
    assert (large_counts < small_counts + 50).all()
