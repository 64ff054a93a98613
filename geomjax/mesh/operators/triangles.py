"""Triangles, whose local axes are the first edge, its in-plane perpendicular, and the normal."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from geomjax._core.fusion import materialise, materialise_tangent, unstack
from geomjax.linalg import spd
from geomjax.linalg.algebra import Mat3, Mat32, Sym2, Vec3
from geomjax.linalg.polar import polar32
from geomjax.linalg.rotations import Rotation
from geomjax.mesh.geometry import DEGENERACY_THRESHOLD
from geomjax.mesh.operators.deformation_gradient import (
    Cells,
    compute_edge_vectors,
    compute_max_squared_length,
)
from geomjax.mesh.topology import EDGE_CORNERS


class Triangles(Cells):
    """The reference's triangles, with the gradients of their linear basis functions."""

    basis_gradient_x: Array  # (3, F), in each triangle's local axes
    basis_gradient_y: Array

    def __init__(self, reference: Array, corners: Array):
        first, second = compute_edge_vectors(reference, corners)
        base = jnp.sqrt(first.dot(first))
        tangent = first / base
        scaled_normal = tangent.cross(second)
        height, apex_position = (
            jnp.sqrt(scaled_normal.dot(scaled_normal)),
            tangent.dot(second) / base,
        )
        self.corners = corners
        self.measure = 0.5 * base * height
        self.basis_gradient_x = jnp.stack([-1 / base, 1 / base, jnp.zeros_like(base)])
        self.basis_gradient_y = jnp.stack(
            [(apex_position - 1) / height, -apex_position / height, 1 / height]
        )

    def scale_by(self, factor: Array) -> Triangles:
        """Return the triangles of the reference scaled by `factor`."""
        fields = (
            self.measure * factor**2,
            self.basis_gradient_x / factor,
            self.basis_gradient_y / factor,
        )
        return eqx.tree_at(
            lambda t: (t.measure, t.basis_gradient_x, t.basis_gradient_y), self, fields
        )

    def compute_gradient(self, x: Array) -> Mat32:
        return self._compute_gradient_from_edges(*compute_edge_vectors(x, self.corners))

    def compute_matrices(self, x: Array) -> Mat3:
        g, min_area_ratio = self._compute_gradient_and_threshold(x)
        normal = g.a.cross(g.b)
        area_ratio = jnp.sqrt(normal.dot(normal))
        # Put the NaN in an in-plane column, since decoding reads only those.
        first = g.a * jnp.where(area_ratio > min_area_ratio, 1, jnp.nan).astype(area_ratio.dtype)
        return Mat3(first, g.b, normal / area_ratio)

    def restrict(self, matrices: Mat3) -> Mat32:
        return matrices.get_plane_columns()

    def decompose_polar(self, x: Array) -> tuple[Rotation, Sym2]:
        def decompose_one(gradient: Mat32, min_area_ratio: Array) -> tuple[Rotation, Sym2]:
            _, metric, area_ratio = materialise_tangent(polar32(gradient))
            area_ratio = jnp.where(area_ratio > min_area_ratio, area_ratio, jnp.nan)
            return _compute_frame(gradient), spd.log2(metric, area_ratio) * 0.5

        return jax.vmap(decompose_one)(*self._compute_gradient_and_threshold(x))

    def compute_corner_forces(self, stress: Mat32) -> Vec3:
        return stress.apply(self.basis_gradient_x, self.basis_gradient_y)

    def compute_edge_weights(self) -> Array:
        """Return half the cotangent of the angle opposite each edge."""
        x, y = unstack(self.basis_gradient_x), unstack(self.basis_gradient_y)
        return -self.measure * jnp.stack([x[i] * x[j] + y[i] * y[j] for i, j in EDGE_CORNERS[3]])

    def _compute_gradient_from_edges(self, first: Vec3, second: Vec3) -> Mat32:
        x, y = unstack(self.basis_gradient_x), unstack(self.basis_gradient_y)
        return materialise_tangent(Mat32(first * x[1], first * y[1] + second * y[2]))

    def _compute_gradient_and_threshold(self, x: Array) -> tuple[Mat32, Array]:
        """Return the gradient, and the area ratio under which each triangle is collapsed."""
        edges = compute_edge_vectors(x, self.corners)
        return self._compute_gradient_from_edges(
            *edges
        ), DEGENERACY_THRESHOLD * compute_max_squared_length(edges) / self.measure


@jax.custom_jvp
def _compute_frame(gradient: Mat32) -> Rotation:
    return Rotation.from_matrix(polar32(gradient)[0])


@_compute_frame.defjvp
def _(primals: tuple[Mat32], tangents: tuple[Mat32]) -> tuple[Rotation, Rotation]:
    """dq = ½ ω q, from the frame alone, so that reverse mode stores few arrays."""
    (f,), (df,) = primals, tangents
    q = _compute_frame(f)
    frame = q.to_matrix()
    normal, trace = frame.c, frame.a.dot(f.a) + frame.b.dot(f.b)  # of the stretch
    tilt = (f.a * normal.dot(df.b) - f.b * normal.dot(df.a)) * (0.5 / f.a.cross(f.b).dot(normal))
    spin = (frame.b.dot(df.a) - frame.a.dot(df.b)) * (0.5 / trace)
    half_velocity = materialise(tilt + normal * spin)
    return q, Rotation(-half_velocity.dot(q.v), half_velocity * q.w + half_velocity.cross(q.v))
