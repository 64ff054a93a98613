"""Time each stage of a study on JAX's default device, and check it against the CPU's float64."""

import time
from functools import partial
from itertools import pairwise

import jax
import numpy as np
from harness import register_case

import geomjax as gj
from cases.cohorts import create_space, generate_knees
from cases.machine import count_bytes, measure_bandwidth
from cases.study import time_fit

MAX_MODE_COUNT = 50
POINT_COUNT = 1000  # Encoded or decoded at once. A point is six times the size of its vertices.
CPU_POINT_COUNT = 100
MIN_TIMING_SECONDS = 1  # For which a stage is repeated, after its first call.
CHECKED_COUNT = 600  # Subjects in the comparison with float64.
# Shapes are relative to the bounding box diagonal; B-scores are absolute; the rest is relative.
TOLERANCES = {
    "mean_shape": 2e-4,
    "variances": 1e-3,
    "total_variance": 1e-4,
    "bscores": 1e-3,
    "score_norms": 1e-3,
    "round_trip": 1e-4,
}


def create_labels(count):
    """Return the disease labels and the strata."""
    return np.arange(count) % 2 == 1, np.arange(count) // 2 % 2


def get_mode_count(vertices):
    return min(MAX_MODE_COUNT, len(vertices) - 1)


def fit_study(space, vertices, on_stage=lambda name: None):
    """Return the model and the B-score. `on_stage` receives the name of each completed stage."""
    model = gj.fit_model(
        space, vertices, get_mode_count(vertices), on_round=lambda _: on_stage("atlas")
    )
    jax.block_until_ready(model)
    on_stage("modes")
    bscore = gj.fit_bscore(model.space, vertices, *create_labels(len(vertices)))
    on_stage("bscore")
    return model, bscore


def compute_checked_quantities(context, dtype):
    """Return the quantities of `TOLERANCES`, scaled so that each tolerance bounds a difference."""
    shapes, faces, _ = generate_knees(context, min(CHECKED_COUNT, context.settings.subject_count))
    vertices = np.array(list(shapes), dtype)
    model, bscore = fit_study(create_space("fcm", vertices, faces), vertices)
    diagonal = np.linalg.norm(np.ptp(vertices[0], axis=0))
    # The norm is invariant to a rotation between modes of nearly equal variance.
    score_norms = np.linalg.norm(model.scores(vertices), axis=1)
    return {
        "mean_shape": model.mean_shape / diagonal,
        "variances": np.log(model.variances),
        "total_variance": np.log(model.total_variance),
        "bscores": bscore.score(vertices, create_labels(len(vertices))[1]),
        "score_norms": score_norms / np.sqrt(model.variances.sum()),
        "round_trip": model.space.decode(model.space.encode(vertices[:8])) / diagonal,
    }


def compute_errors(actual, expected):
    """Return the largest error of each quantity, and a `failure` if one is out of tolerance."""
    metrics, violations = {}, []
    for name, tolerance in TOLERANCES.items():
        error = float(np.abs(np.asarray(actual[name]) - np.asarray(expected[name])).max())
        metrics[f"{name}_error"] = error
        if not error <= tolerance:  # NaN fails too.
            violations.append(f"{name} error {error:.1e} exceeds the tolerance {tolerance:.0e}")
    return metrics | ({"failure": "; ".join(violations)} if violations else {})


def compare_with_float64(context, actual):
    with jax.enable_x64(True):
        return compute_errors(actual, compute_checked_quantities(context, np.float64))


class ResidentStudy:
    """A cohort in device memory, and the fitted objects that later stages start from."""

    def __init__(self, shapes, faces):
        self.space = create_space("fcm", shapes, faces)
        self.vertices = jax.device_put(shapes)
        point_count = CPU_POINT_COUNT if jax.default_backend() == "cpu" else POINT_COUNT
        self.subset, self.results = self.vertices[:point_count], {}
        self.diseased, self.strata = create_labels(len(shapes))

    def get_result(self, stage):
        """Return the result of a stage, without running it again if it has been timed."""
        if stage not in self.results:
            function, argument = STAGES[stage](self)
            self.results[stage] = function(argument)
        return self.results[stage]

    def fit(self, vertices):
        """`fit_study`, which records the time of each of its stages in `stage_seconds`."""
        end_times = {"start": time.perf_counter()}
        result = fit_study(
            self.space, vertices, lambda name: end_times.update({name: time.perf_counter()})
        )
        pairs = pairwise(end_times.items())
        self.stage_seconds = {f"{name}_seconds": end - start for (_, start), (name, end) in pairs}
        return result

    def prepare_bscores(self):
        _, bscore = self.get_result("whole_fit")
        return partial(bscore.score, strata=self.strata), self.vertices


_studies = {}


def get_study(context):
    if context.settings not in _studies:
        shapes, faces, _ = generate_knees(context, context.settings.subject_count)
        _studies[context.settings] = ResidentStudy(np.stack(list(shapes)), faces)
    return _studies[context.settings]


def time_stage(stage, context):
    """Time a stage. Its lower bound reads the input once per pass and writes the result once."""
    from geomjax.events import ProgressEvent, subscribe

    study = get_study(context)
    function, argument = STAGES[stage](study)
    events = []

    def call():
        events.clear()
        return function(argument)

    with subscribe(events.append):
        timings, result = context.time_call(call, 1, 1, MIN_TIMING_SECONDS)
    study.results[stage] = result
    timings |= study.stage_seconds if stage == "whole_fit" else {}
    shape_count = len(jax.tree.leaves(argument)[0])
    item_count = sum(event.item_count for event in events if isinstance(event, ProgressEvent))
    pass_count = max(item_count / shape_count, 1)
    bandwidth = measure_bandwidth(context.settings.smoke) * jax.local_device_count()
    bound_seconds = (pass_count * count_bytes(argument) + count_bytes(result)) / bandwidth
    return timings | {
        "shapes": shape_count,
        "passes": pass_count,
        "lower_bound_seconds": bound_seconds,
        "ratio_to_bound": timings["compiled_seconds"] / bound_seconds,
    }


# Each returns the function to time and its argument.
STAGES = {
    "encode": lambda study: (study.space.encode, study.subset),
    "mean": lambda study: (
        partial(gj.frechet_mean, study.space.manifold),
        study.get_result("encode"),
    ),
    "whole_fit": lambda study: (study.fit, study.vertices),
    "bscores": ResidentStudy.prepare_bscores,
    "mode_scores": lambda study: (study.get_result("whole_fit")[0].scores, study.vertices),
    "decode": lambda study: (
        study.get_result("whole_fit")[0].shape,
        study.get_result("mode_scores")[: len(study.subset)],
    ),
}
H100_GOALS = {"bscores": "50 ms", "whole_fit": "2 s", "decode": "1 s"}

for stage in STAGES:
    register_case(
        f"accelerator/{stage}",
        partial(time_stage, stage),
        group="accelerator",
        goal=f"{H100_GOALS[stage]} on an H100" if stage in H100_GOALS else "",
    )
register_case(
    "accelerator/float64",
    lambda context: {"output": compute_checked_quantities(context, np.float32)},
    group="accelerator",
    assess=compare_with_float64,
    goal=", ".join(f"{name} {tolerance:.0e}" for name, tolerance in TOLERANCES.items()),
)
# This has a worker of its own, because the other one holds most of the device's memory.
register_case("accelerator/command", partial(time_fit, 1), goal="30 s on an H100")
