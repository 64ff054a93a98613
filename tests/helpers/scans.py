"""Partial scans of known shapes."""

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

import geomjax as gj


def apply_random_pose(vertices, seed):
    rng = np.random.default_rng(seed)
    return Rotation.random(rng=rng).apply(vertices) + 300 * rng.normal(size=3)


def cut_mesh(vertices, faces, direction, removed_fraction):
    """Return the finer, renumbered triangles that remain after a cut along `direction`."""
    vertices, faces = trimesh.remesh.subdivide(np.asarray(vertices), np.asarray(faces))
    heights = vertices[faces].mean(axis=1) @ direction
    indices, faces = np.unique(
        faces[heights > np.quantile(heights, removed_fraction)], return_inverse=True
    )
    return gj.Mesh(vertices[indices], faces.reshape(-1, 3))


def measure_distances(points, vertices, faces):
    """Return the exact distances from `points` to a small mesh, by exhaustive search."""
    triangles = np.tile(np.asarray(vertices)[faces], (len(points), 1, 1))
    queries = np.repeat(points, len(faces), axis=0)
    offsets = trimesh.triangles.closest_point(triangles, queries) - queries
    return np.linalg.norm(offsets, axis=1).reshape(len(points), -1).min(axis=1)


def generate_chiral_shapes(count):
    """Return aligned femurs with a twist, which makes them unlike their mirror images."""
    cohort = gj.datasets.femur_cohort(count, 150)
    vertices = np.array(gj.procrustes(cohort.vertices, cohort.vertices[0]).vertices, float)
    vertices -= vertices.mean(axis=(0, 1))
    axes = np.linalg.eigh(np.cov(vertices.mean(axis=0).T))[1]
    x, y, z = np.moveaxis(vertices @ (axes * np.linalg.det(axes)), -1, 0)
    return np.stack(
        [x + y * z / 70 + z * z / 150, y + z * z / 200, z + x * y / 70], -1
    ), cohort.faces
