"""Register benchmark cases and peers, run them in worker processes, and report the results.

A case is a function from a `Context` to a dictionary of metrics. These keys have a fixed meaning:

- `first_seconds` is the time of the first call, with compilation.
- `compiled_seconds` is the median time of the later calls, per item.
- `output` is passed to the case's `assess` function and is not stored.
- `failure` is a message that makes the run exit with status 1.

Peer interpreters import this module, so it uses only the standard library of Python 3.8.
"""

import fnmatch
import gc
import importlib
import importlib.metadata
import json
import os
import pkgutil
import platform
import re
import statistics
import subprocess
import sys
import time
import traceback
from dataclasses import asdict, dataclass, field
from pathlib import Path

GEOMJAX = "geomjax"
TIMEOUT_SECONDS = 3600  # For one worker process or command.
COMPARED_METRICS = "first_seconds", "compiled_seconds", "peak_gigabytes"

# Registry


@dataclass(frozen=True)
class Case:
    """One measurement.

    Attributes:
        name: "suite/operation", which peers use to register their implementations.
        run: Function from a `Context` to metrics. It runs in a worker process.
        size: Key of `inputs.SIZES`, for an operation that is registered at several sizes.
        dtype: "float32" or "float64". Peers run only against float32 cases.
        group: Cases with the same group, size and dtype share a worker process.
        setup: Function of a `Context` that writes input files before any worker starts.
        assess: Function from a `Context` and a library's `output` to further metrics.
            Like `setup`, it runs in the main process, on the CPU.
        goal: Text that states the target.
        whole_process: Whether `first_seconds` is the wall time of the worker process.
        needs_data: Whether the case is skipped if GEOMJAX_DATA is unset.
        cpu_only: Whether JAX is kept from opening an accelerator.
    """

    name: str
    run: object
    size: str = ""
    dtype: str = "float32"
    group: str = ""
    setup: object = None
    assess: object = None
    goal: str = ""
    whole_process: bool = False
    needs_data: bool = False
    cpu_only: bool = False

    @property
    def id(self):
        return f"{self.name}:{self.size}:{self.dtype}" if self.size else self.name


@dataclass
class Peer:
    """Another library, with the distribution that provides it and its environment variables."""

    name: str
    distribution: str
    environment: dict = field(default_factory=dict)
    implementations: dict = field(default_factory=dict)

    def register(self, pattern, run):
        """Use `run` for the cases whose name matches the glob `pattern`."""
        self.implementations[pattern] = run

    def register_function(self, operation, prepare):
        """Implement "functions/`operation`" with `prepare(inputs)`.

        `prepare` returns the call to time, or that call and the fraction of the work it does.
        """

        def run(context):
            from inputs import get_inputs

            prepared = prepare(get_inputs(context.size, context.dtype, context.directory))
            call, fraction = prepared if isinstance(prepared, tuple) else (prepared, 1)
            return context.time_call(call, fraction, repeats=1, min_seconds=0.2)[0]

        self.register(f"functions/{operation}", run)

    def find_implementation(self, name):
        for pattern, run in self.implementations.items():
            if fnmatch.fnmatchcase(name, pattern):
                return run
        return None


class UnsupportedCaseError(Exception):
    """A peer cannot run this case, which is not a failure."""


CASES = {}
SUITES = {}
PEERS = {}


def register_case(name, run, **options):
    """Add a `Case` to the suite that the prefix of `name` gives."""
    case = Case(name, run, **options)
    if case.id in CASES:
        raise ValueError(f"case {case.id!r} is already registered")
    CASES[case.id] = case
    SUITES.setdefault(name.split("/")[0], []).append(case.id)


def register_suite(name, case_ids):
    """Add a suite that consists of cases from other suites."""
    SUITES[name] = list(case_ids)


def register_peer(name, distribution=None, environment=None):
    PEERS[name] = Peer(name, distribution or name, environment or {})
    return PEERS[name]


def load_package(name):
    """Import every module of the package "cases" or "peers", which fills the registry."""
    for module in pkgutil.iter_modules(importlib.import_module(name).__path__):
        importlib.import_module(f"{name}.{module.name}")


