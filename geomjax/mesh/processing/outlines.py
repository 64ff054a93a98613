"""Edges between landmarks, for drawing them as an outline."""

import numpy as np

from geomjax.mesh.topology import measure_edge_lengths

_NEIGHBOUR_COUNT = 12  # per landmark in the spanning tree's graph; a curve has more landmarks
_MIN_SEQUENTIAL_FRACTION = 0.75  # of landmarks whose successor is a nearest neighbour, on a curve
_MAX_LENGTH_RATIO = 3  # to the typical edge length; a longer edge separates two curves


def find_outline_edges(points: np.ndarray) -> np.ndarray:
    """Return (E, 2) index pairs that connect (V, d) landmarks.

    Landmarks along curves are connected in their order. Others are connected by their angle about
    the centroid if they are planar, and otherwise by a minimum spanning tree.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree
    from scipy.spatial import KDTree

    count = len(points)
    if count < 3:
        return np.empty((0, 2), int)
    distances, neighbours = KDTree(points).query(points, min(count, _NEIGHBOUR_COUNT))
    edges = _build_cycle(np.arange(count))
    lengths = measure_edge_lengths(points, edges.T)
    if count > _NEIGHBOUR_COUNT and np.mean(lengths <= distances[:, 2]) > _MIN_SEQUENTIAL_FRACTION:
        adjacent_lengths = np.minimum(np.roll(lengths, 1), np.roll(lengths, -1))
        typical_lengths = np.maximum(np.median(lengths), adjacent_lengths)
        return edges[lengths <= _MAX_LENGTH_RATIO * typical_lengths]
    if points.shape[1] == 2:
        x, y = (points - points.mean(axis=0)).T
        return _build_cycle(np.argsort(np.arctan2(y, x)))
    rows = np.arange(count).repeat(neighbours.shape[1])
    graph = coo_array((distances.ravel(), (rows, neighbours.ravel())), (count, count))
    return np.column_stack(minimum_spanning_tree(graph).nonzero())


def _build_cycle(order: np.ndarray) -> np.ndarray:
    return np.column_stack([order, np.roll(order, -1)])
