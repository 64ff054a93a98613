"""Resuming killed and interrupted jobs."""

import signal

import pytest

import geomjax as gj
from geomjax.pipelines import fit as fit_pipeline
from tests.helpers.commands import run_geomjax
from tests.helpers.processes import (
    start_command,
    wait_for_processes,
)
from tests.helpers.studies import (
    BATCH_OPTIONS,
    KILL_SCRIPT,
    read_record,
)


def test_killed_fit_resumes_unless_options_or_checkpoints_changed(batch_table, tmp_path, capsys):
    directory, uninterrupted = tmp_path / "out", tmp_path / "uninterrupted"
    fit = "fit", batch_table, *BATCH_OPTIONS, "--space=pdm", "--out"
    assert wait_for_processes(
        start_command(*fit, directory, before=KILL_SCRIPT.format("LabelledSubset"))
    )[0] == [-signal.SIGKILL]
    assert {path.name for path in directory.iterdir()} == {".unfinished", ".run.json.lock"}
    checkpoints = {path: path.read_bytes() for path in directory.rglob("*.npz")}

    def resume_fit(*options):
        for path, content in checkpoints.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        assert run_geomjax(*fit, directory, *options) == 0
        assert not (directory / ".unfinished").exists()
        return [stage["resumed"] for stage in read_record(directory)["stages"].values()]

    assert resume_fit() == [True, True, False, False, False]
    assert run_geomjax(*fit, uninterrupted) == 0
    assert (directory / "scores.csv").read_text() == (uninterrupted / "scores.csv").read_text()

    assert not any(resume_fit("--modes=2"))
    assert "other inputs or options" in capsys.readouterr().err
    checkpoints = {path: content[:-40] for path, content in checkpoints.items()}
    assert not any(resume_fit())
    assert (directory / "scores.csv").read_text() == (uninterrupted / "scores.csv").read_text()


@pytest.mark.parametrize("change", ["mesh", "label"])
def test_changed_inputs_invalidate_checkpoints(batch_table, tmp_path, monkeypatch, femurs, change):
    def interrupt(*_):
        raise KeyboardInterrupt

    fit = "fit", batch_table, *BATCH_OPTIONS, "--space=pdm", "--out", tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(fit_pipeline, "compute_all_scores", interrupt)
        assert run_geomjax(*fit) == 130
    if change == "mesh":
        gj.write_mesh(tmp_path / "4.ply", femurs[11])
    else:
        batch_table.write_text(batch_table.read_text().replace("diseased", "healthy", 1))
    assert run_geomjax(*fit) == 0
    assert not any(stage["resumed"] for stage in read_record(tmp_path / "out")["stages"].values())
