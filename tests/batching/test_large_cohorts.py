"""Cohorts that do not fit in memory: subsampling, streamed passes, long sums and spooling."""

import logging
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from geomjax import batching
from geomjax.batching.executor import ChunkExecutor
from geomjax.io.cohort import reader, spool
from geomjax.stats.pca import tangent
from geomjax.stats.samples import SAMPLE_SIZE
from tests.helpers.commands import run_geomjax
from tests.helpers.rounding import assert_within_rounding
from tests.helpers.studies import BATCH_OPTIONS

SAMPLE_COUNT, DIMENSION, MODE_COUNT = 900, 700, 20
RANKS = np.arange(1.0, DIMENSION + 1)
SPECTRA = {
    "slow": RANKS**-0.3,
    "flat": np.ones(DIMENSION),
    "fast": 0.6**RANKS,
    "rank 7": 1.0 * (RANKS <= 7),
    "two dominant": np.where(RANKS <= 2, 1e4, 1 / RANKS),
}


@pytest.fixture
def force_streaming(monkeypatch):
    monkeypatch.setattr(tangent, "MAX_EXACT_ELEMENTS", 0)


def generate_samples(spectrum):
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.normal(size=(DIMENSION, DIMENSION)))
    return rng.normal(size=(SAMPLE_COUNT, DIMENSION)) * np.sqrt(SPECTRA[spectrum]) @ rotation


def assert_pca_matches_numpy(x, weights=None):
    pca = gj.tangent_pca(gj.Euclidean(DIMENSION), x, MODE_COUNT, weights)
    covariance = np.cov(x.T.astype(float), aweights=weights, ddof=0)
    expected = np.linalg.eigvalsh(covariance)[::-1]
    eps = np.finfo(x.dtype).eps
    assert_allclose(
        pca.variances, expected[:MODE_COUNT], rtol=2 * eps**0.5, atol=4 * eps * expected[0]
    )
    assert_allclose(pca.total_variance, expected.sum(), rtol=20 * eps)

    modes, is_nonzero = np.asarray(pca.modes, float), np.asarray(pca.variances) > 0
    assert_allclose(modes @ modes.T, np.diag(is_nonzero), atol=100 * eps)
    assert_allclose(
        modes @ covariance @ modes.T / expected[0],
        np.diag(pca.variances) / expected[0],
        atol=100 * eps,
    )
    scores = np.asarray(pca.scores(x if weights is None else x[weights > 0]))[:, is_nonzero]
    assert (scores.max(axis=0) >= -0.998 * scores.min(axis=0)).all()


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_streamed_pca_matches_numpy(force_streaming, dtype, spectrum):
    assert_pca_matches_numpy(generate_samples(spectrum).astype(dtype))


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_streamed_pca_is_unit_independent(force_streaming, unit):
    assert_pca_matches_numpy((unit * generate_samples("slow")).astype("f4"))


def test_streamed_pca_includes_outliers_outside_initial_sample(force_streaming):
    x = generate_samples("rank 7").astype("f4")
    x[::100, :9] += 30 * np.eye(9, dtype="f4")
    assert_pca_matches_numpy(x, np.random.default_rng(1).integers(0, 4, SAMPLE_COUNT) * 1.0)


def square(_, x):
    return x * x


@pytest.mark.parametrize("width", [3, 20000])
def test_long_sum_is_accurate_in_float32(width):
    x = np.broadcast_to(np.linspace(1, 2, width, dtype="f4"), (10_000, width))
    weights = np.full(10_000, 1e-4, "f4")

    def compute_sum(row, weights):
        return batching.weighted_sum(lambda row, _: row * row, row, weights, weights)

    expected = weights.sum(dtype=float) * x[0].astype(float) ** 2
    assert_allclose(batching.weighted_sum(square, None, x, weights), expected, rtol=1e-6)
    assert_allclose(jax.jit(compute_sum)(x[0], weights), expected, rtol=1e-6)


def fit_and_score(cohort):
    model = gj.fit_model(gj.FundamentalCoordinates(cohort[0]), cohort, 5)
    bscore = gj.fit_bscore(model.space, cohort, cohort.columns["group"] == "diseased")
    return model, bscore.score(cohort), model.scores(cohort)


