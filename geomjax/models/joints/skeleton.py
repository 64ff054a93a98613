"""The joints of a reference shape, and the poses that keep their two sides together."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csgraph

from geomjax.mesh.geometry import compute_radius
from geomjax.mesh.probes import select_probe_indices
from geomjax.mesh.processing.surface import Surface, build_kd_tree
from geomjax.spaces.articulation.model import Skeleton

_PROBE_COUNT = 1024  # vertices that are spread over the shape
_MAX_LINK_COUNT = 512  # vertex pairs of each direction across a joint
_LINK_DECAY = 0.1  # of the smaller body's radius: a link's weight falls by 1/e over this length
_MIN_LINK_WEIGHT = 0.02
_SLIDING_WEIGHT = 0.02  # of a link's tangential change, relative to its normal change
_ROTATION_DAMPING = 0.005  # weight of a squared angle, which a small contact does not determine


class _Links(NamedTuple):
    """Pairs of nearest vertices of a parent and a child, with weights that sum to 1."""

    parents: np.ndarray
    children: np.ndarray
    weights: np.ndarray


def build_skeleton(
    reference: np.ndarray, triangles: np.ndarray, masks: np.ndarray
) -> tuple[Skeleton, np.ndarray]:
    """Join the nearest bodies of the (V, 3) `reference` into a tree.

    Returns:
        The skeleton, and the (E, 6, 3 P) slopes of the twists that best preserve the vectors
        between facing vertices. These need no training, and so hold for any change of shape.
    """
    members = [np.flatnonzero(mask) for mask in masks]
    radii = np.array([compute_radius(reference[indices]) for indices in members])
    length = np.sqrt(np.average(radii**2, weights=masks.sum(axis=1)))
    trees = [build_kd_tree(reference[indices]) for indices in members]
    samples = [indices[select_probe_indices(len(indices), _PROBE_COUNT)] for indices in members]
    gaps = np.zeros((len(masks), len(masks)))
    for a, b in combinations(range(len(masks)), 2):
        gaps[a, b] = length + trees[a].query(reference[samples[b]])[0].min()  # 0 means no edge
    tree = csgraph.minimum_spanning_tree(gaps)
    order, parents = csgraph.breadth_first_order(tree, 0, directed=False)
    joints = np.column_stack([parents[order[1:]], order[1:]])

    def find_links(parent: int, child: int) -> _Links:
        a, b = members[parent], members[child]
        first = np.concatenate([a, a[trees[parent].query(reference[b])[1]]])
        second = np.concatenate([b[trees[child].query(reference[a])[1]], b])
        distances = np.linalg.norm(reference[first] - reference[second], axis=1)
        decay = max(_LINK_DECAY * max(radii[[parent, child]].min(), 1e-3 * length), distances.min())
        weights = np.exp((distances.min() - distances) / decay)
        rows = np.flatnonzero(weights > _MIN_LINK_WEIGHT)
        rows = rows[select_probe_indices(len(rows), 2 * _MAX_LINK_COUNT)]
        return _Links(first[rows], second[rows], weights[rows] / weights[rows].sum())

    links = [find_links(*joint) for joint in joints]
    used = np.flatnonzero(masks.any(axis=0))
    spread = used[select_probe_indices(len(used), _PROBE_COUNT)]
    probes = np.unique(np.concatenate([spread, *(x for link in links for x in link[:2])]))
    pivots = np.array([w @ (reference[a] + reference[b]) / 2 for a, b, w in links])
    normals = Surface(reference, triangles).vertex_normals if len(triangles) else 0 * reference
    slopes = [
        _compute_contact_slopes(link, (reference - pivot) / length, normals, probes)
        for link, pivot in zip(links, pivots, strict=True)
    ]
    fields: Any = reference.T, masks, joints, pivots, length, probes
    return Skeleton(*fields), np.array(slopes)


def _compute_contact_slopes(
    links: _Links, positions: np.ndarray, normals: np.ndarray, probes: np.ndarray
) -> np.ndarray:
    """Minimise Σ w |δ_child + ω × x + u - δ_parent|² over (ω, u), for any displacements δ."""
    a, b, weights = links
    products = sum(normals[i, :, None] * normals[i, None] for i in (a, b)) / 2
    metrics = weights[:, None, None] * (products + _SLIDING_WEIGHT * np.eye(3))
    centres = (positions[a] + positions[b]) / 2
    rotations = np.cross(np.eye(3), centres[:, None]).mT  # maps ω to ω × x
    jacobians = np.concatenate([rotations, np.broadcast_to(np.eye(3), rotations.shape)], axis=2)
    forces = jacobians.mT @ metrics
    hessian = np.sum(forces @ jacobians, axis=0) + np.diag([_ROTATION_DAMPING] * 3 + [0] * 3)
    by_probe = np.zeros((len(probes), 6, 3))
    np.add.at(by_probe, np.searchsorted(probes, a), forces)
    np.subtract.at(by_probe, np.searchsorted(probes, b), forces)
    return np.linalg.solve(hessian, by_probe.transpose(1, 2, 0).reshape(6, -1))
