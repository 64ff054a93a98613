"""Calls under `jit` and in worker processes agree with plain calls, or name the cause."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_validate

import geomjax as gj
from tests.helpers.marks import mark_slow
from tests.helpers.rounding import assert_bscores_close, assert_within_rounding


@pytest.mark.parametrize(
    "labels",
    [
        (1, 2),
        ("F", "M"),
        *(
            mark_slow(labels)
            for labels in [(7, -3), (1.0, 2.0), (0.5, 1.5), (True, False), ("1", "2"), (0, "x")]
        ),
    ],
)
def test_traced_strata_select_the_same_stratum(femurs, diseased, labels):
    strata = [labels[0] if sex == "F" else labels[1] for sex in femurs.columns["sex"]]
    bscore = gj.fit_bscore(gj.PointDistribution(femurs[0]), femurs, diseased, strata)
    expected, score = bscore.score(femurs, strata), jax.jit(gj.BScore.score)
    traced_forms = [bscore.stratum_index(strata)]
    if not any(isinstance(label, str) for label in labels):
        traced_forms.append(np.array(strata))
    if labels in [(1, 2), ("1", "2")]:
        assert_array_equal(traced_forms[0], np.array(strata, int))
        assert_array_equal(bscore.score(femurs, traced_forms[0]), expected)
    for traced in traced_forms:
        assert_bscores_close(
            score(bscore, femurs.vertices, traced), expected, bscore, same_fit=True
        )
    [shape] = gj.disease_sequence(bscore, [2.0], labels[0]).vertices
    assert_bscores_close(bscore.score(shape, labels[0]), 2, bscore)
    assert np.isnan(score(bscore, femurs.vertices, np.full(12, 9))).all()


HOST_CALLS = {
    "align_surface": lambda m, x, y: gj.align_surface(
        m.space.reference.with_vertices(x[0]), m.space.reference
    ),
    "register": lambda m, x, y: gj.register([gj.Mesh(x[0], m.space.faces)]),
    "remesh": lambda m, x, y: gj.remesh(gj.Mesh(x[0], m.space.faces), 50),
    "fit_deformation_atlas": lambda m, x, y: gj.fit_deformation_atlas(gj.Cohort(x)),
    "heldout_bscores": lambda m, x, y: gj.heldout_bscores(m.space, x, y),
    "outlyingness": lambda m, x, y: gj.outlyingness(m, x),
    "evaluate": lambda m, x, y: gj.evaluate(m.space, x),
    "vertex_map": lambda m, x, y: gj.vertex_map(m.space, x, y),
    "classify": lambda m, x, y: gj.classify(x[:, 0], y),
    "separation": lambda m, x, y: gj.separation(x[:, 0, 0], y),
    "fit_risk": lambda m, x, y: gj.fit_risk(x[:, 0, 0], y),
    "sammon": lambda m, x, y: gj.sammon(x[:, 0]),
    "scatter": lambda m, x, y: gj.viz.scatter(x[:, 0]),
}


@pytest.fixture(scope="module")
def model(femurs):
    return gj.fit_model(gj.PointDistribution(femurs[0]), femurs)


@pytest.mark.parametrize("name", HOST_CALLS)
def test_host_only_function_names_itself_under_jit(name, model, femurs, diseased):
    with pytest.raises(gj.InputError, match=f"{name} runs on the host"):
        jax.jit(lambda x: HOST_CALLS[name](model, x, diseased))(femurs.vertices)


def test_host_only_function_takes_concrete_arguments_under_jit(model, femurs):
    result = jax.jit(lambda factor: factor * gj.outlyingness(model, femurs))(2.0)
    assert_allclose(result, 2 * gj.outlyingness(model, femurs), rtol=1e-6)


@pytest.mark.slow
def test_shape_scores_keep_float64_in_worker_processes(x64):
    rng = np.random.default_rng(0)
    shapes = 10 * rng.normal(size=(5, 2)) + rng.normal(size=(12, 5, 2))
    estimator = gj.ShapeScores(gj.Kendall(gj.Mesh(shapes[0])), 2)
    results = cross_validate(
        estimator, shapes, cv=2, n_jobs=2, scoring=lambda *_: 0.0, return_estimator=True
    )
    scores = results["estimator"][0].transform(shapes)
    assert scores.dtype == np.float64
    assert_within_rounding(scores, estimator.fit(shapes[6:]).transform(shapes), 1)
