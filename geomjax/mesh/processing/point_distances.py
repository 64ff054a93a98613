"""Differentiable distances from points to a triangle surface, on the device."""

from functools import reduce
from math import ceil, log2

import jax
import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.fusion import materialise
from geomjax.linalg.algebra import Vec3

_MAX_PATCH_SIZE = 48  # triangles that share a bounding box
_CANDIDATE_PATCH_COUNT = 8  # patches with the nearest boxes, searched for each point


@jax.jit
def partition_faces(vertices: Array, faces: Array) -> Array:
    """Group (F, 3) triangles into compact (patch count, size, 3) patches, by median splits."""
    depth = max(ceil(log2(len(faces) / _MAX_PATCH_SIZE)), 0)
    groups = jnp.pad(faces, [(0, -len(faces) % 2**depth), (0, 0)], "edge")[None]
    for _ in range(depth):
        centres = vertices[groups].sum(axis=2)
        split_axes = jnp.argmax(jnp.ptp(centres, axis=1, keepdims=True), axis=2, keepdims=True)
        order = jnp.argsort(jnp.take_along_axis(centres, split_axes, axis=2), axis=1)
        groups = jnp.take_along_axis(groups, order, axis=1).reshape(2 * len(groups), -1, 3)
    return groups


def compute_squared_distances(points: Array, vertices: Array, patches: Array) -> Array:
    """Return the squared distance from each of (P, 3) points to the surface.

    Only the patches with the nearest bounding boxes are searched. The result is exact unless a
    point is about equally far from many patches.
    """
    corners = lax.stop_gradient(vertices)[patches].transpose(2, 3, 0, 1)  # corner, axis, patch, ...
    low, high = corners.min(axis=(0, 3)), corners.max(axis=(0, 3))

    def find_closest_face(point: Array) -> Array:
        box_offsets = jnp.maximum(jnp.maximum(low - point[:, None], point[:, None] - high), 0)
        negated_distances = materialise(-Vec3(*box_offsets).dot(Vec3(*box_offsets)))
        _, patch_indices = lax.top_k(negated_distances, min(_CANDIDATE_PATCH_COUNT, len(patches)))
        candidates = materialise([Vec3(*(x[patch_indices] for x in corner)) for corner in corners])
        best = jnp.argmin(materialise(_compute_squared_distance(Vec3(*point), *candidates)))
        patch, index_in_patch = jnp.divmod(best, patches.shape[1])
        return patches[patch_indices[patch], index_in_patch]

    faces = lax.map(find_closest_face, lax.stop_gradient(points), batch_size=256)
    triangles = (Vec3.from_array(vertices[corner].T) for corner in faces.T)
    return _compute_squared_distance(Vec3.from_array(points.T), *triangles)


def _compute_squared_distance(point: Vec3, a: Vec3, b: Vec3, c: Vec3) -> Array:
    normal = (b - a).cross(c - a)
    normal = normal / jnp.sqrt(normal.dot(normal))
    is_inside, edge_distances = [], []
    for start, end in (a, b), (b, c), (c, a):
        edge, offset = end - start, point - start
        is_inside.append(edge.cross(offset).dot(normal) >= 0)
        residual = offset - edge * jnp.clip(offset.dot(edge) / edge.dot(edge), 0, 1)
        edge_distances.append(residual.dot(residual))
    height = (point - a).dot(normal)
    return jnp.where(
        reduce(jnp.logical_and, is_inside), height**2, reduce(jnp.minimum, edge_distances)
    )
