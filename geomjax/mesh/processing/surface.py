"""A triangle surface on the host, with the derived quantities of registration and remeshing."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from geomjax.mesh.topology import find_edges

_PLASTIC_NUMBER = 1.324717957244746  # its inverse powers generate a 2D low-discrepancy sequence
_CONNECTIVITY_PROPERTIES = {"boundary_edges", "incidence", "neighbours", "_edges"}


class Surface:
    """Float64 vertices and consistently oriented triangles. Derived quantities are cached."""

    def __init__(self, vertices: Any, faces: Any):
        self.vertices, self.faces = np.asarray(vertices, float), np.asarray(faces)

    def with_vertices(self, vertices: Any) -> Surface:
        """Return the same triangles on other vertices, sharing the cached connectivity."""
        other = Surface(vertices, self.faces)
        cached = self.__dict__.keys() & _CONNECTIVITY_PROPERTIES
        other.__dict__ |= {name: self.__dict__[name] for name in cached}
        return other

    def reflect_x(self) -> Surface:
        """Negate x, and reverse the triangles so that the normals still point outwards."""
        return Surface(self.vertices * [-1, 1, 1], self.faces[:, ::-1])

    @cached_property
    def corners(self) -> np.ndarray:
        """The (F, 3, 3) vertex coordinates of each triangle."""
        return self.vertices.take(self.faces, axis=0)

    @cached_property
    def centres(self) -> np.ndarray:
        return np.einsum("fci->fi", self.corners) / 3

    @cached_property
    def area_normals(self) -> np.ndarray:
        """The (F, 3) normals, scaled by the triangle areas."""
        a, b, c = self.corners.swapaxes(0, 1)
        return cross(b - a, c - a) / 2

    @cached_property
    def areas(self) -> np.ndarray:
        return np.sqrt(dot(self.area_normals, self.area_normals))

    @cached_property
    def normals(self) -> np.ndarray:
        return normalise(self.area_normals)

    @cached_property
    def area(self) -> float:
        return float(self.areas.sum())

    @property
    def centroid(self) -> np.ndarray:
        return self.areas @ self.centres / self.area

    @property
    def spacing(self) -> float:
        """The edge length of an equilateral triangle of the mean area."""
        return float(np.sqrt(self.area / len(self.faces) * 4 / np.sqrt(3)))

    @cached_property
    def incidence(self) -> sparse.csc_array:
        """The (V, F) vertex-face incidence matrix."""
        column_starts = np.arange(0, self.faces.size + 1, 3)
        entries = np.ones(self.faces.size), self.faces.ravel(), column_starts
        return sparse.csc_array(entries, shape=(len(self.vertices), len(self.faces)))

    @cached_property
    def vertex_normals(self) -> np.ndarray:
        return normalise(self.incidence @ self.area_normals)

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        return find_edges(self.faces)

    @cached_property
    def boundary_edges(self) -> np.ndarray:
        """The (B, 2) vertex indices of the edges that belong to one triangle."""
        edges, edge_of_side = self._edges
        return edges.T[np.bincount(edge_of_side.ravel()) == 1]

    @cached_property
    def neighbours(self) -> np.ndarray:
        """The (3, F) triangle across each side, or the triangle itself on the boundary."""
        edge_of_side, face_indices = self._edges[1], np.arange(len(self.faces))
        face_of_side = np.tile(face_indices, 3)
        last_face, first_face = np.zeros((2, edge_of_side.max() + 1), int)
        last_face[edge_of_side.ravel()] = face_of_side
        first_face[edge_of_side.ravel()[::-1]] = face_of_side[::-1]
        is_last = last_face[edge_of_side] == face_indices
        return np.where(is_last, first_face[edge_of_side], last_face[edge_of_side])

    def distribute_points(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `counts[f]` evenly distributed points on each triangle f, and their faces.

        The first point of a triangle is its centroid.
        """
        faces = np.repeat(np.arange(len(counts)), counts)
        index_in_face = np.arange(len(faces)) - (counts.cumsum() - counts)[faces]
        s, t = (1 / 3 + index_in_face / np.array([[_PLASTIC_NUMBER], [_PLASTIC_NUMBER**2]])) % 1
        s, t = np.where(s + t > 1, [1 - s, 1 - t], [s, t])  # map the square onto the triangle
        return np.einsum("cp,pci->pi", [1 - s - t, s, t], self.corners[faces]), faces

    def sample_points(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` points that each represent the same area, and their normals."""
        cumulative_counts = np.round(self.areas.cumsum() * (count / self.area)).astype(int)
        points, faces = self.distribute_points(np.diff(cumulative_counts, prepend=0))
        return points, self.normals[faces]

    def sample_boundary(self, count: int) -> np.ndarray:
        """Return `count` points that each represent the same length of the boundary."""
        starts, ends = self.vertices[self.boundary_edges.T]
        lengths = np.append(0, np.linalg.norm(ends - starts, axis=1).cumsum())
        positions = np.interp(
            (np.arange(count) + 0.5) / count * lengths[-1], lengths, np.arange(len(lengths))
        )
        edges = positions.astype(int)
        return starts[edges] + (positions - edges)[:, None] * (ends - starts)[edges]


def compute_kd_order(points: np.ndarray, leaf_count: int) -> np.ndarray:
    """Return the point indices in the leaf order of a balanced k-d tree.

    `len(points)` and `leaf_count` must be powers of 2.
    """
    order = np.arange(len(points))[None]
    while len(order) < leaf_count:
        coordinates = points.T[:, order]
        split_axes = coordinates.var(axis=2).argmax(axis=0)
        keys = coordinates[split_axes, np.arange(len(order))]
        partition = np.argpartition(keys, order.shape[1] // 2, axis=1)
        order = np.take_along_axis(order, partition, axis=1).reshape(2 * len(order), -1)
    return order.ravel()


def sample_farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of `count` points, each the farthest from those before it."""
    offsets = points - points.mean(axis=0)
    indices, squared_distances = [dot(offsets, offsets).argmax()], np.full(len(points), np.inf)
    while len(indices) < count:
        offsets = points - points[indices[-1]]
        squared_distances = np.minimum(squared_distances, dot(offsets, offsets))
        indices.append(squared_distances.argmax())
    return np.array(indices)


def build_kd_tree(points: np.ndarray) -> Any:
    """Return SciPy's k-d tree, with the options that are fastest to build."""
    from scipy.spatial import KDTree  # slow to import

    return KDTree(points, balanced_tree=False, compact_nodes=False)


def dot(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return the dot products along the last axis."""
    return np.einsum("...i,...i->...", u, v)


def cross(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return the cross products of (N, 3) vectors, without the overhead of `np.cross`."""
    (a, b, c), (x, y, z) = u.T, v.T
    return np.column_stack([b * z - c * y, c * x - a * z, a * y - b * x])


def normalise(vectors: np.ndarray) -> np.ndarray:
    """Scale (..., d) vectors to unit length. A zero vector remains zero."""
    return vectors / np.sqrt(np.maximum(dot(vectors, vectors), np.finfo(float).tiny))[..., None]


def project_to_tangent(vectors: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Remove the components of (N, 3) `vectors` along the unit `normals`."""
    return vectors - dot(vectors, normals)[:, None] * normals
