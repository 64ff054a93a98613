"""Detection of the flat caps that close a surface where the field of view ends.

A cap lies in a supporting plane, and the surface leaves it at a sharp angle. The cross-section
therefore barely grows with the depth below that plane, whereas under a dome it grows linearly.
"""

from typing import NamedTuple

import numpy as np

from geomjax.mesh.processing.clipping import clip_by_planes
from geomjax.mesh.processing.surface import Surface, normalise

_SAMPLE_COUNT = 2048  # half of them are tried as points of a cap
_CANDIDATE_COUNT = 8  # directions that are refined and tested
_CANDIDATE_DEPTH = 0.02  # in √area: of the layer in which a sample's neighbours are counted
_PARALLEL_COSINE, _FACING_COSINE = 0.985, 0.5  # between the normals of two such samples
_DISTINCT_COSINE = 0.9  # between two candidates
_REFINEMENT_ITERATIONS = 3
# Pairs of a cap's thickness, in √(its area), and the largest mean cosine between its normal and
# those of the adjacent surface. The flatter a cap is, the less sharp its edge needs to be.
_CAP_CRITERIA = (0.001, 0.9), (0.005, 0.6), (0.01, 0.6), (0.02, 0.6), (0.04, 0.55)
_WALL_DEPTH = 3  # in thicknesses: the adjacent surface is that between 1 and this depth
_MAX_SECTION_GROWTH = 1.3  # factor over the same range
_REMOVED_DEPTH = 2  # in thicknesses, so that a rounded edge is removed with its cap
_MIN_AREA_FRACTION = 0.003  # of the surface
_MIN_FACE_COUNT = 6  # a few large triangles of a coarse mesh are flat too
_MAX_TOTAL_AREA_FRACTION = 0.45  # of all caps; above it, the shape is a polyhedron or a plate


class Cap(NamedTuple):
    """A flat cap.

    Attributes:
        plane: (2, 3): a point and the outward unit normal of a plane just below the cap.
        depth: The distance between the cap and that plane.
        area: The area of the cap.
    """

    plane: np.ndarray
    depth: float
    area: float


def find_caps(surface: Surface) -> list[Cap]:
    """Return the flat caps of an outward-oriented surface."""
    caps: list[Cap] = []
    for normal in _list_candidate_normals(surface):
        cap = _test_direction(surface, normal)
        if cap and all(cap.plane[1] @ other.plane[1] < _DISTINCT_COSINE for other in caps):
            caps.append(cap)
    return caps if sum(cap.area for cap in caps) < _MAX_TOTAL_AREA_FRACTION * surface.area else []


def remove_caps(surface: Surface, caps: list[Cap] | None = None) -> Surface:
    """Return `surface` without `caps`, which by default are all its flat caps."""
    caps = find_caps(surface) if caps is None else caps
    return clip_by_planes(surface, np.array([cap.plane for cap in caps]))


def _list_candidate_normals(surface: Surface) -> list[np.ndarray]:
    """Rank directions by the fraction of the outermost layer that is perpendicular to them."""
    points, normals = surface.sample_points(_SAMPLE_COUNT)
    points = ((points - points.mean(axis=0)) / np.sqrt(surface.area)).astype(np.float32)
    normals = normals.astype(np.float32)
    heights = normals[::2] @ points.T
    min_heights = heights.max(axis=1) - _CANDIDATE_DEPTH
    is_outermost = heights[:, ::2].diagonal() > min_heights
    directions = normals[::2][is_outermost]
    cosines = (directions @ normals.T) * (heights[is_outermost] > min_heights[is_outermost, None])
    parallel_counts = np.count_nonzero(cosines > _PARALLEL_COSINE, axis=1)
    scores = parallel_counts / (np.count_nonzero(cosines > _FACING_COSINE, axis=1) + 3)
    candidates: list[np.ndarray] = []
    while len(candidates) < _CANDIDATE_COUNT and scores.any():
        candidates.append(normalise(directions[scores.argmax()].astype(float)))
        scores[directions @ candidates[-1] > _DISTINCT_COSINE] = 0
    return candidates


def _test_direction(surface: Surface, normal: np.ndarray) -> Cap | None:
    """Return the cap whose normal is near `normal`, if there is one."""
    heights = surface.centres @ normal
    near = np.flatnonzero(heights > heights.max() - _CANDIDATE_DEPTH * np.sqrt(surface.area))
    for _ in range(_REFINEMENT_ITERATIONS):
        faces = near[surface.normals[near] @ normal > _PARALLEL_COSINE]
        if len(faces) < _MIN_FACE_COUNT:
            return None
        normal = normalise(surface.area_normals[faces].sum(axis=0))
    if (area := surface.areas[faces].sum()) < _MIN_AREA_FRACTION * surface.area:
        return None

    heights = surface.vertices @ normal
    depths = (heights.max() - heights)[surface.faces] / np.sqrt(area)
    near = np.flatnonzero(depths.min(axis=1) < _WALL_DEPTH * _CAP_CRITERIA[-1][0])
    depths = np.sort(depths[near], axis=1)
    measures = np.array([surface.area_normals[near] @ normal, surface.areas[near]])
    for thickness, max_cosine in _CAP_CRITERIA:
        fractions = _compute_fractions_above(depths, thickness)
        section, top_area = measures @ fractions
        growth, wall_area = measures @ (
            _compute_fractions_above(depths, _WALL_DEPTH * thickness) - fractions
        )
        is_flat = section > area / 2 and np.sum(fractions == 1) >= _MIN_FACE_COUNT
        is_sharp = growth < min((_MAX_SECTION_GROWTH - 1) * section, max_cosine * wall_area)
        if is_flat and is_sharp:
            depth = float(_REMOVED_DEPTH * thickness * np.sqrt(area))
            return Cap(np.array([(heights.max() - depth) * normal, normal]), depth, top_area)
    return None


def _compute_fractions_above(depths: np.ndarray, limit: float) -> np.ndarray:
    """Return each triangle's area fraction with a depth under `limit`, given its sorted depths."""
    a, b, c = depths.T
    with np.errstate(all="ignore"):
        upper = (limit - a) ** 2 / ((b - a) * (c - a))
        lower = 1 - (c - limit) ** 2 / ((c - a) * (c - b))
    return np.select([limit >= c, limit > b, limit > a], [1, lower, upper], 0)
