"""Writing cohorts, and collecting the errors of reading them."""

import numpy as np

import geomjax as gj

MIRROR = np.array([-1, 1, 1])


def write_meshes(directory, meshes, suffix=".ply"):
    for i, mesh in enumerate(meshes):
        gj.write_mesh(directory / f"s{i}{suffix}", mesh)
    return directory


def collect_errors(source, **options):
    try:
        gj.read_cohort(source, **options)
    except gj.BadSubjects as error:
        return error.faults
    return {}
