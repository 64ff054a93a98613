"""Ownership and locking of output files."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import geomjax as gj
from geomjax.pipelines.common.checkpoint import CheckpointStore
from geomjax.pipelines.common.provenance import create_record
from tests.helpers.outputs import commit_files, create_run, create_writer, read_files


def test_force_deletes_no_unrecorded_file(tmp_path):
    commit_files(tmp_path, ["1.txt", "2.txt"], "old")
    (tmp_path / "3.txt").write_text("user data")
    with create_run(tmp_path, force=True) as run:
        run.open_outputs("job")
        run.outputs.reserve_matching(r"\d\.txt")
        run.outputs.commit({"1.txt": create_writer("new")}, create_record("job", {}))
    assert read_files(tmp_path).keys() == {"1.txt", "3.txt", "job.run.json"}


@pytest.mark.parametrize("content", ["[]", '{"command": "job"}', "\0", None])
def test_foreign_or_edited_record_is_rejected(tmp_path, content):
    commit_files(tmp_path, [])
    path = tmp_path / "job.run.json"
    path.write_text(content or json.dumps(json.loads(path.read_text()) | {"note": "user data"}))
    with pytest.raises(gj.InputError, match=r"job\.run\.json"):
        commit_files(tmp_path, [])


def test_file_created_during_the_job_is_kept(tmp_path):
    def write_and_collide(path):
        path.write_text("new")
        (tmp_path / "a.txt").write_text("user data")

    with create_run(tmp_path) as run:
        run.open_outputs("job")
        with pytest.raises(gj.InputError, match=r"a\.txt exists"):
            run.outputs.commit({"a.txt": write_and_collide}, create_record("job", {}))
    assert read_files(tmp_path) == {"a.txt": b"user data"}


def test_concurrent_jobs_keep_temporary_files_and_checkpoints(tmp_path):
    def write_while_others_run(path):
        path.write_text("new")
        commit_files(tmp_path, ["b.txt"], command="other")
        CheckpointStore(create_run(tmp_path, "other"), "key").delete_all()
        with pytest.raises(gj.InputError, match="Another running job"):
            commit_files(tmp_path, ["a.txt"], force=True)

    store = CheckpointStore(create_run(tmp_path), "key")
    checkpoint = np.arange(2), "stage", lambda: ({}, [np.ones(1)])
    store.load_or_compute(*checkpoint)
    with create_run(tmp_path) as run:
        run.open_outputs("job")
        run.outputs.commit({"a.txt": write_while_others_run}, create_record("job", {}))
    assert (tmp_path / "a.txt").read_text() == (tmp_path / "b.txt").read_text() == "new"
    _, is_resumed = store.load_or_compute(*checkpoint)
    assert is_resumed


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_rerun_cleans_up_after_a_kill_during_commit(tmp_path):
    script = """
import os, signal, sys
from pathlib import Path
from tests.helpers.outputs import commit_files
replace = Path.replace
def replace_or_kill(source, target):
    if target.name == "a.txt":
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)
Path.replace = replace_or_kill
commit_files(Path(sys.argv[1]), ["a.txt", "meshes/b.txt"], "killed")
"""
    commit_files(tmp_path, ["a.txt", "meshes/b.txt"], "old")
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[3]
    )
    assert process.returncode == -signal.SIGKILL
    assert {path.read_text() for path in tmp_path.glob("[!.]*.txt")} <= {"killed"}
    commit_files(tmp_path, ["a.txt", "meshes/b.txt"])
    assert read_files(tmp_path).keys() == {"a.txt", "meshes/b.txt", "job.run.json"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_job_runs_on_a_file_system_without_locks(tmp_path, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", fail)
    commit_files(tmp_path, ["a.txt"])
    assert read_files(tmp_path).keys() == {"a.txt", "job.run.json"}
