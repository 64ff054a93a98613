"""Planes, landmarks and labels in the table of `register`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.io.cohort.subjects import Subjects
from geomjax.pipelines.common.raw_surfaces import assign_labels
from geomjax.pipelines.common.scan_guides import ScanGuides


def test_planes_are_read_in_every_notation(tmp_path):
    valid = [
        "1.5 2 -3 0 0 1",
        "1.5,2,-3,0,0,1",
        "1,5 2 -3 0 0 1",
        "(1.5, 2, -3), (0, 0, 1)",
        "'1.5 2 -3 0 0 1; 1.5 2 -3 0 0 1",
    ]
    cells = [*valid, "", "1 2 3", "1 2 3 0 0 up"]
    subjects = Subjects(tmp_path / "s.csv", {"file": ["a.ply"] * len(cells), "plane": cells})
    guides = ScanGuides(subjects, "", "Plane", None, None)
    assert_allclose(np.concatenate([*guides.planes.values()]), [[[1.5, 2, -3], [0, 0, 1]]] * 6)
    assert [*guides.errors] == [6, 7]


def test_landmarks_are_ordered_by_label_and_belong_to_their_structure(tmp_path):
    points, labels = np.arange(12.0).reshape(4, 3) ** 2, np.array(["tip", "notch", "rim", "crest"])
    for name, order in {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3], "c": [3, 1, 0]}.items():
        mesh = gj.Mesh(points[order], landmark_labels=labels[order])
        gj.write_mesh(tmp_path / f"{name}.fcsv", mesh)
    files = {f"file_{name}": ["x.ply"] * 4 for name in ("tibia", "talus")}
    cells = ["a.fcsv", "b.fcsv", "c.fcsv", "absent.fcsv"]
    subjects = Subjects(tmp_path / "s.csv", files | {"points_tibia": cells})
    tibia, talus = (ScanGuides(subjects, name, None, "points", None) for name in ("tibia", "talus"))
    assert_allclose(tibia.landmarks[2], np.where((labels == "rim")[:, None], np.nan, points))
    assert ([*tibia.errors], talus.landmarks) == ([3], {})


def test_named_labels_split_one_file_into_structures(tmp_path):
    subjects = Subjects(tmp_path / "s.csv", {"file": ["a.nii"], "side": ["L"]})
    split, labels = assign_labels(subjects, ["Tibia=1", "talus=2", 3, "dome"])
    assert labels == {"tibia": [1], "talus": [2, 3, "dome"]}
    assert (split.get_column("file_talus"), split.names) == (["a.nii"], ["a.nii"])
    for entries, cause in [([1, "talus=2"], "every label"), (["fibula=1"], "no column file_fib")]:
        with pytest.raises(gj.InputError, match=cause):
            assign_labels(split, entries)