def select_cases(suites, pattern="", smoke=False):
    """Return the cases of `suites`, or of all suites, whose id matches the regex `pattern`."""
    case_ids = [case_id for suite in suites for case_id in SUITES[suite]] if suites else CASES
    cases = [CASES[case_id] for case_id in dict.fromkeys(case_ids) if re.search(pattern, case_id)]
    if smoke:
        cases = [case for case in cases if case.size != "large" and case.dtype == "float32"]
    return cases


# Timing


@dataclass(frozen=True)
class Settings:
    """The options that change the inputs. Only runs with equal settings are comparable."""

    shapes: str = "femur"
    subject_count: int = 9290
    smoke: bool = False
    fold_count: int = 5


@dataclass(frozen=True)
class Context:
    """What a case receives. All cases and libraries of a run share `directory`."""

    name: str
    size: str
    dtype: str
    directory: Path
    settings: Settings

    def choose(self, full, smoke):
        """Return `smoke` in a smoke run, and `full` otherwise."""
        return smoke if self.settings.smoke else full

    def time_call(self, call, item_count=1, repeats=9, min_seconds=0.0):
        """Return the timings of `call` and its last result.

        After the first call, it is repeated at least `repeats` times and for at least
        `min_seconds`. `compiled_seconds` is divided by `item_count`; `first_seconds` is not.
        """
        repeats, min_seconds = self.choose((repeats, min_seconds), (min(repeats, 1), 0))
        first_seconds, result = time_once(call)
        timings, samples, total_seconds = {"first_seconds": first_seconds}, [], 0.0
        while len(samples) < repeats or total_seconds < min_seconds:
            seconds, result = time_once(call)
            samples.append(seconds)
            total_seconds += seconds
        if samples:
            timings["compiled_seconds"] = statistics.median(samples) / item_count
        return timings, result


def time_once(call):
    """Return the seconds that `call` takes, including asynchronous JAX work, and its result."""
    start = time.perf_counter()
    result = call()
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    return time.perf_counter() - start, result


# Processes


def run_process(command, directory, environment):
    """Run `command` in `directory`, and return its wall time in seconds and its output."""
    variables = dict(os.environ, PYTHONWARNINGS="ignore")
    # Users have cached bytecode, and a first call must not find a compiled program.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    for name in {"PYTHONPATH", "GEOMJAX_DATA"} & variables.keys():
        variables[name] = os.pathsep.join(map(os.path.abspath, variables[name].split(os.pathsep)))
    variables.update(environment)
    command = [str(argument) for argument in command]
    start = time.perf_counter()
    process = subprocess.run(
        command,
        cwd=directory,
        env=variables,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    if process.returncode:
        raise subprocess.SubprocessError(
            f"{process.stderr}\nprocess exited with status {process.returncode}"
        )
    return time.perf_counter() - start, process.stdout


def describe_library(library):
    """Return the versions, and the JAX devices, that this process uses for `library`."""
    description = {"Python": platform.python_version()}
    if library in PEERS:
        description[library] = importlib.metadata.version(PEERS[library].distribution)
    for name in GEOMJAX, "jax", "numpy", "scipy", "equinox":
        if name in sys.modules:
            description[name] = sys.modules[name].__version__
    if library == GEOMJAX:  # Two checkouts can have the same version.
        description["path"] = str(Path(sys.modules[GEOMJAX].__file__).parent)
    if "jax" in sys.modules:
        devices = sys.modules["jax"].local_devices()
        description["devices"] = f"{len(devices)} × {devices[0].device_kind}"
    return description


def describe_hardware():
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    processor = match[1] if match else platform.processor()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()} {platform.machine()}"


def run_worker(request):
    """Run the cases of a request from `start_worker`, and write the response file."""
    library, settings = request["library"], Settings(**request["settings"])
    load_package("cases" if library == GEOMJAX else "peers")
    results = {}
    for case_id, name, size, dtype in request["cases"]:
        run = CASES[case_id].run if library == GEOMJAX else PEERS[library].find_implementation(name)
        try:
            results[case_id] = run(Context(name, size, dtype, Path.cwd(), settings))
        except UnsupportedCaseError:
            continue
        except Exception:
            results[case_id] = {"failure": traceback.format_exc()}
        gc.collect()
    response = {"results": results, "versions": describe_library(library)}
    Path(request["response_path"]).write_text(
        json.dumps(response, default=lambda array: array.tolist())
    )


