"""Sizes of a shape and of its cells, computed on the host."""

import numpy as np

from geomjax.mesh.topology import EDGE_CORNERS

# A cell is collapsed if its area or volume is under this fraction of its longest edge squared or
# cubed.
DEGENERACY_THRESHOLD = 1e-6


def compute_radius(vertices: np.ndarray) -> float:
    """Return the root mean square distance of (V, d) vertices from their centroid."""
    return float(np.sqrt(np.var(np.ascontiguousarray(vertices.T, float), axis=1).sum()))


def measure_cells(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's area or signed volume, and the squared length of its longest edge.

    This runs for every file that is read. It is fastest for `faces` in Fortran order.
    """
    x = np.ascontiguousarray(vertices.T, float)
    # Work in place in one large array, which the allocator reuses. Small ones would be unmapped.
    first, *edge_vectors = x.take(faces.T, axis=1, mode="clip").swapaxes(0, 1)
    with np.errstate(all="ignore"):
        for edge_vector in edge_vectors:
            edge_vector -= first
        if len(edge_vectors) == 3:
            corners = [np.zeros(()), *edge_vectors]
            edges = (corners[b] - corners[a] for a, b in EDGE_CORNERS[4])
            volumes = _dot(edge_vectors[0], np.cross(edge_vectors[1], edge_vectors[2], axis=0)) / 6
            return volumes, np.max([_dot(edge, edge) for edge in edges], axis=0)
        u, v = edge_vectors
        uu, uv, vv = _dot(u, u), _dot(u, v), _dot(v, v)
        areas = 0.5 * np.sqrt(np.abs(uu * vv - uv * uv))
        return areas, np.maximum(np.maximum(uu, vv), uu + vv - 2 * uv)


def _dot(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", u, v)
