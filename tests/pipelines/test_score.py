"""`geomjax score`."""

import numpy as np
import pytest

import geomjax as gj
from tests.helpers.commands import read_cells, run_geomjax
from tests.helpers.processes import (
    start_command,
    wait_for_processes,
)
from tests.helpers.rounding import assert_bscores_close
from tests.helpers.studies import (
    BATCH_OPTIONS,
    GRADE_OPTIONS,
    assert_same_scores,
    read_scores,
)


def test_score_reports_mesh_with_other_topology(graded_table, tmp_path, capsys):
    assert run_geomjax("fit", graded_table, "--space", "pdm", "--out", tmp_path / "out") == 0
    gj.write_mesh(tmp_path / "meshes/femur_01.ply", gj.datasets.pipe()[0])
    assert run_geomjax("score", tmp_path / "out", graded_table, "--out", tmp_path / "new.csv") == 1
    assert "femur_01.ply is not in correspondence with the model" in capsys.readouterr().err


def test_score_uses_saved_side_column(graded_table, tmp_path, capsys, femurs):
    fit = "fit", graded_table, *GRADE_OPTIONS, "--space", "pdm", "--modes", 2
    assert run_geomjax(*fit, "--out", tmp_path / "clean") == 0
    for name, mesh in zip(femurs.names[:5], femurs, strict=False):
        gj.write_mesh(
            tmp_path / f"meshes/{name}.ply", mesh.with_vertices(mesh.vertices * [1, -1, 1])
        )
    graded_table.write_text(
        graded_table.read_text().replace("alive", "L", 5).replace("alive", "right")
    )
    assert run_geomjax(*fit, "--side", "status", "--out", tmp_path / "out") == 0
    command = "score", tmp_path / "out", graded_table
    assert run_geomjax(*command, "--out", tmp_path / "again.csv") == 0
    clean, rescored = (
        read_cells(tmp_path / name)["bscore"] for name in ("clean/scores.csv", "again.csv")
    )
    assert_bscores_close(
        np.array(rescored, float), np.array(clean, float), gj.load(tmp_path / "out/bscore.npz")
    )
    command = "score", tmp_path / "out", tmp_path / "meshes"
    assert run_geomjax(*command, "--out", tmp_path / "again.csv") == 1
    assert "no column 'status'" in capsys.readouterr().err


def test_score_rejects_files_of_different_fits(graded_table, tmp_path, capsys):
    for name, options in ("a", []), ("b", ["--strata", "sex"]):
        command = "fit", graded_table, *GRADE_OPTIONS, *options, "--space", "pdm"
        assert run_geomjax(*command, "--out", tmp_path / name) == 0
    (tmp_path / "a/bscore.npz").replace(tmp_path / "b/bscore.npz")
    assert run_geomjax("score", tmp_path / "b", graded_table, "--out", tmp_path / "again.csv") == 1
    assert "two fits" in capsys.readouterr().err
    assert run_geomjax("score", tmp_path / "a", graded_table, "--out", tmp_path / "again.csv") == 1
    assert "bscore.npz is missing" in capsys.readouterr().err


@pytest.mark.slow
def test_second_run_compiles_nothing_and_recovers_from_corrupt_cache(batch_table, tmp_path):
    command = "fit", batch_table, *BATCH_OPTIONS, "--space=pdm"
    assert run_geomjax(*command, "--out", tmp_path / "one") == 0
    score = "score", tmp_path / "one", batch_table, "--out", tmp_path / "again.csv"
    env = {"JAX_COMPILATION_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}

    def count_cache_misses():
        statuses, [output] = wait_for_processes(
            start_command(*score, JAX_EXPLAIN_CACHE_MISSES="1", **env)
        )
        assert statuses == [0], output
        assert_same_scores(tmp_path / "again.csv", read_scores(tmp_path / "one/scores.csv"))
        return output.count("PERSISTENT COMPILATION CACHE MISS")

    assert count_cache_misses()
    assert not count_cache_misses()
    for entry in tmp_path.rglob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert count_cache_misses()
    assert not count_cache_misses()
