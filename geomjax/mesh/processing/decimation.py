"""Decimation by vertex clustering on a grid, for display."""

import numpy as np

from geomjax.mesh.geometry import measure_cells

_CELLS_PER_AREA = 1.5  # grid cells that an oblique surface intersects, per squared cell size


def decimate_by_clustering(
    vertices: np.ndarray, faces: np.ndarray, vertex_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of about `vertex_count` vertices, and triangles that index those."""
    area = measure_cells(vertices, faces)[0].sum()
    cell_size = np.sqrt(_CELLS_PER_AREA * area / vertex_count)
    grid_cells = np.floor(vertices / cell_size).astype(int)
    _, indices, cluster = np.unique(grid_cells, axis=0, return_index=True, return_inverse=True)
    merged_faces = cluster.ravel()[faces]
    has_distinct_corners = (merged_faces != np.roll(merged_faces, 1, axis=1)).all(axis=1)
    return indices, merged_faces[has_distinct_corners]