def start_worker(library, python, cases, directory, settings, environment):
    """Run `cases` in a new process of `python`, and return its results and versions."""
    response_path = directory / "response.json"
    request = {
        "library": library,
        "cases": [(case.id, case.name, case.size, case.dtype) for case in cases],
        "settings": asdict(settings),
        "response_path": str(response_path),
    }
    command = [python, Path(__file__).resolve().with_name("run.py"), "--worker"]
    try:
        seconds, _ = run_process([*command, json.dumps(request)], directory, environment)
    except (OSError, subprocess.SubprocessError) as error:
        return {case.id: {"failure": str(error)} for case in cases}, {}
    response = json.loads(response_path.read_text())
    for case in cases:
        if case.whole_process and case.id in response["results"]:
            response["results"][case.id]["first_seconds"] = seconds
    return response["results"], response["versions"]


def group_cases(cases):
    """Return lists of the cases that share a worker process."""
    groups = {}
    for case in cases:
        groups.setdefault((case.group or case.id, case.size, case.dtype), []).append(case)
    return list(groups.values())


def plan_workers(cases, peer_pythons):
    """Yield the library, interpreter, cases and environment of each worker for one group."""
    # Peers run on the CPU, so geomjax does too when it is compared with one.
    environment = {"JAX_PLATFORMS": "cpu"} if peer_pythons or cases[0].cpu_only else {}
    precision = {"JAX_ENABLE_X64": str(int(cases[0].dtype == "float64"))}
    yield GEOMJAX, sys.executable, cases, {**environment, **precision}
    for name, python in peer_pythons.items():
        peer = PEERS[name]
        implemented = [case for case in cases if peer.find_implementation(case.name)]
        if implemented and cases[0].dtype == "float32":
            yield name, python, implemented, {**environment, **peer.environment}


def run_cases(cases, peer_pythons, directory, settings, round_count=1):
    """Run each case `round_count` times, alternating between geomjax and the peers.

    Yields:
        The run so far, after each group of cases. `run["results"][case_id][library]` is a list
        with the metrics of each round.
    """
    run = {
        "date": time.strftime("%Y-%m-%d %H:%M %Z"),
        "hardware": describe_hardware(),
        "settings": asdict(settings),
        "versions": {},
        "goals": {case.id: case.goal for case in cases if case.goal},
        "results": {},
    }
    contexts = {
        case.id: Context(case.name, case.size, case.dtype, directory, settings) for case in cases
    }
    for group in group_cases(cases):
        for case in group:
            if case.setup:
                case.setup(contexts[case.id])
        for library, python, subset, environment in (
            list(plan_workers(group, peer_pythons)) * round_count
        ):
            print(f"{library}: {subset[0].id} ({len(subset)} in this process)", file=sys.stderr)
            results, versions = start_worker(
                library, python, subset, directory, settings, environment
            )
            run["versions"].setdefault(library, {}).update(versions)
            for case_id, metrics in results.items():
                if "output" in metrics:
                    metrics.update(CASES[case_id].assess(contexts[case_id], metrics.pop("output")))
                run["results"].setdefault(case_id, {}).setdefault(library, []).append(metrics)
        yield run


# Results


def summarise_rounds(rounds):
    """Return the median of each numeric metric over `rounds`, and the last value of the others."""
    summary = {}
    for key in dict.fromkeys(key for metrics in rounds for key in metrics):
        values = [metrics[key] for metrics in rounds if key in metrics]
        summary[key] = values[-1] if isinstance(values[-1], str) else statistics.median(values)
    return summary


def compute_speedups(geomjax_rounds, peer_rounds):
    """Return the peer's time divided by geomjax's for each round in which both have a time."""
    speedups = []
    for index, peer_metrics in enumerate(peer_rounds):
        geomjax_seconds, peer_seconds = (
            metrics.get("compiled_seconds", metrics.get("first_seconds"))
            for metrics in (geomjax_rounds[index], peer_metrics)
        )
        if geomjax_seconds and peer_seconds:
            speedups.append(peer_seconds / geomjax_seconds)
    return speedups


