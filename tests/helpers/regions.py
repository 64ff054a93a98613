"""Masks of balls and ellipsoids, whose distances and volumes are known."""

import numpy as np

from geomjax.images import Image


def build_grid(shape, spacing=1.0, rotation=None):
    """Return zeros on a grid that is centred at the origin."""
    affine = np.eye(len(shape) + 1)
    affine[:-1, :-1] = (np.eye(len(shape)) if rotation is None else rotation) * spacing
    affine[:-1, -1] = -affine[:-1, :-1] @ (np.array(shape) - 1) / 2
    return Image(np.zeros(shape, np.float32), affine)


def measure_radii(grid, centre=0.0, semi_axes=1.0):
    return np.linalg.norm((grid.compute_grid_points() - centre) / semi_axes, axis=-1)


def draw_ellipsoid(grid, semi_axes, centre=0.0):
    return grid.with_voxels(measure_radii(grid, centre, np.asarray(semi_axes)) < 1)


def move_image(image, rotation, translation, scale=1.0):
    """Return the same voxels in other world coordinates."""
    motion = np.eye(image.dimension + 1)
    motion[:-1, :-1], motion[:-1, -1] = scale * np.asarray(rotation), translation
    return Image(image.voxels, motion @ image.affine)


def build_planar_rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def compute_dice(first, second):
    first, second = np.asarray(first, bool), np.asarray(second, bool)
    return 2 * np.sum(first & second) / (first.sum() + second.sum())
