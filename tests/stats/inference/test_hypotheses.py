"""Permutation tests: their statistics, their size under the null, and their power."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import geomjax as gj
from geomjax.stats import samples

SUBJECT_COUNT, TRIAL_COUNT = 24, 400
EUCLIDEAN, GROUPS = gj.Euclidean(3), np.arange(SUBJECT_COUNT) < 8


def assert_nominal_level(p_values, level=0.1):
    assert (
        stats.binomtest(int(np.sum(np.array(p_values) <= level)), len(p_values), level).pvalue
        > 0.005
    )


def compute_hotelling_t2(a, b):
    pooled = ((len(a) - 1) * np.cov(a.T) + (len(b) - 1) * np.cov(b.T)) / (len(a) + len(b) - 2)
    difference = a.mean(axis=0) - b.mean(axis=0)
    return difference @ np.linalg.solve(pooled, difference) / (1 / len(a) + 1 / len(b))


def test_univariate_tests_match_students_t(x64, rng):
    x = rng.normal(size=SUBJECT_COUNT) + 0.8 * GROUPS
    outcome, t = (
        gj.compare_groups(gj.Euclidean(), x, GROUPS),
        stats.ttest_ind(x[GROUPS], x[~GROUPS]),
    )
    shuffled = stats.permutation_test(
        (x[GROUPS], x[~GROUPS]), lambda a, b: abs(a.mean() - b.mean()), alternative="greater", rng=0
    )
    for test in outcome.goodall, outcome.hotelling:
        assert_allclose([test.statistic, test.p_parametric], [t.statistic**2, t.pvalue])
        assert_allclose(test.p_value, shuffled.pvalue, atol=0.015)
    assert (outcome.labels, outcome.counts) == ((False, True), (16, 8))
    assert_allclose(outcome.means, [x[~GROUPS].mean(), x[GROUPS].mean()])


def test_f_ratios_with_a_nuisance(x64, rng):
    z, y = rng.normal(size=SUBJECT_COUNT) + GROUPS, rng.normal(size=(SUBJECT_COUNT, 3))
    x = np.column_stack([GROUPS, rng.normal(size=SUBJECT_COUNT)])

    def fit(*columns):
        return np.linalg.lstsq(np.column_stack([np.ones(SUBJECT_COUNT), *columns]), y)

    reduced, full = fit(z)[1].sum(), fit(z, x)[1].sum()
    outcome = gj.regression_test(EUCLIDEAN, y, x, nuisance=z, permutations=9)
    assert_allclose(outcome.statistic, (reduced - full) / 2 / (full / (SUBJECT_COUNT - 4)))
    means = gj.compare_groups(EUCLIDEAN, y, GROUPS, nuisance=z, permutations=9).means
    assert_allclose(means[1] - means[0], fit(z, GROUPS)[0][2])


@pytest.mark.slow
def test_two_group_tests_have_nominal_level_on_kendall_space(rng):
    space, mean = gj.Kendall(4, 2), rng.normal(size=(4, 2))
    results = [
        gj.compare_groups(space.manifold, space.encode(x), GROUPS, permutations=99, seed=seed)
        for seed, x in enumerate(mean + 0.05 * rng.normal(size=(TRIAL_COUNT, SUBJECT_COUNT, 4, 2)))
    ]
    for name in "goodall", "hotelling":
        assert_nominal_level([getattr(result, name).p_value for result in results])
        assert_nominal_level([getattr(result, name).p_parametric for result in results])


@pytest.mark.slow
def test_nuisance_removes_confounding(rng):
    age = rng.normal(size=SUBJECT_COUNT) + 2 * GROUPS
    cohorts = 3 * age[:, None] + rng.normal(size=(TRIAL_COUNT, SUBJECT_COUNT, 3))
    assert gj.regression_test(EUCLIDEAN, cohorts[0], GROUPS).p_value < 0.01
    options = {"nuisance": age, "permutations": 99}
    assert_nominal_level(
        [
            gj.regression_test(EUCLIDEAN, y, GROUPS, **options, seed=i).p_value
            for i, y in enumerate(cohorts)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("within", [False, True], ids=["between persons", "within persons"])
def test_repeated_rows_keep_nominal_level(rng, within):
    persons = rng.permutation(np.repeat(np.arange(16), [2, 4] * 8))
    groups = rng.random(48) < 0.5 if within else persons < 8
    cohorts = 3 * rng.normal(size=(TRIAL_COUNT, 16, 3))[:, persons] + rng.normal(
        size=(TRIAL_COUNT, 48, 3)
    )

    def compute_p_value(y, **options):
        return gj.regression_test(EUCLIDEAN, y, groups, permutations=99, **options).p_value

    assert_nominal_level(
        [compute_p_value(y, persons=persons, seed=i) for i, y in enumerate(cohorts)]
    )
    if within:  # a small effect is detected after removing the variation between persons
        assert compute_p_value(cohorts[0] + 3 * groups[:, None], persons=persons) == 0.01
    else:
        assert np.mean([compute_p_value(y) <= 0.1 for y in cohorts[:50]]) > 0.4
    assert np.isnan(gj.regression_test(EUCLIDEAN, cohorts[0], groups, persons=persons).p_parametric)


@pytest.mark.slow
def test_individual_trends_are_not_a_common_trend(rng):
    persons, time = np.repeat(np.arange(12), 5), np.tile(np.arange(5), 12)
    slopes = rng.normal(size=(TRIAL_COUNT, 12, 3))[:, persons]
    cohorts = slopes * time[:, None] + 0.3 * rng.normal(size=(TRIAL_COUNT, 60, 3))
    options = {"persons": persons, "permutations": 99}
    assert_nominal_level(
        [
            gj.regression_test(EUCLIDEAN, y, time, **options, seed=i).p_value
            for i, y in enumerate(cohorts)
        ]
    )
    small_result = gj.regression_test(EUCLIDEAN, cohorts[0, :20], time[:20], persons=persons[:20])
    assert_allclose(small_result.p_least, 2 / 2**4, atol=0.03)


@pytest.mark.slow
def test_unequal_variances_keep_nominal_level(rng):
    manifold, is_small_group = gj.Euclidean(12), np.arange(40) < 12
    cohorts = rng.normal(size=(TRIAL_COUNT, 40, 12)) * np.where(is_small_group, 4, 1)[:, None]
    options = {"equal_spread": False, "permutations": 99}
    outcome = [
        gj.compare_groups(manifold, y, is_small_group, **options, seed=i)
        for i, y in enumerate(cohorts)
    ]
    assert_nominal_level([result.goodall.p_value for result in outcome])
    assert_nominal_level([result.hotelling.p_value for result in outcome])
    assert (
        gj.compare_groups(
            manifold, cohorts[0] + 3 * is_small_group[:, None], is_small_group, **options
        )[4][1]
        == 0.01
    )


def test_covariation_matches_rv_coefficient_and_has_nominal_level(rng):
    x, y = rng.normal(size=(2, TRIAL_COUNT, SUBJECT_COUNT, 3))
    assert_nominal_level(
        [
            gj.covariation_test(EUCLIDEAN, x[i], y[i], permutations=99, seed=i).p_value
            for i in range(TRIAL_COUNT)
        ]
    )
    outcome, c = (
        gj.covariation_test(EUCLIDEAN, x[0], x[0] + y[0], EUCLIDEAN),
        np.cov(x[0].T, (x[0] + y[0]).T),
    )
    rv = np.sum(c[:3, 3:] ** 2) / np.linalg.norm(c[:3, :3]) / np.linalg.norm(c[3:, 3:])
    assert_allclose(outcome.statistic, rv, rtol=1e-5)
    assert outcome.p_value < 0.01


def test_a_large_cohort_is_tested_in_its_leading_modes(rng, monkeypatch):
    y = rng.normal(size=(SUBJECT_COUNT, 3))
    full_result = gj.regression_test(EUCLIDEAN, y, GROUPS)
    monkeypatch.setattr(samples, "MAX_RESIDENT_ELEMENTS", 0)
    assert_allclose(gj.regression_test(EUCLIDEAN, y, GROUPS)[:3], full_result[:3], rtol=1e-3)


def test_vertex_map_detects_local_effect_and_controls_family_wise_error(rng):
    mean = rng.normal(size=(300, 3))
    space, noise = (
        gj.PointDistribution(gj.Mesh(mean)),
        0.01 * rng.normal(size=(200, SUBJECT_COUNT, 300, 3)),
    )
    maps = [
        gj.vertex_map(space, mean + x, GROUPS, permutations=99, seed=i) for i, x in enumerate(noise)
    ]
    assert_nominal_level([outcome.p_values.min() for outcome in maps])
    assert_allclose(np.mean([outcome.p_uncorrected <= 0.1 for outcome in maps]), 0.1, atol=0.01)

    shapes = mean + noise[0]
    shapes[GROUPS, 280:285, 2] += 0.06
    outcome = gj.vertex_map(space, shapes, GROUPS, permutations=999)
    assert np.flatnonzero(outcome.p_values < 0.01).tolist() == [*range(280, 285)]
    assert_allclose(outcome.effects[0, 280:285], np.tile([0, 0, 0.06], (5, 1)), atol=0.015)
    aligned = np.asarray(gj.procrustes(shapes, mean).vertices, float)
    t2 = np.array([compute_hotelling_t2(x[GROUPS], x[~GROUPS]) for x in aligned.swapaxes(0, 1)])
    assert_allclose(outcome.statistics, t2 / (t2 + SUBJECT_COUNT - 2), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": np.arange(SUBJECT_COUNT) % 3}, "two groups, got 3"),
        ({"groups": GROUPS[1:]}, "23 group labels"),
        ({"nuisance": 2.0 * GROUPS}, "collinear"),
        ({"permutations": 0}, "at least 1"),
        ({"n_modes": 4}, "from 1 to 3"),
        (
            {
                "persons": np.where(
                    GROUPS, np.arange(SUBJECT_COUNT), np.arange(SUBJECT_COUNT) // 2 + SUBJECT_COUNT
                )
            },
            "No permutation",
        ),
        (
            {
                "persons": np.where(
                    GROUPS, np.arange(SUBJECT_COUNT), np.arange(SUBJECT_COUNT) // 2 + SUBJECT_COUNT
                ),
                "nuisance": np.arange(SUBJECT_COUNT) % 5,
            },
            "No permutation",
        ),
        ({"seed": -1}, "seed"),
        ({"points": np.ones((SUBJECT_COUNT, 3))}, "do not vary"),
    ],
)
def test_compare_groups_rejects_invalid_designs(rng, options, cause):
    with pytest.raises(gj.InputError, match=cause):
        gj.compare_groups(
            EUCLIDEAN, **{"points": rng.normal(size=(SUBJECT_COUNT, 3)), "groups": GROUPS} | options
        )
