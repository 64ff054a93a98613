"""Mesh connectivity, computed on the host.

Corner k of face f has the index k F + f, as does the side of the triangle opposite that corner.
"""

from functools import cache
from itertools import combinations

import numpy as np

from geomjax.errors import InputError
from geomjax.sparse.graph import find_components

# The corner indices of each edge of a cell, by the cell's corner count.
EDGE_CORNERS = {2: [(0, 1)], 3: [(1, 2), (2, 0), (0, 1)], 4: list(combinations(range(4), 2))}


def have_same_cells(faces: np.ndarray, others: np.ndarray) -> bool:
    """Return whether two meshes have the same cells, in any order and orientation."""
    return np.array_equal(faces, others) or hash_cells(faces) == hash_cells(others)


def hash_cells(faces: np.ndarray) -> int:
    """Return a 64-bit hash that is independent of the order of the cells and of their corners."""
    n = int(faces.max(initial=0)) + 1
    keys = _generate_random_keys(1 << n.bit_length())[faces.T]
    products = np.multiply.reduce(keys)
    return int(np.sum(products ^ (products >> 32)))


@cache
def _generate_random_keys(n: int) -> np.ndarray:
    """Return `n` odd keys, so that products lose no bits. A longer array extends a shorter one."""
    return np.random.PCG64(0).random_raw(n) | np.uint64(1)


def find_used_vertices(vertex_count: int, faces: np.ndarray) -> np.ndarray:
    """Return the mask of the vertices that belong to a cell. All landmarks count as used."""
    used = np.full(vertex_count, not len(faces))
    used[faces.ravel()] = True
    return used


def find_edges(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted (2, E) vertex pairs, and the edge index of each side of each cell."""
    endpoints = np.sort(faces.T[np.transpose(EDGE_CORNERS[faces.shape[1]])], axis=0).astype(
        np.int64
    )
    n = endpoints.max() + 1
    keys, edge_of_side = np.unique(endpoints[0] * n + endpoints[1], return_inverse=True)
    return np.stack(np.divmod(keys, n)), edge_of_side.reshape(-1, len(faces))


def measure_edge_lengths(vertices: np.ndarray, endpoints: np.ndarray) -> np.ndarray:
    """Return the distance between the vertices of each of the (2, E) index pairs."""
    starts, stops = vertices[endpoints]
    return np.linalg.norm(stops - starts, axis=1)


def find_interior_edges(faces: np.ndarray) -> np.ndarray:
    """Return the (2, E) pairs of sides that share an edge, sorted by their two face indices.

    The side of the lower face comes first. Model files depend on this order.
    """
    edges, edge_of_side = find_edges(faces)
    counts = np.bincount(edge_of_side.ravel())
    if counts.max() > 2:
        a, b = edges[:, counts.argmax()]
        raise InputError(
            f"{counts.max()} triangles share the edge between vertices {a} and {b}, so the mesh "
            "is non-manifold. Remove the extra triangles."
        )
    face = np.arange(faces.size) % len(faces)
    order = np.lexsort((face, edge_of_side.ravel()))
    first = (counts.cumsum() - counts)[counts == 2]
    sides = order[[first, first + 1]]
    return sides[:, np.lexsort(face[sides[::-1]])]


def orient_faces(faces: np.ndarray) -> np.ndarray:
    """Orient each triangle consistently with the majority of its connected component."""
    n, sides = len(faces), find_interior_edges(faces)
    first, second = sides % n
    starts = np.roll(faces.T, -1, axis=0).ravel()[sides]
    is_inconsistent = starts[0] == starts[1]
    # In the orientation double cover, nodes f and n + f are the two orientations of triangle f.
    cover_edges = np.hstack(
        [[first, second + n * is_inconsistent], [first + n, second + n * ~is_inconsistent]]
    )
    cover_components = find_components(cover_edges, 2 * n)[0].reshape(2, n)
    as_given, as_reversed = cover_components
    if (is_one_sided := as_given == as_reversed).any():
        raise InputError(
            f"The component with triangle {is_one_sided.argmax()} is one-sided, like a Möbius "
            "strip, so the surface is not orientable. Cut it open, or remesh it."
        )
    face_counts = np.bincount(as_given, minlength=cover_components.max() + 1)
    margin = face_counts[as_given] - face_counts[as_reversed]
    is_majority = (margin > 0) | ((margin == 0) & (as_given < as_reversed))
    return np.where(is_majority[:, None], faces, faces[:, ::-1])


def get_cell_name(faces: np.ndarray) -> str:
    """Return "landmarks", "triangles" or "tetrahedra"."""
    if not len(faces):
        return "landmarks"
    return "triangles" if faces.shape[1] == 3 else "tetrahedra"


def describe_size(n_vertices: int, faces: np.ndarray) -> str:
    """Return the vertex and cell counts as text."""
    if not len(faces):
        return f"{n_vertices:,} landmarks"
    return f"{n_vertices:,} vertices and {len(faces):,} {get_cell_name(faces)}"


def extract_surface(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return a mesh's triangles, or the outward-oriented boundary of its tetrahedra."""
    if faces.shape[1] == 3:
        return faces
    corners = vertices[faces]
    edge_vectors = corners[:, 1:] - corners[:, :1]
    is_positive = np.linalg.det(edge_vectors) > 0
    faces = np.where(is_positive[:, None], faces, faces[:, [1, 0, 2, 3]])
    sides = faces[:, [[0, 2, 1], [0, 1, 3], [1, 2, 3], [0, 3, 2]]].reshape(-1, 3)
    _, first, counts = np.unique(np.sort(sides), axis=0, return_index=True, return_counts=True)
    return sides[np.sort(first[counts == 1])]
