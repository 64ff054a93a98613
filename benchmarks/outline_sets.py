"""Outlines for the cases and for their peers."""

import os
from pathlib import Path

import numpy as np

HARMONIC_COUNT = 20


def load_outlines(name):
    """Return a data set's outlines, and its groups if it has any."""
    with np.load(Path(os.environ["GEOMJAX_DATA"], "outlines", f"{name}.npz")) as archive:
        return np.split(archive["points"], archive["counts"].cumsum()[:-1]), archive.get("group")


def time_descriptors(context, prepare):
    """Time `prepare(outlines)()`, which returns normalised (N, H, 4) coefficients."""
    outlines, _ = load_outlines(context.name.rpartition(".")[2])
    timings, coefficients = context.time_call(prepare(outlines), min_seconds=0.5)
    return {**timings, "output": np.asarray(coefficients)}
