"""Distances between surfaces, and detection of flipped triangles in a fitted mesh."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from geomjax.mesh.processing.closest_point import ClosestPointQuery, ClosestPoints
from geomjax.mesh.processing.surface import Surface, dot

_SAMPLE_COUNT = 10_000  # per surface

# A triangle is collapsed under either ratio, unless it is similarly degenerate in the template.
_MIN_ASPECT_RATIO = 0.03  # height over longest edge
_MIN_AREA_RATIO = 0.02  # area over median area
_MIN_TEMPLATE_FRACTION = 0.3  # of the same ratios in the template
# Cosines between a triangle's normal and its vertex normals.
_CREASE_COSINE = 0.2  # under this, the template has a crease, which may fold on a subject
_SMOOTH_COSINE = 0.8  # from this on, the fitted mesh is locally smooth
_MIN_SMOOTH_TARGET_COSINE = -0.95  # between a smooth triangle's normal and the target's


class SurfaceDistance(NamedTuple):
    """Statistics of the distances from uniform samples of each of two surfaces to the other.

    Attributes:
        mean: The mean distance.
        percentile_95: The 95th percentile.
        most: The maximum distance.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> distance = gj.surface_distance(mesh, mesh.with_vertices(mesh.vertices + 1))
        >>> distance.mean < distance.percentile_95 < distance.most
        True
    """

    mean: Any
    percentile_95: Any
    most: Any


def measure_surface_distance(
    first: ClosestPointQuery, second: ClosestPointQuery
) -> SurfaceDistance:
    """Return the symmetric distance between two surfaces."""
    return summarise_distances(
        [measure_distances_to(first, second.surface), measure_distances_to(second, first.surface)]
    )


def measure_distances_to(target: ClosestPointQuery, surface: Surface) -> np.ndarray:
    """Return the distances from uniform samples of `surface` to `target`."""
    return target.compute_distances(surface.sample_points(_SAMPLE_COUNT)[0])


def summarise_distances(directed_distances: Iterable[np.ndarray]) -> SurfaceDistance:
    """Pool the distances of both directions."""
    pooled = np.concatenate([*directed_distances])
    return SurfaceDistance(
        float(pooled.mean()), float(np.percentile(pooled, 95)), float(pooled.max())
    )


class FlippedFaceDetector:
    """Finds triangles that are collapsed, or oriented against their neighbours or the target.

    A triangle that is thin, small or creased in the template may be so on a subject too.
    """

    def __init__(self, template: Surface):
        ratios = _measure_face_ratios(template)
        limits = [[_MIN_ASPECT_RATIO], [_MIN_AREA_RATIO]]
        self._min_ratios = np.minimum(limits, _MIN_TEMPLATE_FRACTION * ratios)
        self._has_normal = ratios[0] > 2 * _MIN_ASPECT_RATIO
        self._is_smooth = _measure_normal_consistency(template) > _CREASE_COSINE

    def __call__(
        self,
        surface: Surface,
        target: ClosestPointQuery,
        strict: bool = False,
        closest: ClosestPoints | None = None,
    ) -> np.ndarray:
        """Return the (F,) mask of the flipped or collapsed triangles.

        Unless `strict`, a smooth region may span a canal, whose normals point in all directions.
        `closest` is the result of `target` for the triangles' centres, if that is known.
        """
        target_normals = target.surface.normals[(closest or target(surface.centres)).faces]
        consistency = _measure_normal_consistency(surface)
        is_strict = strict | (consistency < _SMOOTH_COSINE)
        min_cosines = np.where(is_strict, 0, _MIN_SMOOTH_TARGET_COSINE)
        is_oriented = dot(target_normals, surface.normals) > min_cosines
        is_oriented &= (consistency > 0) | ~self._is_smooth
        is_collapsed = ~(_measure_face_ratios(surface) > self._min_ratios).all(axis=0)
        return is_collapsed | (self._has_normal & ~is_oriented)


def _measure_face_ratios(surface: Surface) -> np.ndarray:
    """Return (2, F): each triangle's aspect ratio, and its area relative to the median."""
    edges = surface.corners - np.roll(surface.corners, 1, axis=1)
    max_squared_lengths = np.maximum(dot(edges, edges).max(axis=1), np.finfo(float).tiny)
    aspect_ratios = 2 * surface.areas / max_squared_lengths
    return np.array([aspect_ratios, surface.areas / np.median(surface.areas)])


def _measure_normal_consistency(surface: Surface) -> np.ndarray:
    """Return the smallest cosine between each triangle's normal and its vertex normals."""
    return dot(surface.vertex_normals[surface.faces], surface.normals[:, None]).min(axis=1)
