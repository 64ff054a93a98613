"""Repair of scanned and segmented surfaces, so that they can be remeshed."""

from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError
from geomjax.mesh.mesh import Mesh
from geomjax.mesh.processing.edge_operations import EdgeTable, remove_unreferenced
from geomjax.mesh.processing.surface import Surface, build_kd_tree, dot
from geomjax.mesh.topology import (
    extract_surface,
    find_edges,
    find_used_vertices,
    get_cell_name,
    orient_faces,
)
from geomjax.mesh.validation import describe_defect
from geomjax.sparse.graph import find_components

_MIN_COMPONENT_AREA_RATIO = 0.05  # to the largest component; smaller ones are removed
_MAX_HOLE_PERIMETER = 0.2  # in units of √area; smaller holes are filled


class Topology(NamedTuple):
    """The topological invariants of a surface."""

    component_count: int
    boundary_count: int
    doubled_genus: int


def repair_surface(mesh: Mesh, name: str = "The surface") -> Surface:
    """Merge coincident vertices, fill small holes, and orient the triangles outwards.

    Duplicate triangles, triangles on non-manifold edges and small components are removed.
    """
    if not isinstance(mesh, Mesh) or not len(mesh.faces):
        raise InputError(f"{name} must be a Mesh of triangles or tetrahedra.")
    vertices = np.asarray(mesh.vertices, float)
    if defect := describe_defect(vertices, None):
        raise InputError(f"{name}: {defect}. Repair it.")
    _, first, inverse = np.unique(vertices, axis=0, return_index=True, return_inverse=True)
    merged_indices = first[inverse.ravel()]
    faces = merged_indices[extract_surface(vertices, np.asarray(mesh.faces))]
    faces = _remove_duplicate_faces(faces)
    if len(faces):
        edge_of_side = find_edges(faces)[1]
        is_manifold = np.bincount(edge_of_side.ravel())[edge_of_side] <= 2
        faces = faces[is_manifold.all(axis=0)]
    if not len(faces) or not Surface(vertices, faces).area > 0:
        raise InputError(f"{name} has no triangle with a nonzero area. Export it again.")
    try:
        surface = remove_unreferenced(vertices, orient_faces(faces))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error

    surface = remove_small_components(surface)
    return orient_outwards(fill_holes(surface, _MAX_HOLE_PERIMETER * np.sqrt(surface.area)))


def validate_template(mesh: Mesh) -> Surface:
    """Check and orient a template. It is not repaired, since that would renumber its vertices."""
    if not isinstance(mesh, Mesh) or get_cell_name(mesh.faces) != "triangles":
        raise InputError("The template must be a mesh of triangles.")
    vertices, faces = np.asarray(mesh.vertices, float), np.asarray(mesh.faces)
    if defect := describe_defect(vertices, faces):
        raise InputError(f"In the template, {defect}.")
    if not (is_used := find_used_vertices(len(vertices), faces)).all():
        raise InputError(f"The template's vertex {is_used.argmin()} is in no triangle.")
    return orient_outwards(Surface(vertices, orient_faces(faces)))


def remove_small_handles(surface: Surface, vertex_mask: np.ndarray) -> Surface:
    """Remove the triangles at the vertices in `vertex_mask`, and fill the resulting holes.

    The mask grows until the boundary of the holes is manifold.
    """
    while True:
        is_retained = ~vertex_mask[surface.faces].any(axis=1)
        if is_retained.all() or not is_retained.any():
            return surface
        faces = surface.faces[is_retained]
        boundary = Surface(surface.vertices, faces).boundary_edges
        is_non_manifold = np.bincount(boundary.ravel(), minlength=len(vertex_mask)) > 2
        if not is_non_manifold.any():
            remainder = remove_small_components(remove_unreferenced(surface.vertices, faces))
            return fill_holes(remainder, np.inf, surface.vertices[surface.boundary_edges.ravel()])
        vertex_mask = vertex_mask | is_non_manifold


def label_components(surface: Surface) -> np.ndarray:
    """Return the index of each triangle's connected component."""
    edges = np.hstack([surface.faces.T[:2], surface.faces.T[1:]])
    return find_components(edges, len(surface.vertices))[0][surface.faces[:, 0]]


def label_boundary_loops(surface: Surface) -> np.ndarray:
    """Return the index of each boundary edge's loop, counted from 0."""
    edges = surface.boundary_edges.T
    labels = find_components(edges, len(surface.vertices))[0][edges[0]]
    return np.unique(labels, return_inverse=True)[1]


def describe_topology(surface: Surface) -> Topology:
    """Count the components and boundary loops, and derive the genus from Euler's formula."""
    vertex_count, boundary = len(surface.vertices), surface.boundary_edges
    component_count, boundary_count = len(np.unique(label_components(surface))), 0
    if len(boundary):
        boundary_count = int(label_boundary_loops(surface).max()) + 1
    euler_characteristic = vertex_count - (len(surface.faces) + len(boundary)) // 2
    doubled_genus = 2 * component_count - boundary_count - euler_characteristic
    return Topology(component_count, boundary_count, doubled_genus)


def remove_small_components(surface: Surface) -> Surface:
    components = label_components(surface)
    areas = np.bincount(components, surface.areas)
    is_large = areas[components] >= _MIN_COMPONENT_AREA_RATIO * areas.max()
    return remove_unreferenced(surface.vertices, surface.faces[is_large])


def orient_outwards(surface: Surface) -> Surface:
    """Orient each component so that its normals point away from its centre."""
    components = label_components(surface)
    sums = np.array([np.bincount(components, x) for x in surface.centres.T]).T
    offsets = surface.centres - sums[components] / np.bincount(components)[components, None]
    is_outward = np.bincount(components, dot(offsets, surface.area_normals)) >= 0
    faces = np.where(is_outward[components, None], surface.faces, surface.faces[:, ::-1])
    return Surface(surface.vertices, faces)


def _remove_duplicate_faces(faces: np.ndarray) -> np.ndarray:
    """Return the first occurrence of each triangle that has three distinct vertices."""
    sorted_faces = np.sort(faces, axis=1)
    first = np.sort(np.unique(sorted_faces, axis=0, return_index=True)[1])
    return faces[first[np.diff(sorted_faces[first]).all(axis=1)]]


def fill_holes(
    surface: Surface, max_perimeter: float, excluded_points: np.ndarray | None = None
) -> Surface:
    """Fill with a triangle fan each simple hole whose boundary has no `excluded_points`."""
    edges, vertices = EdgeTable(surface), surface.vertices
    if edges.is_interior.all():
        return surface
    a, b, lengths = (array[~edges.is_interior] for array in (edges.a, edges.b, edges.lengths))
    loop_of_vertex = find_components(np.array([a, b]), len(vertices))[0]
    hole = np.unique(loop_of_vertex[a], return_inverse=True)[1]
    is_branching = np.bincount(a)[a] > 1
    is_filled = (np.bincount(hole, is_branching) == 0) & (
        np.bincount(hole, lengths) < max_perimeter
    )
    if excluded_points is not None and len(excluded_points):
        is_excluded = build_kd_tree(excluded_points).query(vertices[a])[0] == 0
        is_filled &= np.bincount(hole, is_excluded) == 0
    centres = np.array([np.bincount(hole, axis) for axis in vertices[a].T]) / np.bincount(hole)
    fans = np.column_stack([b, a, len(vertices) + hole])[is_filled[hole]]
    return remove_unreferenced(np.vstack([vertices, centres.T]), np.vstack([surface.faces, fans]))
