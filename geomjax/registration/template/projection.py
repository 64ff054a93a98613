"""Projection of a deformed template, which is within about an edge length, onto the target."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import sparse

from geomjax.batching import map_in_threads
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.edge_operations import EdgeTable
from geomjax.mesh.processing.surface import Surface, dot, normalise
from geomjax.mesh.processing.surface_distance import FlippedFaceDetector
from geomjax.registration.pose_search import map_groups
from geomjax.registration.template.closest_point_fit import (
    FitInput,
    VertexRings,
    fit_closest_points,
)

_PADDING_MULTIPLE = 1024  # of the vertex count, so that similar templates share the program
_VALENCE_MULTIPLE = 4  # the same for the largest valence
_SAMPLE_COUNT, _BOUNDARY_SAMPLE_COUNT = 8192, 1024  # of a target
_REPAIR_STEP = 0.6  # fraction of the displacement to the neighbours' mean, near flipped triangles
_REPAIR_SMOOTHING_STEPS = 3  # per repair iteration
_MAX_REPAIR_ITERATIONS = 15  # in each of the two phases
_ITERATIONS_PER_RING = 4  # after which the repaired region grows by one ring of triangles


class Relaxation:
    """Restores each vertex's position relative to its neighbours, in mean value coordinates.

    These weights are positive, so they also restore a vertex that has crossed a neighbour.
    """

    def __init__(self, surface: Surface):
        n, vertices, faces = len(surface.vertices), surface.vertices, surface.faces
        following, preceding = np.roll(faces, -1, axis=1), np.roll(faces, 1, axis=1)
        edges = vertices[np.array([following, preceding])] - surface.corners
        cosines = np.clip(dot(*normalise(edges)), -0.999, 1)
        half_angle_tangents = np.sqrt((1 - cosines) / (1 + cosines))
        weights = half_angle_tangents / np.linalg.norm(edges, axis=-1)
        indices = np.tile(faces.ravel(), 2), np.concatenate([following.ravel(), preceding.ravel()])
        matrix = sparse.csr_array((weights.ravel(), indices), shape=(n, n))
        if len(boundary := surface.boundary_edges):
            # A boundary vertex depends only on its two neighbours on the boundary.
            is_interior = ~np.isin(np.arange(n), boundary)
            pairs = np.hstack([boundary.T, boundary.T[::-1]])
            inverse_lengths = 1 / np.linalg.norm(vertices[pairs[0]] - vertices[pairs[1]], axis=1)
            boundary_matrix = sparse.csr_array((inverse_lengths, pairs), shape=(n, n))
            matrix = matrix * is_interior[:, None] + boundary_matrix
        self.averaging = sparse.csr_array(matrix / matrix.sum(axis=1)[:, None])

    def compute_displacements(self, surface: Surface) -> np.ndarray:
        """Return the (V, 3) vectors from the vertices to their neighbours' weighted means."""
        return self.averaging @ surface.vertices - surface.vertices


