"""The dual graph: triangles joined across their shared edges."""

import equinox as eqx
import numpy as np
from jax import Array
from scipy.sparse import csgraph

from geomjax._core.module import Module
from geomjax.errors import InputError
from geomjax.mesh.topology import find_interior_edges
from geomjax.sparse.graph import build_adjacency, find_components
from geomjax.sparse.segment_sum import SegmentSum, put_gather_indices, put_indices


class DualGraph(Module):
    """The adjacency of a surface's triangles, independent of their orientation.

    Tables of shape (3, F) have an entry for each side. A boundary side is opposite itself.
    """

    pairs: Array  # (2, E): the faces at each interior edge
    edge: Array  # (3, F): the interior edge along the side
    direction: Array  # (3, F): 1 from the edge's first face, -1 from its second, 0 on the boundary
    neighbour: Array  # (3, F): the face across the side
    neighbour_count: Array  # (F,)
    shared_corners: Array  # (2, 3, F): the neighbour's corners at this face's corners k+1 and k+2
    stencil: Array  # (6, F): the face's vertices, then the opposite vertex of each neighbour
    stencils: SegmentSum  # by vertex
    parent: Array  # (F,): a spanning forest, whose roots are self-loops
    parent_edge: Array
    parent_direction: Array  # `direction` from the parent's side, or 0 at a root
    forest_doublings: int = eqx.field(static=True)  # log₂ of its depth

    def __init__(self, faces: np.ndarray, n_vertices: int):
        n, corners, sides = len(faces), faces.T, find_interior_edges(faces)
        pairs = sides % n
        opposite_side = np.arange(3 * n).reshape(3, n)
        edge, direction = np.zeros((2, 3, n), int)
        opposite_side.ravel()[sides] = sides[::-1]
        edge.ravel()[sides] = np.arange(sides.shape[1])
        direction.ravel()[sides] = [[1], [-1]]
        neighbour = opposite_side % n
        component, roots = find_components(pairs, n)
        _check_edge_connected(faces, component, n_vertices)

        shared_corners = [corners[:, neighbour] == np.roll(corners, -k, axis=0) for k in (1, 2)]
        stencil = np.concatenate([corners, corners.ravel()[opposite_side]])
        self.pairs, self.neighbour_count = map(
            put_gather_indices, (pairs, np.abs(direction).sum(axis=0))
        )
        self.edge, self.neighbour = map(put_gather_indices, (edge, neighbour))
        self.direction = put_indices(direction)
        self.shared_corners = put_gather_indices(
            np.stack([n * s.argmax(axis=0) + neighbour for s in shared_corners])
        )
        self.stencil = put_gather_indices(stencil)
        self.stencils = SegmentSum(stencil, n_vertices)

        depth, parent, _ = csgraph.dijkstra(
            build_adjacency(pairs, n).tocsr(),
            indices=roots,
            min_only=True,
            return_predecessors=True,
        )
        parent[roots] = roots
        self.parent = put_gather_indices(parent)
        parent_side = (neighbour == parent).argmax(axis=0), np.arange(n)
        self.parent_edge = put_gather_indices(edge[parent_side])
        self.parent_direction = put_indices(-direction[parent_side] * (depth > 0))
        self.forest_doublings = int(depth.max()).bit_length()


def _check_edge_connected(faces: np.ndarray, component: np.ndarray, n_vertices: int) -> None:
    """Raise unless each component is connected through edges, which carry the rotations."""
    sizes = np.bincount(component)
    if sizes.min() == 1:
        isolated_face = np.argmin(sizes[component])
        raise InputError(f"Triangle {isolated_face} shares no edge with another. Remove it.")
    component_of_vertex = np.zeros(n_vertices, int)
    component_of_vertex[faces] = component[:, None]
    non_manifold_vertices = faces[component_of_vertex[faces] != component[:, None]]
    if len(non_manifold_vertices):
        raise InputError(
            f"Two regions of the surface touch only at vertex {non_manifold_vertices[0]}. "
            "Split that vertex."
        )
