"""A synthetic cohort of distal femurs with a simulated disease."""

import numpy as np

from geomjax.errors import InputError
from geomjax.mesh import Cohort

KNEE_VERTICES = 9007  # gives 17,830 triangles, as in knee studies

_BOUNDARY_HEIGHT = 0.34  # the height at which the unit sphere is cut open
_WAVE_COUNT = 60  # plane waves, whose random combination is a subject's individual variation


def femur_cohort(n_subjects: int = 60, n_vertices: int = 1000, seed: int = 0) -> Cohort:
    """Generate open femur-like surfaces in correspondence, in millimetres and in random poses.

    Half of each sex has a disease that widens and flattens the condyles and raises a ridge around
    them. Male femurs are larger and wider, and every subject has smooth random variation.

    Args:
        n_subjects: The number N of subjects.
        n_vertices: The number V of vertices. `KNEE_VERTICES` is typical of knee studies.
        seed: The seed of the random variation and poses.

    Returns:
        A cohort with (N, V, 3) float32 vertices and the columns `sex` (F, M), `group` (healthy,
        diseased) and `severity`, the ground truth of the disease.

    Raises:
        InputError: If `n_subjects` is under 1 or `n_vertices` under 20.

    Examples:
        >>> gj.datasets.femur_cohort(12, 150).vertices.shape
        (12, 150, 3)
    """
    from scipy.spatial.transform import Rotation  # slow to import

    if n_subjects < 1 or n_vertices < 20:
        raise InputError(
            f"n_subjects must be >= 1 and n_vertices >= 20, got {n_subjects} and {n_vertices}."
        )
    directions, faces = _triangulate_open_sphere(n_vertices)
    mean_shape, disease = _compute_mean_shape(directions), _compute_disease_displacement(directions)
    waves_rng, *subject_rngs = np.random.default_rng(seed).spawn(n_subjects + 1)
    frequency = np.linspace(0.02, 0.2, _WAVE_COUNT)  # radians per millimetre
    wave_directions = Rotation.random(_WAVE_COUNT, waves_rng).apply([1, 0, 0])
    waves = np.sin(
        mean_shape @ wave_directions.T * frequency + waves_rng.uniform(0, 2 * np.pi, _WAVE_COUNT)
    )
    waves *= 0.012 / frequency  # equal strain at every frequency

    is_male, is_diseased = np.arange(n_subjects) % 2 == 1, np.arange(n_subjects) % 4 >= 2
    severity = np.zeros(n_subjects)
    vertices = np.empty((n_subjects, n_vertices, 3), np.float32)
    for i, rng in enumerate(subject_rngs):
        severity[i] = is_diseased[i] * rng.uniform(0.5, 1.5)
        shape = mean_shape + severity[i] * disease + waves @ rng.normal(size=(_WAVE_COUNT, 3))
        shape *= rng.lognormal(sigma=0.03) * np.where(is_male[i], [1.1, 1.06, 1.06], 0.95)
        vertices[i] = Rotation.random(None, rng).apply(shape) + rng.normal(scale=20, size=3)

    columns = {
        "sex": np.where(is_male, "M", "F"),
        "group": np.where(is_diseased, "diseased", "healthy"),
        "severity": severity,
    }
    names = [f"femur_{i + 1:0{len(str(n_subjects))}}" for i in range(n_subjects)]
    return Cohort(vertices, faces, names, columns)


def _triangulate_open_sphere(n_vertices: int) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform unit vectors up to `_BOUNDARY_HEIGHT`, and outward-oriented triangles."""
    from scipy.spatial import Delaunay

    boundary_count = round(182 * np.sqrt(n_vertices / KNEE_VERTICES))
    interior = np.arange(n_vertices - boundary_count)
    # A golden-angle spiral, which ends half a row of vertices below the boundary.
    height = (interior + 0.5) / (len(interior) + 0.5 * boundary_count) * (1 + _BOUNDARY_HEIGHT) - 1
    height = np.append(height, np.full(boundary_count, _BOUNDARY_HEIGHT))
    angle = np.append(
        interior * np.pi * (3 - np.sqrt(5)), np.arange(boundary_count) * 2 * np.pi / boundary_count
    )
    planar = np.sqrt(1 - height**2)[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    faces = Delaunay(planar / (1 - height[:, None])).simplices[:, ::-1]  # stereographic
    return np.column_stack([planar, height]), faces


def _compute_gaussian(x: np.ndarray, centre: float, width: float) -> np.ndarray:
    return np.exp(-0.5 * ((x - centre) / width) ** 2)


def _compute_mean_shape(directions: np.ndarray) -> np.ndarray:
    """Map unit vectors to the femur. The axes are mediolateral, anterior and proximal."""
    x, y, z = directions.T
    shaft = 0.5 + 0.5 * np.tanh((z + 0.1) / 0.22)
    distal = 1 - shaft
    condyles = (
        _compute_gaussian(x, -0.6, 0.3) + 0.9 * _compute_gaussian(x, 0.6, 0.3)
    ) * _compute_gaussian(z, -0.55, 0.35)
    groove = _compute_gaussian(x, 0, 0.22) * distal
    posterior = 0.5 - 0.5 * np.tanh(3 * y)
    return np.column_stack([
        x * (18 + 27 * distal),
        y * (15 + 15 * distal + 20 * condyles * posterior - groove * (3 + 9 * posterior)),
        38 * z + 14 * shaft * (z + 1) - groove * z * (4 + 7 * posterior),
    ])  # fmt: skip


def _compute_disease_displacement(directions: np.ndarray) -> np.ndarray:
    """Return the (V, 3) displacement at severity 1."""
    x, y, z = directions.T
    ridge = 2.5 * _compute_gaussian(z, -0.5, 0.1) * x**2
    flattening = 2.0 * _compute_gaussian(z, -0.85, 0.15) * _compute_gaussian(np.abs(x), 0.5, 0.25)
    return np.column_stack(
        [x * (ridge + 1.5 * _compute_gaussian(z, -0.6, 0.3)), y * ridge, flattening]
    )
