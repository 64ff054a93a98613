"""Points that cover a model's surface uniformly, and move with its vertices."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class BarycentricSamples(NamedTuple):
    """M points on triangles: their (M, 3) corner indices and barycentric weights."""

    corners: Any
    weights: Any

    @classmethod
    def from_mesh(cls, vertices: Any, faces: Any, count: int) -> BarycentricSamples:
        """Return `count` samples that each represent the same area. NumPy input gives NumPy's."""
        xp = vertices.__array_namespace__()
        areas = xp.linalg.norm(_compute_area_normals(vertices, faces), axis=1)
        indices = xp.searchsorted(xp.cumsum(areas) / areas.sum(), (xp.arange(count) + 0.5) / count)
        s, t = generate_quasirandom(count, 2).T
        s, t = np.where(s + t > 1, [1 - s, 1 - t], [s, t])  # map the square onto the triangle
        return cls(faces[indices], xp.asarray(np.column_stack([1 - s - t, s, t]), vertices.dtype))

    def interpolate(self, values: Any) -> Any:
        """Return the (M, ...) values at the samples, given (V, ...) `values` at the vertices."""
        shape = (-1,) + (1,) * (values.ndim - 1)
        a, b, c = (self.weights[:, i].reshape(shape) * values[self.corners[:, i]] for i in range(3))
        return a + b + c

    def compute_normals(self, vertices: Array) -> Array:
        """Return the (M, 3) unit normals of the samples' triangles."""
        return normalise_vectors(_compute_area_normals(vertices, self.corners))


def measure_surface_radius(vertices: Array, faces: Array) -> Array:
    """Return the radius of the sphere with the surface's area.

    It is the unit of a fit's distances. Unlike the root mean square radius, it reflects the
    thickness of an elongated structure too.
    """
    area = jnp.linalg.norm(_compute_area_normals(vertices, faces), axis=1).sum()
    return jnp.sqrt(area / (4 * np.pi))


def normalise_vectors(vectors: Array) -> Array:
    """Scale (..., d) vectors to unit length. A zero vector remains zero."""
    lengths = jnp.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / jnp.where(lengths > 0, lengths, 1)


def generate_quasirandom(count: int, dimension: int) -> np.ndarray:
    """Return `count` points of Roberts' low-discrepancy sequence in the unit cube."""
    root = 2.0
    for _ in range(30):  # solves root^(dimension + 1) = root + 1
        root = (1 + root) ** (1 / (dimension + 1))
    return (0.5 + np.outer(np.arange(count), root ** -np.arange(1.0, dimension + 1))) % 1


def _compute_area_normals(vertices: Array, faces: Array) -> Array:
    a, b, c = (vertices[corner] for corner in faces.T)
    return vertices.__array_namespace__().cross(b - a, c - a) / 2
