"""Seeded inputs that geomjax and its peers share. This needs only NumPy and Python 3.8."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

KNEE_COUNT = 116  # Shapes in the knee-size cohort.
KERNEL_WIDTH = 0.5  # Of the Gaussian sums, over points with unit variance.
COMPARED_ROW_COUNT = 50  # Rows of a Gaussian sum that are compared with float64.
COMPARED_MODE_COUNT = 10  # Variances of a PCA that are compared with float64.


class Size(NamedTuple):
    shape_count: int
    ring_count: int
    valence: int
    specimen_count: int
    landmark_count: int
    dimension: int
    item_count: int  # Matrices or points.


SIZES = {
    "small": Size(13, 11, 37, 37, 13, 2, 101),
    "large": Size(61, 100, 120, 1501, 77, 3, 50_021),
}


def generate_dome(ring_count, valence):
    """Return an irregular open cap on a polar grid, with sliver triangles around its pole."""
    polar = np.append(0, np.linspace(0, 1.35, ring_count + 1)[1:].repeat(valence))
    azimuth = np.append(0, np.tile(np.arange(valence) * 2 * np.pi / valence, ring_count))
    x, y, z = np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)
    radii = 1 + 0.2 * np.sin(4 * x + 1) * np.cos(3 * y - 0.5) + 0.15 * x * y + 0.1 * y
    rings = 1 + np.arange(ring_count * valence).reshape(ring_count, valence)
    shifted = np.roll(rings, -1, axis=1)
    fan = np.column_stack([0 * rings[0], rings[0], shifted[0]])
    corners = [rings[:-1], rings[1:], shifted[1:], rings[:-1], shifted[1:], shifted[:-1]]
    faces = np.vstack([fan, np.stack(corners, axis=-1).reshape(-1, 3)])
    return np.column_stack([30 * x, 21 * y, 14 * z]) * radii[:, None], faces


def generate_rotations(count, dimension, rng):
    rotations = np.linalg.qr(rng.normal(size=(count, dimension, dimension)))[0]
    rotations[:, 0] *= np.linalg.det(rotations)[:, None]
    return rotations


class Inputs:
    """The arrays of the functions and commands suites, at one size and precision."""

    def __init__(self, size, dtype, directory):
        self.size, self.dtype, self.directory = SIZES[size], dtype, directory
        count, rng = self.size.item_count, np.random.default_rng(0)
        self.diseased = np.arange(self.size.shape_count) % 2 == 1
        self.vertices, self.faces = self._generate_cohort(self.size.ring_count, self.size.valence)

        arrays = rng.normal(size=(3, count, 3)).astype(dtype)
        self.vectors, self.kernel_arguments = arrays[0], tuple(arrays[:, :10_007])
        self.matrices = (np.eye(3) + 0.15 * rng.normal(size=(count, 3, 3))).astype(dtype)
        self.spd_matrices = self.matrices.swapaxes(1, 2) @ self.matrices
        self.rotations = generate_rotations(count, 3, rng).astype(dtype)
        self.unit_vectors = self.vectors / np.linalg.norm(self.vectors, axis=1, keepdims=True)

        count, dimension = self.size.specimen_count, self.size.dimension
        mean, trend, *modes = rng.normal(size=(12, self.size.landmark_count, dimension))
        self.ages = rng.uniform(size=count)
        self.groups = self.ages + 0.3 * rng.normal(size=count) > 0.5
        self.scores = rng.normal(size=(count, 10)) / np.arange(1, 11) + 0.3 * self.groups[:, None]
        self.persons, self.grades = np.arange(count) % (count // 3), rng.integers(5, size=count)
        shapes = mean + 0.15 * self.ages[:, None, None] * trend
        shapes += rng.normal(0, 0.03, shapes.shape) + 0.05 * np.tensordot(self.scores, modes, 1)
        self.landmarks = (shapes @ generate_rotations(count, dimension, rng)).astype(dtype)

    @cached_property
    def scans(self):
        """The vertices and faces of five shapes with different triangulations."""
        ring_count, valence = self.size.ring_count, self.size.valence
        cohorts = (self._generate_cohort(ring_count + i, valence - i) for i in range(5))
        return [(vertices[i], faces) for i, (vertices, faces) in enumerate(cohorts)]

    def _generate_cohort(self, ring_count, valence):
        (base, faces), rng = generate_dome(ring_count, valence), np.random.default_rng(1)
        waves = np.sin(base @ rng.normal(0, 0.1, (3, 30)) + rng.uniform(0, 2 * np.pi, 30))
        amplitudes = rng.normal(0, 0.15, (self.size.shape_count, 30, 3))
        amplitudes[self.diseased] += rng.normal(0, 0.15, (30, 3))
        return (base + waves @ amplitudes).astype(self.dtype), faces


get_inputs = lru_cache(maxsize=1)(Inputs)


def get_knees_path(context):
    return context.directory / "knees.npz"


def load_knees(context):
    """Return the vertices, faces and disease labels that `cases.cohorts.write_knees` saved."""
    with np.load(get_knees_path(context)) as arrays:
        return arrays["vertices"], arrays["faces"], arrays["diseased"]


def generate_matrices(context, symmetric):
    """Return a random float32 matrix F per knee triangle, or FᵀF if `symmetric`."""
    count = len(load_knees(context)[1])
    matrices = np.eye(3) + 0.2 * np.random.default_rng(0).normal(size=(count, 3, 3))
    return (matrices.swapaxes(1, 2) @ matrices if symmetric else matrices).astype(np.float32)


def generate_landmarks(count, landmark_count, dimension):
    """Return randomly rotated shapes about 0.1 from their mean, and the times of their trend."""
    rng = np.random.default_rng(0)
    mean, trend, *modes = rng.normal(size=(22, landmark_count, dimension))
    times, scores = rng.uniform(size=count), rng.normal(size=(count, 20)) * 0.05 / np.arange(1, 21)
    shapes = mean + 0.15 * times[:, None, None] * trend + np.tensordot(scores, modes, 1)
    rotations = generate_rotations(count, dimension, rng)
    return (shapes + 0.05 * rng.normal(size=shapes.shape)) @ rotations, times


def generate_kendall_sample(context):
    """Return the landmarks and times for a case of the landmarks suite."""
    if context.name.endswith((".2d", ".3d")):
        return generate_landmarks(60, 20, dimension=int(context.name[-2]))
    return generate_landmarks(*context.choose((1000, 100), (60, 20)), dimension=3)


def time_kendall_statistic(context, create_statistics):
    """Time one library on a case of the landmarks suite.

    `create_statistics(landmarks, times)` returns the library's calls by the statistic's name.
    """
    calls = create_statistics(*generate_kendall_sample(context))
    statistic = context.name.split("/")[1]
    if statistic.startswith("process"):
        return context.time_call(calls["pca"], repeats=0)[0]
    timings, result = context.time_call(
        lambda: np.asarray(calls[statistic]()), repeats=2, min_seconds=2
    )
    return {**timings, "output": result}


def generate_kernel_arguments(context):
    """Return the targets, sources, values and cotangents of a Gaussian sum."""
    count = context.choose(10_000, 200)
    return np.random.default_rng(0).normal(size=(4, count, 3)).astype(np.float32)


def time_kernel_sum(context, call):
    """Time `call`, whose first result is the Gaussian sum or its gradient in the targets."""
    timings, results = context.time_call(call, repeats=5)
    return {**timings, "output": np.asarray(results[0])[:COMPARED_ROW_COUNT]}


def get_case_directory(context):
    """Return a directory for the files of this case alone."""
    directory = context.directory / context.name
    directory.mkdir(parents=True, exist_ok=True)
    return directory
