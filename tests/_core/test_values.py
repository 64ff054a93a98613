"""Missing values, numbers and labels in the columns of a subject table."""

import csv

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.tables import write_table
from geomjax.pipelines.common.covariates import Covariates
from geomjax.pipelines.common.labels import (
    find_unknown,
    parse_groups,
    parse_persons,
    parse_strata,
    parse_times,
)


@pytest.fixture
def create_subjects(tmp_path):
    def create(cells, separator=",", other=None):
        rows = [[f"s{i}.ply", cell, other or "a"] for i, cell in enumerate(cells)]
        with (tmp_path / "t.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([["file", "value", "other"], *rows])
        return Subjects.from_source(tmp_path / "t.csv")

    return create


@pytest.mark.parametrize(
    ("cells", "separator", "other", "expected"),
    [
        (["1,042", "887"], "\t", None, [1042, 887]),
        (["1,042", "887"], ",", None, [1042, 887]),
        (["1,042", "887"], ";", None, [1042, 887]),
        (["1,042", "12,345,678"], ";", None, [1042, 12345678]),
        (["1,042", "1,042.5"], ",", None, [1042, 1042.5]),
        (["1,042", "2,310"], "\t", "61.5", [1042, 2310]),
        (["1,042", "2,310"], "\t", "61,5", [1.042, 2.31]),
        (["1,042", "2,310"], ";", None, [1.042, 2.31]),
        (["1,042", "0,887"], "\t", None, [1.042, 0.887]),
        (["1,042", "2,5"], ",", None, [1.042, 2.5]),
        (["1.042", "887"], ";", "61,5", [1042, 887]),
        (["1.042", "887"], ",", None, [1.042, 887]),
        (["1.042", "2.310,5"], ";", None, [1042, 2310.5]),
        (["1\u00a0042,5", "1'042", "−3", "１２"], ";", None, [1042.5, 1042, -3, 12]),
        (["56%", "7,5 %", "1E+01", "NULL"], ";", None, [56, 7.5, 10, np.nan]),
        (["61", "-999", "?", "9999"], ",", None, [61, np.nan, np.nan, np.nan]),
        (["180", "999"], ",", None, [180, 999]),
    ],
)
def test_numbers_follow_their_column(create_subjects, tmp_path, cells, separator, other, expected):
    subjects = create_subjects(cells, separator, other)
    assert_array_equal(parse_times(subjects, "value"), expected)
    write_table(tmp_path / "copy.csv", subjects.columns)
    assert_array_equal(parse_times(Subjects.from_source(tmp_path / "copy.csv"), "value"), expected)


@pytest.mark.parametrize(
    ("cells", "separator", "other", "message"),
    [
        (["3", "1,042"], "\t", None, "line 3: '1,042' may be 1.042 or 1042; write"),
        (["887", "1,042"], ";", "61,5", "line 3: '1,042' may be"),
        (["1.5", "2,125"], ";", None, "line 3: '2,125' may be"),
        (["1.042", "887"], ";", None, "line 2: '1.042' may be"),
        (["56%", "0.61"], ",", None, "'0.61' is among percentages"),
    ],
)
def test_ambiguous_numbers_raise_when_used(create_subjects, cells, separator, other, message):
    subjects = create_subjects(cells, separator, other)
    assert subjects.get_column("value") == cells
    with pytest.raises(gj.InputError, match=message):
        Covariates(subjects, ["value"])


@pytest.mark.parametrize(
    "text",
    ["", "NA", "N/A", "n.a.", "NULL", "?", ".", "-", "nan", "<NA>", "#N/A", "#DIV/0!", "None"],
)
@pytest.mark.parametrize("labels", [["0", "1"], ["F", "M"]])
def test_missing_values_are_no_stratum_or_outcome(create_subjects, text, labels):
    assert find_unknown([*labels, text]).tolist() == [False, False, True]
    strata, errors = parse_strata(create_subjects([*labels, text]), "value")
    assert (strata.tolist(), [*errors]) == ([*labels, None], [2])


@pytest.mark.parametrize("cells", [["None", "Mild", "Severe"], ["+", "-"], ["+/+", "-/-"]])
def test_labels_that_resemble_missing_values_are_strata(create_subjects, cells):
    strata, errors = parse_strata(create_subjects(cells), "value")
    assert (strata.tolist(), errors) == (cells, {})


def test_named_group_is_never_missing(create_subjects):
    groups = parse_groups(create_subjects(["NA", "1E+00", "1.0", "?"]), "value", ["na"], ["1"])
    assert (groups.healthy.tolist(), groups.diseased.tolist()) == ([1, 0, 0, 0], [0, 1, 1, 0])


def test_equal_numbers_are_one_stratum(create_subjects):
    strata, _ = parse_strata(
        create_subjects(["1", "1E+00", "10", "1e1", "0.50", ".5", "01"]), "value"
    )
    assert strata.tolist() == ["1", "1", "10", "10", "0.50", "0.50", "01"]


def test_saved_strata_keep_their_meaning(create_subjects):
    known = ["NA", "1", "1E+00", "'+/+", 2]
    strata, errors = parse_strata(
        create_subjects(["na", "1.0", "1E+00", "+/+", "2e0"]), "value", known
    )
    assert (strata.tolist(), errors) == (known, {})


def test_distinct_identifiers_stay_distinct(create_subjects):
    cells = ["1E5", "100000", "1.1", "1.10", "007", "7", "9" * 18, "9" * 17 + "8", "999"]
    persons, errors = parse_persons(create_subjects([*cells, "7.0", "7E+00"]), "value")
    assert (len(set(persons)), errors) == (len(cells), {})
    _, errors = parse_persons(create_subjects(["1.23457E+11", "NULL", "12"]), "value")
    assert [*errors] == [0, 1]
