"""Short processes as multiples of `import jax`, and first calls that are mostly compilation."""

import statistics
from functools import partial

import jax
import numpy as np
from harness import register_case
from inputs import load_knees

import geomjax as gj
from cases.cohorts import create_space, get_data_path, write_knees
from cases.processes import time_command, time_python


def time_arguments(context, *arguments):
    samples = [time_python(context.directory, arguments)[0] for _ in range(context.choose(7, 1))]
    return statistics.median(samples)


def time_help(context):
    seconds = time_arguments(context, "-m", "geomjax", "--help")
    return {"first_seconds": seconds, "first_ratio": seconds / time_import(context)}


def time_import(context):
    return time_arguments(context, "-c", "import jax")


def time_condyles(context):
    command = f"fit {get_data_path('condyles/subjects.csv')} --group group --healthy control"
    metrics = time_command(context, context.directory, f"{command} --diseased OA --out out", 5)
    import_seconds = time_import(context)
    ratios = {
        key.replace("seconds", "ratio"): seconds / import_seconds
        for key, seconds in metrics.items()
        if key.endswith("_seconds")
    }
    return metrics | ratios | {"import_jax_seconds": import_seconds}


def prepare_training_step(model, vertices, diseased):
    bscore = gj.fit_bscore(model.space, vertices, diseased)
    step = jax.jit(jax.value_and_grad(lambda z, model, bscore: bscore.score(model.shape(z)).sum()))
    return partial(step, np.asarray(model.scores(vertices[:4])), model, bscore)


def prepare_landmark_fit(model, vertices, _):
    indices = np.linspace(0, vertices.shape[1] - 1, 20).astype(int)
    return partial(gj.fit_landmarks, model, indices, vertices[1, indices])


def time_first_call(prepare, context):
    vertices, faces, diseased = load_knees(context)
    model = gj.fit_model(create_space("fcm", vertices, faces), vertices, 10, atlas=False)
    call = prepare(model, vertices, diseased)
    jax.clear_caches()
    return context.time_call(call, repeats=1)[0]


register_case("startup/help", time_help, goal="ratio 0.5")
register_case("startup/fit", time_condyles, goal="ratios 8 and 3.5", needs_data=True)
for name, prepare in {
    "training_step": prepare_training_step,
    "fit_landmarks": prepare_landmark_fit,
}.items():
    register_case(f"startup/{name}", partial(time_first_call, prepare), setup=write_knees)
