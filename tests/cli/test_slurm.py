"""Slurm's environment, with mocks."""

import os
from argparse import Namespace
from itertools import repeat
from unittest import mock

import jax
import pytest

from geomjax.cli import runtime

STEP = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_PROCID": "2",
    "SLURM_LOCALID": "2",
}
SHELL = {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}


def join_step(variables):
    """Return the call of `jax.distributed.initialize`, or None."""
    with (
        mock.patch.dict(os.environ, STEP | variables, clear=True),
        mock.patch.object(jax.config, "update"),
        mock.patch.object(jax.distributed, "initialize") as initialize,
    ):
        runtime.initialise_distributed(Namespace(coordinator=None, processes=None, process_id=None))
    return initialize.call_args


@pytest.mark.parametrize(
    ("visible", "variables", "expected"),
    [
        ("0", {"SLURM_GPUS_PER_TASK": "1"}, [0]),
        ("4,5", {"SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("0,1", {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=2"}, [0, 1]),
        ("0,1,2,3,4,5,6,7", {"SLURM_GPUS_PER_TASK": "2"}, [4, 5]),
        ("3", {"SLURM_GPU_BIND": "single:1"}, [0]),
        ("0,1,2,3", {"SLURM_TRES_PER_TASK": "cpu=8"}, [2]),
        ("0,1", {}, [0]),
        ("0,1,2,3", {"SLURM_STEP_NUM_NODES": "4"}, []),
        ("0,1,2,3", {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ("", {}, None),
    ],
)
def test_task_selects_visible_gpus(visible, variables, expected):
    call = join_step(variables | {"CUDA_VISIBLE_DEVICES": visible})
    assert call.kwargs["local_device_ids"] == expected


@pytest.mark.parametrize(
    ("variables", "task_stdin", "is_distributed"),
    [
        (SHELL | {"SLURM_TASK_PID": "0"}, "/dev/pts/3", False),
        (SHELL, FileNotFoundError(), False),
        ({"SLURM_STEP_ID": "4294967290", "SLURM_PROCID": "0"}, "/dev/pts/3", False),
        (SHELL | {"SLURM_TASK_PID": "0"}, "pipe:[1]", True),
        (SHELL | {"SLURM_TASK_PID": str(os.getpid())}, "/dev/pts/3", True),
        (SHELL | {"SLURM_PROCID": "1"}, "/dev/null", True),
    ],
    ids=["pty", "no-proc", "salloc", "nested-script", "direct", "nested-task-1"],
)
def test_interactive_shell_is_not_distributed(variables, task_stdin, is_distributed):
    with mock.patch.object(os, "readlink", side_effect=repeat(task_stdin)):
        assert (join_step(variables) is not None) == is_distributed
