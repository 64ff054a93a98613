"""The entry point, in a process of its own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.commands import read_cells


@pytest.mark.slow
def test_demo_runs_as_a_module(tmp_path):
    command = [sys.executable, "-m", "geomjax", "demo"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "synthetic" in process.stdout
    scores = read_cells(tmp_path / "geomjax-demo/scores.csv")
    assert np.corrcoef(np.array([scores["bscore"], scores["severity"]], float))[0, 1] > 0.9


def test_import_loads_no_file_library_and_sets_no_option():
    script = """
import sys, jax
options = dict(jax.config.values)
import geomjax
assert not {"meshio", "vtkmodules", "trimesh", "nibabel", "openpyxl"} & set(sys.modules)
assert not {"matplotlib", "optax", "plotly", "sklearn", "tqdm"} & set(sys.modules)
assert options.items() <= jax.config.values.items()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_core_needs_no_file_or_plotting_library():
    script = """
import sys
absent = "meshio vtkmodules trimesh nibabel openpyxl h5py matplotlib tqdm platformdirs optax"
absent += " plotly sklearn"
sys.modules |= dict.fromkeys(absent.split())
from cases import accelerator
import geomjax as gj
femurs = gj.datasets.femur_cohort(8, 150)
model, bscore = accelerator.fit_study(gj.PointDistribution(femurs[0]), femurs.vertices)
assert abs(bscore.score(femurs[::4], 0).std() - 1) < 1e-4
"""
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    assert subprocess.run([sys.executable, "-c", script], cwd=benchmarks).returncode == 0
