"""The curvature of a triangle surface at its vertices, on the host."""

import numpy as np
from scipy import sparse

from geomjax.mesh.processing.surface import Surface, dot, normalise

_RIDGE = 1e-9  # on the normal equations, whose entries are about 1


def compute_curvature_tensors(surface: Surface, indices: np.ndarray) -> np.ndarray:
    """Return the (N, 3, 3) shape operators at the vertices `indices`.

    Their eigenvalues are the principal curvatures, positive where the surface is convex, and 0 for
    the normal. Each comes from a quadratic height function, fitted to two rings of neighbours.
    """
    adjacency = sparse.csr_array(surface.incidence @ surface.incidence.T)
    rows, neighbours = sparse.coo_array(adjacency[indices] @ adjacency).coords
    count = len(indices)
    sum_rows = sparse.csr_array(
        (np.ones(len(rows)), (rows, np.arange(len(rows)))), (count, len(rows))
    )
    normals = surface.vertex_normals[indices]
    first = normalise(np.cross(normals, np.eye(3)[np.abs(normals).argmin(axis=1)]))
    frames = np.stack([first, np.cross(normals, first), normals], axis=1)

    offsets = surface.vertices[neighbours] - surface.vertices[indices[rows]]
    radii = np.sqrt(sum_rows @ dot(offsets, offsets) / sum_rows.sum(axis=1))
    x, y, z = np.einsum("pij,pj->ip", frames[rows], offsets) / radii[rows]
    basis = np.column_stack([x * x / 2, x * y, y * y / 2, x, y])
    products = sum_rows @ (basis[:, :, None] * basis[:, None]).reshape(-1, 25)
    matrices = products.reshape(count, 5, 5) + _RIDGE * np.eye(5)
    coefficients = np.linalg.solve(matrices, (sum_rows @ (basis * z[:, None]))[..., None])[..., 0]

    # With the gradient g and the Hessian H of the height, the second fundamental form is
    # -H/√(1 + |g|²). The dual basis of the tangents (1, 0, gₓ) and (0, 1, g_y) maps it to space.
    gradients = coefficients[:, 3:, None]
    lengths = radii * np.sqrt(1 + np.sum(gradients**2, axis=(1, 2)))
    forms = -coefficients[:, [[0, 1], [1, 2]]] / lengths[:, None, None]
    tangents = frames[:, :2] + gradients * frames[:, 2:]
    duals = np.linalg.solve(tangents @ tangents.mT, tangents)
    return duals.mT @ forms @ duals
