"""`geomjax joint-space`."""

import numpy as np
import trimesh
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.io.tables import write_table
from tests.helpers.commands import read_columns, run_geomjax
from tests.helpers.scans import apply_random_pose


def test_maps_summaries_and_mean_of_known_gaps(tmp_path):
    sphere, gaps = trimesh.creation.icosphere(3, 10), [1, 2, -0.5, 1.5]
    for row, gap in enumerate(gaps):
        vertices = np.vstack([sphere.vertices, sphere.vertices + np.array([0, 0, 20 + gap])])
        vertices = apply_random_pose(vertices, row) * [-1 if row == 1 else 1, 1, 1]
        for name, part in zip("ab", np.split(vertices, 2), strict=True):
            gj.write_mesh(tmp_path / f"{name}{row}.ply", gj.Mesh(part, sphere.faces))
    files = {f"file_{name}": [f"{name}{row}.ply" for row in range(5)] for name in "ab"}
    write_table(tmp_path / "joints.csv", files | {"side": "RLRRR"})
    command = "joint-space", tmp_path / "joints.csv", "--side=side", "--out", tmp_path / "out"
    assert run_geomjax(*command) == 1
    assert run_geomjax(*command, "--skip-bad") == 0

    table = read_columns(tmp_path / "out/subjects.csv")
    assert "a4.ply does not exist" in table["status"][4]
    assert_allclose(table["width_min"][:4].astype(float), gaps, atol=0.01)
    assert_allclose(table["congruence_mean_b"][:4].astype(float), 2 / 10, rtol=0.05)
    left = gj.read_mesh(tmp_path / "out" / table["file_b"][1])
    assert_allclose(left.vertices, gj.read_mesh(tmp_path / "b1.ply").vertices, atol=1e-3)
    assert_allclose(np.nanmin(left.values["width"]), 2, atol=0.01)

    mean = gj.read_mesh(tmp_path / "out/mean_joint_space.vtk")
    first, second = np.split(mean.vertices, 2)
    assert_allclose(np.linalg.norm(first - second, axis=1), 20 + np.mean(gaps), atol=0.01)
    assert_allclose(np.nanmin(mean.values["width"]), np.mean(gaps), atol=0.01)
    assert np.isnan(mean.values["width"][mean.values["articular_fraction"] < 0.5]).all()
