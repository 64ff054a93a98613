"""Isotropic remeshing by edge splits, collapses, flips and tangential relaxation."""

import numpy as np

from geomjax._core.options import MIN_VERTEX_COUNT
from geomjax._core.validation import validate_integer
from geomjax.errors import InputError
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.edge_operations import EdgeTable
from geomjax.mesh.processing.repair import describe_topology, remove_small_handles
from geomjax.mesh.processing.surface import Surface, project_to_tangent
from geomjax.mesh.validation import describe_defect

_ITERATIONS = 6  # of all operations; the second half also enforces the vertex count
_MAX_PASSES = 200  # of independent splits or collapses, in one iteration
_SPLIT_PASSES_BEFORE_FLIPS = 3  # without flips, bisection would turn a sliver into many slivers
_MAX_HANDLE_REMOVALS, _MAX_CREASE_RETRIES = 6, 2
_MIN_LENGTH_RATIO, _MAX_LENGTH_RATIO = 0.75, 1.4  # of an edge to the target length
_STALL_RATIO = 0.99  # collapsing stops once a pass retains this fraction of the vertices
_MIN_AREA_RATIO = 0.25  # to the mean area; a smaller triangle indicates a small handle
_MIN_RETAINED_AREA = 0.55  # fraction; smoothing and coarse triangles lose less
_LENGTH_JITTER = 1.4  # the largest random factor on a length when edges are sorted
_RELAXATION_STEP = 0.7  # fraction of the displacement to the centroid of the incident triangles


def remesh_surface(
    surface: Surface, n_vertices: int, exact: bool = True, iteration_count: int = _ITERATIONS
) -> Surface:
    """Remesh with `n_vertices` vertices on `surface`, closing handles much thinner than an edge.

    Unless `exact`, the result has more vertices if its topology requires them. Fewer iterations
    give less regular triangles.
    """
    validate_integer("n_vertices", n_vertices, MIN_VERTEX_COUNT)
    area = surface.area
    for attempt in range(_MAX_HANDLE_REMOVALS):
        remeshed = _remesh_isotropically(surface, n_vertices, iteration_count)
        if not (is_on_handle := _find_small_handle_vertices(remeshed)).any():
            break
        # Without a handle, tiny triangles are usually at a crease, which `remeshed` has rounded.
        has_crease = attempt < _MAX_CREASE_RETRIES and not describe_topology(remeshed).doubled_genus
        surface = remeshed if has_crease else remove_small_handles(remeshed, is_on_handle)
    if exact and len(remeshed.vertices) != n_vertices:
        raise InputError(
            f"The surface has too many components, holes or thin regions for {n_vertices} "
            "vertices. Use more vertices."
        )
    if exact and remeshed.area < _MIN_RETAINED_AREA * area:
        raise InputError(
            f"Remeshing with {n_vertices} vertices kept only {remeshed.area / area:.0%} of the "
            "area. Use more vertices, or remove the inner surfaces."
        )
    if defect := describe_defect(remeshed.vertices, remeshed.faces):
        raise InputError(f"Remeshing failed: {defect}. Smooth or repair the surface.")
    return remeshed


def _find_small_handle_vertices(surface: Surface) -> np.ndarray:
    """Mask the vertices of tiny triangles, whose collapse only the topology can have prevented."""
    is_tiny = surface.areas < _MIN_AREA_RATIO * surface.areas.mean()
    return surface.incidence @ is_tiny > 0


def _remesh_isotropically(surface: Surface, vertex_count: int, iteration_count: int) -> Surface:
    original, rng = ClosestPointQuery(surface), np.random.default_rng(0)
    length = np.sqrt(surface.area / vertex_count * 2 / np.sqrt(3))  # of 2 V equilateral triangles
    for iteration in range(iteration_count):
        surface = split_long_edges(surface, _MAX_LENGTH_RATIO * length)
        surface = _collapse_short_edges(surface, _MIN_LENGTH_RATIO * length, rng)
        if iteration >= iteration_count // 2:
            surface = _adjust_vertex_count(surface, vertex_count, rng)
        for by_valence in False, True, True:
            surface = EdgeTable(surface).flip(by_valence)
        surface = _project_vertices(_relax_vertices(_relax_vertices(surface)), original)
        length = surface.spacing * np.sqrt(len(surface.vertices) / vertex_count)
    for _ in range(iteration_count // 3):  # of Delaunay flips and relaxation only
        for _ in range(2):
            surface = _relax_vertices(EdgeTable(surface).flip(by_valence=False))
        surface = _project_vertices(surface, original)
    return surface


def split_long_edges(surface: Surface, max_length: float, may_flip: bool = True) -> Surface:
    """Bisect edges down to `max_length`. Unless `may_flip`, the geometry does not change."""
    for pass_index in range(_MAX_PASSES):
        if may_flip and pass_index >= _SPLIT_PASSES_BEFORE_FLIPS:
            surface = EdgeTable(surface).flip(by_valence=False)
        edges = EdgeTable(surface)
        if not len(long_edges := np.flatnonzero(edges.lengths > max_length)):
            break
        surface = edges.split(long_edges[np.argsort(-edges.lengths[long_edges])])
    return surface


def _collapse_short_edges(surface: Surface, min_length: float, rng: np.random.Generator) -> Surface:
    for _ in range(_MAX_PASSES):
        edges, vertex_count = EdgeTable(surface), len(surface.vertices)
        short_edges = np.flatnonzero(edges.lengths < min_length)
        order = _sort_by_jittered_length(edges.lengths[short_edges], rng)
        surface = edges.collapse(short_edges[order], vertex_count)
        if len(surface.vertices) > _STALL_RATIO * vertex_count:
            break
    return surface


def _adjust_vertex_count(surface: Surface, vertex_count: int, rng: np.random.Generator) -> Surface:
    for _ in range(_MAX_PASSES):
        if not (excess := len(surface.vertices) - vertex_count):
            break
        edges = EdgeTable(surface)
        order = _sort_by_jittered_length(edges.lengths, rng)
        if excess < 0:
            surface = edges.split(order[::-1][:-excess])
        else:
            candidate_count = 4 * excess + 50  # most candidates conflict with an earlier one
            surface = edges.collapse(order[:candidate_count], excess)
    return surface


def _sort_by_jittered_length(lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Without jitter, few edges would precede all their neighbours, so passes would be small."""
    return np.argsort(lengths * rng.uniform(1, _LENGTH_JITTER, len(lengths)))


def _relax_vertices(surface: Surface) -> Surface:
    """Move each vertex towards the centroid of its triangles, or of its boundary edges."""
    vertices, areas = surface.vertices, surface.areas + 1e-9 * surface.areas.mean()
    moments = surface.incidence @ (areas[:, None] * surface.centres)
    centroids = moments / (surface.incidence @ areas)[:, None]
    steps = project_to_tangent(_RELAXATION_STEP * (centroids - vertices), surface.vertex_normals)
    steps[boundary := surface.boundary_edges] = 0
    np.add.at(steps, boundary, (vertices[boundary[:, ::-1]] - vertices[boundary]) / 4)
    return surface.with_vertices(vertices + steps)


def _project_vertices(surface: Surface, original: ClosestPointQuery) -> Surface:
    vertices = original(surface.vertices, surface.vertex_normals).points
    if len(boundary := np.unique(surface.boundary_edges)):
        vertices[boundary] = original.project_to_boundary(surface.vertices[boundary])
    return surface.with_vertices(vertices)
