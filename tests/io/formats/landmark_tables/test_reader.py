"""Headers, indices, units and missing values in tables of landmarks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from tests.helpers.landmark_tables import NAMES, write_rows


@pytest.mark.parametrize(
    ("header", "first_cell", "separator"),
    [
        (["0", "1", "2"], None, ","),
        (["", "0", "1", "2"], "{i}", ","),
        (["", "1", "2", "3"], "{n}", ","),
        (["name", "0", "1", "2"], "{n}", ","),
        (["0", "1", "2", "3"], "{n}", ","),
        (['"V1"', '"V2"', '"V3"'], None, ","),
        (['""', '"V1"', '"V2"', '"V3"'], '"{k}"', ","),
        (['"V1"', '"V2"', '"V3"'], '"{k}"', " "),
        (['"x"', '"y"', '"z"'], '"{n}"', " "),
        (["x", "y", "z"], "{k}", "\t"),
        (["X", "x", "y", "z"], "{k}", ","),
        (["Unnamed: 0", "pos_x", "pos_y", "pos_z"], "{k}0", ";"),
        (["#", "x", "y", "z"], None, " "),
        ([""] * 3, "{k}", " "),
    ],
)
@pytest.mark.parametrize("dtype", [float, int])
def test_header_and_index_are_not_coordinates(
    tmp_path, table_shapes, header, first_cell, separator, dtype
):
    points = table_shapes[0].astype(dtype)
    rows = [
        [first_cell.format(i=i, k=i + 1, n=NAMES[i]), *point] if first_cell else point
        for i, point in enumerate(points.tolist())
    ]
    header = header[: len(header) - 3 + table_shapes.shape[2]]
    mesh = gj.read_mesh(write_rows(tmp_path / "t.csv", [header, *rows], separator))
    assert_array_equal(mesh.vertices, points)


@pytest.mark.parametrize("code", ["NA", "NULL", "?", ".", "", "#N/A", "-999", "9999", "-9999.0"])
def test_missing_value_codes_in_coordinates(tmp_path, code):
    path = write_rows(tmp_path / "t.csv", ["xy", [1500, -20], [code, code], [999, 31.5]])
    assert_array_equal(gj.read_mesh(path).vertices, [[1500, -20], [np.nan] * 2, [999, 31.5]])


def test_thousands_separators_and_units_in_coordinates(tmp_path):
    rows = [['"1,234"', 987], [850, '"1,020"']]
    expected = np.array([[1234, 987], [850, 1020]])
    assert_array_equal(
        gj.read_mesh(write_rows(tmp_path / "t.csv", ["xy", *rows])).vertices, expected
    )
    path = write_rows(tmp_path / "t.csv", [["x (µm)", "y (µm)"], *rows])
    assert_allclose(gj.read_mesh(path).vertices, expected / 1000)
    path = write_rows(tmp_path / "t.csv", ["xy", ["cm", "cm"], *rows])
    assert_allclose(gj.read_mesh(path).vertices, expected * 10)
    with pytest.raises(gj.InputError, match=r"line 2, '1,234' may be 1\.234 or 1234"):
        gj.read_mesh(write_rows(tmp_path / "t.csv", ["xy", ["1,234", "2,345"]], "\t"))
