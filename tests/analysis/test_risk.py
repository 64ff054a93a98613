"""Separation, risk, grades and changes, against SciPy and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression

import geomjax as gj


@pytest.fixture
def trial():
    rng = np.random.default_rng(0)
    scores = rng.normal(2, 3, 300)
    return scores, rng.random(300) < 1 / (1 + np.exp(2 - 0.4 * scores))


def test_separation_matches_mann_whitney(trial):
    scores, outcome = (x[:60] for x in trial)
    result = gj.separation(scores, outcome, cross_validated=False)
    test = stats.mannwhitneyu(
        scores[outcome], scores[~outcome], method="asymptotic", use_continuity=False
    )
    assert_allclose(result.auc.value, test.statistic / outcome.sum() / (~outcome).sum())
    assert_allclose(result.p_value, test.pvalue)
    assert gj.separation([0, 1, 1, 2], np.arange(4) > 1).auc.value == 3.5 / 4


def test_risk_matches_logistic_regression(trial):
    scores, outcome = trial
    risk = gj.fit_risk(1e6 * scores, outcome, cross_validated=False)
    peer = LogisticRegression(alpha=0, tol=1e-10).fit(scores[:, None], outcome)
    p = peer.predict_proba(scores[:, None])[:, 1]
    assert_allclose(risk.at(1e6 * scores)[0], p, rtol=1e-5)
    x = np.column_stack([np.ones(300), 1e6 * scores])
    assert_allclose(risk.covariance, np.linalg.inv(x.T * p * (1 - p) @ x), rtol=1e-4)


def test_repeated_rows_do_not_narrow_intervals(trial):
    single = gj.fit_risk(*trial)
    tripled = gj.fit_risk(*(np.repeat(x, 3) for x in trial), persons=np.arange(900) // 3)
    assert_allclose(tripled.odds_ratio, single.odds_ratio, rtol=0.02)
    assert_allclose(tripled.separation.auc, single.separation.auc, atol=1e-3)


def test_complete_separation_uses_firth_penalty():
    """For a 2x2 table, Firth's penalty adds ½ to every cell."""
    risk = gj.fit_risk([0] * 4 + [1] * 6, np.arange(10) >= 4)
    assert risk.penalised
    assert_allclose(risk.odds_ratio.value, (4.5 * 6.5) / (0.5 * 0.5))
    assert 0.4 < risk.separation.auc.low < risk.separation.auc.high == 1


@pytest.mark.parametrize("overlap", [1e-9, 1e-4, 1e-2])
def test_near_separation_takes_the_penalised_estimate(overlap):
    scores = np.r_[np.linspace(-3, -1, 20), overlap, 0, np.linspace(1, 3, 20)]
    outcome, design = np.arange(42) >= 21, np.column_stack([np.ones(42), scores])

    def compute_firth_loss(beta):
        risks = special.expit(design @ beta)
        information = design.T * (risks * (1 - risks)) @ design
        return -stats.bernoulli.logpmf(outcome, risks).sum() - np.linalg.slogdet(information)[1] / 2

    expected = optimize.minimize(compute_firth_loss, [0.0, 1.0]).x
    risk = gj.fit_risk(scores, outcome)
    assert risk.penalised
    assert_allclose(risk.coefficients, expected, atol=1e-4)
    assert 1 < risk.odds_ratio.low < risk.odds_ratio.high < 1000


def test_grades_have_equal_histogram_weight(trial):
    scores, grade = trial[0], np.where(np.arange(300) < 20, "10", "2")
    result = gj.by_grade(scores, grade, cross_validated=False)
    assert (result.labels, result.counts.tolist()) == (["2", "10"], [280, 20])
    assert_allclose(result.shares.sum(axis=1), 0.5)
    assert_allclose(result.means[1][1:], stats.ttest_1samp(scores[:20], 0).confidence_interval())


def test_changes_separate_persons_and_sides():
    persons, sides = [*"aaaaabbc"], [*"LRLRLRRL"]
    months, scores = [24, 0, 0, 12, 12, 0, 6, 0], [3.0, 5, 1, 4, 2.6, 0, 3, 9]
    result = gj.changes(scores, persons, months, sides=sides)
    assert_array_equal([result.first, result.last], [[2, 1, 5], [0, 3, 6]])
    assert_allclose([result.change, result.rate], [[2, -1, 3], [1 / 12, -1 / 12, 0.5]])
    with pytest.raises(gj.InputError, match="two shapes at one visit"):
        gj.changes(scores, persons, months)
