"""Host-side preparation for flattening: topology checks, a conformal map and the layout."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from geomjax.errors import InputError
from geomjax.mesh.operators.triangles import Triangles
from geomjax.mesh.topology import find_edges
from geomjax.sparse.graph import find_components

_COMPONENT_MARGIN = 0.05  # between flattened components, as a fraction of the right one's width


def find_boundary_loops(faces: np.ndarray, component_masks: np.ndarray) -> list[np.ndarray]:
    """Return the boundary vertices of each component. Raise if one is closed or has a handle."""
    edges, edge_of_side = find_edges(faces)
    is_boundary = np.bincount(edge_of_side.ravel()) == 1
    loop_of_vertex, _ = find_components(edges[:, is_boundary], component_masks.shape[1])
    boundaries = []
    for vertex_mask in component_masks:
        name = "The surface"
        if len(component_masks) > 1:
            name = f"The component with vertex {vertex_mask.argmax()}"
        edge_mask, face_mask = vertex_mask[edges[0]], vertex_mask[faces[:, 0]]
        boundary_edges = edges[:, edge_mask & is_boundary]
        boundary = np.unique(boundary_edges)
        if not len(boundary):
            raise InputError(f"{name} is closed, so it cannot be flattened. Cut out a patch of it.")
        loop_count = boundary_edges.shape[1] - len(boundary) + len(set(loop_of_vertex[boundary]))
        euler_characteristic = vertex_mask.sum() - edge_mask.sum() + face_mask.sum()
        if euler_characteristic + loop_count < 2:  # this is 2 - 2 genus
            raise InputError(f"{name} has a handle, so it cannot be flattened. Cut the handle.")
        boundaries.append(boundary)
    return boundaries


def compute_conformal_angles(
    vertices: np.ndarray, triangles: Triangles, boundaries: list[np.ndarray]
) -> np.ndarray:
    """Return the rotation angle of each triangle's frame in the least squares conformal map z.

    The map minimises Σ A |∂z/∂z̄|², with two distant vertices of each boundary fixed at 0 and 1.
    """
    corners = np.asarray(triangles.corners)
    real = np.asarray(triangles.basis_gradient_x, float)
    gradients = real + 1j * np.asarray(triangles.basis_gradient_y, float)
    entries = gradients * np.sqrt(np.asarray(triangles.measure, float))
    rows = np.broadcast_to(np.arange(corners.shape[1]), corners.shape)
    shape = corners.shape[1], len(vertices)
    operator = sparse.csc_array((entries.ravel(), (rows.ravel(), corners.ravel())), shape)

    z, is_free = np.zeros(len(vertices), complex), np.isin(np.arange(len(vertices)), corners)
    for boundary in boundaries:
        points = vertices[boundary]
        a = boundary[np.linalg.norm(points - points.mean(axis=0), axis=1).argmax()]
        b = boundary[np.linalg.norm(points - vertices[a], axis=1).argmax()]
        z[b], is_free[[a, b]] = 1, False
    adjoint = operator[:, is_free].conj().T
    z[is_free] = spsolve((adjoint @ operator[:, is_free]).tocsc(), -adjoint @ (operator @ z))
    return np.angle(np.sum(z[corners] * gradients.conj(), axis=0))


def arrange_components(flat: np.ndarray, component_masks: np.ndarray) -> np.ndarray:
    """Lay out the components along x, each with its major axis on x and its first vertex left."""
    arranged, max_x = np.zeros_like(flat), None
    for mask in component_masks:
        points = flat[mask] - flat[mask].mean(axis=0)
        axis = np.linalg.eigh(points.T @ points).eigenvectors[:, 1]
        cos, sin = -axis if points[0] @ axis > 0 else axis
        points = points @ np.array([[cos, -sin], [sin, cos]])
        if max_x is not None:
            points[:, 0] += max_x + _COMPONENT_MARGIN * np.ptp(points[:, 0]) - points[:, 0].min()
        arranged[mask], max_x = points, points[:, 0].max()
    return arranged
