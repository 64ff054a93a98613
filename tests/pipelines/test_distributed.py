"""Commands on several devices and processes."""

import signal

import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.commands import run_geomjax
from tests.helpers.processes import (
    find_free_port,
    run_on_two_processes,
    start_command,
    wait_for_processes,
)
from tests.helpers.studies import (
    BATCH_OPTIONS,
    KILL_SCRIPT,
    assert_same_scores,
    read_record,
    read_scores,
)

LARGE_COHORT_SCRIPT = """
from geomjax import batching, stats
batching.passes.MAX_CACHE_BYTES = stats.pca.tangent.MAX_EXACT_ELEMENTS = 0
stats.pca.tangent.get_basis_size, stats.samples.SAMPLE_SIZE = lambda k: 0, 3
"""


@pytest.mark.slow
def test_devices_and_processes_match_single_device(batch_table, tmp_path):
    fit = "fit", batch_table, *BATCH_OPTIONS, "--out"
    assert run_geomjax(*fit, tmp_path / "one") == 0
    expected = read_scores(tmp_path / "one/scores.csv")

    two_devices = {"JAX_NUM_CPU_DEVICES": "2"}
    statuses, outputs = run_on_two_processes(
        *fit, tmp_path / "four", before=[LARGE_COHORT_SCRIPT] * 2, **two_devices
    )
    assert statuses == [0, 0], outputs
    assert ["Wrote" in output for output in outputs] == [True, False]
    assert_same_scores(tmp_path / "four/scores.csv", expected)
    assert_allclose(*(gj.load(tmp_path / name).variances for name in ("four", "one")), rtol=1e-4)
    heldout = [
        read_scores(tmp_path / name / "scores.csv", ["bscore_heldout"]) for name in ("four", "one")
    ]
    assert_allclose(*heldout, rtol=0.01)
    assert read_record(tmp_path / "four")["devices"].items() >= {"count": 4, "processes": 2}.items()

    score = "score", tmp_path / "one", batch_table, "--out", tmp_path / "again.csv"
    statuses, outputs = wait_for_processes(start_command(*score, JAX_NUM_CPU_DEVICES="3"))
    assert statuses == [0], outputs
    assert_same_scores(tmp_path / "again.csv", expected)


def test_each_slurm_task_reads_only_its_shard(batch_table, tmp_path):
    command = "fit", batch_table, *BATCH_OPTIONS, "--space=pdm"
    assert run_geomjax(*command, "--out", tmp_path / "one") == 0
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    step |= {"JAX_COORDINATOR_PORT": str(find_free_port()), "SLURM_LOCALID": "0"}
    step |= {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{step['JAX_COORDINATOR_PORT']}"}
    tasks = []
    for host in 0, 1:
        disk = tmp_path / f"disk{host}"
        disk.mkdir()
        for name in "subjects.csv", *(f"{i}.ply" for i in range(host, 19, 2)):
            (disk / name).write_bytes((tmp_path / name).read_bytes())
        score = "score", tmp_path / "one", disk / "subjects.csv", "--out", disk / "scores.csv"
        tasks.append(start_command(*score, SLURM_PROCID=str(host), **step))
    statuses, outputs = wait_for_processes(*tasks)
    assert statuses == [0, 0], outputs
    assert_same_scores(tmp_path / "disk0/scores.csv", read_scores(tmp_path / "one/scores.csv"))
    assert not (tmp_path / "disk1/scores.csv").exists()


@pytest.mark.slow
def test_process_failure_terminates_all_processes(batch_table, tmp_path):
    fit = "fit", batch_table, "--space=pdm", "--out", tmp_path / "out"
    statuses, outputs = run_on_two_processes(*fit, before=("", KILL_SCRIPT.format("find_modes")))
    assert statuses == [1, -signal.SIGKILL]
    assert "has died" in outputs[0]

    statuses, outputs = run_on_two_processes(*fit, only_second=["--modes=2"])
    assert statuses == [1, 1]
    assert all("different options" in output for output in outputs)

    (tmp_path / "3.ply").write_bytes(b"")
    statuses, outputs = run_on_two_processes(*fit)
    assert statuses == [1, 1]
    assert "3.ply is empty" in outputs[0]
    assert not (tmp_path / "out/model.npz").exists()
