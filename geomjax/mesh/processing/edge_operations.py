"""Vectorised edge splits, collapses and flips that preserve a surface's topology."""

from functools import cached_property

import numpy as np

from geomjax.mesh.processing.surface import Surface, cross, dot, normalise

_CYCLIC_CORNERS = [0, 1, 2], [1, 2, 0], [2, 0, 1]
_SELECTION_ROUNDS = 4  # of collapses in one pass; further rounds find few
_MIN_COLLAPSE_COSINE = 0.3  # between a triangle's normals before and after a collapse
_MIN_FLIP_COSINE = 0.8  # between the two new normals; under it, a flip must reduce the crease
_DELAUNAY_TOLERANCE = 1e-6  # on the sum of two cosines, so that cocircular quads are not flipped


class EdgeTable:
    """The edges a → b of a surface, with their two triangles and opposite vertices c and d.

    On a boundary edge, `left` equals `right` and c equals d.
    """

    def __init__(self, surface: Surface):
        self.surface, vertex_count = surface, len(surface.vertices)
        starts, ends, apexes = (surface.faces[:, k].ravel() for k in _CYCLIC_CORNERS)
        keys = self._compute_keys(starts, ends)
        order = np.argsort(keys)
        group_starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        self.is_interior = np.diff(group_starts, append=len(keys)) > 1
        first, second = order[group_starts], order[group_starts + self.is_interior]
        self.a, self.b, self.c, self.d = starts[first], ends[first], apexes[first], apexes[second]
        self.left, self.right, self._keys = first // 3, second // 3, keys[first]
        self.is_boundary_vertex = np.zeros(vertex_count, bool)
        self.is_boundary_vertex[self.a[~self.is_interior]] = True

    @cached_property
    def lengths(self) -> np.ndarray:
        a, b = self.surface.vertices.take([self.a, self.b], axis=0)
        return np.sqrt(dot(a - b, a - b))

    @cached_property
    def directed(self) -> np.ndarray:
        """The (2, 2 E) sources and targets of the edges in both directions."""
        return np.hstack([[self.a, self.b], [self.b, self.a]])

    @cached_property
    def valences(self) -> np.ndarray:
        return np.bincount(self.directed[0], minlength=len(self.surface.vertices))

    def split(self, candidates: np.ndarray) -> Surface:
        """Bisect the edges in `candidates` that share no triangle with an earlier one."""
        vertices, faces = self.surface.vertices, self.surface.faces
        adjacent_faces = np.array([self.left, self.right])[:, candidates]
        edges = candidates[_select_independent(adjacent_faces, len(faces))]
        a, b, c, d = self.a[edges], self.b[edges], self.c[edges], self.d[edges]
        middle = len(vertices) + np.arange(len(edges))
        right_faces = np.array([[b, middle, d], [middle, a, d]])[:, :, self.is_interior[edges]]
        new_faces = np.hstack([[a, middle, c], [middle, b, c], *right_faces]).T
        unchanged_faces = np.delete(faces, [self.left[edges], self.right[edges]], axis=0)
        midpoints = (vertices[a] + vertices[b]) / 2
        return Surface(np.vstack([vertices, midpoints]), np.vstack([unchanged_faces, new_faces]))

    def collapse(self, candidates: np.ndarray, max_count: int) -> Surface:
        """Collapse up to `max_count` of `candidates`, in their order, without flipping faces."""
        surface, edges = self.surface, self._select_collapses(candidates)[:max_count]
        vertices, vertex_map = surface.vertices.copy(), np.arange(len(surface.vertices))
        vertices[self.a[edges]] = self._get_collapse_positions(edges)
        vertex_map[self.b[edges]] = self.a[edges]
        return remove_unreferenced(vertices, vertex_map[surface.faces])

    def flip(self, by_valence: bool) -> Surface:
        """Flip edges towards valence 6 if `by_valence`, and else by the Delaunay criterion."""
        surface, quads = self.surface, np.array([self.a, self.b, self.c, self.d])
        if by_valence:
            excess = (self.valences - 6 + 2 * self.is_boundary_vertex)[quads]
            gains = excess[0] + excess[1] - excess[2] - excess[3] - 2.0
        else:  # positive if the angles at c and d sum to more than π
            a, b, c, d = surface.vertices.take(quads, axis=0)
            cos_c = dot(normalise(a - c), normalise(b - c))
            cos_d = dot(normalise(a - d), normalise(b - d))
            gains = -cos_c - cos_d - _DELAUNAY_TOLERANCE
        edges = np.flatnonzero(self.is_interior & (gains > 0))
        if not len(edges):
            return surface
        a, b, c, d = surface.vertices[quads[:, edges]]
        new_cosines = dot(normalise(cross(d - a, c - a)), normalise(cross(c - b, d - b)))
        old_cosines = dot(normalise(cross(b - a, c - a)), normalise(cross(a - b, d - b)))
        is_smooth = new_cosines > np.minimum(old_cosines, _MIN_FLIP_COSINE)
        new_keys = self._compute_keys(self.c[edges], self.d[edges])
        is_new_edge = self._keys.take(self._keys.searchsorted(new_keys), mode="clip") != new_keys
        edges = edges[is_smooth & is_new_edge]
        edges = edges[np.argsort(-gains[edges], kind="stable")]
        edges = edges[_select_independent(quads[:, edges], len(surface.vertices))]
        faces = surface.faces.copy()
        faces[self.left[edges]] = quads[[0, 3, 2]].T[edges]
        faces[self.right[edges]] = quads[[1, 2, 3]].T[edges]
        return Surface(surface.vertices, faces)

    def _compute_keys(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        vertex_count = np.int64(len(self.surface.vertices))
        return np.minimum(starts, ends) * vertex_count + np.maximum(starts, ends)

    def _label_endpoints(self, edges: np.ndarray) -> np.ndarray:
        """Return for each vertex the index among the disjoint `edges` of its edge, or -1."""
        labels = np.full(len(self.surface.vertices), -1)
        labels[self.a[edges]] = labels[self.b[edges]] = np.arange(len(edges))
        return labels

    def _select_collapses(self, candidates: np.ndarray) -> np.ndarray:
        """Return valid `candidates`, in their order, of which no two touch the same triangle.

        Each round selects those that precede all remaining ones nearby, as in Luby's algorithm.
        """
        (sources, targets), vertex_count = self.directed, len(self.surface.vertices)
        ranks, is_selected = np.arange(len(candidates)), np.zeros(len(candidates), bool)
        is_free = np.ones(vertex_count, bool)
        for _ in range(_SELECTION_ROUNDS):
            a, b = self.a[candidates[ranks]], self.b[candidates[ranks]]
            first, first_nearby = np.full((2, vertex_count), len(candidates))
            np.minimum.at(first, np.append(a, b), np.tile(ranks, 2))
            np.minimum.at(first_nearby, sources, first[targets])
            is_first = np.minimum(first_nearby[a], first_nearby[b]) == ranks
            edges = candidates[ranks[is_first]]
            chosen = ranks[is_first][self._check_link_condition(edges) & self._check_normals(edges)]
            is_selected[chosen] = True
            is_free[targets[self._label_endpoints(candidates[chosen])[sources] >= 0]] = False
            if not len(ranks := ranks[~is_first & is_free[a] & is_free[b]]):
                break
        return candidates[is_selected]

    def _get_collapse_positions(self, edges: np.ndarray) -> np.ndarray:
        """Return the midpoints, or the endpoint that is on the boundary."""
        a, b, is_boundary = self.a[edges], self.b[edges], self.is_boundary_vertex
        t = (0.5 + 0.5 * is_boundary[b] - 0.5 * is_boundary[a])[:, None]
        return (1 - t) * self.surface.vertices[a] + t * self.surface.vertices[b]

    def _check_normals(self, edges: np.ndarray) -> np.ndarray:
        """Return the mask of the disjoint `edges` whose collapse rotates no triangle too far."""
        owners = self._label_endpoints(edges).take(self.surface.faces).T
        affected = np.flatnonzero((owners[0] >= 0) | (owners[1] >= 0) | (owners[2] >= 0))
        before, owners = (
            Surface(self.surface.vertices, self.surface.faces[affected]),
            owners[:, affected],
        )
        edge, is_moved = owners.max(axis=0), owners >= 0
        positions = self._get_collapse_positions(edges)[edge]
        p, q, r = np.where(is_moved[..., None], positions, before.corners.swapaxes(0, 1))
        normals = normalise(cross(q - p, r - p))
        sums = np.transpose([np.bincount(edge, x, len(edges)) for x in before.area_normals.T])
        cosines = np.maximum(dot(normals, before.normals), dot(normals, normalise(sums)[edge]))
        is_rotated = (cosines < _MIN_COLLAPSE_COSINE) & (is_moved.sum(axis=0) == 1)
        return np.bincount(edge, is_rotated, len(edges)) == 0

    def _check_link_condition(self, edges: np.ndarray) -> np.ndarray:
        """Return the mask of the disjoint `edges` whose collapse preserves the topology."""
        a, b, is_boundary = self.a[edges], self.b[edges], self.is_boundary_vertex
        labels = self._label_endpoints(edges)[self.directed[0]]
        keys = np.sort((labels * len(is_boundary) + self.directed[1])[labels >= 0])
        repeated = keys[1:][keys[1:] == keys[:-1]]
        common_neighbour_counts = np.bincount(repeated // len(is_boundary), minlength=len(edges))
        joins_boundaries = self.is_interior[edges] & is_boundary[a] & is_boundary[b]
        apexes = np.array([self.c[edges], self.d[edges]])
        has_min_valence = (self.valences[apexes] + is_boundary[apexes] > 3).all(axis=0)
        shares_only_apexes = common_neighbour_counts == 1 + self.is_interior[edges]
        return shares_only_apexes & ~joins_boundaries & has_min_valence


def remove_unreferenced(vertices: np.ndarray, faces: np.ndarray) -> Surface:
    """Remove the triangles that repeat a vertex, and then the unreferenced vertices."""
    a, b, c = faces.T
    faces = faces[(a != b) & (b != c) & (c != a)]
    is_used = np.bincount(faces.ravel(), minlength=len(vertices)) > 0
    return Surface(vertices[is_used], (is_used.cumsum() - 1)[faces])


def _select_independent(elements: np.ndarray, element_count: int) -> np.ndarray:
    """Return the mask of the columns of `elements` that share no entry with an earlier column."""
    columns = np.arange(elements.shape[1])
    first_column = np.full(element_count, len(columns))
    for row in elements:
        np.minimum.at(first_column, row, columns)
    return (first_column[elements] == columns).all(axis=0)
