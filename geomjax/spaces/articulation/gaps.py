"""Signed distances between the facing surfaces of bodies, on the device.

Distances are exact for the triangles that the search finds. Surfaces may be open or nested: the
outside of a surface is the side on which the other body lies in the training shapes.
"""

from math import ceil, sqrt
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.dtypes import safe_sqrt
from geomjax._core.fusion import materialise
from geomjax.linalg.algebra import Vec3
from geomjax.mesh.processing.nearest_points import find_nearest_points
from geomjax.sparse.segment_sum import take

MAX_ANCHOR_COUNT = 2048  # triangles of a target that are searched exhaustively
FEATURE_COUNT = 3  # closest triangles of each point

# A point is inside if its offset from the surface has at least this cosine with the inward normals.
# Beside a boundary it must project onto a triangle, because a point may pass around the boundary.
_INSIDE_COSINE, _BOUNDARY_INSIDE_COSINE = 0.5, 0.99
_TIE_TOLERANCE = 1e-3  # relative squared distance within which triangles share a closest point


class ContactPairs(NamedTuple):
    """D ordered pairs of bodies: P points of the source must stay outside the target.

    Attributes:
        bodies: (D, 2) indices of the source and the target.
        endpoints: (D, 2, P) vertex indices of the edge on which each point lies.
        fractions: (D, P) positions of the points along these edges.
        anchors: (D, A) triangles of the target that face the source, at which searches start.
        signs: (D,) 1 if the target's normals point towards the source, and otherwise -1.
        margins: (D,) gaps that a correction restores.
    """

    bodies: Array
    endpoints: Array
    fractions: Array
    anchors: Array
    signs: Array
    margins: Array


class Contacts(NamedTuple):
    """The `pairs`, and the surface of all bodies.

    Attributes:
        corners: (3, F) vertex indices of consistently oriented triangles.
        neighbours: (K, F) each triangle, followed by the nearest ones around it.
        is_boundary: (F,) whether a triangle has a vertex on the boundary.
    """

    pairs: ContactPairs
    corners: Array
    neighbours: Array
    is_boundary: Array


class ClosestFeatures(NamedTuple):
    """For each of P points, its R closest triangles, with the closest edge from corner 0 to 1.

    The distance from the closest triangle alone has a kink in each concave crease.

    Attributes:
        corners: (3, R, P) vertex indices.
        is_interior: (R, P) whether the point projects onto the triangle, rather than that edge.
        signs: (R, P) factors that turn the height over the triangle, or the distance from the
            edge, into the gap. For a point inside, only the first is not zero.
    """

    corners: Array
    is_interior: Array
    signs: Array


def compute_min_gaps(contacts: Contacts, coordinates: Array) -> Array:
    """Return the (D,) smallest signed distance of each pair in (3, V) `coordinates`."""

    def measure_pair(pair: ContactPairs) -> Array:
        points = locate_sources(pair, coordinates)
        features = find_closest_features(contacts, pair, coordinates, points)
        return measure_gaps(features, coordinates, points)[0].min()

    return lax.map(measure_pair, contacts.pairs)


def locate_sources(pair: ContactPairs, coordinates: Array) -> Array:
    """Return the (3, P) source points."""
    start, end = jnp.unstack(coordinates[:, pair.endpoints], axis=1)
    return start + (end - start) * pair.fractions


def measure_gaps(features: ClosestFeatures, coordinates: Array, points: Array) -> Array:
    """Return the (R, P) signed distances of (3, P) `points` from their `features`.

    This is differentiated twice, so it uses whole arrays, which compile faster than `Vec3`.
    """
    a, b, c = jnp.unstack(materialise(coordinates[:, features.corners]), axis=1)
    offset, edge = points[:, None] - a, b - a
    normal = materialise(jnp.cross(edge, c - a, axis=0))
    height = jnp.sum(normal * offset, axis=0) * lax.rsqrt(_sum_squares_or_one(normal))
    offset -= edge * jnp.clip(jnp.sum(offset * edge, axis=0) / _sum_squares_or_one(edge), 0, 1)
    distance = safe_sqrt(jnp.sum(offset * offset, axis=0))
    return features.signs * jnp.where(features.is_interior, height, distance)


