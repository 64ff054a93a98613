"""Options for the cohorts in tests/pipelines/conftest.py, and readers of their results."""

import csv
import json

import numpy as np
from numpy.testing import assert_allclose

from tests.helpers.commands import read_columns

GRADE_OPTIONS = ["--group", "KL", "--healthy", "0,1", "--diseased", "3"]  # graded_table
STUDY_OPTIONS = ["--group=kl", "--healthy=0", "--diseased=2", "--person=id"]  # visit_study
BATCH_OPTIONS = [
    "--group=group",
    "--healthy=healthy",
    "--diseased=diseased",
    "--strata=sex",
    "--modes=3",
]
KILL_SCRIPT = """
import os, signal
from geomjax.pipelines import fit
fit.{} = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
"""


def read_scores(path, names=("bscore", "pc1", "pc2", "pc3")):
    with path.open() as file:
        rows = [row for row in csv.DictReader(file) if row["status"] == "ok"]
    return np.array([[row[name] for name in names] for row in rows], float)


def assert_same_scores(path, expected):
    scale = np.abs(expected).max(axis=0)
    assert_allclose(read_scores(path) / scale, expected / scale, atol=2e-4)


def read_record(directory):
    return json.loads((directory / "run.json").read_text())


def read_number_columns(path, *names):
    table = read_columns(path)
    return np.column_stack([table[name] for name in names]).astype(float)
