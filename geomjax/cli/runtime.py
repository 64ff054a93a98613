"""The setup of JAX's processes and devices for a command."""

import pkgutil
import sys
from argparse import Namespace
from importlib.metadata import entry_points
from importlib.util import find_spec

import jax

from geomjax.cli import slurm

_START_TIMEOUT = 120  # seconds for all processes to connect
_HEARTBEAT_TIMEOUT = 30  # seconds without a heartbeat, after which a process counts as dead
_LOOPBACK = "localhost:", "127.", "[::1]:"


def initialise_distributed(args: Namespace) -> None:
    """Connect to the processes that the options or Slurm's `srun` name, if there are any."""
    process_count = args.processes or slurm.get_task_count()
    if process_count == 1:
        return
    is_loopback = (args.coordinator or "").startswith(_LOOPBACK)
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    jax.distributed.initialize(
        args.coordinator,
        process_count,
        args.process_id,
        local_device_ids=slurm.select_local_devices(),
        initialization_timeout=_START_TIMEOUT,
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT,
        coordinator_bind_address=args.coordinator if is_loopback else None,
    )


def warn_of_cpu_fallback() -> None:
    """JAX skips an installed CUDA plugin without a message if it sees no GPU."""
    platforms = jax.config.values["jax_platforms"]
    is_cuda_excluded = platforms and not {"cuda", "gpu"} & set(platforms.split(","))
    if not is_cuda_excluded and jax.default_backend() == "cpu" and _has_cuda_plugin():
        print(
            "geomjax: warning: a CUDA plugin is installed, but JAX found no usable GPU, so this "
            "job runs on the CPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES and the job's GPU "
            "request. Older GPUs and drivers need geomjax[cuda12]. To choose the CPU, set "
            "JAX_PLATFORMS=cpu.",
            file=sys.stderr,
            flush=True,
        )


def _has_cuda_plugin() -> bool:
    """Search the namespace package and the entry points from which JAX loads plugins."""
    names = [entry_point.value for entry_point in entry_points(group="jax_plugins")]
    if (namespace := find_spec("jax_plugins")) and namespace.submodule_search_locations:
        names += [info.name for info in pkgutil.iter_modules(namespace.submodule_search_locations)]
    return any("cuda" in name for name in names)
