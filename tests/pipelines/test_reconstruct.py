"""`geomjax reconstruct`."""

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.io.tables import write_table
from tests.helpers.commands import read_columns, run_geomjax
from tests.helpers.scans import apply_random_pose, cut_mesh, generate_chiral_shapes
from tests.helpers.surfaces import sample_surface

SHAPES, FACES = generate_chiral_shapes(13)
TRUTH, MIRROR = apply_random_pose(SHAPES[12], 0), np.array([-1, 1, 1])


def save_model(directory, cohort):
    model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
    gj.save(directory / "model/model.npz", model)
    return model


def measure_error(path, truth):
    return np.linalg.norm(gj.read_mesh(path).vertices - truth, axis=1).mean()


def test_each_row_is_written_in_its_coordinates_or_has_its_cause(tmp_path):
    save_model(tmp_path, gj.Cohort(SHAPES[:12], FACES))
    scan = cut_mesh(TRUTH, FACES, np.array([1, 0, 0]), 0.3)
    gj.write_mesh(tmp_path / "right.stl", scan)
    cloud = sample_surface(scan.vertices, scan.faces, 500) * MIRROR
    gj.write_mesh(tmp_path / "left.ply", gj.Mesh(cloud))
    files = ["left.ply", "left.ply", "absent.ply", "right.stl"]
    write_table(tmp_path / "scans.csv", {"file": files, "side": "LRRR", "id": ["007", *"bcd"]})
    output = tmp_path / "out"
    command = "reconstruct", tmp_path / "model", tmp_path / "scans.csv", "--side=side"
    assert run_geomjax(*command, "--format=stl", "--out", output) == 1

    table = read_columns(output / "subjects.csv")
    assert table["id"].tolist() == ["007", *"bcd"]
    assert table["status"][[0, 3]].tolist() == ["ok", "ok"]
    assert "left.ply cannot be reconstructed: its mirror image" in table["status"][1]
    assert "does not exist" in table["status"][2]
    assert table["file"][[1, 2]].tolist() == ["", ""]
    assert measure_error(output / table["file"][0], TRUTH * MIRROR) < 2
    assert measure_error(output / table["file"][3], TRUTH) < 2
    left = gj.read_mesh(output / table["file"][0])
    assert_allclose(left.values["uncertainty"].max(), float(table["uncertainty_max"][0]))
    assert left.values["distance"].max() > 5
    volumes = [trimesh.load(output / table["stl"][row]).convex_hull.volume for row in (0, 3)]
    assert_allclose(volumes, trimesh.Trimesh(TRUTH).convex_hull.volume, rtol=0.1)
    with pytest.warns(UserWarning, match="2 subjects cannot be used"):
        cohort = gj.read_cohort(output / "subjects.csv", side="side", skip_bad=True)
    assert cohort.vertices.shape == (2, 150, 3)


@pytest.mark.slow
def test_landmarks_and_an_absent_structure(tmp_path):
    second = SHAPES[:, :, [1, 2, 0]] * [1, 0.8, 0.6] + [90, 0, 0]
    cohorts = {"first": gj.Cohort(SHAPES[:12], FACES), "second": gj.Cohort(second[:12], FACES)}
    model = save_model(tmp_path, gj.join_structures(cohorts))
    gj.write_mesh(tmp_path / "scan.ply", cut_mesh(TRUTH * MIRROR, FACES, np.array([0, 1, 0]), 0.5))
    indices = np.array([5, 60, 100, 140])
    for name, labels in ("named", [*"abcd"]), ("numbered", indices.astype(str)):
        write_table(
            tmp_path / f"{name}.csv",
            dict(zip(["label", *"xyz"], [labels, *(TRUTH * MIRROR)[indices].T], strict=True)),
        )
    columns = {"file_first": ["scan.ply"] * 2, "side": "LL", "marks": ["numbered.csv", "named.csv"]}
    write_table(tmp_path / "scans.csv", columns)
    command = "reconstruct", tmp_path / "model", tmp_path / "scans.csv", "--side=side"
    options = "--landmarks=marks", "--skip-bad", "--out", (output := tmp_path / "out")

    for row, message in enumerate(["must be a vertex index", "has no landmark '5'"]):
        assert run_geomjax(*command, *options) == 0
        table = read_columns(output / "subjects.csv")
        assert message in table["status"][1 - row]
        assert measure_error(output / table["file_first"][row], TRUTH * MIRROR) < 2
        expected = apply_random_pose(second[12], 0) * MIRROR
        assert measure_error(output / table["file_second"][row], expected) < 4
        named = gj.Mesh(model.mean_shape[indices], landmark_labels="abcd")
        gj.write_mesh(tmp_path / "model/landmarks.fcsv", named)
    scores = tmp_path / "scores.csv"
    run_geomjax(
        "score", tmp_path / "model", output / "subjects.csv", "--side=side", "--out", scores
    )
    assert read_columns(scores)["status"][1] == "ok"
