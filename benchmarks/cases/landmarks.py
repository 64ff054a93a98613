"""Statistics in Kendall's space, small landmark jobs, and permutation tests."""

from functools import partial

import jax
import numpy as np
from harness import register_case
from inputs import (
    COMPARED_MODE_COUNT,
    generate_kendall_sample,
    get_case_directory,
    load_knees,
    time_kendall_statistic,
)

import geomjax as gj
from cases.cohorts import create_space, write_knees
from cases.processes import time_command

SPEEDUP_GOALS = {"mean": 5, "pca": 5, "median": 10, "regression": 10}
COMMAND_OPTIONS = {"fit": "", "compare": "--group=group", "regress": "--on=time"}
PERMUTATION_COUNT = 10_000


def create_statistics(landmarks, times):
    space = gj.Kendall(*landmarks.shape[1:])
    sample = space.manifold, space.encode(landmarks)
    return {
        "mean": lambda: np.asarray(gj.frechet_mean(*sample).value).T,
        "pca": lambda: np.asarray(gj.tangent_pca(*sample).variances)[:COMPARED_MODE_COUNT],
        "median": lambda: np.asarray(gj.geometric_median(*sample).value).T,
        "regression": lambda: (
            np.asarray(gj.geodesic_regression(*sample, times).value.predict([0, 1])).mT
        ),
    }


def compute_error(statistic, context, output):
    """Compare with geomjax in float64: a relative error for PCA, else a Riemannian distance."""
    with jax.enable_x64(True):
        expected = create_statistics(*generate_kendall_sample(context))[statistic]()
        if statistic == "pca":
            return {"error": float(np.abs(np.divide(output, expected) - 1).max())}
        return {"error": float(np.max(gj.procrustes_distance(np.array(output), expected)))}


def time_landmark_command(command, context):
    landmarks, times = generate_kendall_sample(context)
    directory = get_case_directory(context)
    np.savez(directory / "landmarks.npz", landmarks=landmarks, time=times, group=times > 0.5)
    options = COMMAND_OPTIONS[command]
    return time_command(context, directory, f"{command} landmarks.npz {options} --out=out")


def compare_groups(space, vertices, diseased):
    points = space.encode(vertices)
    return gj.compare_groups(space.manifold, points, diseased, permutations=PERMUTATION_COUNT)


def time_permutation_test(test, context):
    """Time `test` on the knee-size cohort, and for scale the fit of its FCM model."""
    vertices, faces, diseased = load_knees(context)
    fit = partial(gj.fit_model, create_space("fcm", vertices, faces), vertices)
    fit_timings, model = context.time_call(fit, repeats=3)
    timings, _ = context.time_call(partial(test, model.space, vertices, diseased), repeats=3)
    return timings | {"fit_model_seconds": fit_timings["compiled_seconds"]}


time_statistic = partial(time_kendall_statistic, create_statistics=create_statistics)

for statistic, speedup in SPEEDUP_GOALS.items():
    register_case(
        f"landmarks/{statistic}",
        time_statistic,
        assess=partial(compute_error, statistic),
        goal=f"speedup {speedup}",
    )
for dimension in "2d", "3d":
    register_case(f"landmarks/process.{dimension}", time_statistic, whole_process=True)
    for command in COMMAND_OPTIONS:
        register_case(
            f"landmarks/{command}.{dimension}",
            partial(time_landmark_command, command),
            group="landmarks/commands",
        )
for name, test in {
    "compare_groups": compare_groups,
    "vertex_map": partial(gj.vertex_map, permutations=PERMUTATION_COUNT),
}.items():
    register_case(
        f"landmarks/{name}",
        partial(time_permutation_test, test),
        group="landmarks/permutations",
        setup=write_knees,
    )