def list_failures(run):
    return [
        f"{case_id} failed in {library}:\n{metrics['failure']}"
        for case_id, libraries in run["results"].items()
        for library, rounds in libraries.items()
        for metrics in rounds
        if "failure" in metrics
    ]


def compare_runs(baseline, current, threshold):
    """Return a row for each of geomjax's `COMPARED_METRICS` that both runs have.

    `ratio` is the current value over the baseline's. Above `threshold`, it is a regression.
    """
    rows = []
    for case_id, libraries in current["results"].items():
        before = summarise_rounds(baseline["results"].get(case_id, {}).get(GEOMJAX, []))
        after = summarise_rounds(libraries[GEOMJAX])
        for metric in COMPARED_METRICS:
            if metric in before and metric in after:
                ratio = after[metric] / before[metric]
                verdict = "improvement" if ratio < 1 / threshold else ""
                rows.append(
                    {
                        "case": case_id,
                        "metric": metric,
                        "before": before[metric],
                        "after": after[metric],
                        "ratio": ratio,
                        "verdict": "REGRESSION" if ratio > threshold else verdict,
                    }
                )
    return rows


# Markdown


def format_number(value):
    return f"{float(f'{value:.3g}'):,g}"


def format_duration(seconds):
    seconds = float(f"{seconds:.3g}")
    for unit, scale in ("s", 1), ("ms", 1e-3), ("µs", 1e-6):
        if seconds >= scale:
            return f"{seconds / scale:g} {unit}"
    return f"{seconds / 1e-9:g} ns"


def format_metric(key, value):
    if isinstance(value, str):
        return value.strip().rsplit("\n", 1)[-1]  # The last line of a traceback.
    return format_duration(value) if key.endswith("_seconds") else format_number(value)


def format_table(rows):
    """Return a Markdown table with a column for each key of the dictionaries `rows`."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    lines = [[re.sub("_seconds$", "", key).replace("_", " ") for key in keys], ["---"] * len(keys)]
    lines += [[format_metric(key, row.get(key, "")) for key in keys] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_run(run):
    """Return the hardware, the versions, and a table for each suite and set of metrics."""
    header = [f"- {run['date']}, {run['hardware']}"]
    for label, values in [("settings", run["settings"]), *run["versions"].items()]:
        header.append(f"- {label}: " + ", ".join(f"{key} {value}" for key, value in values.items()))
    tables = {}
    for case_id, libraries in run["results"].items():
        table_key = case_id.split("/")[0], tuple(summarise_rounds(libraries[GEOMJAX]))
        for library, rounds in libraries.items():
            row = {"case": case_id, "library": library, **summarise_rounds(rounds)}
            speedups = compute_speedups(libraries[GEOMJAX], rounds)
            if library != GEOMJAX and speedups:
                row["speedup"] = format_number(statistics.median(speedups))
                if len(speedups) > 1:
                    low, high = format_number(min(speedups)), format_number(max(speedups))
                    row["speedup"] += f" ({low}–{high})"
            if library == GEOMJAX and case_id in run["goals"]:
                row["goal"] = run["goals"][case_id]
            tables.setdefault(table_key, []).append(row)
    return "\n\n".join(["\n".join(header), *map(format_table, tables.values())])


def format_comparison(baseline, current, threshold):
    rows = compare_runs(baseline, current, threshold)
    count = sum(row["verdict"] == "REGRESSION" for row in rows)
    blocks = [f"{count} of {len(rows)} ratios to the run of {baseline['date']} exceed {threshold}."]
    for key in "settings", "hardware", "versions":
        if baseline[key] != current[key]:
            blocks.append(f"The runs differ in {key}. The earlier run had {baseline[key]}.")
    unmatched = baseline["results"].keys() ^ current["results"].keys()
    if unmatched:
        blocks.append(f"Only one run has {', '.join(sorted(unmatched))}.")
    for row in rows:
        row.update({key: format_metric(row["metric"], row[key]) for key in ("before", "after")})
    return "\n\n".join([*blocks, format_table(rows)] if rows else blocks)
