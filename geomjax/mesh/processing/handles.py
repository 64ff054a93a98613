"""The handles of a closed surface, found as pairs of shortest non-separating loops.

A set of edges that every contractible loop crosses an even number of times (a cocycle) defines a
double cover. The shortest path between the two copies of a vertex is a non-separating loop.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geomjax.mesh.processing.edge_operations import EdgeTable
from geomjax.mesh.processing.surface import Surface
from geomjax.sparse.graph import find_components

_SOURCE_BLOCK_SIZE = 16  # sources of one call of Dijkstra's algorithm, which bounds the next
_MIN_EDGE_LENGTH = 1e-3  # added to each edge, relative to the mean, so that no path has a chord


class Handle(NamedTuple):
    """A handle or a tunnel.

    Attributes:
        loop: The vertex indices of the shortest loop around it.
        area: The product of the lengths of that loop and of the shortest loop that crosses it,
            which is the area of a tube.
    """

    loop: np.ndarray
    area: float


def find_thinnest_handle(surface: Surface) -> Handle:
    """Return the handle with the shortest loop, on a closed connected surface of genus >= 1."""
    edges, length, loop = EdgeTable(surface), np.inf, np.empty(0, int)
    for cocycle in _generate_cocycles(edges):
        if shorter := _find_crossing_loop(edges, cocycle, length):
            length, loop = shorter
    cocycle = find_left_edges(edges, np.append(loop, loop[:2]))
    crossing_length, _ = _find_crossing_loop(edges, cocycle, np.inf) or (np.inf, None)
    return Handle(loop, length * crossing_length)


def build_edge_graph(edges: EdgeTable) -> sparse.csr_array:
    """Return the (V, V) symmetric matrix of the edge lengths, for shortest paths."""
    lengths, count = np.tile(_get_path_lengths(edges), 2), len(edges.surface.vertices)
    return sparse.csr_array((lengths, tuple(edges.directed)), shape=(count, count))


def trace_path(predecessors: np.ndarray, end: int) -> np.ndarray:
    """Return the nodes from `end` to the root of one of SciPy's search trees."""
    nodes = [end]
    while predecessors[nodes[-1]] >= 0:
        nodes.append(predecessors[nodes[-1]])
    return np.array(nodes)


def find_left_edges(edges: EdgeTable, path: np.ndarray) -> np.ndarray:
    """Return the mask of the edges that leave `path[1:-1]` to the left. It must have no chord."""
    is_at_path = np.isin(edges.a, path[1:-1]) | np.isin(edges.b, path[1:-1])
    is_spoke = is_at_path & ~(np.isin(edges.a, path) & np.isin(edges.b, path))
    adjacent_faces = np.array([edges.left, edges.right])
    side_of_face = find_components(adjacent_faces[:, is_spoke], len(edges.surface.faces))[0]
    is_forward = (edges.a == path[0]) & (edges.b == path[1])
    is_backward = (edges.a == path[1]) & (edges.b == path[0])
    [left_face] = np.append(edges.left[is_forward], edges.right[is_backward])
    return is_spoke & (side_of_face[edges.left] == side_of_face[left_face])


def _get_path_lengths(edges: EdgeTable) -> np.ndarray:
    return edges.lengths + _MIN_EDGE_LENGTH * edges.lengths.mean()


def _generate_cocycles(edges: EdgeTable) -> Iterator[np.ndarray]:
    """Yield the edge masks of 2 g independent loops of triangles, by tree-cotree decomposition."""
    from scipy.sparse.csgraph import breadth_first_order  # slow to import

    face_count, indices = len(edges.surface.faces), np.arange(len(edges.a))
    left, right = edges.left, edges.right

    def search_dual_graph(mask: np.ndarray) -> np.ndarray:
        entries = np.ones(mask.sum()), (left[mask], right[mask])
        graph = sparse.csr_array(entries, shape=(face_count, face_count))
        return breadth_first_order(graph, 0, directed=False)[1]

    parents = search_dual_graph(indices >= 0)
    is_left_child, is_right_child = parents[left] == right, parents[right] == left
    parent_edges = np.zeros(face_count, int)
    parent_edges[left[is_left_child]] = indices[is_left_child]
    parent_edges[right[is_right_child]] = indices[is_right_child]
    is_free, count = ~(is_left_child | is_right_child), len(edges.surface.vertices)
    entries = np.ones(is_free.sum()), (edges.a[is_free], edges.b[is_free])
    graph = sparse.csr_array(entries, shape=(count, count))
    vertex_parents = breadth_first_order(graph, 0, directed=False)[1]
    is_free &= (vertex_parents[edges.a] != edges.b) & (vertex_parents[edges.b] != edges.a)
    for edge in indices[is_free]:
        cocycle = indices == edge
        for face in left[edge], right[edge]:
            cocycle[parent_edges[trace_path(parents, face)[:-1]]] ^= True
        yield cocycle


def _find_crossing_loop(
    edges: EdgeTable, cocycle: np.ndarray, max_length: float
) -> tuple[float, np.ndarray] | None:
    """Return the length and vertices of the shortest loop with an odd count of `cocycle` edges."""
    from scipy.sparse.csgraph import dijkstra  # slow to import

    count, (sources, targets) = len(edges.surface.vertices), edges.directed
    switches = np.tile(cocycle, 2)
    rows = np.append(sources, sources + count)
    columns = np.append(targets + count * switches, targets + count * ~switches)
    lengths = np.tile(_get_path_lengths(edges), 4)
    cover = sparse.csr_array((lengths, (rows, columns)), shape=(2 * count, 2 * count))
    starts, result = np.unique(edges.a[cocycle]), None
    for block in np.split(starts, range(_SOURCE_BLOCK_SIZE, len(starts), _SOURCE_BLOCK_SIZE)):
        distances, predecessors = dijkstra(
            cover, indices=block, limit=max_length, return_predecessors=True
        )
        loop_lengths = distances[np.arange(len(block)), block + count]
        if loop_lengths[best := loop_lengths.argmin()] < max_length:
            max_length = float(loop_lengths[best])
            result = max_length, trace_path(predecessors[best], block[best] + count)[1:] % count
    return result
