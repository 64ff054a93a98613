"""`geomjax complete`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.io.tables import write_table
from tests.helpers.commands import read_columns, run_geomjax


def test_complete_landmarks_reports_each_row(skulls, tmp_path, capsys):
    directory, shapes, *_ = skulls
    assert run_geomjax("fit", directory / "subjects.csv", "--out", tmp_path / "model") == 0
    assert gj.load(tmp_path / "model").space.name == "kendall"
    incomplete = shapes[4:8].copy()
    incomplete[0, 2], incomplete[1, 1:] = np.nan, np.nan
    for i, shape in enumerate([*incomplete[:3], incomplete[3, :7]]):
        gj.write_mesh(tmp_path / f"broken/{i}.tps", gj.Mesh(shape))
    command = "complete", tmp_path / "model", tmp_path / "broken"
    assert run_geomjax(*command, "--out", tmp_path / "out") == 1
    table = read_columns(tmp_path / "out/completion.csv")
    assert table["completed"].tolist() == ["1", "", "0", ""]
    assert "from its 1 points" in table["status"][1]
    assert "not in correspondence" in table["status"][3]
    completed = gj.read_cohort(tmp_path / "out/completed").vertices
    assert np.linalg.norm(completed[0] - shapes[4]) < 2 * float(table["deviation"][0]) < 0.2 * 40
    assert (completed[1] == shapes[6]).all()


def test_complete_meshes_with_hole_side_and_missing_structure(femurs, tmp_path):
    femurs = gj.Cohort(
        np.asarray(gj.procrustes(femurs.vertices, femurs.vertices[0]).vertices), femurs.faces
    )
    other = gj.Cohort(femurs.vertices[:, :, [1, 2, 0]] + 100, femurs.faces)
    joined = gj.join_structures({"femur": femurs, "copy": other})
    model = gj.fit_model(gj.PointDistribution(joined[0]), joined)
    gj.save(tmp_path / "model/model.npz", model)
    shape, mirror = femurs.vertices[3], np.array([-1, 1, 1])
    hole = np.linalg.norm(shape - shape[40], axis=1).argsort()[:20]
    damaged = np.where(np.isin(np.arange(150), hole)[:, None], 0, shape)
    remaining_faces = femurs.faces[~np.isin(femurs.faces, hole).any(axis=1)]
    gj.write_mesh(tmp_path / "cut.ply", gj.Mesh(damaged, remaining_faces))
    marked = gj.Mesh(damaged * mirror, femurs.faces, {"Missing": 1 * (damaged == 0).all(axis=1)})
    gj.write_mesh(tmp_path / "left.ply", marked)
    gj.write_mesh(tmp_path / "metres.ply", gj.Mesh(shape / 1000, femurs.faces))
    files = ["cut.ply", "left.ply", "left.ply", "metres.ply"]
    write_table(tmp_path / "new.csv", {"file_femur": files, "side": "RLRR"})

    command = "complete", tmp_path / "model", tmp_path / "new.csv", "--side=side"
    assert run_geomjax(*command, "--out", tmp_path) == 1
    status = read_columns(tmp_path / "completion.csv")["status"]
    assert status[:2].tolist() == ["ok", "ok"]
    assert "mirror image" in status[2]
    assert "another unit" in status[3]
    with pytest.warns(UserWarning, match="2 subjects"):
        completed = gj.read_cohort(tmp_path / "completion.csv", side="side", skip_bad=True)
    assert_allclose(completed.vertices, joined.vertices[[3, 3]], atol=0.05)
