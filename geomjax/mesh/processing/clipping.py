"""Clipping a surface along the zero set of a function on its vertices."""

import numpy as np

from geomjax.mesh.processing.edge_operations import remove_unreferenced
from geomjax.mesh.processing.surface import Surface

_SNAP_FRACTION = 0.02  # of an edge; a nearer crossing moves to the vertex, which avoids slivers


def clip_surface(surface: Surface, levels: np.ndarray) -> Surface:
    """Return the part where the linear interpolation of the (V,) `levels` is positive.

    The result has no triangles if no level is positive.
    """
    vertices, faces, vertex_count = surface.vertices, surface.faces, len(surface.vertices)
    levels = _snap_levels(faces, levels)
    is_inside = (levels > 0)[faces]
    inside_counts = is_inside.sum(axis=1)
    is_crossed = inside_counts % 3 > 0

    # Rotate each crossed triangle (a, b, c) so that a is alone on its side.
    keeps_apex = inside_counts[is_crossed] == 1
    apex = (is_inside[is_crossed] == keeps_apex[:, None]).argmax(axis=1)
    a, b, c = np.take_along_axis(faces[is_crossed], (apex[:, None] + range(3)) % 3, axis=1).T
    edges = np.sort([np.append(a, a), np.append(b, c)], axis=0).astype(np.int64)
    keys, edge_indices = np.unique(edges[0] * vertex_count + edges[1], return_inverse=True)
    start, end = np.divmod(keys, vertex_count)
    t = levels[start] / (levels[start] - levels[end])
    crossings = vertices[start] + t[:, None] * (vertices[end] - vertices[start])
    indices = np.select([t == 0, t == 1], [start, end], vertex_count + np.arange(len(t)))
    ab, ac = indices[edge_indices].reshape(2, -1)
    new_faces = [
        np.column_stack([a, ab, ac])[keeps_apex],
        np.column_stack([ab, b, c])[~keeps_apex],
        np.column_stack([ab, c, ac])[~keeps_apex],
    ]
    return remove_unreferenced(
        np.vstack([vertices, crossings]), np.vstack([faces[inside_counts == 3], *new_faces])
    )


def clip_by_planes(surface: Surface, planes: np.ndarray) -> Surface:
    """Remove what lies in front of each of the (K, 2, 3) planes, given as a point and a normal."""
    for point, normal in planes:
        surface = clip_surface(surface, (point - surface.vertices) @ normal)
    return surface


def _snap_levels(faces: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return `levels` with 0 at the vertices that a crossing nearly meets."""
    corners, is_snapped = levels[faces], np.zeros(len(levels), bool)
    for others in np.roll(corners, 1, axis=1), np.roll(corners, -1, axis=1):
        is_near = np.abs(corners) < _SNAP_FRACTION * np.abs(others)
        is_snapped[faces[is_near & ((corners > 0) != (others > 0))]] = True
    return np.where(is_snapped, 0, levels)
