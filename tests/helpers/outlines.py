"""Generated outlines, and independent measures of their correspondence."""

import numpy as np
from scipy.spatial import KDTree


def to_xy(curve):
    return np.stack([curve.real, curve.imag], axis=-1)


def create_blob(point_count=60, lobe=0.15):
    """An asymmetric, anticlockwise outline with unevenly spaced points."""
    t = 2 * np.pi * np.linspace(0, 1, point_count, endpoint=False) ** 1.2
    return to_xy(
        2 * np.cos(t) + 1j * np.sin(t) + (lobe + 0.3j) * np.exp(2j * t) + 0.1 * np.sin(3 * t)
    )


def create_box_bump(position):
    """A box of 2 by 1 with a semicircular bump on its top, at x = `position`."""
    bump = position + 1j + 0.25 * np.exp(1j * np.linspace(0, np.pi, 30))
    return to_xy(np.array([0, 2, 2 + 1j, *bump, 1j]))


def randomise_outline(points, rng):
    """Change the start, direction, rotation, size and position."""
    curve = np.roll(points @ [1, 1j], rng.integers(len(points)))[:: rng.choice([-1, 1])]
    return to_xy(curve * np.exp(rng.uniform(-0.3, 0.3) + 1j * rng.uniform(0, 7)) + rng.normal())


def load_outlines(path):
    with np.load(path) as archive:
        return np.split(archive["points"], archive["counts"].cumsum()[:-1])


def compute_variances(shapes):
    """Return the principal variances of (N, P, 2) shapes after a full Procrustes fit."""
    curves = shapes @ [1, 1j]
    curves -= curves.mean(axis=1, keepdims=True)
    curves /= np.linalg.norm(curves, axis=1, keepdims=True)
    mean = np.linalg.svd(curves, full_matrices=False)[2][0]
    curves *= np.sign(curves.conj() @ mean)[:, None]
    tangents = curves - np.outer(curves @ mean.conj(), mean)
    return np.linalg.svdvals((tangents - tangents.mean(axis=0)).view(float)) ** 2 / len(curves)


def measure_gap(outline, points):
    """Return the largest distance of `outline`'s vertices from the closed polygon `points`."""
    steps = np.linspace(0, 1, 20)[:, None, None]
    dense = (1 - steps) * points + steps * np.roll(points, -1, axis=0)
    return KDTree(dense.reshape(-1, 2)).query(outline)[0].max()
