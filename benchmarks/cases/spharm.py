"""Spherical harmonics of the hippocampi. Distances are in millimetres.

SPHARM-PDM is not installable as a package, so its time is quoted from a separate run on one thread,
and not measured here. `fit_spharm` runs on the host, and compiles nothing.
"""

import time

import numpy as np
from harness import register_case
from inputs import get_case_directory

import geomjax as gj
from cases.cohorts import get_data_path
from cases.processes import time_command

DEGREE = 15
MAX_MEAN_DISTANCE = 0.2
QUOTED_SPHARM_PDM_SECONDS = 3.4  # CPU time per hippocampus


def time_fits(context):
    paths = sorted(get_data_path("hippocampi").glob("*.nii.gz"))[: context.choose(None, 2)]
    meshes = [gj.read_surface(path) for path in paths]
    start = time.perf_counter()
    gj.descriptors.fit_spharm(meshes[0], DEGREE)
    first_seconds = time.perf_counter() - start
    start, cpu_start = time.perf_counter(), time.process_time()
    expansions = [gj.descriptors.fit_spharm(mesh, DEGREE) for mesh in meshes]
    cpu_seconds = (time.process_time() - cpu_start) / len(meshes)
    seconds = (time.perf_counter() - start) / len(meshes)

    pairs = zip(expansions, meshes, strict=True)
    distances = [gj.surface_distance(x.to_mesh(), mesh).mean for x, mesh in pairs]
    ratios = np.concatenate([x.spherical_map.area_ratios for x in expansions])
    metrics = {
        "first_seconds": first_seconds,
        "compiled_seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "speedup_over_quoted_spharm_pdm": QUOTED_SPHARM_PDM_SECONDS / cpu_seconds,
        "shape_count": len(meshes),
        "flipped_count": int(np.sum(ratios <= 0)),
        "median_area_error": float(np.median(np.abs(ratios - 1))),
        "area_error_95": float(np.percentile(np.abs(ratios - 1), 95)),
        "median_distance": float(np.median(distances)),
        "worst_distance": max(distances),
    }
    if metrics["flipped_count"] or max(distances) >= MAX_MEAN_DISTANCE:
        metrics["failure"] = f"a triangle is flipped, or a distance is over {MAX_MEAN_DISTANCE}"
    return metrics


def time_register_command(context):
    directory = get_case_directory(context)
    paths = sorted(get_data_path("hippocampi").glob("*.nii.gz"))[: context.choose(None, 2)]
    (directory / "labels.csv").write_text("\n".join(["file", *map(str, paths)]), "utf-8")
    return time_command(context, directory, "register labels.csv --method=spharm --out=out")


register_case(
    "spharm/hippocampi",
    time_fits,
    goal=f"speedup 10; no flipped triangle; worst distance under {MAX_MEAN_DISTANCE}",
    needs_data=True,
)
register_case("spharm/register", time_register_command, needs_data=True)
