"""Tables of subjects, and their paths."""

import unicodedata

import pytest

import geomjax as gj
from tests.helpers.cohort_files import collect_errors


def test_paths_match_in_windows_and_macos_spelling(femurs, tmp_path):
    name = unicodedata.normalize("NFD", "Knie März/é 1.ply")
    gj.write_mesh(tmp_path / name, femurs[0])
    (tmp_path / "t.csv").write_text("file\n.\\knie märz\\É 1.PLY\nC:\\a.ply", encoding="utf-8")
    [(row, error)] = collect_errors(tmp_path / "t.csv").items()
    assert (row, "relative to the table" in error) == (1, True)


def test_file_columns_define_structures(femurs, tmp_path):
    gj.write_mesh(tmp_path / "a.ply", femurs[0])

    def read_structure_names(text, **options):
        (tmp_path / "t.csv").write_text(text)
        return [name for name, _ in gj.read_cohort(tmp_path / "t.csv", **options).structures]

    assert read_structure_names("File Femur,file_size,file_a/b\na.ply,1.5,a.ply") == [
        "femur",
        "a_b",
    ]
    assert read_structure_names("file,file_scan\na.ply,a.nii") == []
    with pytest.raises(gj.InputError, match="both 'file' and 'file_tibia'"):
        read_structure_names("file,file_tibia\na.ply,a.ply")

    space = gj.PointDistribution(gj.join_structures({"Left Femur": femurs[0], "B": femurs[0]}))
    assert (
        read_structure_names("file_b,file_left_femur\na.ply,a.ply", like=space.reference)[1] == "b"
    )
    assert space.prepare(gj.read_cohort(tmp_path / "t.csv")).shape == (1, 300, 3)
