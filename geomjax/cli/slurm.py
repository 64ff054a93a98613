"""The tasks of a Slurm job step and their GPUs, from its environment variables."""

import os
import re
from contextlib import suppress

_INTERACTIVE_STEP_ID = str(0xFFFFFFFA)  # the shell that salloc starts on a compute node


def get_task_count() -> int:
    """Return the number of tasks that run this command: 1 outside a step, or in a shell."""
    if "SLURM_STEP_NODELIST" not in os.environ or _is_interactive_shell():
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("SLURM_NTASKS", 1)))


def select_local_devices() -> list[int] | None:
    """Return this task's ordinals among its visible GPUs: [] for all, None for JAX's default.

    JAX's default is SLURM_LOCALID, which is out of range if Slurm binds GPUs to tasks.
    """
    environment, task_count = os.environ, get_task_count()
    if "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if task_count <= int(environment.get("SLURM_STEP_NUM_NODES", task_count)):
        return []
    local_id, gpus_per_task = int(environment.get("SLURM_LOCALID", 0)), _get_gpus_per_task()
    visible = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    if not visible:
        return [] if gpus_per_task else None
    # With --gpu-bind=none, a task sees the GPUs of the other tasks too.
    visible_count = len(visible.split(","))
    count = min(gpus_per_task or 1, visible_count)
    return sorted((local_id * count + offset) % visible_count for offset in range(count))


def _get_gpus_per_task() -> int | None:
    """Parse values such as "2", "a100:2" and "cpu=8,gres/gpu:a100=2"."""
    resources = re.findall(r"gres[/:]gpu[^,]*", os.environ.get("SLURM_TRES_PER_TASK", ""))
    text = os.environ.get("SLURM_GPUS_PER_TASK") or ",".join(resources)
    return sum(map(int, re.findall(r"(?:^|[:=,])(\d+)(?=,|$)", text))) or None


def _is_interactive_shell() -> bool:
    """Return whether this process was started from the shell of `srun --pty` or `salloc`."""
    environment = os.environ
    if environment.get("SLURM_STEP_ID", environment.get("SLURM_STEPID")) == _INTERACTIVE_STEP_ID:
        return True
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID", "0") != "0":
        return False
    # The tasks of an srun that is typed in such a shell inherit SLURM_PTY_PORT. They differ in
    # that the task's process is this one, or a script that has no terminal.
    task_pid = environment.get("SLURM_TASK_PID")
    if task_pid == str(os.getpid()):
        return False
    with suppress(OSError):
        return os.readlink(f"/proc/{task_pid}/fd/0").startswith("/dev/pts/")
    return True
