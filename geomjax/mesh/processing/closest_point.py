"""Closest points on a triangle surface. They run on the host, so no mesh size is compiled."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from geomjax.mesh.processing.surface import Surface, build_kd_tree, dot, normalise

_CANDIDATE_COUNT = 4  # nearest samples whose triangles start the search
_MAX_SAMPLES_PER_FACE, _MIN_SAMPLE_LIMIT = 8, 50_000  # the larger total bounds the samples
_MAX_SEARCH_STEPS = 20  # steps to a neighbouring triangle
_SAMPLES_PER_BOUNDARY_EDGE = 8
_MIN_DEPTH = 0.25  # in boundary edges; a smaller depth is measured along the conormal
_CONORMAL_WIDTH = 0.04  # in √area: of the Gaussian that smooths the conormals
_MAX_SMOOTHED_COUNT = 512  # boundary edges that are averaged; a longer boundary is subsampled
_TOLERANCE = 1e-9  # on relative squared distances, and on barycentric coordinates


class ClosestPoints(NamedTuple):
    """The (P, 3) closest points, their (P,) triangles and (P, 3) barycentric coordinates."""

    points: np.ndarray
    faces: np.ndarray
    weights: np.ndarray

    def interpolate(self, values: np.ndarray, faces: np.ndarray) -> np.ndarray:
        """Evaluate (V, ...) `values` on the vertices of `faces` at the closest points.

        Integers and booleans are labels, and are taken from the nearest corner. So is NaN, which
        therefore does not spread.
        """
        corners = values[faces[self.faces]]
        nearest = corners[np.arange(len(corners)), self.weights.argmax(axis=1)]
        if values.dtype.kind != "f":
            return nearest
        corners = np.where(np.isfinite(corners), corners, nearest[:, None])
        result = np.einsum("pc,pc...->p...", self.weights, corners).astype(values.dtype)
        return np.where(np.isfinite(nearest), result, nearest)


class ClosestPointQuery:
    """A local search over adjacent triangles, started from a k-d tree of surface samples.

    Large triangles have several samples.
    """

    def __init__(self, surface: Surface):
        self.surface = surface

    def __call__(self, points: np.ndarray, normals: np.ndarray | None = None) -> ClosestPoints:
        """Query (P, 3) `points`. Triangles that oppose the optional `normals` are penalised."""
        tree, face_of_sample, is_large = self._samples
        ranks = [*range(1, min(_CANDIDATE_COUNT, len(face_of_sample)) + 1)]
        candidates = face_of_sample[tree.query(points, ranks)[1].T]
        min_costs, faces = np.full(len(points), np.inf), np.zeros(len(points), int)
        weights, active = np.full((len(points), 3), np.nan), np.arange(len(points))
        for _ in range(_MAX_SEARCH_STEPS):
            table = self._table.take(candidates, axis=1)
            costs, s, t = _project_to_triangles(points[active].T[:, None], table)
            if normals is not None:
                cosines = np.einsum("kpi,pi->kp", self.surface.normals[candidates], normals[active])
                costs += (cosines < 0) * self.surface.area
            best = costs.argmin(axis=0), np.arange(len(active))
            is_closer = costs[best] < min_costs[active] * (1 - _TOLERANCE)
            active = active[is_closer]
            s, t = s[best][is_closer], t[best][is_closer]
            min_costs[active] = costs[best][is_closer]
            faces[active] = candidates[best][is_closer]
            weights[active] = np.column_stack([1 - s - t, s, t])
            # A neighbour may be closer if the point is on an edge, or if the samples are sparse.
            is_on_edge = weights[active].min(axis=1) < _TOLERANCE
            active = active[is_on_edge | is_large[faces[active]]]
            if not len(active):
                break
            candidates = self.surface.neighbours[:, faces[active]]
        closest = np.einsum("pc,pci->pi", weights, self.surface.corners[faces])
        return ClosestPoints(closest, faces, weights)

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the distances from (P, 3) `points` to the surface."""
        return np.linalg.norm(self(points).points - points, axis=1)

    def find_boundary_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the closest points on the boundary, and the unit tangents that point outwards."""
        tree, starts, edges, conormals = self._boundary
        indices = tree.query(points)[1] // _SAMPLES_PER_BOUNDARY_EDGE
        start, edge = starts[indices], edges[indices]
        t = dot(points - start, edge) / np.maximum(dot(edge, edge), np.finfo(float).tiny)
        return start + np.clip(t, 0, 1)[:, None] * edge, conormals[indices]

    def project_to_boundary(self, points: np.ndarray) -> np.ndarray:
        """Return the closest points on the boundary edges."""
        return self.find_boundary_points(points)[0]

    def measure_boundary_depths(self, points: np.ndarray) -> np.ndarray:
        """Return the tangential distances from the boundary, which are negative beyond it.

        They are infinite for a closed surface.
        """
        if not len(self.surface.boundary_edges):
            return np.full(len(points), np.inf)
        closest, conormals = self.find_boundary_points(points)
        offsets = points - closest
        depths = np.sqrt(np.maximum(dot(offsets, offsets) - self.compute_distances(points) ** 2, 0))
        min_depth = _MIN_DEPTH * np.linalg.norm(self._boundary[2], axis=1).max()
        return np.where(depths > min_depth, depths, -dot(offsets, conormals))

    @cached_property
    def _samples(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """A k-d tree of samples, their triangles, and the mask of the triangles with several."""
        surface, corners = self.surface, self.surface.corners
        squared_sizes = np.square(corners - np.roll(corners, 1, axis=1)).sum(axis=2).max(axis=1)
        typical_squared_size = min(np.median(squared_sizes), 4 * surface.area / len(corners))
        max_count = max(_MAX_SAMPLES_PER_FACE * len(corners), _MIN_SAMPLE_LIMIT)
        typical_squared_size = max(typical_squared_size, squared_sizes.sum() / (2 * max_count))
        counts = np.maximum(squared_sizes / (2 * typical_squared_size), 1).astype(int)
        samples, face_of_sample = surface.distribute_points(counts)
        return build_kd_tree(samples), face_of_sample, counts > 1

    @cached_property
    def _table(self) -> np.ndarray:
        corners = self.surface.corners
        u, v = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]
        return np.vstack([corners[:, 0].T, u.T, v.T, dot(u, u), dot(u, v), dot(v, v)])

    @cached_property
    def _boundary(self) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        """A k-d tree of samples of the boundary edges, and their starts, vectors and conormals."""
        surface = self.surface
        sides, faces = np.nonzero(surface.neighbours == np.arange(len(surface.faces)))
        starts = surface.corners[faces, (sides + 1) % 3]
        edges = surface.corners[faces, (sides + 2) % 3] - starts
        t = (np.arange(_SAMPLES_PER_BOUNDARY_EDGE) + 0.5) / _SAMPLES_PER_BOUNDARY_EDGE
        tree = build_kd_tree((starts[:, None] + t[:, None] * edges[:, None]).reshape(-1, 3))
        return (
            tree,
            starts,
            edges,
            _smooth_conormals(surface, starts + edges / 2, np.cross(edges, surface.normals[faces])),
        )


def _smooth_conormals(surface: Surface, positions: np.ndarray, conormals: np.ndarray) -> np.ndarray:
    """Average length-weighted conormals, so that a ragged boundary has a steady direction."""
    from scipy.spatial.distance import cdist  # slow to import

    sources = slice(None, None, len(positions) // _MAX_SMOOTHED_COUNT + 1)
    distances = cdist(positions, positions[sources], "sqeuclidean")
    weights = np.exp(-distances / (_CONORMAL_WIDTH**2 * surface.area))
    return normalise(conormals + weights @ conormals[sources])


def _project_to_triangles(points: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, ...]:
    """Minimise |a + s u + t v − point|² over each triangle. Return the minimum, s and t.

    The first axis of `points` is xyz. That of `table` holds a, u, v, u·u, u·v and v·v.
    """
    offset, (uu, uv, vv) = points - table[:3], table[9:]
    pu, pv, pp = (np.einsum("i...,i...->...", offset, x) for x in (table[3:6], table[6:9], offset))
    return minimise_over_triangles(pu, pv, pp, uu, uv, vv)


def minimise_over_triangles(
    pu: np.ndarray, pv: np.ndarray, pp: np.ndarray, uu: np.ndarray, uv: np.ndarray, vv: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Minimise |s u + t v − p|² in any dimension, given dot products. Return it, s and t."""

    def compute_squared_distances(a: Any, b: Any) -> np.ndarray:
        return pp + a * (a * uu + 2 * (b * uv - pu)) + b * (b * vv - 2 * pv)

    with np.errstate(all="ignore"):
        s, t = np.array([vv * pu - uv * pv, uu * pv - uv * pu]) / (uu * vv - uv * uv)
        is_inside = (s >= 0) & (t >= 0) & (s + t <= 1)
        # In a triangle of no area, s and t are arbitrary, so their distance must be evaluated.
        minimum = np.where(is_inside, compute_squared_distances(s, t), np.inf)
        opposite_t = np.clip((pv - pu + uu - uv) / (uu - 2 * uv + vv), 0, 1)
        edge_minimisers = (
            (np.clip(pu / uu, 0, 1), 0),
            (0, np.clip(pv / vv, 0, 1)),
            (1 - opposite_t, opposite_t),
        )
    for a, b in edge_minimisers:
        squared_distances = compute_squared_distances(a, b)
        is_closer = squared_distances < minimum
        minimum = np.where(is_closer, squared_distances, minimum)
        s, t = np.where(is_closer, a, s), np.where(is_closer, b, t)
    return minimum, s, t
