"""Held-out B-scores, against refitting and permuted labels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from geomjax.models.bscore.folds import draw_partitions
from geomjax.models.bscore.grouping import validate_grouping
from geomjax.models.bscore.heldout import cross_validate
from geomjax.models.bscore.score import find_bscore
from tests.helpers.marks import mark_slow
from tests.helpers.rounding import assert_bscores_close


def compute_refitted_scores(space, cohort, diseased, strata, folds):
    scores = np.empty(len(cohort))
    for fold in range(5):
        in_fold = folds == fold
        bscore = gj.fit_bscore(space, cohort, diseased, strata, weights=1.0 * ~in_fold)
        scores[in_fold] = bscore.score(cohort[in_fold], strata[in_fold])
    return scores


@pytest.mark.parametrize("subject_count", [24, mark_slow(2100)])
def test_heldout_scores_are_those_of_fits_without_each_fold(subject_count):
    cohort = gj.datasets.femur_cohort(subject_count, 150)
    diseased, sex = cohort.columns["group"] == "diseased", cohort.columns["sex"]
    space, persons = gj.FundamentalCoordinates(cohort[0]), np.arange(subject_count) // 3
    grouping = validate_grouping(diseased, sex, subject_count)
    partitions = draw_partitions(grouping, persons)
    bscore = find_bscore(space, cohort, grouping)
    scores, folds = cross_validate(space, cohort, grouping, partitions)
    assert (folds.reshape(-1, 3) == folds[::3, None]).all()
    assert np.ptp(np.bincount(folds[::3])) <= 1
    assert_bscores_close(
        scores, compute_refitted_scores(space, cohort, diseased, sex, folds), bscore, multiple=4
    )


@pytest.fixture(scope="module")
def size_dominated():
    """In PDM without strata, single random partitions give AUCs from 0.44 to 0.86."""
    cohort = gj.datasets.femur_cohort(60, 150)
    return gj.PointDistribution(cohort[0]), cohort.vertices, cohort.columns["group"] == "diseased"


def test_heldout_scores_do_not_depend_on_row_order_or_unit(size_dominated):
    space, shapes, diseased = size_dominated
    expected = gj.heldout_bscores(space, shapes, diseased)
    bscore = gj.fit_bscore(space, shapes, diseased)
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(60)
        scores = gj.heldout_bscores(space, shapes[order], diseased[order])
        assert_bscores_close(scores, expected[order], bscore)
    in_metres = gj.heldout_bscores(space.with_reference(shapes[0] / 1000), shapes / 1000, diseased)
    assert_bscores_close(in_metres, expected, bscore)


@pytest.mark.slow
@pytest.mark.parametrize("max_elements", [2**24, 2**14], ids=["exact", "sketched"])
def test_heldout_auc_is_stable_over_seeds(size_dominated, max_elements, monkeypatch):
    monkeypatch.setattr("geomjax.models.bscore.folds._MAX_ELEMENTS", max_elements)
    diseased = size_dominated[2]
    scores = (gj.heldout_bscores(*size_dominated, seed=seed) for seed in range(8))
    assert np.ptp([gj.separation(s, diseased).auc.value for s in scores]) < 0.05


@pytest.mark.slow
def test_permuted_labels_keep_chance_and_coverage_when_size_dominates(size_dominated):
    (space, shapes, diseased), rng = size_dominated, np.random.default_rng(0)
    labellings = (rng.permutation(diseased) for _ in range(60))
    aucs = [gj.separation(gj.heldout_bscores(space, shapes, y), y).auc for y in labellings]
    value, low, high = np.transpose(aucs)
    assert abs(value.mean() - 0.5) < 0.04
    assert np.mean((low < 0.5) & (high > 0.5)) >= 0.95


@pytest.mark.slow
def test_permuted_labels_give_chance_auc_with_near_duplicates():
    rng = np.random.default_rng(0)
    base = gj.datasets.femur_cohort(1, 150)[0]
    space, persons = gj.PointDistribution(base), np.arange(40) // 2
    shapes = (
        base.vertices + rng.normal(size=(20, 150, 3))[persons] + 0.1 * rng.normal(size=(40, 150, 3))
    )
    training_aucs, without_persons, heldout_aucs = [], [], []
    for _ in range(30):
        is_diseased = rng.permutation(np.arange(20) < 10)[persons]
        training_aucs.append(
            gj.separation(
                gj.fit_bscore(space, shapes, is_diseased).score(shapes), is_diseased
            ).auc.value
        )
        without_persons.append(
            gj.separation(gj.heldout_bscores(space, shapes, is_diseased), is_diseased).auc.value
        )
        heldout = gj.heldout_bscores(space, shapes, is_diseased, persons=persons)
        heldout_aucs.append(gj.separation(heldout, is_diseased, persons=persons).auc)
    value, low, high = np.transpose(heldout_aucs)
    assert np.mean(training_aucs) > 0.9
    assert_array_equal(without_persons, value)
    assert abs(value.mean() - 0.5) < 0.08
    assert np.mean((low < 0.5) & (high > 0.5)) >= 0.9


def test_heldout_rejects_too_few_persons(femurs, diseased):
    with pytest.raises(gj.InputError, match="Too few persons are diseased"):
        gj.heldout_bscores(
            gj.PointDistribution(femurs[0]),
            femurs,
            diseased,
            persons=diseased * 9 + ~diseased * np.arange(10, 22),
        )


@pytest.mark.slow
def test_permuted_labels_inflate_training_auc_but_not_heldout_auc(data):
    cohort = gj.read_cohort(data / "condyles/subjects.csv")
    space, rng = gj.PointDistribution(cohort[0]), np.random.default_rng(0)
    training_aucs, heldout = [], []
    for _ in range(30):
        is_diseased = rng.permutation(cohort.columns["group"] == "OA")
        training_aucs.append(
            gj.separation(
                gj.fit_bscore(space, cohort, is_diseased).score(cohort), is_diseased
            ).auc.value
        )
        heldout.append(
            gj.separation(gj.heldout_bscores(space, cohort, is_diseased), is_diseased).auc.value
        )
    assert np.mean(training_aucs) > 0.7
    assert abs(np.mean(heldout) - 0.5) < 0.08


@pytest.mark.slow
def test_heldout_scores_do_not_depend_on_row_order_beyond_the_sample_size():
    cohort = gj.datasets.femur_cohort(1200, 150)[:400]
    shapes, sex = cohort.vertices[:, ::12], cohort.columns["sex"]
    space, diseased = gj.Kendall(gj.Mesh(shapes[0])), cohort.columns["group"] == "diseased"
    expected = gj.heldout_bscores(space, shapes, diseased, sex)
    for seed in range(5):
        order = np.random.default_rng(seed).permutation(400)
        scores = gj.heldout_bscores(space, shapes[order], diseased[order], sex[order])
        np.testing.assert_allclose(scores, expected[order], atol=1e-3)


def test_fit_bscore_names_invalid_healthy_shape_of_zero_weight(size_dominated):
    space, shapes, diseased = size_dominated
    index = np.flatnonzero(~diseased)[3]
    shapes, weights = shapes.copy(), 1.0 * (np.arange(len(shapes)) != index)
    shapes[index] = np.nan
    with pytest.raises(gj.BadSubjects, match=f"shape {index}"):
        gj.fit_bscore(space, shapes, diseased, weights=weights)
