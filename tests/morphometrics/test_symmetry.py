import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial import procrustes
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.morphometrics import (
    SymmetryComponents,
    compute_symmetry_anova,
    decompose_matching_symmetry,
    decompose_object_symmetry,
)

PAIRS, COUNTERPARTS = [[0, 1], [2, 3]], [1, 0, 3, 2, 4, 5, 6]
SKULL = np.array(
    [[-1, 0, 0], [1, 0, 0], [-2, 2, 1], [2, 2, 1], [0, 3, 0], [0, -1, 2], [0, 1, -1]], float
)


def apply_random_poses(shapes):
    rotations = Rotation.random(len(shapes), rng=0).as_matrix()
    return shapes @ rotations * np.arange(1, len(shapes) + 1)[:, None, None] + 100


def test_object_symmetry_has_klingenberg_dimensions_and_procrustes_distances(rng):
    shapes = apply_random_poses(rng.normal(SKULL, 0.01, (24, 7, 3)))
    components = decompose_object_symmetry(shapes, PAIRS)
    assert components.dimensions == (3 * 2 + 2 * 3 - 4, 3 * 2 + 3 - 3)
    parts = components.symmetric - components.mean, components.asymmetric
    ranks = [np.linalg.matrix_rank(x.reshape(24, -1), 1e-9) for x in parts]
    assert tuple(ranks) == components.dimensions
    assert_allclose(components.symmetric[:, COUNTERPARTS] * [-1, 1, 1], components.symmetric)
    expected = [procrustes(x, x[COUNTERPARTS])[2] ** 0.5 for x in shapes]  # it allows reflections
    assert_allclose(2 * np.linalg.matrix_norm(components.asymmetric), expected, rtol=1e-3)


def test_matching_anova_equals_two_way_anova(rng):
    individuals = rng.normal(SKULL, 0.02, (6, 1, 1, 7, 3))
    sides = rng.normal(individuals, 0.01, (6, 2, 1, 7, 3))
    sides[:, 0, :, 4, 1] += 0.05
    shapes = apply_random_poses(rng.normal(sides, 0.003, (6, 2, 4, 7, 3)).reshape(-1, 7, 3))
    left, right = shapes.reshape(6, 2, 4, 7, 3).transpose(1, 2, 0, 3, 4).reshape(2, 24, 7, 3)
    components = decompose_matching_symmetry(left * [1, -1, 1], right)
    assert_allclose(
        decompose_matching_symmetry(left, right).fluctuating.std(),
        components.fluctuating.std(),
        rtol=1e-4,
    )
    anova = compute_symmetry_anova(components, [*"abcdef"] * 4, permutations=999)

    aligned = np.array([procrustes(components.mean, x)[1] for x in shapes]).reshape(6, 2, 4, -1)
    aligned -= aligned.mean(axis=(0, 1, 2))
    cells = aligned.mean(axis=2, keepdims=True)
    rows, columns = cells.mean(axis=1, keepdims=True), cells.mean(axis=0, keepdims=True)
    effects = rows, columns, cells - rows - columns, aligned - cells
    expected = [np.sum(np.broadcast_to(x, aligned.shape) ** 2) for x in effects]
    assert_allclose([*anova.sums_of_squares.values()], expected, rtol=2e-3)
    assert [*anova.degrees.values()] == [5 * 14, 14, 5 * 14, 36 * 14]
    f = expected[1] / 14 / (expected[2] / 70)
    assert_allclose(anova.directional.statistic, f, rtol=3e-3)
    assert_allclose(anova.directional.p_parametric, stats.f.sf(f, 14, 70), rtol=0.05)
    assert anova.directional.p_least == 1 / 32
    assert_allclose(anova.directional.p_value, 1 / 32, atol=0.02)
    assert anova.fluctuating.p_value == 0.001


def test_p_values_are_uniform_under_null_hypothesis(rng):
    p_values = []
    for seed in range(200):
        parts = rng.normal(size=(2, 20, 3, 2))
        components = SymmetryComponents(np.zeros((3, 2)), *parts, (6, 6), True)
        anova = compute_symmetry_anova(components, np.arange(20) // 2, permutations=49, seed=seed)
        tests = anova.directional, anova.fluctuating
        p_values.append([p for test in tests for p in (test.p_value, test.p_parametric)])
    assert stats.kstest(p_values, "uniform").pvalue.min() > 0.001


def test_invalid_argument_raises_error(rng):
    for pairs, message in ([[0, 0]], "distinct"), ([0, 1], "distinct"), ([[0, 7]], "0 to 6"):
        with pytest.raises(gj.InputError, match=message):
            decompose_object_symmetry([SKULL], pairs)
    with pytest.raises(gj.InputError, match="one shape"):
        decompose_matching_symmetry([SKULL], [SKULL, SKULL])
    components = SymmetryComponents(SKULL, *rng.normal(size=(2, 3, 7, 3)), (8, 6), False)
    assert compute_symmetry_anova(components, permutations=9).fluctuating is None
    for individuals, message in ([1, 1, 2], "same number"), ([1, 1, 1], "at least 2"):
        with pytest.raises(gj.InputError, match=message):
            compute_symmetry_anova(components, individuals)
    with pytest.raises(gj.InputError, match="same in all individuals"):
        compute_symmetry_anova(components._replace(asymmetric=np.zeros((3, 7, 3))))


def test_dysplastic_hips_are_more_asymmetric(data):
    with np.load(data / "hip_xrays/landmarks.npz") as hips:
        landmarks, grades = hips["landmarks"], hips["ihdi"]
    components = decompose_object_symmetry(landmarks, [[i, i + 4] for i in range(4)])
    sizes = np.linalg.matrix_norm(components.fluctuating)
    is_unilateral = grades[:, 0] != grades[:, 1]
    assert np.median(sizes[is_unilateral]) > 1.5 * np.median(sizes[~is_unilateral])
