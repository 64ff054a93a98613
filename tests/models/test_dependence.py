"""Repeated shapes and repeated identifiers, in folds and permutation tests."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.cli import main
from geomjax.io.cohort.subjects import Subjects
from geomjax.pipelines.common.identifiers import check_independent_rows
from geomjax.stats.inference.duplicates import merge_duplicates

PERSONS = np.arange(48) % 24


@pytest.fixture(scope="module")
def rescans():
    """Each of 24 femurs twice: the second time in another pose, and with 0.1 mm of noise."""
    cohort, rng = gj.datasets.femur_cohort(24, 150), np.random.default_rng(0)
    rotations = Rotation.random(24, rng=rng).as_matrix()
    second = cohort.vertices @ rotations + rng.normal(0, 0.1, cohort.vertices.shape)
    return gj.Cohort(np.concatenate([cohort.vertices, second]), cohort.faces)


@pytest.fixture(scope="module")
def labels():
    return np.random.default_rng(0).permutation(np.arange(24) < 12)[PERSONS]


def test_rescans_share_a_block_and_join_persons(rescans):
    assert_array_equal(gj.group_dependent_rows(rescans), PERSONS)
    assert_array_equal(gj.group_dependent_rows(rescans[:24]), np.arange(24))
    persons = np.where(np.arange(48) == 25, 0, np.arange(48))  # links the blocks of rows 0 and 1
    assert_array_equal(gj.group_dependent_rows(rescans, persons), np.maximum(PERSONS - 1, 0))


@pytest.mark.parametrize("dimension", [2, 3, 8, 100])
@pytest.mark.parametrize("row_count", [10, 60, 1000])
def test_independent_rows_are_rarely_merged(dimension, row_count):
    rng = np.random.default_rng(0)
    cohorts = rng.normal(size=(20, row_count, dimension)) / np.arange(1, dimension + 1)
    assert np.mean([row_count - 1 - merge_duplicates(rows).max() for rows in cohorts]) <= 0.3


@pytest.mark.parametrize(("person_count", "copy_count"), [(12, 10), (30, 25)])
def test_large_sets_of_inexact_copies_are_merged(person_count, copy_count):
    rng, persons = np.random.default_rng(0), np.arange(person_count).repeat(copy_count)
    rows = rng.normal(size=(person_count, 30))[persons] + rng.normal(0, 0.02, (len(persons), 30))
    assert_array_equal(merge_duplicates(rows), persons)


def test_exact_copies_are_merged_at_any_multiplicity():
    rows = np.random.default_rng(0).normal(size=(4, 3))
    assert_array_equal(merge_duplicates(np.tile(rows, (20, 1))), np.arange(80) % 4)


def test_analyses_treat_rescans_as_stated_persons(rescans, labels):
    space = gj.PointDistribution(rescans[0])
    points, scores = space.encode(rescans), gj.fit_model(space, rescans).scores(rescans)
    for analyse in (
        lambda **options: gj.heldout_bscores(space, rescans, labels, **options),
        lambda **options: gj.classify(scores, labels, shares=0.8, repeats=10, **options).accuracies,
        lambda **options: gj.compare_groups(
            space.manifold, points, labels, permutations=199, **options
        )[-1][1],
        lambda **options: gj.regression_test(
            space.manifold, points, labels, permutations=199, **options
        )[1],
        lambda **options: gj.covariation_test(
            space.manifold, points, 1.0 * labels, permutations=199, **options
        )[1],
        lambda **options: (
            gj.vertex_map(space, rescans, labels, permutations=199, **options).p_values
        ),
    ):
        assert_array_equal(analyse(), analyse(persons=PERSONS))


def test_generalisation_is_unchanged_by_listing_each_shape_twice(femurs):
    space, duplicated = gj.PointDistribution(femurs[0]), np.tile(femurs.vertices, (2, 1, 1))
    expected, actual = (
        gj.evaluate(space, gj.Cohort(x, femurs.faces), [1, 8], n_samples=1, atlas=False)
        for x in (femurs.vertices, duplicated)
    )
    assert_allclose(actual.generalisation["distance"], expected.generalisation["distance"], 1e-4)


def test_commands_require_person_for_a_repeated_identifier(rescans, labels, tmp_path, capsys):
    path = tmp_path / "s.npz"
    np.savez(path, vertices=rescans.vertices, faces=rescans.faces, kl=1 * labels, patient=PERSONS)
    common = [str(path), "--space=pdm", "--group=kl", "--out", str(tmp_path / "out")]
    groups = ["--healthy=0", "--diseased=1"]
    for command, options in (
        ("fit", groups),
        ("classify", groups),
        ("risk", groups),
        ("compare", []),
    ):
        assert main([command, *common, *options]) == 1
        assert "Pass --person patient, or --independent-rows" in capsys.readouterr().err

    p_values = []
    for option in "--person=patient", "--independent-rows":
        assert main(["compare", *common, option, "--permutations=199"]) == 0
        table = np.genfromtxt(tmp_path / "out/comparison.csv", delimiter=",", names=True)
        p_values.append(table["p_value"])
    assert "Repeats" in capsys.readouterr().out
    assert_allclose(*p_values)
    assert np.min(p_values) > 0.05


@pytest.mark.parametrize(
    ("name", "values", "is_identifier"),
    [
        *((name, PERSONS, True) for name in ("ID", "PatientID", "subject no.", "oai_id", "RID")),
        ("mouse", PERSONS % 3, True),
        ("unnamed", [f"P{i:03}" for i in PERSONS], True),
        ("unnamed", 9000000 + 17 * PERSONS, True),
        ("patient_id", range(48), False),
        ("patient_id", [7] * 48, False),
        ("patient_id", [*range(40), *["NA"] * 8], False),
        *(
            (name, PERSONS, False)
            for name in ("age", "patient_age", "site_id", "visit_no", "dose_no")
        ),
        ("unnamed", PERSONS, True),
        ("bmi", 20 + PERSONS**2 % 17, False),
        ("case", PERSONS % 2, False),
        ("study_id", PERSONS % 2, False),
        ("scan_date", 20200100 + PERSONS, False),
        ("kl", [f"KL{i % 5}" for i in PERSONS], False),
    ],
)
def test_identifier_columns_are_detected(name, values, is_identifier, tmp_path):
    columns = {"file": [f"{i}.ply" for i in range(48)], name: [*map(str, values)]}
    try:
        check_independent_rows(Subjects(tmp_path, columns), ["kl"])
    except gj.InputError:
        assert is_identifier
    else:
        assert not is_identifier
