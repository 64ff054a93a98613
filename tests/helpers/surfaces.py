"""Generated surface samples and landmark sets."""

import numpy as np
import trimesh


def to_trimesh(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)


def sample_surface(vertices, faces, count):
    """Return `count` random points on random triangles."""
    rng = np.random.default_rng(0)
    weights = rng.dirichlet([1, 1, 1], count)
    return np.einsum("pk,pkx->px", weights, vertices[rng.choice(faces, count)])


def generate_landmarks(count, dimension, noise):
    """Return `count` sets of 12 landmarks with three modes of variation, and isotropic noise."""
    rng = np.random.default_rng(0)
    mean, modes = rng.normal(size=(12, dimension)), 0.05 * rng.normal(size=(3, 12, dimension))
    shapes = mean + np.tensordot(rng.normal(size=(count, 3)), modes, 1)
    return shapes + noise * rng.normal(size=shapes.shape)
