"""Generated long bones, and scans of them with a limited field of view."""

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.mesh.processing.clipping import clip_by_planes
from geomjax.mesh.processing.repair import fill_holes
from geomjax.mesh.processing.surface import Surface


def create_long_bone(subdivisions=4):
    """Return a closed, asymmetric bone along z, from about -25 to 130, with a wide lower end."""
    sphere = trimesh.creation.icosphere(subdivisions)
    x, y, z = sphere.vertices.T
    end = 0.5 - 0.5 * np.tanh((z + 0.45) / 0.2)
    tubercle = np.exp(-((x - 0.6) ** 2 + (y - 0.3) ** 2 + (z + 0.7) ** 2) / 0.06)
    groove = np.exp(-((x + 0.1) ** 2) / 0.05) * end * (y < 0)
    width = (1 - z**2 + 0.05) ** -0.35
    vertices = [
        x * width * (11 + 16 * end + 8 * tubercle),
        y * width * (9 + 10 * end - 7 * groove + 4 * x),
        75 * z + 55 - 10 * tubercle,
    ]
    return Surface(np.transpose(vertices), sphere.faces)


def cut_surface(surface, height, is_capped=True, normal=(0, 0, 1)):
    """Remove what is above `height` on the z axis."""
    surface = clip_by_planes(surface, np.array([[(0, 0, height), normal]], float))
    return fill_holes(surface, np.inf) if is_capped else surface


def generate_scans(heights):
    """Return scans of one bone at random sizes and poses, and maps back to that bone's frame.

    The cuts are oblique, and every second one is capped.
    """
    rng, bone, scans, inverses = np.random.default_rng(0), create_long_bone(), [], []
    for i, height in enumerate(heights):
        surface = cut_surface(bone, height, i % 2, (*rng.normal(scale=0.1, size=2), 1))
        matrix = rng.uniform(0.9, 1.1) * Rotation.random(rng=rng).as_matrix()
        scans.append(gj.Mesh(surface.vertices @ matrix + 100, surface.faces))
        inverses.append(lambda points, matrix=matrix: (points - 100) @ np.linalg.inv(matrix))
    return scans, inverses
