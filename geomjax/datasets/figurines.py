"""A figurine with four limbs, in poses that differ by strong bending."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from geomjax.images import Image
from geomjax.images.isosurface import extract_zero_level
from geomjax.mesh import Mesh
from geomjax.mesh.processing.remeshing import remesh_surface
from geomjax.mesh.processing.repair import repair_surface
from geomjax.mesh.processing.surface import Surface, build_kd_tree, normalise
from geomjax.mesh.topology import measure_edge_lengths

# The ends and the radius of each capsule. Those with x > 0 are mirrored.
_CAPSULES = [
    ((0, 0, -0.15), (0, 0, 0.4), 0.21),  # trunk
    ((0, 0, 0.4), (0, 0, 0.8), 0.08),  # neck
    ((0, -0.02, 0.85), (0, 0.1, 0.85), 0.14),  # head
    ((0, 0, 0.42), (0.95, 0, 0.42), 0.075),  # arm
    ((0.13, 0, -0.2), (0.22, 0, -1.2), 0.095),  # leg
    ((0.22, 0, -1.2), (0.22, 0.24, -1.2), 0.08),  # foot
]
# The point where each limb starts to bend, and its direction.
_LIMBS = [((0.3 * x, 0, 0.42), (x, 0, 0)) for x in (1, -1)]
_LIMBS += [((0.17 * x, 0, -0.5), (0, 0, -1)) for x in (1, -1)]
_MIN_GAP, _MAX_NEIGHBOUR_DISTANCE = 0.04, 0.35  # between parts, and within one before bending
_BEND_LENGTH, _BEND_DEGREES = 0.5, (60, 130)
_VOXEL_SIZE, _BLEND_WIDTH = 0.035, 0.03


def generate_figurine(n_vertices: int = 2000, seed: int = 0) -> Mesh:
    """Return a left-right symmetric figurine, with each limb bent by 60° to 130°.

    Args:
        n_vertices: The vertex count. Different counts give unrelated triangulations.
        seed: Selects the directions and the angles of the bends. No two parts touch.

    Returns:
        A closed surface. `values["rest"]` holds each vertex's position before bending, which is
        the true correspondence between figurines.

    Examples:
        >>> gj.datasets.generate_figurine(500).values["rest"].shape
        (500, 3)
    """
    rest, rng = _build_rest_surface(), np.random.default_rng(seed)
    while True:
        bends = [(rng.normal(size=3), np.radians(rng.uniform(*_BEND_DEGREES))) for _ in _LIMBS]
        # Test the pose on the fixed surface, so that it is the same for every vertex count.
        pairs = build_kd_tree(_bend_limbs(rest.vertices, bends)).query_pairs(
            _MIN_GAP, output_type="ndarray"
        )
        if measure_edge_lengths(rest.vertices, pairs.T).max() < _MAX_NEIGHBOUR_DISTANCE:
            break
    surface = remesh_surface(rest, n_vertices)
    return Mesh(_bend_limbs(surface.vertices, bends), surface.faces, {"rest": surface.vertices})


def _bend_limbs(rest: np.ndarray, bends: Sequence[tuple[np.ndarray, float]]) -> np.ndarray:
    vertices = rest.copy()
    for (origin, axis), (vector, angle) in zip(np.array(_LIMBS), bends, strict=True):
        is_limb = ((rest - origin) @ axis > 0) & (rest[:, ::2] * origin[::2] > 0).all(axis=1)
        frame = np.array([axis, normalise(np.cross(axis, vector))])
        vertices[is_limb] = origin + bend_points(rest[is_limb] - origin, frame, angle, _BEND_LENGTH)
    return vertices


def bend_points(points: np.ndarray, frame: np.ndarray, angle: float, length: float) -> np.ndarray:
    """Bend the first `length` of the axis `frame[0]` into a circular arc towards `frame[1]`."""
    along, across = frame @ points.T
    arc, radius = np.clip(along, 0, length), length / angle
    bent = 1j * radius + np.exp(1j * arc / radius) * (along - arc + 1j * (across - radius))
    return points + np.column_stack([bent.real - along, bent.imag - across]) @ frame


@cache
def _build_rest_surface() -> Surface:
    affine = np.diag([_VOXEL_SIZE] * 3 + [1])
    affine[:3, 3] = -32.5 * _VOXEL_SIZE, -0.3, -1.4
    grid = Image(np.zeros((66, 22, 72)), affine)
    points, total = grid.compute_grid_points(), np.zeros(grid.voxels.shape)
    for sign in [1, 1, 1], [-1, 1, 1]:
        for start, end, radius in _CAPSULES:
            offsets, axis = points * sign - start, np.subtract(end, start)
            offsets -= np.clip(offsets @ axis / (axis @ axis), 0, 1)[..., None] * axis
            total += np.exp((radius - np.linalg.norm(offsets, axis=-1)) / _BLEND_WIDTH)
    return repair_surface(extract_zero_level(Image(-np.log(total), affine)))
