"""The benchmark harness and its registry. No test asserts a time."""

import ast
import fnmatch
import importlib
import inspect
import json
import os
import re
import sys
from pathlib import Path

import pytest

import geomjax as gj
from geomjax.cli import main

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(scope="module")
def harness():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        module = importlib.import_module("harness")
        module.load_package("cases")
        module.load_package("peers")
        yield module


def get_operations(harness, suite):
    names = (case.name.removeprefix(f"{suite}/") for case in harness.select_cases([suite]))
    return {operation for name in names for operation in name.split(".")}


def create_run(results):
    """Return a saved run, given geomjax's metrics in each round of each case."""
    return {
        "date": "2027-01-01",
        "hardware": "CPU",
        "settings": {},
        "versions": {},
        "goals": {},
        "results": {case_id: {"geomjax": rounds} for case_id, rounds in results.items()},
    }


def test_every_public_function_has_a_case(harness):
    functions = {
        name for name in gj.__all__ if inspect.isfunction(inspect.unwrap(getattr(gj, name)))
    }
    assert functions - get_operations(harness, "functions") == set()


def test_every_command_has_a_case(harness, capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit):
        sys.exit(main(["--help"]))
    commands = set(re.findall(r"^ {4}([a-z][\w-]*)", capsys.readouterr().out, re.MULTILINE))
    assert "fit" in commands
    assert commands - get_operations(harness, "commands") == set()


def test_suites_and_peers_refer_to_registered_cases(harness):
    assert all(set(case_ids) <= harness.CASES.keys() for case_ids in harness.SUITES.values())
    names = [case.name for case in harness.CASES.values()]
    patterns = [pattern for peer in harness.PEERS.values() for pattern in peer.implementations]
    assert [pattern for pattern in patterns if not fnmatch.filter(names, pattern)] == []


def test_peer_code_has_python38_syntax():
    for path in [*BENCHMARKS.glob("*.py"), *BENCHMARKS.glob("peers/*.py")]:
        ast.parse(path.read_text("utf-8"), path.name, feature_version=(3, 8))


def test_comparison_flags_median_ratios_above_threshold(harness):
    baseline = create_run(
        {
            "a/common": [{"first_seconds": 4.0, "compiled_seconds": 1.0, "peak_gigabytes": 2.0}],
            "a/removed": [{"first_seconds": 1.0}],
        }
    )
    rounds = [
        {"first_seconds": 2.0, "compiled_seconds": seconds, "peak_gigabytes": 2.5}
        for seconds in (1.0, 1.5, 9.0)
    ]
    current = create_run({"a/common": rounds, "a/added": [{"first_seconds": 1.0}]})
    rows = harness.compare_runs(baseline, current, threshold=1.25)
    assert [(row["metric"], row["ratio"], row["verdict"]) for row in rows] == [
        ("first_seconds", 0.5, "improvement"),
        ("compiled_seconds", 1.5, "REGRESSION"),
        ("peak_gigabytes", 1.25, ""),
    ]
    text = harness.format_comparison(baseline, current | {"hardware": "GPU"}, threshold=1.25)
    assert "| a/common | compiled_seconds | 1 s | 1.5 s | 1.5 | REGRESSION |" in text
    assert "Only one run has a/added, a/removed." in text
    assert "The runs differ in hardware." in text


def test_speedups_are_computed_per_round(harness):
    geomjax_rounds = [{"first_seconds": 9.0, "compiled_seconds": seconds} for seconds in (1, 2, 3)]
    peer_rounds = [{"compiled_seconds": 4.0}, {"first_seconds": 6.0}, {"failure": "timeout"}]
    assert harness.compute_speedups(geomjax_rounds, peer_rounds) == [4.0, 3.0]


@pytest.mark.parametrize(("error", "exit_status"), [(5e-4, 0), (2e-3, 1), (float("nan"), 1)])
def test_accelerator_error_sets_exit_status(harness, tmp_path, error, exit_status):
    accelerator = importlib.import_module("cases.accelerator")
    expected = dict.fromkeys(accelerator.TOLERANCES, 0.0)
    metrics = accelerator.compute_errors(expected | {"bscores": error}, expected)
    path = tmp_path / "run.json"
    path.write_text(json.dumps(create_run({"accelerator/float64": [metrics]})))
    assert importlib.import_module("run").main(["--load", str(path)]) == exit_status


def test_case_runs_with_peer_and_without_file_libraries(harness, tmp_path, monkeypatch, capsys):
    # The workers find these modules first, as if the libraries were not installed.
    names = "meshio vtkmodules trimesh nibabel openpyxl h5py matplotlib plotly sklearn optax tqdm"
    for name in names.split():
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    path = tmp_path / "run.json"
    arguments = ["--case", "/centroid_size:", "--smoke", "--peer", f"numpy={sys.executable}"]
    command = importlib.import_module("run")
    assert command.main([*arguments, "--save", str(path)]) == 0

    run = json.loads(path.read_text("utf-8"))
    assert run["versions"]["geomjax"]["geomjax"] == gj.__version__
    assert run["results"]["functions/centroid_size:small:float32"].keys() == {"geomjax", "numpy"}
    assert command.main(["--load", str(path), "--compare", str(path)]) == 0
    output = capsys.readouterr().out
    assert "| speedup |" in output
    assert "0 of 1 ratios" in output
