"""Triangulation of polygons, strips and unindexed triangles, identical for every subject."""

import numpy as np

from geomjax.io.formats.raw_mesh import NO_FACES, RawMesh

NOT_SIMPLICES = (
    "it has solid cells other than tetrahedra; split them in the same way in all subjects, or "
    "save their surface"
)


def split_polygons(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Triangulate each polygon as a fan about its lowest vertex index.

    The result depends on neither pose nor winding. `corners` holds the concatenated polygons, and
    `sizes` the corner count of each.
    """
    if not len(sizes):
        return NO_FACES
    if sizes.min() < 3:
        raise ValueError(f"face {sizes.argmin()} has fewer than three corners")
    if sizes.max() == 3:
        return corners.reshape(-1, 3)
    sizes = sizes.astype(int)
    starts = sizes.cumsum() - sizes
    corner_polygons = np.repeat(np.arange(len(sizes)), sizes)
    apexes = np.where(sizes > 3, np.lexsort((corners, corner_polygons))[starts] - starts, 0)
    polygons, ranks = _enumerate_triangles(sizes)
    offsets = apexes[polygons, None] + np.column_stack([0 * ranks, ranks + 1, ranks + 2])
    triangles = corners[starts[polygons, None] + offsets % sizes[polygons, None]]
    return triangles[(sizes[polygons] == 3) | _has_distinct_corners(triangles)]


def split_equal_polygons(polygons: np.ndarray) -> np.ndarray:
    """`split_polygons` for an array with one polygon per row."""
    if polygons.shape[1] == 3:
        return polygons
    return split_polygons(polygons.ravel(), np.full(len(polygons), polygons.shape[1]))


def split_strips(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the triangles of strips, reversing every second one to keep the winding."""
    strips, ranks = _enumerate_triangles(sizes)
    offsets = np.column_stack([ranks + ranks % 2, ranks + 1 - ranks % 2, ranks + 2])
    triangles = corners[(sizes.cumsum() - sizes)[strips, None] + offsets]
    return triangles[_has_distinct_corners(triangles)]


def merge_corners(corners: np.ndarray) -> RawMesh:
    """Index the (3 F, 3) corners of separate triangles. Only exactly equal points are merged."""
    order = np.lexsort(corners.T)
    sorted_corners = corners[order]
    is_new = np.append(True, (sorted_corners[1:] != sorted_corners[:-1]).any(axis=1))
    faces = np.empty(len(corners), int)
    faces[order] = is_new.cumsum() - 1
    old_indices, faces = number_by_triangles(faces.reshape(-1, 3))
    return RawMesh(sorted_corners[is_new][old_indices], faces, is_indexed=False)


def number_by_triangles(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order vertices by their incident triangles, independently of the order of the corners.

    Returns the old index of each referenced vertex, and the new faces.
    """
    corners, vertex_count = faces.ravel(), faces.max() + 1
    corner_triangles = np.arange(faces.size) // 3
    first_corners = np.full(vertex_count, faces.size)
    np.minimum.at(first_corners, corners, np.arange(faces.size))
    # Vertices with the same first triangle differ in the moments of their triangle indices.
    moments = [np.bincount(corners, corner_triangles**power, vertex_count) for power in (2, 1, 0)]
    old_indices = np.lexsort((first_corners, *moments, first_corners // 3))
    return old_indices[: np.count_nonzero(moments[-1])], np.argsort(old_indices)[faces]


def _enumerate_triangles(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each triangle's cell and its index in it. A cell of n corners has n - 2 triangles."""
    counts = np.maximum(sizes - 2, 0)
    cells = np.repeat(np.arange(len(sizes)), counts)
    return cells, np.arange(len(cells)) - (counts.cumsum() - counts)[cells]


def _has_distinct_corners(triangles: np.ndarray) -> np.ndarray:
    # Files repeat a corner to join two strips, or to store a triangle as a quad.
    return (triangles != np.roll(triangles, 1, axis=1)).all(axis=1)