@pytest.mark.slow
def test_streamed_fit_matches_cached_fit_without_recompiling(force_streaming, monkeypatch, caplog):
    cohort = gj.datasets.femur_cohort(601, 150)
    monkeypatch.setattr(batching.passes, "MAX_CACHE_BYTES", 0)
    model, bscores, scores = fit_and_score(cohort)

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fit_and_score(cohort[:555])
    compiled = {r.args[0] for r in caplog.records if r.msg.startswith("Compiling")}
    assert "jit(run)" not in compiled, compiled

    monkeypatch.undo()
    monkeypatch.setattr(gj.stats.samples, "SAMPLE_SIZE", 1000)
    cached_model, cached_bscores, cached_scores = fit_and_score(cohort)
    diagonal = np.linalg.norm(np.ptp(cached_model.mean_shape, axis=0))
    assert_allclose(model.mean_shape, cached_model.mean_shape, atol=1e-4 * diagonal)
    assert_allclose(model.variances, cached_model.variances, rtol=1e-3)
    assert_allclose(model.total_variance, cached_model.total_variance, rtol=1e-4)
    assert_allclose(bscores, cached_bscores, atol=1e-3)
    assert_allclose(
        scores / cached_model.pca.deviations, cached_scores / cached_model.pca.deviations, atol=0.02
    )


@pytest.mark.slow
def test_fit_command_makes_at_most_nine_passes(force_streaming, monkeypatch, tmp_path):
    cohort = gj.datasets.femur_cohort(2400, 150)
    np.savez(
        tmp_path / "cohort.npz", vertices=cohort.vertices, faces=cohort.faces, **cohort.columns
    )
    monkeypatch.setattr(batching.passes, "MAX_CACHE_BYTES", 0)
    lengths, map_spans = [], ChunkExecutor.map_spans

    def record_pass(executor, task, item_count):
        if len(executor.local_indices) != SAMPLE_SIZE:
            lengths.append(item_count)
        return map_spans(executor, task, item_count)

    monkeypatch.setattr(ChunkExecutor, "map_spans", record_pass)
    assert (
        run_geomjax("fit", tmp_path / "cohort.npz", *BATCH_OPTIONS, "--out", tmp_path / "out") == 0
    )
    assert 5 <= sum(lengths) / len(cohort) <= 9


@pytest.fixture
def mesh_directory(femurs, tmp_path):
    for name, mesh in zip(femurs.names, femurs, strict=True):
        gj.write_mesh(tmp_path / f"meshes/{name}.ply", mesh)
    return tmp_path / "meshes"


def test_spooled_cohort_matches_in_memory_cohort(mesh_directory, femurs, monkeypatch):
    monkeypatch.setattr(spool, "MAX_MEMORY_BYTES", 3 * femurs.vertices[0].nbytes)
    cohort = gj.read_cohort(mesh_directory)
    for path in mesh_directory.iterdir():
        path.unlink()
    assert_array_equal(cohort[::-2].vertices, femurs.vertices[::-2])
    assert_array_equal(pickle.loads(pickle.dumps(cohort)).vertices, femurs.vertices)
    assert_allclose(gj.shell_energy(femurs[0], cohort), gj.shell_energy(femurs[0], femurs), 1e-4)
    space = gj.PointDistribution(femurs[0])
    assert_within_rounding(space.encode(cohort), space.encode(femurs.vertices))
    assert_within_rounding(jax.jit(lambda s: s.encode(cohort))(space), space.encode(cohort))


def test_batched_reading_reports_errors_by_row(mesh_directory, femurs, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_SIZE", 2)
    for name in femurs.names[2:5]:
        (mesh_directory / f"{name}.ply").write_bytes(b"")
    results = [
        *reader.CohortReader(
            reader.Subjects.from_source(mesh_directory), like=femurs[0]
        ).read_batches()
    ]
    assert [row for result in results for row in result.errors] == [2, 3, 4]
    assert results[1].cohort is None
    for result in results[:1] + results[2:]:
        assert_array_equal(result.cohort.vertices, femurs.vertices[result.rows])
