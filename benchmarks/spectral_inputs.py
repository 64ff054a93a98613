"""Meshes for the spectral cases, which are written once so that the peers can read them."""

import numpy as np
from inputs import load_knees

EIGENPAIR_COUNT, COHORT_SIZE = 50, 16
PAIR_NAMES = "figurines", "hippocampi"


def read_cohort(context):
    """Return the (N, V, 3) vertices and the faces."""
    vertices, faces, _ = load_knees(context)
    return vertices[:COHORT_SIZE].astype(float), faces


def read_pairs(context, name):
    """Return pairs of (vertices, faces, positions before bending)."""
    with np.load(context.directory / f"{name}.npz") as arrays:
        values = [arrays[f"arr_{index}"] for index in range(len(arrays))]
    return [(values[i : i + 3], values[i + 3 : i + 6]) for i in range(0, len(values), 6)]
