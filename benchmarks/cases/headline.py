"""The main operations on the knee-size cohort, with default settings. The peer is Morphomatics."""

from dataclasses import replace
from functools import partial

import inputs
import jax
import numpy as np
from harness import register_case

import geomjax as gj
from cases.cohorts import create_space, write_knees

SAMPLE_COUNT = 32  # Shapes in a batch that is decoded.


def time_finite(context, call, item_count=1, repeats=9):
    timings, result = context.time_call(call, item_count, repeats)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result)), "non-finite result"
    return timings


def time_encode(space_name, context):
    vertices, faces, _ = load_knees(context)
    space = create_space(space_name, vertices, faces)
    return time_finite(context, lambda: space.encode(vertices), len(vertices))


def time_glm_log(context):
    vertices, faces, _ = load_knees(context)
    space = create_space("glm", vertices, faces)
    call = partial(space.manifold.log, space.encode(vertices[1]), space.encode(vertices[2]))
    return time_finite(context, call, repeats=49)


def time_bscore(context):
    vertices, faces, diseased = load_knees(context)
    bscore = gj.fit_bscore(create_space("fcm", vertices, faces), vertices, diseased)
    return time_finite(context, lambda: bscore.score(vertices), len(vertices))


def time_dcm_decode(context):
    vertices, faces, _ = load_knees(context)
    space = create_space("dcm", vertices, faces)
    return time_finite(context, partial(space.decode, space.encode(vertices)), len(vertices))


def time_fcm_decode(context):
    vertices, faces, _ = load_knees(context)
    space = create_space("fcm", vertices, faces)
    mean = gj.frechet_mean(space.manifold, space.encode(vertices)).value
    return time_finite(context, lambda: space.decode(mean), repeats=19)


def time_fcm_batch_decode(context):
    vertices, faces, _ = load_knees(context)
    model = gj.fit_model(create_space("fcm", vertices, faces), vertices, 20, atlas=False)
    points = model.pca.sample(jax.random.key(0), SAMPLE_COUNT)
    return time_finite(context, partial(model.space.decode, points), SAMPLE_COUNT, repeats=3)


def time_mode_scores(context):
    vertices, faces, _ = load_knees(context)
    space = create_space("fcm", vertices, faces)
    model = gj.fit_model(space, vertices, min(50, len(vertices) - 1), atlas=False)
    timings = time_finite(context, lambda: model.scores(vertices), len(vertices))
    bscore_seconds = time_bscore(context)["compiled_seconds"]
    return timings | {"ratio_to_bscore": timings["compiled_seconds"] / bscore_seconds}


def time_float64(run, context):
    float32_seconds = run(context)["compiled_seconds"]
    with jax.enable_x64(True):
        timings = run(replace(context, dtype="float64"))
    return timings | {"ratio_to_float32": timings["compiled_seconds"] / float32_seconds}


def load_knees(context):
    vertices, faces, diseased = inputs.load_knees(context)
    return vertices.astype(context.dtype), faces, diseased


def time_model(context, repeats):
    vertices, faces, _ = load_knees(context)

    def fit():
        space = create_space("fcm", vertices, faces)
        return gj.fit_model(space, vertices, n_modes=len(vertices) - 1)

    return context.time_call(fit, repeats=repeats)[0]


def time_matrix_function(function, symmetric, context):
    matrices = jax.device_put(inputs.generate_matrices(context, symmetric))
    return time_finite(context, lambda: function(matrices), len(matrices), repeats=49)


for operation, run, speedup in [
    ("encode.dcm", partial(time_encode, "dcm"), 200),
    ("encode.fcm", partial(time_encode, "fcm"), 200),
    ("encode.glm", partial(time_encode, "glm"), 100),
    ("log.glm", time_glm_log, 2000),
    ("bscore", time_bscore, 300),
    ("decode.dcm", time_dcm_decode, 5),
    ("decode.fcm", time_fcm_decode, 15),
    ("decode.fcm_batch", time_fcm_batch_decode, 30),
    ("model", partial(time_model, repeats=3), 60),
    ("process", partial(time_model, repeats=0), 3),
    ("polar", partial(time_matrix_function, gj.polar, False), 20),
    ("spd_log", partial(time_matrix_function, gj.spd_log, True), 20),
]:
    register_case(
        f"headline/{operation}",
        run,
        setup=write_knees,
        goal=f"speedup {speedup:,}",
        whole_process=operation == "process",
    )
register_case("headline/mode_scores", time_mode_scores, setup=write_knees, goal="ratio 1.5")
for operation, run in {
    "encode.fcm": partial(time_encode, "fcm"),
    "bscore": time_bscore,
    "decode.dcm": time_dcm_decode,
    "decode.fcm": time_fcm_decode,
    "model": partial(time_model, repeats=1),
}.items():
    run = partial(time_float64, run)
    register_case(f"float64/{operation}", run, setup=write_knees, goal="ratio 3")
