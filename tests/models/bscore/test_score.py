"""The B-score, against its Euclidean formula and planted effects."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.oracle import (
    align_rigidly,
)
from tests.helpers.rounding import (
    assert_bscores_close,
)


@pytest.fixture(scope="module")
def bscore(femurs, diseased):
    space = gj.FundamentalCoordinates(femurs[0])
    return gj.fit_bscore(space, femurs, diseased, femurs.columns["sex"])


def test_score_rejects_another_vertex_order(bscore, femurs):
    order = np.random.default_rng(0).permutation(150)
    renumbered = gj.Cohort(femurs.vertices[:, order], np.argsort(order)[femurs.faces])
    for shapes in renumbered, renumbered[0]:
        with pytest.raises(gj.InputError, match="other triangles"):
            bscore.score(shapes, "F")


@pytest.mark.parametrize("stratified", [False, True])
def test_pdm_bscore_matches_euclidean_formula(dtype, femurs, diseased, stratified):
    x = np.array([align_rigidly(v, femurs.vertices[0]).ravel() for v in femurs.vertices])
    projections = x @ (x[diseased].mean(0) - x[~diseased].mean(0))
    sex = femurs.columns["sex"] if stratified else np.zeros(12)
    healthy = [projections[~diseased & (sex == label)] for label in sex]
    expected = (projections - np.mean(healthy, axis=1)) / np.std(healthy, axis=1)

    strata = sex if stratified else None
    fitted = gj.fit_bscore(gj.PointDistribution(femurs[0]), femurs, diseased, strata)
    assert_bscores_close(fitted.score(femurs, strata), expected, fitted, multiple=1)


def test_bscore_finds_the_planted_disease_in_new_subjects():
    cohort = gj.datasets.femur_cohort(160, 150, seed=1)
    train, test = cohort[:100], cohort[100:]
    space = gj.FundamentalCoordinates(cohort[0])
    fitted = gj.fit_bscore(space, train, train.columns["severity"] > 0, train.columns["sex"])
    scores = fitted.score(test, test.columns["sex"])
    assert np.corrcoef(scores, test.columns["severity"])[0, 1] > 0.9


def test_bscore_under_jit_and_vmap(bscore, femurs):
    shapes, sex = femurs.vertices, femurs.columns["sex"]
    expected, index = bscore.score(femurs, sex), bscore.stratum_index(sex)
    assert bscore.strata == ("F", "M")
    assert_bscores_close(bscore.score(femurs[1], "M"), expected[1], bscore, same_fit=True)
    assert_bscores_close(bscore.score(shapes, "M")[1::2], expected[1::2], bscore, same_fit=True)
    assert_bscores_close(jax.vmap(bscore.score)(shapes, index), expected, bscore, same_fit=True)
    index[:2] = -1, 2
    assert_bscores_close(
        jax.jit(bscore.score)(shapes, index), [np.nan, np.nan, *expected[2:]], bscore, same_fit=True
    )


def test_invalid_shape_gives_nan_bscore_only_for_its_row(bscore, femurs):
    shapes = femurs.vertices.copy()
    shapes[5, 9] = np.nan
    expected = np.where(np.arange(12) == 5, np.nan, bscore.score(femurs, "F"))
    assert_allclose(bscore.score(shapes, "F"), expected)


@pytest.mark.parametrize(
    ("diseased", "strata", "message"),
    [
        (np.ones(12, bool), None, "at least 2 healthy shapes .* got 0"),
        (np.arange(12) > 0, None, "at least 2 healthy shapes .* got 1"),
        (np.zeros(12, bool), None, "at least 1 diseased"),
        (np.arange(12) % 2, None, "must be boolean"),
        (np.arange(11) > 5, None, "for 12 shapes"),
        (np.arange(12) > 5, ["a"] * 5 + ["b"] * 7, "healthy shapes in stratum 'b' .* got 1"),
        (np.arange(12) > 5, [0.0] * 11 + [np.nan], "Shape 11 has no stratum"),
        (np.arange(12) > 5, "ab", "for 12 shapes"),
    ],
)
def test_fit_bscore_rejects_invalid_labels(femurs, diseased, strata, message):
    with pytest.raises(gj.InputError, match=message):
        gj.fit_bscore(gj.PointDistribution(femurs[0]), femurs, diseased, strata)


@pytest.mark.parametrize(
    ("strata", "message"),
    [(None, "needs each"), ("X", "none of"), (0, "none of"), (["F"], "shape")],
)
def test_scoring_needs_known_strata(bscore, femurs, strata, message):
    with pytest.raises(gj.InputError, match=message):
        bscore.score(femurs, strata)
