"""A first map to the sphere, from harmonic latitude and longitude (Brechbühler et al., 1995)."""

import numpy as np
from scipy import sparse

from geomjax._core.spherical_harmonics import convert_to_directions
from geomjax.mesh.operators.laplacian import Laplacian
from geomjax.mesh.processing.edge_operations import EdgeTable
from geomjax.mesh.processing.handles import build_edge_graph, find_left_edges, trace_path
from geomjax.mesh.processing.surface import Surface, dot
from geomjax.sparse.host_solve import factorise_positive_definite

_MIN_EDGE_WEIGHT = 0.05  # lower bound on the cotangent weights, for the maximum principle


def compute_initial_map(surface: Surface, cotangents: np.ndarray) -> np.ndarray:
    """Return (V, 3) unit vectors, given the (3, F) cotangents. Some triangles may be flipped.

    The poles are two distant vertices, and each circle of latitude encloses the correct area.
    """
    from scipy.sparse.csgraph import dijkstra  # slow to import

    edges, offsets = EdgeTable(surface), surface.vertices - surface.centroid
    graph, count = build_edge_graph(edges), len(offsets)
    south = dijkstra(graph, indices=dot(offsets, offsets).argmax()).argmax()
    distances, predecessors = dijkstra(graph, indices=south, return_predecessors=True)
    meridian = trace_path(predecessors, north := distances.argmax())

    # Both functions are harmonic on the cylinder that remains without the poles.
    stiffness = Laplacian(surface.faces, cotangents / 2, count).build_stiffness_matrix()
    weights = np.maximum(-stiffness[edges.a, edges.b], _MIN_EDGE_WEIGHT)
    is_pole = np.isin(np.arange(count), [north, south])
    weights[is_pole[edges.a] | is_pole[edges.b]] = 0
    cylinder = Laplacian(np.column_stack([edges.a, edges.b]), weights, count)
    is_pinned = is_pole | (np.arange(count) == meridian[1])
    matrix = cylinder.build_stiffness_matrix() + sparse.diags_array(is_pinned.astype(float))
    sources = np.zeros((count, 2))
    for pole, sign in (north, 1), (south, -1):
        ring = edges.directed[1, edges.directed[0] == pole]
        sources[ring, 0] += sign / len(ring)
    # The longitude jumps by 2π across the meridian.
    is_crossing = find_left_edges(edges, meridian)
    jumps = 2 * np.pi * weights * is_crossing * np.where(np.isin(edges.a, meridian), 1, -1)
    sources[:, 1] = np.bincount(edges.a, jumps, count) - np.bincount(edges.b, jumps, count)
    potentials, longitudes = factorise_positive_definite(matrix)(sources).T

    potentials[[north, south]] = np.inf, -np.inf
    order, heights = np.argsort(potentials), np.empty(count)
    areas = (surface.incidence @ surface.areas)[order]
    heights[order] = (2 * areas.cumsum() - areas) / areas.sum() - 1
    heights[[north, south]] = 1, -1
    return convert_to_directions(heights, longitudes)
