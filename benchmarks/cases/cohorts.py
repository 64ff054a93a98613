"""The shape spaces and knee-size cohorts that several suites use."""

import os
from pathlib import Path

import numpy as np
from inputs import KNEE_COUNT, get_knees_path

import geomjax as gj

SPACES = {
    "fcm": gj.FundamentalCoordinates,
    "dcm": gj.DifferentialCoordinates,
    "glm": gj.GLCoordinates,
    "pdm": gj.PointDistribution,
}


def get_data_path(name):
    return Path(os.environ["GEOMJAX_DATA"], name)


def create_space(name, vertices, faces):
    return SPACES[name](gj.Mesh(vertices[0], faces))


def generate_femurs(count, vertex_count):
    """Return an iterator over float32 vertices, the faces and the disease labels."""
    femurs = gj.datasets.femur_cohort(count, vertex_count)
    shapes = (vertices.astype(np.float32) for vertices in femurs.vertices)
    return shapes, femurs.faces, femurs.columns["group"] == "diseased"


def generate_tibiae(count):
    """Like `generate_femurs`, for smooth deformations of a tibia by about 1% of its diagonal."""
    with np.load(get_data_path("distal_tibia.npz")) as tibia:
        base, faces = tibia["vertices"].astype(float), tibia["faces"]
    base -= base.mean(axis=0)
    diseased, rng = np.arange(count) % 2 == 1, np.random.default_rng(0)
    diagonal = np.linalg.norm(np.ptp(base, axis=0))
    waves = np.sin(base @ rng.normal(size=(3, 40)) * 10 / diagonal + rng.uniform(0, 2 * np.pi, 40))
    amplitudes = rng.normal(size=(count, 40, 3))
    amplitudes[diseased] += 0.5 * rng.normal(size=(40, 3))
    amplitudes *= 0.01 * diagonal / np.sqrt(20)
    shapes = ((base + waves @ amplitude).astype(np.float32) for amplitude in amplitudes)
    return shapes, faces, diseased


def generate_knees(context, count):
    if context.settings.shapes == "tibia":
        return generate_tibiae(count)
    return generate_femurs(count, context.choose(gj.datasets.KNEE_VERTICES, 150))


def write_knees(context):
    """Save the cohort that `inputs.load_knees` reads, unless it exists."""
    if not get_knees_path(context).exists():
        shapes, faces, diseased = generate_knees(context, context.choose(KNEE_COUNT, 24))
        np.savez(get_knees_path(context), vertices=list(shapes), faces=faces, diseased=diseased)
