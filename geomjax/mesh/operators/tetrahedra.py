"""Tetrahedra, whose local axes are the reference's coordinate axes."""

import jax
import jax.numpy as jnp
from jax import Array

from geomjax._core.fusion import materialise
from geomjax.batching import get_item
from geomjax.linalg import spd
from geomjax.linalg.algebra import Mat3, Sym3, Vec3
from geomjax.linalg.polar import compute_nearest_rotation
from geomjax.linalg.rotations import Rotation
from geomjax.mesh.geometry import DEGENERACY_THRESHOLD
from geomjax.mesh.operators.deformation_gradient import (
    Cells,
    compute_edge_vectors,
    compute_max_squared_length,
)
from geomjax.mesh.topology import EDGE_CORNERS


class Tetrahedra(Cells):
    """The reference's tetrahedra, with the gradients of their linear basis functions."""

    basis_gradients: Vec3  # (4, T)

    def __init__(self, reference: Array, corners: Array):
        edges = Mat3(*compute_edge_vectors(reference, corners))
        inverse = edges.inverse().transpose()
        others = inverse.a, inverse.b, inverse.c
        first = (inverse.a + inverse.b + inverse.c) * -1
        self.corners = corners
        self.measure = jnp.abs(edges.det()) / 6
        self.basis_gradients = jax.tree.map(lambda *rows: jnp.stack(rows), first, *others)

    def compute_gradient(self, x: Array) -> Mat3:
        return self._compute_gradient_from_edges(compute_edge_vectors(x, self.corners))

    def compute_matrices(self, x: Array) -> Mat3:
        edges = compute_edge_vectors(x, self.corners)
        gradient, max_squared_length = materialise(
            (self._compute_gradient_from_edges(edges), compute_max_squared_length(edges))
        )
        min_volume = DEGENERACY_THRESHOLD * max_squared_length * jnp.sqrt(max_squared_length)
        is_valid = gradient.det() * self.measure > min_volume
        return gradient * materialise(jnp.where(is_valid, 1, jnp.nan).astype(x.dtype))

    def restrict(self, matrices: Mat3) -> Mat3:
        return matrices

    def decompose_polar(self, x: Array) -> tuple[Rotation, Sym3]:
        gradient = materialise(self.compute_matrices(x))
        frame = materialise(compute_nearest_rotation(gradient))
        return Rotation.from_matrix(frame), spd.log3(frame.symmetric_product(gradient))

    def compute_corner_forces(self, stress: Mat3) -> Vec3:
        return stress.apply(self.basis_gradients)

    def compute_edge_weights(self) -> Array:
        pairs = [
            get_item(self.basis_gradients, i).dot(get_item(self.basis_gradients, j))
            for i, j in EDGE_CORNERS[4]
        ]
        return -self.measure * jnp.stack(pairs)

    def _compute_gradient_from_edges(self, edges: list[Vec3]) -> Mat3:
        return (
            Mat3(*edges) @ Mat3(*(get_item(self.basis_gradients, k) for k in (1, 2, 3))).transpose()
        )
