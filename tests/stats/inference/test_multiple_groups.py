import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import f_oneway

import geomjax as gj
from geomjax.stats import compare_multiple_groups

GROUPS = np.arange(30) % 3
SPACE = gj.Euclidean(3)


def compute_scatter(points, design):
    residuals = points - design @ np.linalg.lstsq(design, points)[0]
    return residuals.T @ residuals


def test_scalars_match_one_way_anova(rng):
    points = (rng.normal(size=30) + 0.5 * GROUPS)[:, None] * [1, 0, 0]
    result = compare_multiple_groups(SPACE, points, GROUPS, permutations=1999)
    expected = f_oneway(*points[:, 0].reshape(10, 3).T)
    for test in result.goodall, result.pillai:
        assert_allclose([test.statistic, test.p_parametric], expected, rtol=1e-4)
        assert_allclose(test.p_value, expected.pvalue, atol=0.02)


def test_adjusted_statistics_and_means_match_linear_model(rng):
    age, indicators = rng.normal(GROUPS), np.eye(3)[GROUPS]
    points = rng.normal(size=(30, 3)) + age[:, None] + indicators
    result = compare_multiple_groups(SPACE, points, GROUPS, nuisance=age, permutations=99)
    design = np.column_stack([indicators, age - age.mean()])
    error = compute_scatter(points, design)
    total = compute_scatter(points, np.column_stack([np.ones(30), age]))
    trace = np.trace((total - error) @ np.linalg.inv(total))
    assert result.pillai.degrees == (6, 50)
    assert_allclose(result.pillai.statistic, trace / (2 - trace) * 50 / 6, rtol=1e-4)
    assert_allclose(result.goodall.statistic, (total.trace() / error.trace() - 1) * 13, rtol=1e-4)
    assert_allclose(result.means, np.linalg.lstsq(design, points)[0][:3], atol=1e-5)


def test_contrasts_equal_two_group_tests_with_holm_correction(rng):
    points, persons = rng.normal(size=(30, 3)) + 0.5 * GROUPS[:, None], np.arange(30) % 15
    is_imported = (GROUPS == 2) & (np.arange(30) < 15)  # constant within the first pair
    options = {"persons": persons, "permutations": 499}
    contrasts = compare_multiple_groups(SPACE, points, GROUPS, nuisance=is_imported, **options)[-1]
    rows = GROUPS < 2
    expected = gj.compare_groups(
        SPACE, points[rows], GROUPS[rows], **options | {"persons": persons[rows]}
    )
    assert_allclose(contrasts[0].goodall[:2], expected.goodall[:2], rtol=1e-4)
    assert_allclose(contrasts[0].hotelling[:2], expected.hotelling[:2], rtol=1e-4)
    raw, corrected = np.transpose(sorted((x.goodall.p_value, x.p_goodall) for x in contrasts))
    assert_allclose(corrected, np.minimum(np.maximum.accumulate(raw * [3, 2, 1]), 1))


def test_family_wise_error_is_controlled_beside_distant_group(rng):
    groups, rejections = np.minimum(np.arange(30) // 6, 3), []
    for _ in range(60):
        points = rng.normal(size=(30, 3)) + 20 * (groups == 3)[:, None]
        result = compare_multiple_groups(SPACE, points, groups, permutations=99)
        rejections.append(any(x.p_goodall <= 0.2 for x in result.contrasts if 3 not in x.labels))
    assert 0.03 < np.mean(rejections) < 0.3


def test_invalid_groups_are_rejected(rng):
    points = rng.normal(size=(30, 3))
    with pytest.raises(gj.InputError, match="at least two groups, got 1"):
        compare_multiple_groups(SPACE, points, ["a"] * 30)
    with pytest.raises(gj.InputError, match="The groups b and c cannot be compared"):
        compare_multiple_groups(SPACE, points, ["a"] * 28 + ["b", "c"], permutations=9)
