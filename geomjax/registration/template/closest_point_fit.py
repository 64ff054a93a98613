"""The device program that moves a mesh onto a sampled surface, by smoothed closest-point steps.

Lengths are in edge lengths of the mesh. The distance to a sampled surface is that to a disc around
the nearest sample.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax._core.fusion import materialise
from geomjax.mesh.processing.nearest_points import find_nearest_points

EQUILATERAL_WEIGHT = 0.5 / 3**0.5  # ½ cot 60°, a triangle's contribution to an edge weight

_SMOOTHING_RADII = 3, 3, 3, 1, 1, 1  # of each iteration's steps
_SWEEPS_PER_RADIUS = 8  # of Jacobi's method, which solves the smoothing approximately
_OVERRELAXATION = 1.5  # multiplies the smoothed steps towards the target
_RELAXATION_STEP = 0.7  # fraction of the tangential displacement to the neighbours' mean
_NORMAL_WEIGHT = 0.6  # the distance that is equivalent to a unit difference between normals
_DISC_RADIUS = 0.8  # in sample spacings
_VERTICES_PER_QUERY = 2  # per target sample that is matched to the mesh
_UNREACHABLE = 1e6  # the coordinates of padding, which is then never the nearest vertex


class VertexRings(NamedTuple):
    """(K, V) tables of adjacent vertices, padded with the vertex itself, and the boundary's mask.

    `following` and `preceding` are the other two corners of each incident triangle.
    """

    neighbours: Array | np.ndarray
    following: Array | np.ndarray
    preceding: Array | np.ndarray
    is_boundary: Array | np.ndarray


class FitInput(NamedTuple):
    """A mesh and its target.

    Attributes:
        vertices: (V, 3) positions.
        weights: (K, V) weights of the neighbours, whose mean restores a vertex's position.
        points: (M, 3) samples of the target.
        normals: Their unit normals.
        boundary: (B, 3) samples of its boundary, or NaN if it is closed.
        spacing: The distance between `points`.
    """

    vertices: Array | np.ndarray
    weights: Array | np.ndarray
    points: Array | np.ndarray
    normals: Array | np.ndarray
    boundary: Array | np.ndarray
    spacing: Array | float


def fit_closest_points(rings: VertexRings, item: FitInput) -> Array:
    """Return the (V, 3) vertices after steps that match closest points in both directions."""
    vertex_count = len(item.vertices)
    is_neighbour = rings.neighbours != jnp.arange(vertex_count)
    is_real = is_neighbour[0, :, None]
    is_constrained = (rings.is_boundary & ~jnp.isnan(item.boundary[0, 0]))[:, None]
    samples, boundary = _join_features(item.points, item.normals), jnp.nan_to_num(item.boundary)
    queries = slice(None, None, max(_VERTICES_PER_QUERY * len(samples) // vertex_count, 1))

    def take_step(x: Array, radius: Array) -> tuple[Array, None]:
        normals = _compute_normals(rings, x)
        features = _join_features(jnp.where(is_real, x, _UNREACHABLE), normals)

        # Accumulate weighted offsets at the vertices: first those from the mesh to the target.
        nearest = find_nearest_points(features, samples)
        offsets = _shorten_offsets(item.points[nearest] - x, item.normals[nearest], item.spacing)
        offsets = jnp.where(is_constrained, boundary[find_nearest_points(x, boundary)] - x, offsets)
        # This weight offsets the dilution of a curve's steps by smoothing.
        weights = 1 + 2 * radius.astype(x.dtype) * is_constrained
        sums = weights * _append_ones(offsets)

        # Then those of the target's samples.
        nearest = find_nearest_points(samples[queries], features)
        mean_normals = _normalise(normals[nearest] + item.normals[queries])
        offsets = _shorten_offsets(jnp.subtract(item.points[queries], x[nearest]), mean_normals, 1)
        weight = is_real.sum().astype(x.dtype) / len(offsets)
        sums = materialise(sums).at[nearest].add(materialise(weight * _append_ones(offsets)))

        smoothed = _smooth(rings.neighbours, is_neighbour, sums, radius)
        x = materialise(x + _OVERRELAXATION * is_real * smoothed[:, :3] / smoothed[:, 3:])
        return _relax(rings, item.weights, x, normals), None

    return lax.scan(take_step, jnp.asarray(item.vertices), jnp.array(_SMOOTHING_RADII))[0]


def _join_features(points: Array | np.ndarray, normals: Array | np.ndarray) -> Array:
    return materialise(jnp.hstack([points, _NORMAL_WEIGHT * normals]))


def _append_ones(vectors: Array) -> Array:
    return jnp.pad(vectors, [(0, 0), (0, 1)], constant_values=1)


def _dot(u: Array, v: Array) -> Array:
    x, y, z = (u[:, i, None] * v[:, i, None] for i in range(3))
    return x + y + z


def _add_rows(array: Array) -> Array:
    """Sum over a short first axis by additions, which XLA vectorises, unlike its reduction."""
    return sum(array[1:], array[0])


def _normalise(vectors: Array) -> Array:
    return vectors * lax.rsqrt(_dot(vectors, vectors) + 1e-20)


def _gather_rows(array: Array, table: Array | np.ndarray) -> Array:
    return materialise(array.at[table].get(mode="promise_in_bounds"))


def _compute_normals(rings: VertexRings, x: Array) -> Array:
    a, b = (_gather_rows(x, table) - x for table in (rings.following, rings.preceding))
    return materialise(_normalise(materialise(_add_rows(materialise(jnp.cross(a, b))))))


def _shorten_offsets(offsets: Array, normals: Array, spacing: Array | float) -> Array:
    """Convert offsets to samples into offsets to the discs around them."""
    offsets, normals = materialise((offsets, normals))
    tangential = offsets - _dot(offsets, normals) * normals
    fractions = _DISC_RADIUS * spacing * lax.rsqrt(_dot(tangential, tangential) + 1e-20)
    return materialise(offsets - jnp.minimum(fractions, 1) * tangential)


def _smooth(
    neighbours: Array | np.ndarray, is_neighbour: Array, values: Array, radius: Array
) -> Array:
    """Apply (I + radius² L)⁻¹ approximately, as if all triangles were equilateral."""
    weight = 2 * EQUILATERAL_WEIGHT * radius.astype(values.dtype) ** 2
    valences = is_neighbour.sum(axis=0)[:, None].astype(values.dtype)

    def sweep(_: int, y: Array) -> Array:
        sums = _add_rows(_gather_rows(y, neighbours)) - (len(neighbours) - valences) * y
        return (values + weight * sums) / (1 + weight * valences)

    return lax.fori_loop(0, _SWEEPS_PER_RADIUS * radius, sweep, values)


def _relax(rings: VertexRings, weights: Array | np.ndarray, x: Array, normals: Array) -> Array:
    """Take one tangential step, with the boundary fixed."""
    steps = materialise(_add_rows((_gather_rows(x, rings.neighbours) - x) * weights[..., None]))
    steps -= _dot(steps, normals) * normals
    return x + _RELAXATION_STEP * ~rings.is_boundary[:, None] * steps
