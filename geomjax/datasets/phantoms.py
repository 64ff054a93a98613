"""Synthetic images of a bent, tapered body with two labels, whose true shape is known."""

from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError
from geomjax.images import Image

_SIDES = {2: 80, 3: 40}  # voxels, by dimension
_LANDMARK_ANGLES = np.radians([0, 55, 90, 125, 180, 235, 270, 305])


class Phantoms(NamedTuple):
    """N synthetic images with their ground truth, as `generate_phantoms` returns them.

    Attributes:
        images: The grey images, of different sizes and intensity ranges.
        label_images: Their labels: 1 for the thin half of the body, and 2 for the thick half.
        landmarks: (N, 8, d) world coordinates on the boundary of the body.
        is_diseased: (N,) flags of the subjects whose body is more bent.

    Examples:
        >>> gj.datasets.generate_phantoms(2).landmarks.shape
        (2, 8, 2)
    """

    images: list[Image]
    label_images: list[Image]
    landmarks: np.ndarray
    is_diseased: np.ndarray


def generate_phantoms(n_subjects: int = 30, dimension: int = 2, seed: int = 0) -> Phantoms:
    """Generate noisy images of one structure in random poses, on a cluttered background.

    Args:
        n_subjects: The number N of subjects. Every second one is diseased.
        dimension: 2 for pictures, or 3 for volumes.
        seed: The seed of the shapes, the poses and the noise.

    Returns:
        The images and their ground truth.

    Raises:
        InputError: If `n_subjects` is under 1, or `dimension` is not 2 or 3.

    Examples:
        >>> np.unique(gj.datasets.generate_phantoms(1, dimension=3).label_images[0].voxels)
        array([0, 1, 2], dtype=uint8)
    """
    if n_subjects < 1 or dimension not in _SIDES:
        raise InputError(
            f"n_subjects must be >= 1 and dimension 2 or 3, got {n_subjects} and {dimension}."
        )
    rng, is_diseased = np.random.default_rng(seed), np.arange(n_subjects) % 2 == 1
    subjects = [_generate_subject(rng, dimension, flag) for flag in is_diseased.tolist()]
    images, label_images, landmarks = zip(*subjects, strict=True)
    return Phantoms([*images], [*label_images], np.array(landmarks), is_diseased)


def _generate_subject(
    rng: np.random.Generator, dimension: int, is_diseased: bool
) -> tuple[Image, Image, np.ndarray]:
    from scipy.linalg import expm
    from scipy.ndimage import gaussian_filter

    side = _SIDES[dimension]
    grid = Image(np.zeros(rng.integers(side, 6 * side // 5, dimension).tolist()))
    points = grid.compute_grid_points()
    centre = points.reshape(-1, dimension).mean(axis=0) + rng.uniform(-0.08, 0.08, dimension) * side
    noise = rng.normal(0, 0.1, (dimension, dimension))
    axes = side * rng.uniform(0.28, 0.35) * expm(noise - noise.T)
    bend, taper = rng.normal([0.25 + 0.25 * is_diseased, 0.3], 0.05)
    widths = rng.normal([0.45, 0.33][: dimension - 1], 0.025)

    # The body is the image of the unit ball under (u, w) ↦ (u, widths (1 + taper u) w + bend u² e).
    local = (points - centre) @ np.linalg.inv(axes).T
    u, bend_vector = local[..., :1], bend * np.eye(dimension - 1)[0]
    w = (local[..., 1:] - bend_vector * u**2) / (widths * (1 + taper * u.clip(-1, 1)))
    is_inside = u[..., 0] ** 2 + np.sum(w**2, axis=-1) < 1
    labels = (is_inside * (1 + (u[..., 0] > 0))).astype(np.uint8)
    u, w = np.cos(_LANDMARK_ANGLES)[:, None], np.sin(_LANDMARK_ANGLES)[:, None]
    lateral = widths * (1 + taper * u) * w * np.eye(dimension - 1)[0] + bend_vector * u**2
    landmarks = np.column_stack([u, lateral]) @ axes.T + centre

    clutter = gaussian_filter(rng.normal(size=labels.shape), side / 20)
    voxels = gaussian_filter(np.array([0.0, 0.7, 1.0])[labels], 0.7) + 0.2 * clutter / clutter.std()
    voxels = (1 + voxels + rng.normal(0, 0.1, labels.shape)) * 10 ** rng.uniform(1, 3)
    return grid.with_voxels(voxels.astype(np.float32)), grid.with_voxels(labels), landmarks
