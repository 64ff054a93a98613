"""A whole knee study through the command line. At full size, its files take 3.3 GB."""

import json
import shutil
import statistics
from functools import partial
from itertools import cycle

from harness import register_case
from inputs import KNEE_COUNT

import geomjax as gj
from cases.cohorts import generate_femurs, generate_knees, write_knees
from cases.processes import time_command, time_python


def write_subjects(directory, shapes, faces, diseased):
    """Write the PLY files that `directory` lacks, and return the rows of their table."""
    rows = []
    sex_cycles = {False: cycle("FM"), True: cycle("FM")}  # Each stratum needs both groups.
    for index, vertices in enumerate(shapes):
        if not (directory / f"{index}.ply").exists():
            gj.write_mesh(directory / f"{index}.ply", gj.Mesh(vertices, faces))
        sex = next(sex_cycles[bool(diseased[index])])
        rows.append(f"{index}.ply,{3 * diseased[index]},{sex}")
    return rows


def write_study(context):
    directory = context.directory / "study"
    knees = generate_knees(context, context.settings.subject_count)
    return directory, write_subjects(directory, *knees)


def write_table(directory, rows):
    name = f"{len(rows)}.csv"
    (directory / name).write_text("\n".join(["file,kl,sex", *rows]))
    return name


def time_fit_command(context, directory, rows, options="--strata sex"):
    command = f"fit {write_table(directory, rows)} --modes {min(50, len(rows) - 1)} --group kl"
    command += f" --healthy 0 --diseased 3 {options} --out model"
    shutil.rmtree(directory / "model", ignore_errors=True)
    return time_command(context, directory, command, repeats=0)


def time_fit(divisor, context):
    directory, rows = write_study(context)
    rows = rows[: max(len(rows) // divisor, 24)]
    metrics = time_fit_command(context, directory, rows)
    stages = json.loads((directory / "model/run.json").read_text())["stages"]
    return metrics | {
        "per_shape_seconds": metrics["first_seconds"] / len(rows),
        "stages": ", ".join(f"{name} {stage['seconds']:.0f} s" for name, stage in stages.items()),
    }


def time_score(select_rows, repeats, context):
    """Score with the model that a `fit` case wrote, or else with one of `KNEE_COUNT` shapes."""
    directory, rows = write_study(context)
    if not (directory / "model").exists():
        time_fit_command(context, directory, rows[:KNEE_COUNT])
    rows = select_rows(rows)
    command = f"score model {write_table(directory, rows)} --out out/scores.csv"
    metrics = time_command(context, directory, command, repeats)
    return metrics | {"per_shape_seconds": metrics["first_seconds"] / len(rows)}


def time_startup(context):
    metrics = time_score(lambda rows: rows[:1], 7, context)
    samples = [
        time_python(context.directory, ["-c", "import jax"])[0] for _ in range(context.choose(7, 1))
    ]
    return metrics | {"import_jax_seconds": statistics.median(samples)}


def time_mesh_sizes(context):
    """Fit femurs at two resolutions, a factor of ten apart. The main metrics are the finer's."""
    results = []
    for vertex_count in context.choose((9_000, 90_000), (150, 300)):
        directory = context.directory / f"femurs-{vertex_count}"
        femurs = generate_femurs(context.choose(KNEE_COUNT, 24), vertex_count)
        results.append(time_fit_command(context, directory, write_subjects(directory, *femurs), ""))
    coarse, fine = results
    return fine | {
        "coarse_seconds": coarse["first_seconds"],
        "coarse_gigabytes": coarse["peak_gigabytes"],
        "ratio": fine["first_seconds"] / coarse["first_seconds"],
    }


register_case("study/fit_tenth", partial(time_fit, 10))
register_case("study/fit", partial(time_fit, 1), setup=write_knees, goal="speedup 75, 2 GB")
register_case("study/score", partial(time_score, lambda rows: rows, 0))
register_case("study/score_tenfold", partial(time_score, lambda rows: 10 * rows, 0))
register_case("study/startup", time_startup, goal="twice `import jax` plus 1 s")
register_case("study/mesh_sizes", time_mesh_sizes, goal="ratio at most 15")
