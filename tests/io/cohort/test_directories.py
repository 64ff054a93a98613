"""Listing a directory's files, and matching a table's rows to them."""

import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from tests.helpers.landmark_tables import IDS, write_rows


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.ply", "a.vtk", "b.ply"], "one subject twice"),
        (["a_local.particles", "a_world.particles"], "one subject twice"),
        (["template.fcsv", "a.csv", "b.csv", "c.csv"], "unclear which are the subjects"),
    ],
)
def test_ambiguous_directory_is_rejected(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(gj.InputError, match=message):
        gj.read_cohort(tmp_path)


@pytest.mark.parametrize("directory", ["", "landmarks"])
@pytest.mark.parametrize("key", ["ID", "file", ""])
def test_covariates_are_keyed_by_file_stem(tmp_path, table_shapes, directory, key):
    for name, shape in zip(IDS, table_shapes, strict=True):
        gj.write_mesh(tmp_path / directory / f"{name}.tps", gj.Mesh(shape))
    rows = [["Our study"], ["Sex", key], ["F", "s9"], ["M", "S3"], ["F", "s0"], ["M", "s4"]]
    with pytest.warns(UserWarning, match="s9 does not exist"):
        cohort = gj.read_cohort(write_rows(tmp_path / "t.csv", rows), skip_bad=True)
    assert_array_equal(cohort.vertices, table_shapes[[3, 0, 4]])
    assert cohort.columns["Sex"].tolist() == [*"MFM"]


def test_missing_files_are_not_replaced_by_stem_matches(tmp_path, table_shapes):
    gj.write_mesh(tmp_path / "raw" / "s0.tps", gj.Mesh(table_shapes[0]))
    with pytest.raises(gj.BadSubjects, match="does not exist"):
        gj.read_cohort(write_rows(tmp_path / "t.csv", [["file", "id"], ["s0.tps", "s0"]]))


def test_stem_that_matches_two_files_is_rejected(tmp_path):
    for name in "a.ply", "a.vtk":
        (tmp_path / name).touch()
    with pytest.raises(gj.InputError, match=r"line 2: 'a' matches both a\.ply and a\.vtk"):
        gj.read_cohort(write_rows(tmp_path / "t.csv", [["id"], ["a"]]))
