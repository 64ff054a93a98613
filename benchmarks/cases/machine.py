"""The machine's limits, from which other suites derive a lower bound on each time."""

import sys
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
from harness import register_case, run_process, time_once

import geomjax as gj


def _time_fastest(call, repeats):
    return min(time_once(call)[0] for _ in range(1 + repeats))


@cache
def measure_bandwidth(smoke):
    """Return the bytes per second that one device reads and writes, updating an array in place."""
    increment = jax.jit(lambda array: array + 1, donate_argnums=0)
    array = jnp.zeros(2**20 if smoke else 2**27, jnp.float32)

    def update():
        nonlocal array
        array = increment(array)
        return array

    return 2 * array.nbytes / _time_fastest(update, 9)


@cache
def measure_flop_rate(smoke):
    size = 256 if smoke else 2048
    matrix = jnp.ones((size, size), jnp.float32)
    return 2 * size**3 / _time_fastest(lambda: matrix @ matrix, 9)


@cache
def measure_dispatch_seconds():
    increment, array = jax.jit(lambda array: array + 1), jnp.ones(1)
    return _time_fastest(lambda: increment(array), 999)


@cache
def measure_startup_seconds(smoke):
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    return min(run_process(command, None, {})[0] for _ in range(1 if smoke else 5))


def count_bytes(tree):
    """Return the size of the arrays and files in `tree`. A space counts as its reference."""
    byte_count = 0
    for leaf in jax.tree.leaves(tree, lambda node: isinstance(node, gj.ShapeSpace | gj.Cohort)):
        if isinstance(leaf, gj.ShapeSpace):
            byte_count += leaf.reference.vertices.nbytes
        elif isinstance(leaf, gj.Cohort):
            byte_count += leaf.vertices.nbytes
        elif isinstance(leaf, Path):
            paths = [leaf, *leaf.glob("*")]
            byte_count += sum(path.stat().st_size for path in paths if path.is_file())
        else:
            byte_count += getattr(leaf, "nbytes", 0)
    return byte_count


def measure_limits(context):
    smoke = context.settings.smoke
    return {
        "gigabytes_per_second": measure_bandwidth(smoke) / 1e9,
        "gigaflops": measure_flop_rate(smoke) / 1e9,
        "dispatch_seconds": measure_dispatch_seconds(),
        "jax_startup_seconds": measure_startup_seconds(smoke),
    }


register_case("machine/limits", measure_limits)
