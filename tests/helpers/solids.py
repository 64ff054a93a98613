"""Meshes whose spectra have closed forms."""

from itertools import permutations

import numpy as np
import trimesh

import geomjax as gj


def build_sphere(subdivisions):
    sphere = trimesh.creation.icosphere(subdivisions)
    return gj.Mesh(np.array(sphere.vertices), np.array(sphere.faces))


def build_cube(cell_count, dimension=3):
    """Return the unit square or cube, with `cell_count` cells to a side, split into simplices."""
    shape = (cell_count + 1,) * dimension
    vertices = np.indices(shape).reshape(dimension, -1).T / cell_count
    corners = np.flatnonzero((vertices < 1).all(axis=1))
    strides = (cell_count + 1) ** np.arange(dimension)
    paths = np.cumsum([(0, *order) for order in permutations(strides)], axis=1)
    cells = (corners[:, None, None] + paths).reshape(-1, dimension + 1)
    return gj.Mesh(np.pad(vertices, [(0, 0), (0, 3 - dimension)]), cells)
