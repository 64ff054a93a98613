"""The surfaces of different bodies that face each other in example shapes."""

from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from geomjax.mesh.probes import select_probe_indices
from geomjax.mesh.processing.surface import Surface, build_kd_tree, dot
from geomjax.mesh.topology import find_edges
from geomjax.spaces.articulation.gaps import MAX_ANCHOR_COUNT, ContactPairs, Contacts

_REACH = 0.35  # of the smaller body's radius: how much wider than the gap a contact region may be
_MAX_GAP = 1.0  # of the same radius; bodies that are always further apart have no contact
_NEIGHBOUR_COUNT = 13  # a triangle of a regular mesh, with those that share a vertex
_TABLE_STEP = 256  # tables have a multiple of this length, so that fits share compiled programs
_SOURCE_BUDGET, _MAX_POINTS_PER_EDGE = 2048, 7  # a coarse region gets points on its edges too


class _Facing(NamedTuple):
    """For each triangle of a body, over all examples: how it lies relative to another body.

    Attributes:
        is_near: Whether it is ever in the contact region.
        is_closest: Whether it is ever the closest one to a triangle of the other's region.
        cosines: The sum over those examples of its normal's cosine with the direction to the other.
    """

    is_near: np.ndarray
    is_closest: np.ndarray
    cosines: np.ndarray


def find_contacts(
    examples: np.ndarray, triangles: np.ndarray, masks: np.ndarray
) -> Contacts | None:
    """Return the contacts in any of (S, V, 3) `examples`, with zero margins, or None."""
    surfaces = [Surface(vertices, triangles) for vertices in examples]
    faces = [np.flatnonzero(mask[triangles[:, 0]]) for mask in masks]
    facing = _find_facing_regions(surfaces, faces)
    if not facing:
        return None
    endpoints, fractions, anchors, signs = [], [], [], []
    for source, target in facing:
        points = _distribute_sources(triangles[faces[source][facing[source, target].is_near]])
        endpoints.append(points[0])
        fractions.append(points[1])
        _, is_closest, cosines = facing[target, source]
        signs.append(1.0 if np.sign(cosines[is_closest]).sum() >= 0 else -1.0)
        # A search that started on the far side of a thin body would find the point inside.
        front = faces[target][(signs[-1] * cosines > 0) | (is_closest & (cosines == 0))]
        anchors.append(front[select_probe_indices(len(front), MAX_ANCHOR_COUNT)])
    tables: Any = map(_stack_cyclically, (endpoints, fractions, anchors))
    fields: Any = np.array([*facing]), *tables, np.array(signs), np.zeros(len(signs))
    is_boundary = np.isin(triangles, surfaces[0].boundary_edges).any(axis=1)
    topology: Any = triangles.T, _find_neighbours(surfaces[0]), is_boundary
    return Contacts(ContactPairs(*fields), *topology)


def _find_facing_regions(
    surfaces: list[Surface], faces: list[np.ndarray]
) -> dict[tuple[int, int], _Facing]:
    """Return an entry for both orders of each pair of bodies that come near each other."""
    regions: dict[tuple[int, int], _Facing] = {}
    for surface in surfaces:
        centres = [surface.centres[indices] for indices in faces]
        trees = [build_kd_tree(points) for points in centres]
        radii = np.sqrt([points.var(axis=0).sum() for points in centres])
        spacings = np.array([np.sqrt(4 * surface.areas[indices].mean()) for indices in faces])
        queries = {}
        for a, b in permutations(range(len(faces)), 2):
            radius, spacing = radii[[a, b]].min(), spacings[[a, b]].max()
            limit = (_MAX_GAP + _REACH) * radius + 2 * spacing
            distances, nearest = trees[b].query(centres[a], distance_upper_bound=limit)
            if distances.min() <= _MAX_GAP * radius + spacing:
                is_near = distances <= distances.min() + max(_REACH * radius, spacing)
                queries[a, b] = is_near, nearest[is_near]
        for (a, b), (is_near, nearest) in queries.items():
            empty = _Facing(*(np.zeros(len(is_near), dtype) for dtype in (bool, bool, float)))
            region = regions.setdefault((a, b), empty)
            offsets = centres[b][nearest] - centres[a][is_near]
            heights = dot(offsets, surface.normals[faces[a][is_near]])
            region.is_near[is_near] = region.is_closest[queries[b, a][1]] = True
            region.cosines[is_near] += heights / np.maximum(np.sqrt(dot(offsets, offsets)), 1e-300)
    return regions


def _distribute_sources(triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, P) endpoints and the (P,) fractions of points on `triangles`."""
    vertices, edges = np.unique(triangles), find_edges(triangles)[0]
    count = int(
        np.clip((_SOURCE_BUDGET - len(vertices)) // edges.shape[1], 0, _MAX_POINTS_PER_EDGE)
    )
    fractions = np.repeat(np.arange(1, count + 1) / (count + 1), edges.shape[1])
    return (
        np.hstack([[vertices, vertices], np.tile(edges, count)]),
        np.concatenate([np.zeros(len(vertices)), fractions]),
    )


def _find_neighbours(surface: Surface) -> np.ndarray:
    """Return (K, F) triangles: each one, then the nearest of those that share a vertex with it."""
    adjacency = sparse.coo_array(surface.incidence.T @ surface.incidence)
    rows, columns = adjacency.coords
    offsets = surface.centres[rows] - surface.centres[columns]
    order = np.lexsort((dot(offsets, offsets), -adjacency.data, rows))
    counts = np.bincount(rows)
    ranks = np.minimum(np.arange(_NEIGHBOUR_COUNT)[:, None], counts - 1)
    return columns[order][counts.cumsum() - counts + ranks]


def _stack_cyclically(arrays: list[np.ndarray]) -> np.ndarray:
    """Stack arrays, which are extended along their last axis by repetition."""
    length = max(array.shape[-1] for array in arrays)
    indices = np.arange(length + -length % _TABLE_STEP)
    return np.stack([array.take(indices, axis=-1, mode="wrap") for array in arrays])
