"""What all landmark formats have in common."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import orthogonal_procrustes

import geomjax as gj
from geomjax.cli import main
from geomjax.io.formats.registry import FORMATS
from tests.helpers.landmark_stacks import (
    SKULL_IDS,
    format_morphologika,
    format_points,
    format_tps,
    read_stack,
)
from tests.helpers.oracle import corrupt_bytes
from tests.helpers.rounding import assert_within_rounding

SKULL_LABELS = ("nasion", "bregma", "porion L", "porion R", "inion")
LPS = np.array([[1.5, -2, 3], [4, 5.25, 6], [-7, 8, 9]])
RAS = LPS * [-1, -1, 1]
FCSV = (
    "# Markups fiducial file version = 4.6\n# CoordinateSystem = {}\n# columns = id,x,y,z,label\n"
)


def format_markups(points):
    control_points = [{"label": label, "position": point} for label, point in points]
    return json.dumps({"markups": [{"controlPoints": control_points}]})


def format_scalismo(points):
    return json.dumps([{"id": label, "coordinates": point} for label, point in points])


def format_pts(points):
    return "Version 1.0\n5\n" + format_points([label, *point] for label, point in points)


def format_picked_points(points):
    rows = [f'<point z="{z}" name="{n}" x="{x}" active="1" y="{y}"/>' for n, (x, y, z) in points]
    return f"<!DOCTYPE PickedPoints>\n<PickedPoints><DocumentData/>{''.join(rows)}</PickedPoints>"


@pytest.mark.parametrize(
    ("suffix", "format_file"),
    [
        (".json", format_markups),
        (".json", format_scalismo),
        (".pts", format_pts),
        (".pp", format_picked_points),
    ],
)
def test_labelled_formats_are_matched_by_label(tmp_path, skull_shapes, suffix, format_file):
    for index, shape in enumerate(skull_shapes.tolist()):
        points = [*zip(SKULL_LABELS, shape, strict=True)][:: -1 if index == 0 else 1]
        (tmp_path / f"s{index}{suffix}").write_text(format_file(points))
    (tmp_path / "settings.json").write_text('{"threshold": 3}')
    (tmp_path / "covariates.dta").write_text("<stata_dta>")
    cohort = gj.read_cohort(tmp_path)
    assert_array_equal(cohort.vertices, skull_shapes)
    assert cohort.landmark_labels == SKULL_LABELS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.pts", "Version 1.0\n2\nS000 1 2 3\nS001 9.999e+03 9.999e+03 9.999e+03\n"),
        ("a.pp", '<PickedPoints><point x="1" y="2" z="3"/><point active="0"/></PickedPoints>'),
        ("a.nts", "1 2 3 1 -5\n1 2 3\n-5 -5 -5\n"),
        ("a.particles", "1 2 3\nNA NA NA\n"),
    ],
)
def test_missing_landmarks_are_nan_in_each_format(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert_array_equal(gj.read_mesh(tmp_path / name).vertices, [[1, 2, 3], [np.nan] * 3])


def format_ntsys(skull_shapes):
    blocks = [format_points(shape) for shape in skull_shapes]
    return "' Landmark Editor\n1 4L 15 1 9999 Dim=3\n\n" + "\n".join([*SKULL_IDS, "", *blocks])


def format_wide_table(skull_shapes):
    header = ["id", *(f"{axis}{i}" for i in range(5) for axis in "xyz")]
    rows = [
        [SKULL_IDS[i], *(x for point in shape for x in point)]
        for i, shape in enumerate(skull_shapes)
    ]
    return "".join(",".join(map(str, row)) + "\n" for row in [header, *rows])


@pytest.mark.parametrize(
    ("name", "format_file"),
    [
        ("a.dta", format_ntsys),
        ("a.txt", format_morphologika),
        ("a.tps", format_tps),
        ("a.csv", format_wide_table),
    ],
)
@pytest.mark.parametrize("damage", ["text", "short", "long", "missing"])
def test_invalid_specimen_fails_only_its_row(tmp_path, skull_shapes, name, format_file, damage):
    cohort = read_stack(tmp_path / name, format_file(skull_shapes))
    assert_array_equal(cohort.vertices, skull_shapes)
    assert cohort.columns["id"].tolist() == SKULL_IDS
    invalid = skull_shapes.tolist()
    last = {"text": [[1, "2x", 3]], "short": [], "long": [[1, 2, 3]] * 2, "missing": [["NA"] * 3]}
    invalid[1][-1:] = last[damage]
    with pytest.warns(UserWarning, match=f"^1 subject .*\n.*{name}#2"):
        cohort = read_stack(tmp_path / name, format_file(invalid), skip_bad=True)
    assert_array_equal(cohort.vertices, skull_shapes[[0, 2, 3]])


def format_rows(points, layout):
    return "".join(layout.format(*point, i=i) + "\n" for i, point in enumerate(points, 1))


def format_unlabelled_markups(points, **settings):
    points = [{"label": "a", "position": point} for point in points.tolist()]
    return json.dumps({"markups": [{"controlPoints": points, **settings}]})


def read_content(tmp_path, name, text):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return gj.read_mesh(tmp_path / name)


FILES = {
    "a.particles": format_rows(LPS, "{}    {}\t{} "),
    "ras.fcsv": FCSV.format(0) + format_rows(RAS, 'F{i},{},{},{},"a, b"'),
    "named.fcsv": FCSV.format("RAS") + format_rows(RAS, "{i},{},{},{},a\r"),
    "lps.FCSV": FCSV.format("LPS") + format_rows(LPS, "{i},{},{},{},a"),
    "bare.fcsv": format_rows(LPS, "{} {} {}"),
    "lps.mrk.json": format_unlabelled_markups(LPS, coordinateSystem="LPS"),
    "s.1.ras.MRK.json": format_unlabelled_markups(
        RAS * 1000, coordinateSystem="RAS", coordinateUnits="um"
    ),
    "a.tps": "lm3=2\r\n"
    + format_rows(LPS[:2] * 4, "{} {} {}")
    + "CURVES=1\nPOINTS=1\n-28 32 36\nSCALE=0,25",
    "bare.csv": format_rows(LPS, "{}, {}, {}"),
    "counted.txt": "Skull 7\n" + format_rows(LPS, "{i} {} {} {}"),
    "labelled.tsv": format_rows(LPS, "point {i}\t{}\t{}\t{}"),
    "german.csv": "\ufeffSchädel;1;2\n\nZ (mm);Nr;X (mm);Y (mm)\n"
    + format_rows(LPS, "{2};{i};{0};{1}").replace(".", ","),
    "commas.txt": format_rows(LPS, "{} {} {}").replace(".", ","),
    "slicer.csv": "label,r,a,s,defined\n" + format_rows(RAS, "F-{i},{},{},{},1"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_syntax_gives_the_same_points(tmp_path, name):
    mesh = read_content(tmp_path, name, FILES[name])
    assert_allclose(mesh.vertices, LPS, rtol=1e-15)
    assert mesh.faces.shape == (0, 3)


@pytest.mark.parametrize("suffix", [s for s, f in FORMATS.items() if f.supports("landmarks")])
def test_landmarks_round_trip(tmp_path, suffix):
    gj.write_mesh(tmp_path / f"a{suffix}", gj.Mesh(LPS))
    assert_array_equal(gj.read_mesh(tmp_path / f"a{suffix}").vertices, LPS)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.fcsv", FCSV.format("IJK") + "1,2,3,4,a", "'IJK' is neither LPS nor RAS"),
        ("a.mrk.json", format_unlabelled_markups(LPS)[:-9], "corrupt"),
        ("a.mrk.json", format_unlabelled_markups(LPS[:0]), "no points"),
        ("a.tps", "LM=3\n1 2\n3 4\nID=1", "line 1 has 2 of 3 points"),
        ("a.tps", "LM=1\n1 2\nLM=1\n3 4", "holds 2 shapes"),
        ("a.csv", "x,y\n1,2\n3,#REF!", "line 3, '#REF!' is not a number"),
        ("a.csv", "#REF!,2,3\n4,5,6", "line 1, '#REF!'"),
        ("a.csv", "a,1,2\nb,3,4\nTotal,4,6", "line 3 is a summary"),
        ("a.csv", "1,5,5\n2,7,1\n3,0,2", "name them x, y and z"),
        ("a.particles", "1 2 3\n4 5", "line 2 lacks a coordinate"),
    ],
)
def test_invalid_landmarks_report_cause(tmp_path, name, text, message):
    with pytest.raises(gj.InputError, match=message):
        read_content(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tps", "LM=2\n3 4\n-1 -1\nSCALE=2"),
        ("a.csv", "3,4\nNA,NA"),
        (
            "a.mrk.json",
            format_unlabelled_markups(LPS[:2]).replace("6.0]", '6.0], "positionStatus": "missing"'),
        ),
    ],
)
def test_missing_landmark_is_nan_and_an_error(tmp_path, name, text):
    assert np.isnan(read_content(tmp_path, name, text).vertices).all(axis=1).tolist() == [
        False,
        True,
    ]
    with pytest.raises(gj.BadSubjects, match=r"landmark 2 .*is missing"):
        gj.read_cohort(tmp_path)


@pytest.mark.parametrize("name", ["ras.fcsv", "lps.mrk.json", "a.tps", "german.csv", "a.particles"])
@settings(max_examples=80)
@given(data=st.data())
def test_corrupt_bytes_give_points_or_input_error(tmp_path, name, data):
    with suppress(gj.InputError):
        assert read_content(tmp_path, name, corrupt_bytes(FILES[name], data)).vertices.shape[1] in (
            2,
            3,
        )


@pytest.fixture
def planar_skulls():
    rng = np.random.default_rng(0)
    shapes = rng.normal(size=(8, 2)) + 0.05 * rng.normal(size=(6, 8, 2))
    rotated = (shapes @ [1, 1j]) * np.exp(1j * rng.uniform(0, 7, (6, 1))) + 20 + 20j
    return np.stack([rotated.real, rotated.imag], axis=-1)


def test_stacks_give_cohorts_with_their_labels(tmp_path, planar_skulls):
    ids = [f"00{i}" for i in range(6)]
    np.savez(tmp_path / "a.npz", landmarks=planar_skulls, id=ids)
    blocks = [
        f"LM=8\n{format_rows(2 * s, '{} {}')}ID=00{i}\nSCALE=0.5\n"
        for i, s in enumerate(planar_skulls)
    ]
    (tmp_path / "a.tps").write_text("\n".join(blocks))
    header = ";".join(["id", *(f"{axis}{k}" for k in range(1, 9) for axis in "XY")])
    lines = [";".join([i, *map(str, s.ravel())]) for i, s in zip(ids, planar_skulls, strict=True)]
    (tmp_path / "a.csv").write_text("\n".join([header, *lines]))
    for name in "a.npz", "a.tps", "a.csv":
        cohort = gj.read_cohort(tmp_path / name)
        assert_array_equal(cohort.vertices, planar_skulls)
        assert (cohort.columns["id"].tolist(), cohort.names[1]) == (ids, f"{name}#2")

    (tmp_path / "t.csv").write_text("file,sex\na.tps#3,f\na.npz#1,m")
    assert_array_equal(gj.read_cohort(tmp_path / "t.csv").vertices, planar_skulls[[2, 0]])


def test_empty_row_is_a_missing_landmark(tmp_path):
    (tmp_path / "a.csv").write_text(",\nx,y\n1,2\n,\n\n3,4\n5,7\n,\n")
    expected = [[1, 2], [np.nan, np.nan], [3, 4], [5, 7]]
    assert_array_equal(gj.read_mesh(tmp_path / "a.csv").vertices, expected)


def test_planar_landmarks_are_fitted_in_their_plane(tmp_path, planar_skulls, capsys):
    stack, directory = str(tmp_path / "a.npz"), tmp_path / "out"
    np.savez(stack, landmarks=planar_skulls)
    assert main(["fit", stack, "--space=fcm", f"--out={directory}"]) == 1
    assert "--space kendall" in capsys.readouterr().err
    assert main(["fit", stack, "--space=pdm", f"--out={directory}"]) == 0

    mean = gj.read_mesh(directory / "mean.csv").vertices
    mean, shapes = (
        mean - mean.mean(axis=0),
        planar_skulls - planar_skulls.mean(axis=1, keepdims=True),
    )
    aligned = np.array([s @ orthogonal_procrustes(s, mean)[0] for s in shapes])
    assert_within_rounding(aligned.mean(axis=0), mean, multiple=32)
    assert_allclose(gj.load(directory).total_variance, aligned.var(axis=0).sum(), rtol=1e-4)


def test_real_stacks_are_valid(data):
    stacks = [data / "formats/ktch/landmarks_triangle.tps", *sorted(data.glob("landmarks/*.npz"))]
    assert [gj.read_cohort(path).vertices.shape for path in stacks] == [
        (50, 3, 2), (59, 8, 2), (18, 7, 3), (144, 8, 2), (9, 11, 2),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "header", ["X coord,Y coord,Z coord", "x,y,Z_um", "x,y,z depth", "Points:0,Points:1,Points:2"]
)
def test_no_axis_is_dropped_for_its_spelling(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\n{format_rows(LPS, '{},{},{}')}")
    assert_array_equal(gj.read_mesh(tmp_path / "a.csv").vertices, LPS)


def test_undefined_point_is_missing_and_specimens_are_not_merged(tmp_path):
    (tmp_path / "a.csv").write_text("label,l,p,s,defined\na,1,2,3,1\nb,0,0,0,0\nc,4,5,7,1")
    assert np.isnan(gj.read_mesh(tmp_path / "a.csv").vertices[:, 0]).tolist() == [0, 1, 0]
    (tmp_path / "a.csv").write_text("specimen,x,y,z\n" + format_rows(LPS, "{i},{},{},{}"))
    with pytest.raises(gj.InputError, match="several specimens"):
        gj.read_mesh(tmp_path / "a.csv")


def test_permuted_landmarks_are_reported(femurs, tmp_path):
    for i, vertices in enumerate(femurs.vertices[:5]):
        points = np.random.default_rng(0).permutation(vertices) if i == 2 else vertices
        gj.write_mesh(tmp_path / f"s{i}.particles", gj.Mesh(points))
    with pytest.raises(gj.BadSubjects, match=r"s2\.particles is not in correspondence") as error:
        gj.read_cohort(tmp_path)
    assert [*error.value.faults] == [2]