def _sum_squares_or_one(vectors: Array) -> Array:
    squares = jnp.sum(vectors * vectors, axis=0)
    return jnp.where(squares > 0, squares, 1)


def find_closest_features(
    contacts: Contacts, pair: ContactPairs, coordinates: Array, sources: Array
) -> ClosestFeatures:
    """Find the nearest anchor, walk to the nearest centroid, and test the triangles around it."""
    coordinates, sources = lax.stop_gradient((coordinates, sources))
    triangles = materialise(coordinates[:, contacts.corners])
    centroids = materialise(triangles.mean(axis=1))
    faces = pair.anchors[find_nearest_points(sources.T, centroids[:, pair.anchors].T)]
    points, columns = Vec3.from_array(sources), jnp.arange(sources.shape[1])

    def walk(faces: Array, _: None) -> tuple[Array, None]:
        candidates = contacts.neighbours[:, faces]
        offsets = take(Vec3.from_array(centroids), candidates) - points
        return candidates[materialise(offsets.dot(offsets)).argmin(axis=0), columns], None

    faces, _ = lax.scan(walk, faces, length=ceil(sqrt(centroids.shape[1] / MAX_ANCHOR_COUNT / 4)))
    candidates = materialise(contacts.neighbours[:, faces])
    a, b, c = jnp.unstack(triangles, axis=1)
    unit_normals = jnp.cross(b - a, c - a, axis=0)
    unit_normals *= pair.signs * lax.rsqrt(_sum_squares_or_one(unit_normals))
    table = [*map(Vec3.from_array, (a, b, c, unit_normals))]
    *corners, normals = materialise(take(table, candidates))
    heights = normals.dot(points - corners[0])
    squares, edges, is_interior = materialise(_project_to_triangles(points, corners, normals))

    def select_closest(remaining: Array, _: None) -> tuple[Array, Array]:
        row = remaining.argmin(axis=0)
        return jnp.where(candidates == candidates[row, columns], jnp.inf, remaining), row

    closest = lax.scan(select_closest, squares, length=FEATURE_COUNT)[1], columns
    faces, min_squares = candidates[closest], squares.min(axis=0)

    # At an edge or a vertex, only all adjacent triangles together tell the side.
    is_tied = squares <= min_squares * (1 + _TIE_TOLERANCE)
    mean_height = jnp.mean(heights, axis=0, where=is_tied)
    min_cosine = jnp.where(contacts.is_boundary[faces[0]], _BOUNDARY_INSIDE_COSINE, _INSIDE_COSINE)
    is_inside = -mean_height > min_cosine * jnp.sqrt(min_squares)
    is_interior, is_first = is_interior[closest], jnp.arange(FEATURE_COUNT)[:, None] == 0
    signs = jnp.where(is_interior, pair.signs * jnp.where(heights[closest] < 0, -1, 1), 1)
    signs *= jnp.where(is_inside, -1 * is_first, 1)
    rolled = contacts.corners[(edges[closest] + jnp.arange(3)[:, None, None]) % 3, faces]
    return ClosestFeatures(rolled, is_interior, signs)


def _project_to_triangles(
    points: Vec3, corners: list[Vec3], normals: Vec3
) -> tuple[Array, Array, Array]:
    """Return the squared distances, the closest edges, and which projections are interior."""
    squares, turns = [], []
    for start, end in zip(corners, [*corners[1:], corners[0]], strict=True):
        edge, offset = end - start, points - start
        turns.append(edge.cross(offset).dot(normals))
        length2 = edge.dot(edge)
        offset -= edge * jnp.clip(offset.dot(edge) / jnp.where(length2 > 0, length2, 1), 0, 1)
        squares.append(offset.dot(offset))
    a, b, c = squares
    minimum = jnp.minimum(jnp.minimum(a, b), c)
    edges = jnp.where(a <= jnp.minimum(b, c), 0, jnp.where(b <= c, 1, 2)).astype(jnp.int32)
    is_interior = (turns[0] * turns[1] > 0) & (turns[1] * turns[2] > 0)
    return (
        jnp.where(is_interior, normals.dot(points - corners[0]) ** 2, minimum),
        edges,
        is_interior,
    )
