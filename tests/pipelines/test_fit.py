"""`geomjax fit`."""

import csv
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.io.tables import write_table
from tests.helpers.commands import read_cells, read_columns, run_geomjax
from tests.helpers.oracle import measure_diagonal, twist_vertices
from tests.helpers.rounding import assert_bscores_close, assert_scores_close, assert_within_rounding
from tests.helpers.studies import GRADE_OPTIONS, read_number_columns


def test_fit_and_score_match_library(graded_table, tmp_path, capsys, femurs, diseased):
    directory, options = tmp_path / "out", ["--space", "dcm", "--omega", 2, "--modes", 2]
    command = "fit", graded_table, *GRADE_OPTIONS, "--strata", "sex", *options
    assert run_geomjax(*command, "--out", directory) == 0
    assert run_geomjax("score", directory, graded_table, "--out", tmp_path / "again.csv") == 0

    assert "1 in neither group: 1 labelled ''" in capsys.readouterr().out

    sex = femurs.columns["sex"]
    model = gj.fit_model(gj.DifferentialCoordinates(femurs[0], omega=2), femurs, 2)
    bscore = gj.fit_bscore(model.space, femurs[:11], diseased[:11], sex[:11])
    written = read_cells(directory / "scores.csv")
    assert [*written] == [
        *["File", "kl", "sex", "input_status", "bscore", "bscore_heldout", "pc1", "pc2"],
        *["outlyingness", "outlier", "status"],
    ]
    del written["bscore_heldout"]
    assert written == read_cells(tmp_path / "again.csv")
    assert_bscores_close(np.array(written["bscore"], float), bscore.score(femurs, sex), bscore)
    assert_scores_close(np.array(written["pc2"], float), model.scores(femurs)[:, 1], model)
    assert_within_rounding(
        gj.read_mesh(directory / "mean.ply").vertices,
        model.mean_shape,
        measure_diagonal(model.mean_shape),
    )
    assert_within_rounding(gj.load(directory).variances, model.variances, multiple=64)
    assert gj.load(directory / "bscore.npz").strata == ("F", "M")

    graded_table.write_text(graded_table.read_text().replace(",,m,", ",,NA,"))
    assert run_geomjax("score", directory, graded_table, "--out", tmp_path / "again.csv") == 1
    assert "femur_12.ply has no value in the column 'sex': 'NA'" in capsys.readouterr().err
    assert read_cells(tmp_path / "again.csv")["bscore"] == [*written["bscore"][:11], ""]


def test_balanced_omega_and_stretch_metric_are_saved(graded_table, tmp_path, femurs):
    options = ["--omega", "auto", "--stretch", "affine-invariant"]
    command = "fit", graded_table, "--space", "dcm", *options
    assert run_geomjax(*command, "--out", tmp_path / "out") == 0
    space = gj.load(tmp_path / "out").space
    assert space.stretch == "affine-invariant"
    assert_allclose(space.omega, gj.balanced_omega(space, femurs), rtol=1e-3)


