"""The Laplacian of a mesh: its stiffness matrix L, with any edge weights, and its mass matrix M.

With cotangent weights, M⁻¹ L approximates the negative Laplace-Beltrami operator.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy import sparse

from geomjax.batching.modes import as_array, get_array_module
from geomjax.linalg.algebra import Vec3
from geomjax.mesh.geometry import DEGENERACY_THRESHOLD, measure_cells
from geomjax.mesh.topology import EDGE_CORNERS
from geomjax.sparse.graph import build_adjacency


@dataclass(frozen=True, eq=False)
class Laplacian:
    """The positive semidefinite operator (L x)ᵢ = Σⱼ wᵢⱼ (xᵢ − xⱼ), assembled cell by cell.

    Attributes:
        cells: (C, k) vertex indices of segments, triangles or tetrahedra.
        weights: Each cell's contribution to the weights of its E edges, in the order of
            `EDGE_CORNERS[k]`: an array that broadcasts to (E, C).
        vertex_count: The order V of the matrix.
    """

    cells: Any
    weights: Any
    vertex_count: int

    def apply(self, values: Float[Array, "V d"]) -> Float[Array, "V d"]:
        """Return L `values` without assembling a matrix. The cells and weights may be traced."""
        corner_count = self.cells.shape[1]
        pairs, corners = EDGE_CORNERS[corner_count], jnp.asarray(values)[self.cells]
        weights = jnp.asarray(self.weights, values.dtype)
        weights = jnp.broadcast_to(weights, (len(pairs), len(self.cells)))
        sums = [jnp.zeros_like(corners[:, 0])] * corner_count
        for edge, (i, j) in enumerate(pairs):
            flux = weights[edge, :, None] * (corners[:, i] - corners[:, j])
            sums[i], sums[j] = sums[i] + flux, sums[j] - flux
        return jnp.zeros_like(values).at[self.cells].add(jnp.stack(sums, axis=1))

    def build_stiffness_matrix(self) -> sparse.csr_array:
        """Assemble L as a (V, V) float64 matrix on the host."""
        cells = np.asarray(self.cells)
        edges = cells.T[np.transpose(EDGE_CORNERS[cells.shape[1]])]
        weights = np.broadcast_to(np.asarray(self.weights, float), edges.shape[1:])
        adjacency = build_adjacency(edges.reshape(2, -1), self.vertex_count, weights.ravel())
        adjacency = adjacency.tocsr()
        return sparse.csr_array(sparse.diags_array(adjacency.sum(axis=1)) - adjacency)


def build_cotangent_laplacian(vertices: Any, faces: Any) -> Laplacian:
    """Return the linear finite-element Laplacian of (V, 3) vertices and (F, 3) or (F, 4) faces."""
    return Laplacian(
        faces, compute_cell_weights(as_array(vertices, float), faces)[0], len(vertices)
    )


def compute_cell_weights(vertices: Any, faces: Any) -> tuple[Any, Any]:
    """Return the (E, F) weights -∫ ∇φᵢ·∇φⱼ of each cell's edges, and the (F,) areas or volumes.

    Unless traced, this runs on the host. A collapsed cell has large, but finite, weights.
    """
    xp, pairs = get_array_module(vertices, faces), EDGE_CORNERS[faces.shape[1]]
    corners = [Vec3(*(x[indices] for x in vertices.T)) for indices in faces.T]
    edges = [corners[j] - corners[i] for i, j in pairs]
    squared_size = sum(edge.dot(edge) for edge in edges)
    # Each side's vector is perpendicular to the opposite corner's gradient, or parallel to it.
    if len(corners) == 3:
        normal, sides, factorial = edges[0].cross(edges[1]), edges, 2
        squared_determinant, scale = normal.dot(normal), squared_size
    else:
        a, b, c = edges[:3]
        sides, factorial = [edges[4].cross(edges[3]), b.cross(c), c.cross(a), a.cross(b)], 6
        squared_determinant, scale = a.dot(sides[1]) ** 2, squared_size**1.5
    floor = (DEGENERACY_THRESHOLD * scale) ** 2 + xp.finfo(vertices.dtype).tiny
    determinant = xp.sqrt(xp.maximum(squared_determinant, floor))
    products = xp.stack([sides[i].dot(sides[j]) for i, j in pairs])
    return -products / (factorial * determinant), determinant / factorial


def build_mass_matrix(
    vertices: np.ndarray, faces: np.ndarray, lumped: bool = False
) -> sparse.csr_array:
    """Return the (V, V) matrix Mᵢⱼ = ∫ φᵢ φⱼ of the linear basis functions, on the host.

    If `lumped`, return the diagonal matrix of its row sums.
    """
    measures, corner_count = np.abs(measure_cells(vertices, faces)[0]), faces.shape[1]
    cell_matrix = (1 + np.eye(corner_count)) / (corner_count * (corner_count + 1))
    rows, columns = np.broadcast_arrays(faces[:, :, None], faces[:, None])
    entries = (measures[:, None, None] * cell_matrix).ravel(), (rows.ravel(), columns.ravel())
    mass = sparse.csr_array(entries, shape=(len(vertices), len(vertices)))
    return sparse.diags_array(mass.sum(axis=1), format="csr") if lumped else mass
