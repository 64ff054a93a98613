"""Tables with a row per landmark or per coordinate."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from tests.helpers.landmark_tables import IDS, NAMES, write_rows


@pytest.mark.parametrize(
    ("specimen", "landmark"),
    [("specimen_id", "coord_id"), ("id", "lm"), ("wing", "name"), ("File", "Point"), ("id", None)],
)
@pytest.mark.parametrize("by_landmark", [False, True])
def test_long_tables(tmp_path, table_shapes, specimen, landmark, by_landmark):
    pairs = sorted(np.ndindex(table_shapes.shape[:2]), key=lambda pair: pair[by_landmark])
    if landmark:
        pairs[-2:] = pairs[:-3:-1]
    rows = [
        [row, IDS[i], NAMES[j] * bool(landmark), *table_shapes[i, j], "FM"[i % 2]]
        for row, (i, j) in enumerate(pairs)
    ]
    header = ["", specimen, landmark or "note", *"xyz"[: table_shapes.shape[2]], "sex"]
    cohort = gj.read_cohort(write_rows(tmp_path / "t.csv", [header, *rows]))
    assert_array_equal(cohort.vertices, table_shapes)
    assert cohort.columns["sex"].tolist() == [*"FMFMF"]
    assert cohort.landmark_labels == (NAMES if landmark else ())


def test_long_table_with_visits_and_invalid_specimens(tmp_path, table_shapes):
    rows = [
        [IDS[i // 2], i % 2, j + 1, *table_shapes[i, j]]
        for i, j in np.ndindex(table_shapes.shape[:2])
    ]
    rows[7][3] = "12..5"
    del rows[16]
    header = ["subject", "visit", "landmark", *"xyz"[: table_shapes.shape[2]]]
    path = write_rows(tmp_path / "t.csv", [header, *rows])
    with pytest.warns(UserWarning, match=r"#2 .*line 9, '12..5'.*\n.*#3 .*landmark 5 is missing"):
        cohort = gj.read_cohort(path, skip_bad=True)
    assert_array_equal(cohort.vertices, table_shapes[[0, 3, 4]])
    assert cohort.columns["visit"].tolist() == [*"010"]


@pytest.mark.parametrize("prefix", ["", "s"])
def test_long_table_without_a_header(tmp_path, table_shapes, prefix):
    rows = [
        [f"{prefix}{i + 1}", j + 1, *table_shapes[i, j]]
        for i, j in np.ndindex(table_shapes.shape[:2])
    ]
    assert_array_equal(gj.read_cohort(write_rows(tmp_path / "t.csv", rows)).vertices, table_shapes)


def test_table_with_a_row_per_coordinate(tmp_path, table_shapes):
    rows = [
        [row, IDS[i], NAMES[j], "XYZ"[k], table_shapes[i, j, k]]
        for row, (k, i, j) in enumerate(np.ndindex(table_shapes.shape[2], *table_shapes.shape[:2]))
    ]
    header = ["", "id", "landmark", "variable", "value"]
    cohort = gj.read_cohort(write_rows(tmp_path / "t.csv", [header, *rows]))
    assert_array_equal(cohort.vertices, table_shapes)
    assert cohort.landmark_labels == NAMES


def test_curves_of_one_specimen_are_not_split(tmp_path, table_shapes):
    rows = [[i, j, *table_shapes[i, j]] for i, j in np.ndindex(table_shapes.shape[:2])]
    path = write_rows(
        tmp_path / "t.csv", [["curve", "point", *"xyz"[: table_shapes.shape[2]]], *rows]
    )
    assert_array_equal(gj.read_mesh(path).vertices, np.vstack(table_shapes))
