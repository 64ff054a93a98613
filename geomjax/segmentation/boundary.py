"""The normals and the neighbourhoods of a shape's vertices: on a surface, an outline, or none."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from geomjax._core.module import Module
from geomjax.images.regions import list_closed_cells
from geomjax.mesh import Mesh
from geomjax.mesh.processing.surface import sample_farthest_points
from geomjax.mesh.topology import extract_surface, find_edges

_MAX_ANCHOR_COUNT = 32


class Boundary(Module):
    """The connectivity of a template.

    Attributes:
        cells: (F, d) triangles, or segments of an outline. Landmarks have none.
        edges: (2, E) pairs of adjacent vertices.
        long_axis: The template's (d,) first principal axis, which orients the tangents.
        anchors: (A,) indices of evenly distributed vertices.
    """

    cells: Int[Array, "F d"]
    edges: Int[Array, "2 E"]
    long_axis: Float[Array, " d"]
    anchors: Int[Array, " A"]

    @classmethod
    def from_template(cls, template: Mesh, is_outline: bool) -> Self:
        """Describe a centred mesh, whose structures are closed polygons if `is_outline`."""
        vertices = np.asarray(template.vertices)
        count, dimension = vertices.shape
        if len(template.faces):
            cells = extract_surface(vertices, template.faces)
            edges = find_edges(template.faces)[0]
        elif is_outline:
            edges = (cells := list_closed_cells(template)).T
        else:
            cells, edges = np.empty((0, dimension)), np.empty((2, 0))
        long_axis = np.linalg.eigh(vertices.T @ vertices).eigenvectors[:, -1]
        anchors = sample_farthest_points(vertices, min(count, _MAX_ANCHOR_COUNT))
        return cls(jnp.int32(cells), jnp.int32(edges), jnp.float32(long_axis), jnp.int32(anchors))

    def is_closed(self) -> bool:
        """Return whether the cells enclose a region."""
        cells = np.asarray(self.cells)
        if not len(cells) or cells.shape[1] == 2:
            return bool(len(cells))
        return bool((np.bincount(find_edges(cells)[1].ravel()) == 2).all())

    def compute_cell_normals(self, vertices: Array) -> Float[Array, "F d"]:
        """Return the normals of the cells, scaled in proportion to their sizes."""
        first, *others = (vertices[corners] for corners in self.cells.T)
        if len(others) == 1:
            return (others[0] - first)[:, ::-1] * np.float32([1, -1])
        return jnp.cross(others[0] - first, others[1] - first)

    def compute_frames(self, vertices: Array) -> Float[Array, "V d d"]:
        """Return the normal and the tangents of each vertex as columns, in the model frame."""
        count, dimension = vertices.shape
        identities = jnp.broadcast_to(jnp.eye(dimension), (count, dimension, dimension))
        if not len(self.cells):
            return identities
        sums = jnp.zeros_like(vertices).at[self.cells.T].add(self.compute_cell_normals(vertices))
        normals = _normalise(sums)
        if dimension == 2:
            frames = jnp.stack([normals, normals[:, ::-1] * np.float32([-1, 1])], axis=-1)
        else:
            tangents = _normalise(jnp.cross(normals, self.long_axis))
            frames = jnp.stack([normals, tangents, jnp.cross(normals, tangents)], axis=-1)
        is_regular = jnp.sum(frames[..., 1] ** 2, axis=1) > 0.5
        return jnp.where(is_regular[:, None, None], frames, identities)

    def apply_laplacian(self, values: Array) -> Array:
        """Return for each vertex the sum of its differences from its neighbours."""
        first, second = self.edges
        differences = values[first] - values[second]
        return jnp.zeros_like(values).at[first].add(differences).at[second].add(-differences)

    def locate_points(self, points: Array, vertices: Array) -> Float[Array, "P A"]:
        """Describe (P, d) `points` by Shepard's weights of the anchors, which follow the shape."""
        squared_distances = jnp.sum((points[:, None] - vertices[self.anchors]) ** 2, axis=-1)
        weights = (squared_distances + 1e-5) ** -2
        return weights / weights.sum(axis=1, keepdims=True)


def _normalise(vectors: Array) -> Array:
    return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-20)
