"""The commands on joints whose files have per-vertex values."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from tests.helpers.commands import read_columns, run_geomjax
from tests.helpers.joints import count_crossings, displace_ball, generate_joints

IS_THIN = np.arange(16) % 2 == 1
MODEL_OPTIONS = "--space=pdm", "--pose=remove", "--features=thickness"
GROUP_OPTIONS = "--group=group", "--healthy=thick", "--diseased=thin"


def write_joints(directory, cohort, thickness):
    """Only the ball has a thickness. Both structures have a density and a label."""
    directory.mkdir(exist_ok=True)
    rows = ["file_socket,file_ball,group"]
    for index, mesh in enumerate(cohort):
        for name, part in gj.split_structures(mesh).items():
            count = len(part.vertices)
            values = {"density": np.full(count, 100.0 + index), "label": np.arange(count)}
            if name == "ball" and thickness[index] is not None:
                values["thickness"] = thickness[index]
            gj.write_mesh(
                directory / f"{name}{index}.vtk", gj.Mesh(part.vertices, part.faces, values)
            )
        rows.append(f"socket{index}.vtk,ball{index}.vtk,{'thin' if IS_THIN[index] else 'thick'}")
    (directory / "subjects.csv").write_text("\n".join(rows))
    return directory / "subjects.csv"


@pytest.fixture(scope="module")
def thickness():
    noise = np.random.default_rng(0).normal(2, 0.05, (16, 81))
    return noise - np.outer(IS_THIN, np.arange(81) < 11)


@pytest.fixture(scope="module")
def directory(tmp_path_factory, thickness):
    directory = tmp_path_factory.mktemp("joints")
    table = write_joints(directory, generate_joints(), thickness)
    assert (
        run_geomjax(
            "fit", table, *MODEL_OPTIONS, *GROUP_OPTIONS, "--modes=3", "--out", directory / "model"
        )
        == 0
    )
    return directory


def test_fit_states_the_weighting_and_writes_mean_values(directory, thickness):
    record = json.loads((directory / "model/run.json").read_text())
    assert (record["options"]["features"], record["options"]["pose"]) == (
        {"thickness": 1},
        "remove",
    )
    assert (
        record["findings"]["Features"] == "thickness at 81 vertices, with 1 × the variance of shape"
    )
    heldout = read_columns(directory / "model/scores.csv")["bscore_heldout"].astype(float)
    assert heldout[IS_THIN].min() > heldout[~IS_THIN].max()
    ball, socket = (
        gj.read_mesh(directory / f"model/mean_{name}.ply") for name in ("ball", "socket")
    )
    assert_allclose(ball.values["thickness"], thickness.mean(axis=0))
    assert list(socket.values) == ["density", "label"]
    assert_array_equal(socket.values["density"], 107.5)
    assert "Mean thickness" in (directory / "model/report.html").read_text()


def test_score_reports_dislocations_and_missing_values(directory, thickness, tmp_path, capsys):
    unseen = generate_joints(seed=1)
    unseen.vertices = displace_ball(unseen, [4], shift=3)
    gapped = [None, np.where(np.arange(81) > 72, np.nan, thickness[1]), *thickness[2:]]
    table = write_joints(tmp_path, unseen, gapped)
    assert run_geomjax("score", directory / "model", table, "--out", tmp_path / "s.csv") == 1
    output, columns = capsys.readouterr(), read_columns(tmp_path / "s.csv")
    assert "no per-vertex values named 'thickness'" in columns["status"][0]
    assert np.flatnonzero(columns["outlier"] == "yes").tolist() == [4]
    assert "(9.9% of thickness)" in output.out
    assert "Unusual poses" in output.out


@pytest.mark.parametrize("kind", ["modes", "samples", "difference"])
def test_export_has_valid_poses_and_all_values(directory, thickness, tmp_path, kind):
    assert run_geomjax("export", directory / "model", kind, "--format=ply", "--out", tmp_path) == 0
    meshes = [
        gj.read_mesh(tmp_path / name) for name in read_columns(tmp_path / f"{kind}.csv")["file"]
    ]
    for mesh in meshes:
        assert not count_crossings(gj.Mesh(mesh.vertices, mesh.faces, None, [("a", 71), ("b", 81)]))
        assert_array_equal(mesh.values["density"], 107.5)
        assert_array_equal(np.isfinite(mesh.values["thickness"]), np.arange(152) >= 71)
    if kind == "difference":
        for mesh, rows in zip(meshes, [~IS_THIN, IS_THIN], strict=True):
            assert_allclose(mesh.values["thickness"][71:], thickness[rows].mean(axis=0), atol=1e-4)


def test_export_between_subjects_interpolates_their_values(directory, thickness, tmp_path):
    cohort, paths = (
        gj.read_cohort(directory / "subjects.csv"),
        [tmp_path / "a.vtk", tmp_path / "b.vtk"],
    )
    for index, path in enumerate(paths):
        gj.write_mesh(path, cohort[index])
    arguments = "geodesic", "--between", *paths, "--steps=3", "--out", tmp_path / "out"
    assert run_geomjax("export", directory / "model", *arguments) == 0
    for step in range(3):
        values = gj.read_mesh(tmp_path / f"out/geodesic_{step}.vtk").values
        assert_array_equal(values["density"], 100 + step / 2)
        expected = thickness[0] + step / 2 * (thickness[1] - thickness[0])
        assert_allclose(values["thickness"][71:], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "option", "stem"),
    [("compare", "--group", "comparison"), ("regress", "--on", "regression")],
)
def test_planted_effect_is_located(directory, tmp_path, command, option, stem):
    arguments = *MODEL_OPTIONS, option, "group", "--permutations=499", "--out", tmp_path
    assert run_geomjax(command, directory / "subjects.csv", *arguments) == 0
    cells = read_columns(tmp_path / f"{stem}_vertices.csv")["thickness_p_value"]
    p_values = np.where(cells == "", "nan", cells).astype(float)
    assert_array_equal(np.flatnonzero(p_values <= 0.05), 71 + np.arange(11))
    mesh = gj.read_mesh(min(tmp_path.glob("*.vtk")))
    assert_allclose(mesh.values["thickness_p_value"], p_values, rtol=1e-6)
    assert not count_crossings(gj.Mesh(mesh.vertices, mesh.faces, None, [("a", 71), ("b", 81)]))


@pytest.mark.slow
def test_complete_carries_values_and_estimates_features(directory, thickness, tmp_path):
    options = "--space=pdm", "--features=thickness", "--modes=3", "--out", tmp_path / "model"
    assert run_geomjax("fit", directory / "subjects.csv", *options) == 0
    ball = gj.read_mesh(directory / "ball1.vtk")
    is_missing = np.arange(81) < 4
    gj.write_mesh(
        tmp_path / "ball.vtk",
        gj.Mesh(ball.vertices, ball.faces, ball.values | {"missing": is_missing}),
    )
    (tmp_path / "t.csv").write_text(f"file_socket,file_ball\n{directory / 'socket1.vtk'},ball.vtk")
    assert (
        run_geomjax("complete", tmp_path / "model", tmp_path / "t.csv", "--out", tmp_path / "out")
        == 0
    )
    values = gj.read_mesh(tmp_path / "out/completed/1_ball.vtk").values
    assert_array_equal(values["thickness"][4:], thickness[1, 4:])
    assert_allclose(values["thickness"][:4], 1, atol=0.15)
    assert_array_equal(values["density"], np.where(is_missing, np.nan, 101))
    assert "thickness" not in gj.read_mesh(tmp_path / "out/completed/1_socket.vtk").values