class Projector:
    """Moves deformed copies of `template` close to their targets, on the device."""

    def __init__(self, template: Surface):
        self._vertex_count = count = len(template.vertices)
        edges = EdgeTable(template)
        self._shape = (
            count + -count % _PADDING_MULTIPLE,
            (valence := int(edges.valences.max())) + -valence % _VALENCE_MULTIPLE,
        )
        self._neighbours = self._build_table(*edges.directed)
        apexes, following, preceding = (np.roll(template.faces, -k, 1).ravel() for k in range(3))
        self._rings = VertexRings(
            self._neighbours.T,
            self._build_table(apexes, following).T,
            self._build_table(apexes, preceding).T,
            np.pad(edges.is_boundary_vertex, (0, self._shape[0] - count)),
        )

    def fit(self, meshes: Sequence[Surface], targets: Sequence[Surface]) -> list[Surface]:
        """Return `meshes` after smoothed closest-point steps towards `targets`."""
        items = map_in_threads(self._prepare_pair, zip(meshes, targets, strict=True))
        results = map_groups(fit_closest_points, self._rings, [[item] for item in items])
        return [
            mesh.with_vertices(mesh.centroid + mesh.spacing * vertices[: self._vertex_count])
            for mesh, [vertices] in zip(meshes, results, strict=True)
        ]

    def _build_table(self, rows: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Return a table of each row's entries, padded with the row's own index."""
        order = np.argsort(rows, kind="stable")
        rows, table = rows[order], np.indices(self._shape, np.int32)[0]
        table[rows, np.arange(len(rows)) - rows.searchsorted(rows)] = entries[order]
        return table

    def _prepare_pair(self, pair: tuple[Surface, Surface]) -> FitInput:
        (mesh, target), count = pair, self._vertex_count
        vertices, weights = np.zeros((self._shape[0], 3)), np.zeros(self._shape)
        vertices[:count] = (mesh.vertices - mesh.centroid) / mesh.spacing
        rows = np.indices(self._shape)[0][:count]
        entries = Relaxation(mesh).averaging[rows.ravel(), self._neighbours[:count].ravel()]
        weights[:count] = entries.reshape(rows.shape)
        points, normals = target.sample_points(_SAMPLE_COUNT)
        boundary = np.full((_BOUNDARY_SAMPLE_COUNT, 3), np.nan)
        if len(target.boundary_edges):
            boundary = target.sample_boundary(_BOUNDARY_SAMPLE_COUNT)
        points, boundary = ((x - mesh.centroid) / mesh.spacing for x in (points, boundary))
        spacing = np.sqrt(target.area / _SAMPLE_COUNT) / mesh.spacing
        return FitInput(vertices, weights.T, points, normals, boundary, spacing)


def project_vertices(
    mesh: Surface, target: ClosestPointQuery, mask: np.ndarray | None = None
) -> Surface:
    """Project the vertices in `mask`, or all, onto `target`, and boundary onto boundary."""
    vertices = mesh.vertices.copy()
    mask = np.ones(len(vertices), bool) if mask is None else mask
    vertices[mask] = target(vertices[mask], mesh.vertex_normals[mask]).points
    boundary = _find_constrained_boundary(mesh, target)
    if len(boundary := boundary[mask[boundary]]):
        vertices[boundary] = target.project_to_boundary(mesh.vertices[boundary])
    return mesh.with_vertices(vertices)


def repair_flipped_faces(
    mesh: Surface,
    target: ClosestPointQuery,
    initial: Surface,
    detect_flipped: FlippedFaceDetector,
) -> Surface:
    """Smooth growing regions around the flipped triangles, towards the layout of `initial`.

    The first phase projects the vertices back onto `target`. The second lets them leave it.
    """
    get_relaxation = cache(lambda: Relaxation(initial))
    for iteration in range(2 * _MAX_REPAIR_ITERATIONS):
        is_first_phase = iteration < _MAX_REPAIR_ITERATIONS
        if not (is_flipped := detect_flipped(mesh, target, strict=is_first_phase)).any():
            break
        region = mesh.incidence @ is_flipped > 0
        for _ in range(iteration % _MAX_REPAIR_ITERATIONS // _ITERATIONS_PER_RING):
            region = mesh.incidence @ region[mesh.faces].any(axis=1) > 0
        for _ in range(_REPAIR_SMOOTHING_STEPS):
            steps = _REPAIR_STEP * region[:, None] * get_relaxation().compute_displacements(mesh)
            mesh = mesh.with_vertices(mesh.vertices + steps)
        if is_first_phase:
            mesh = project_vertices(mesh, target, region)
    return mesh


def _find_constrained_boundary(mesh: Surface, target: ClosestPointQuery) -> np.ndarray:
    """Return the indices of the boundary vertices of `mesh`, or none if `target` is closed."""
    is_open = len(target.surface.boundary_edges) > 0
    return np.unique(mesh.boundary_edges) if is_open else np.empty(0, int)