def test_refit_deletes_old_bscore_and_score_uses_its_precision(graded_table, tmp_path):
    directory = tmp_path / "out"
    command = "fit", graded_table, *GRADE_OPTIONS, "--space", "pdm"
    assert run_geomjax(*command, "--out", directory) == 0
    command = "fit", tmp_path / "meshes", "--space", "pdm", "--float64"
    assert run_geomjax(*command, "--out", directory) == 0
    command = "score", directory, tmp_path / "meshes"
    assert run_geomjax(*command, "--out", tmp_path / "again.csv") == 0
    assert sorted(path.name for path in directory.iterdir()) == [
        "mean.ply",
        "model.npz",
        "report.html",
        "run.json",
        "scores.csv",
    ]
    assert read_cells(directory / "scores.csv") == read_cells(tmp_path / "again.csv")
    assert abs(np.array(read_cells(directory / "scores.csv")["pc1"], float).mean()) < 1e-10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--group", "grade", *GRADE_OPTIONS[2:]], "no column 'grade'"),
        ([*GRADE_OPTIONS[:-1], "4"], "No subject has '4'"),
        ([*GRADE_OPTIONS[:-1], "1,3"], "cannot be in both groups"),
        ([*GRADE_OPTIONS, "--strata", "kl"], "femur_12.ply has no value in the column 'kl'"),
        ([*GRADE_OPTIONS, "--strata", "file"], "at least 2 healthy shapes in stratum"),
        (["--modes", "12"], "0 to 11"),
        (["--omega", "auto"], "no parameter omega"),
        (["--nu", "2"], "no parameter nu"),
        (["--stretch", "log-cholesky"], "no choice of stretch"),
    ],
)
def test_invalid_options_report_cause_and_write_nothing(
    graded_table, tmp_path, capsys, options, message
):
    command = "fit", graded_table, "--space", "pdm", *options
    assert run_geomjax(*command, "--out", tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_inputs_are_never_overwritten(graded_table, tmp_path, capsys):
    directory = tmp_path / "out"
    assert run_geomjax("fit", graded_table, "--space", "pdm", "--out", directory) == 0
    scores = graded_table.replace(tmp_path / "scores.csv")
    before = scores.read_bytes()
    assert run_geomjax("fit", scores, "--out", tmp_path) == 1
    for target in (
        scores,
        directory / "model.npz",
        directory / "mean.ply",
        tmp_path / "meshes/femur_01.ply",
    ):
        assert run_geomjax("score", directory, scores, "--out", target) == 1
    assert capsys.readouterr().err.count("would be overwritten") == 5
    assert scores.read_bytes() == before
    assert run_geomjax("fit", tmp_path / "meshes", "--out", tmp_path / "meshes") == 1
    assert run_geomjax("score", directory, scores, "--out", tmp_path / "scores.xlsx") == 1


def test_small_cohort_has_no_heldout_scores(graded_table, tmp_path, capsys):
    graded_table.write_text("\n".join(graded_table.read_text().splitlines()[:5]))
    command = "fit", graded_table, *GRADE_OPTIONS, "--space", "pdm"
    assert run_geomjax(*command, "--out", tmp_path / "out") == 0
    assert "unknown, with no held-out scores. Too few persons" in capsys.readouterr().out
    assert read_cells(tmp_path / "out/scores.csv")["bscore_heldout"] == [""] * 4


def corrupt_two_subjects(graded_table, femurs):
    """The first subject is mirrored, and the third is truncated."""
    gj.write_mesh(
        graded_table.parent / "meshes/femur_01.ply", gj.Mesh(-femurs.vertices[0], femurs.faces)
    )
    third = graded_table.parent / "meshes/femur_03.ply"
    third.write_bytes(third.read_bytes()[:-9])


def test_invalid_files_are_listed_rejected_or_skipped(graded_table, tmp_path, capsys, femurs):
    directory, rescored = tmp_path / "out", tmp_path / "again.csv"
    assert run_geomjax("check", graded_table, *GRADE_OPTIONS) == 0
    corrupt_two_subjects(graded_table, femurs)
    fit = "fit", graded_table, *GRADE_OPTIONS, "--space", "pdm", "--out", directory
    for command in ("check", graded_table), fit:
        assert run_geomjax(*command) == 1
        assert re.search("(?s)01.ply is a mirror.*03.ply .* truncated", capsys.readouterr().err)
    assert run_geomjax("check", graded_table, "--strata", "age", *GRADE_OPTIONS[:-1], "9") == 1
    assert re.search("(?s)has '9'.*no column 'age'.*01.ply.*03.ply", capsys.readouterr().err)
    assert not directory.exists()

    assert run_geomjax(*fit, "--skip-bad") == 0
    assert "2: meshes\\femur_01.ply, meshes\\femur_03.ply" in capsys.readouterr().out
    assert (
        run_geomjax("check", graded_table, "--model", directory)
        == run_geomjax("score", directory, graded_table, "--out", rescored)
        == 1
    )
    valid = femurs[[1, *range(3, 12)]]
    model = gj.fit_model(gj.PointDistribution(valid[0]), valid)
    expected = model.scores(valid)[:, 0]
    for written in read_cells(directory / "scores.csv"), read_cells(rescored):
        assert [status == "ok" for status in written["status"]] == [*map(bool, written["bscore"])]
        assert "mirror image" in written["status"][0]
        assert_scores_close(np.array([*filter(None, written["pc1"])], float), expected, model)


def test_shape_outside_domain_is_reported_or_skipped(graded_table, tmp_path, capsys, femurs):
    gj.write_mesh(
        tmp_path / "meshes/femur_01.ply", gj.Mesh(twist_vertices(femurs.vertices[0]), femurs.faces)
    )
    fit = "fit", graded_table, "--space", "dcm", "--modes", 2, "--out", tmp_path / "out"
    assert run_geomjax(*fit) == 1
    assert re.search("1 subject.*\n.*01.ply: .*half turn.*--space fcm", capsys.readouterr().err)
    assert run_geomjax(*fit, "--skip-bad") == 0
    assert run_geomjax("risk", *fit[1:4], *fit[6:], *GRADE_OPTIONS, "--skip-bad") == 0
    assert "half turn" in read_cells(tmp_path / "out/risk.csv")["status"][0]
    command = "score", tmp_path / "out", graded_table
    assert run_geomjax(*command, "--out", tmp_path / "again.csv") == 1
    rescored, fitted = read_cells(tmp_path / "again.csv"), read_cells(tmp_path / "out/scores.csv")
    # `score` has no --space, so its remedy names the command that has.
    expected = [
        text.replace("--space fcm", "`geomjax fit --space fcm`") for text in fitted["status"]
    ]
    assert (rescored["status"], rescored["pc1"][0]) == (expected, "")
    assert_scores_close(
        *np.array([rescored["pc1"][1:], fitted["pc1"][1:]], float), gj.load(tmp_path / "out")
    )


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_failed_run_preserves_earlier_outputs(graded_table, tmp_path, monkeypatch, failure):
    def fail(*_, **__):
        raise failure

    directory = tmp_path / "out"
    command = "fit", graded_table, *GRADE_OPTIONS, "--space", "pdm"
    assert run_geomjax(*command, "--out", directory) == 0
    before = {path: path.read_bytes() for path in directory.iterdir()}
    monkeypatch.setattr(csv, "writer", fail)
    assert run_geomjax("fit", graded_table, "--space", "pdm", "--modes", 2, "--out", directory) != 0
    (tmp_path / "meshes").rename(tmp_path / "moved")
    assert run_geomjax("score", directory, graded_table, "--out", directory / "scores.csv") == 1
    assert {path: path.read_bytes() for path in directory.iterdir() if path.is_file()} == before


def test_fit_groups_heldout_folds_by_person(visit_study):
    written = read_columns(visit_study / "model/scores.csv")
    training, heldout = (written[name].astype(float) for name in ("bscore", "bscore_heldout"))
    cohort, space = (
        gj.read_cohort(visit_study / "subjects.csv"),
        gj.load(visit_study / "model").space,
    )
    bscore = gj.load(visit_study / "model/bscore.npz")
    is_labelled = np.isin(written["kl"], ["0", "2"])
    expected = gj.heldout_bscores(
        space,
        cohort[is_labelled],
        written["kl"][is_labelled] == "2",
        persons=written["id"][is_labelled],
    )
    assert_bscores_close(heldout[is_labelled], expected, bscore)
    assert_bscores_close(heldout[6:8], training[6:8], bscore)
    assert abs(heldout[1] - training[1]) > 0.01


def test_deformation_space_is_fitted_scored_and_exported(tmp_path):
    cohort = gj.datasets.femur_cohort(12, 30)  # coarse, because each encoding is an optimisation
    files = [f"{name}.ply" for name in cohort.names]
    for file, mesh in zip(files, cohort, strict=True):
        gj.write_mesh(tmp_path / file, mesh)
    write_table(table := tmp_path / "subjects.csv", {"file": files, **cohort.columns})
    directory, rescored = tmp_path / "model", tmp_path / "rescored.csv"
    groups = "--group=group", "--healthy=healthy", "--diseased=diseased"
    assert run_geomjax("fit", table, *groups, "--space=deformation", "--out", directory) == 0
    atlas = gj.load(directory).space
    assert isinstance(atlas, gj.DeformationAtlas)
    offsets = np.asarray(atlas.control_points)[:, None] - np.asarray(atlas.template.vertices)
    assert np.linalg.norm(offsets, axis=2).min(axis=1).max() < 1e-3 * atlas.width
    assert "The disease geodesic" in (directory / "report.html").read_text("utf-8")
    scores, heldout = read_number_columns(directory / "scores.csv", "bscore", "bscore_heldout").T
    healthy_scores = scores[cohort.columns["group"] == "healthy"]
    assert_allclose([healthy_scores.mean(), healthy_scores.std()], [0, 1], atol=0.02)
    assert np.isfinite(heldout).all()

    assert run_geomjax("score", directory, table, "--out", rescored) == 0
    assert_allclose(read_number_columns(rescored, "bscore")[:, 0], scores, atol=0.02)
    assert run_geomjax("export", directory, "difference", "--out", tmp_path / "means") == 0
    means = gj.read_cohort(tmp_path / "means/difference.csv")
    expected = means.columns["bscore"].astype(float)
    assert_allclose(
        gj.load(directory / "bscore.npz").score(means), expected, atol=0.05 * expected[1]
    )
