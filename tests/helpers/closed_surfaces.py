"""Closed surfaces of genus 0 without any symmetry."""

import numpy as np
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax._core.spherical_harmonics import triangulate_sphere


def map_to_bean(directions, bend=0.5):
    """Return the points of a bent, tapered and twisted ellipsoid at (P, 3) unit vectors."""
    x, y, z = directions.T
    return np.column_stack(
        [(1 + 0.35 * z) * x + 2 * bend * z**2, 0.7 * y + 0.5 * x * z + 0.25 * x**2, 2.2 * z]
    )


def build_bean(vertex_count=600, bend=0.5, seed=None):
    """A `seed` selects a random triangulation and a random pose."""
    directions, faces = triangulate_sphere(vertex_count)
    if seed is None:
        return gj.Mesh(map_to_bean(directions, bend), faces.copy())
    lattice_rotation, pose = Rotation.random(2, rng=seed).as_matrix()
    return gj.Mesh(map_to_bean(directions @ lattice_rotation, bend) @ pose + seed, faces.copy())
