"""Tables and directories of images."""

import numpy as np
import pytest

import geomjax as gj
from geomjax.io.cohort.image_subjects import list_image_subjects, relocate_columns
from geomjax.pipelines.common.given_landmarks import GivenLandmarks
from tests.helpers.dicom import write_dicom


def test_directory_lists_pictures_in_2d_and_series_in_3d(tmp_path):
    for name in "s10.png", "s2.nii.gz", ".hidden.png", "notes.txt":
        (tmp_path / name).touch()
    for name in "IM1", "IM2":
        write_dicom(tmp_path / "series" / name, np.ones((2, 2)))
    assert list_image_subjects(tmp_path, 3).names == ["s2.nii.gz", "s10.png", "series"]
    assert list_image_subjects(tmp_path / "series", 2).names == ["IM1", "IM2"]
    assert list_image_subjects(tmp_path / "series", 3).names == ["."]


def test_table_needs_image_column(tmp_path):
    (table := tmp_path / "a.csv").write_text("file\na.png\n")
    with pytest.raises(gj.InputError, match="column 'image'"):
        list_image_subjects(table)


def test_relocated_paths_stay_valid_and_other_text_is_unchanged(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.ply").touch()
    (table := tmp_path / "in/a.csv").write_text(
        "Scans of 2024\n\nImage;File_femur;note\nscans\\a.png;a.ply;see.me\n;;x\n"
    )
    assert relocate_columns(list_image_subjects(table), tmp_path / "out") == {
        "Image": ["../in/scans/a.png", ""],
        "input_File_femur": ["../in/a.ply", ""],
        "note": ["see.me", "x"],
    }


def test_failed_rows_never_fall_back_to_landmark_columns(tmp_path):
    rows = [f"{i}.png,0,0,{i},1,2,{i},,failed" for i in range(1, 5)]
    (table := tmp_path / "a.csv").write_text(
        "\n".join(["image,x1,y1,x2,y2,x3,y3,file,status", *rows])
    )
    with pytest.raises(gj.BadSubjects, match="Subject 4 has no mesh: failed"):
        gj.read_cohort(table)


def test_given_landmarks_are_matched_by_label(tmp_path):
    template = gj.Mesh(np.zeros((4, 2)), landmark_labels=["nose", "chin", "ear", "eye"])
    (tmp_path / "a.csv").write_text("label,x,y\near,1,2\nnose,3,4\n")
    (table := tmp_path / "table.csv").write_text(
        "image,known,ear_x,ear_y,nose_x,nose_y,eye_x,eye_y\na.png,a.csv,1,2,3,4,,\nb.png,,,,,,,\n"
    )
    for column in "known", "":
        landmarks = GivenLandmarks(list_image_subjects(table), column, template)
        expected = [[3, 4], [np.nan] * 2, [1, 2], [np.nan] * 2]
        np.testing.assert_array_equal(landmarks.load_row(0), expected)
        assert np.isnan(landmarks.load_row(1)).all()
    (tmp_path / "a.csv").write_text("label,x,y\near,1,2\n")
    single = GivenLandmarks(list_image_subjects(table), "known", template).load_row(0)
    assert np.isfinite(single[:, 0]).tolist() == [False, False, True, False]
