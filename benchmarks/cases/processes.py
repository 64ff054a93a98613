"""Time whole Python processes, such as geomjax's commands."""

import shutil
import statistics
import sys
import tempfile

from harness import run_process

# A child's peak memory starts at its parent's, so a small process starts and measures it.
_MONITOR_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def time_python(directory, arguments, cache_directory=None):
    """Return the seconds and peak gigabytes of a process, by default with an empty JAX cache."""
    with tempfile.TemporaryDirectory() as empty_directory:
        environment = {"JAX_COMPILATION_CACHE_DIR": str(cache_directory or empty_directory)}
        command = [sys.executable, "-S", "-c", _MONITOR_SCRIPT, sys.executable, *arguments]
        seconds, peak_rss = run_process(command, directory, environment)[1].split()
    return float(seconds), int(peak_rss) * _RSS_UNIT_BYTES / 1e9


def time_command(context, directory, command, repeats=1):
    """Time `geomjax command` with an empty compilation cache, then `repeats` times with it."""
    measurements = []
    with tempfile.TemporaryDirectory() as cache_directory:
        for _ in range(1 + context.choose(repeats, 0)):
            shutil.rmtree(directory / "out", ignore_errors=True)
            arguments = ["-m", "geomjax", *command.split()]
            measurements.append(time_python(directory, arguments, cache_directory))
    (first_seconds, peak_gigabytes), *cached = measurements
    metrics = {"first_seconds": first_seconds}
    if cached:
        metrics["compiled_seconds"] = statistics.median(seconds for seconds, _ in cached)
    return metrics | {"peak_gigabytes": peak_gigabytes}
