"""`geomjax export`."""

import numpy as np

import geomjax as gj
from tests.helpers.commands import run_geomjax
from tests.helpers.rounding import assert_bscores_close, assert_scores_close, assert_within_rounding


def test_exported_meshes_match_their_tables(visit_study, tmp_path):
    model, bscore = gj.load(visit_study / "model"), gj.load(visit_study / "model/bscore.npz")

    def export_cohort(kind, *options):
        assert run_geomjax("export", visit_study / "model", kind, *options, "--out", tmp_path) == 0
        return gj.read_cohort(tmp_path / f"{kind}.csv")

    export_cohort("modes")
    modes = export_cohort("modes", "--count=1", "--steps=3")
    assert len([*tmp_path.glob("mode*.vtk")]) == 3
    assert_scores_close(
        model.scores(modes)[:, 0], np.array([-3, 0, 3]) * model.pca.deviations[0], model
    )
    samples = export_cohort("samples", "--format=ply")
    assert_scores_close(model.scores(samples)[:, 1], samples.columns["pc2"].astype(float), model)
    for shapes in export_cohort("geodesic"), export_cohort("difference"):
        assert_bscores_close(bscore.score(shapes), shapes.columns["bscore"].astype(float), bscore)
    healthy, diseased = (gj.read_mesh(tmp_path / f"{name}.vtk") for name in ("healthy", "diseased"))
    assert_within_rounding(
        healthy.vertices + healthy.values["displacement"], diseased.vertices, multiple=4
    )
    before = (tmp_path / "sample_0.ply").read_bytes()
    (tmp_path / "samples.csv").write_text("file\nsample_0.ply")  # now the user's table
    command = "export", visit_study / "model", "samples", "--seed=1"
    assert run_geomjax(*command, "--out", tmp_path) == 1
    assert (tmp_path / "sample_0.ply").read_bytes() == before
    endpoints = visit_study / "a&b 0.ply", visit_study / "a&b 1.ply"
    path = export_cohort("geodesic", "--steps=2", "--between", *endpoints)
    assert_scores_close(
        model.scores(path), [model.scores(gj.read_mesh(p)) for p in endpoints], model
    )
