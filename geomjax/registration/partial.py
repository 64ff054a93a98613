"""Alignment of a template with scans that end at other cuts, and cropping to the template.

A scan is cropped before the template is fitted, so that the two boundaries correspond. The crop
depends only on a similarity transform that is fitted where both surfaces exist, so the result is
independent of how far the scan extends beyond the template.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from geomjax.batching import get_item, map_in_threads
from geomjax.mesh.processing.clipping import clip_surface
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.edge_operations import remove_unreferenced
from geomjax.mesh.processing.repair import label_boundary_loops, label_components
from geomjax.mesh.processing.surface import Surface, dot, normalise
from geomjax.mesh.topology import measure_edge_lengths
from geomjax.registration.icp import IcpLoss, IcpSurface, run_icp
from geomjax.registration.pose_search import (
    PoseCandidate,
    Window,
    WindowPair,
    find_poses,
    map_groups,
)
from geomjax.registration.samples import SampleArrays, SurfaceSamples
from geomjax.registration.transforms import SimilarityTransform

MAX_EXTENSION = (
    0.2  # in radii: the width of a missing strip along the boundary that is extrapolated
)

_WINDOW_FRACTIONS = 0.8 ** np.arange(1, 10)  # of a surface's samples, those farthest from a cut
_MAX_CUT_COUNT = 3  # longest boundary loops that define windows
_WINDOW_PAIR_COUNT = 4  # that are screened, besides the two whole surfaces
_WINDOW_SIZE_WEIGHT = 0.15  # of a log size ratio, relative to a difference in proportions
_MAX_LOG_SIZE_RATIO = np.log(2)  # a larger one suggests another unit, and counts as this one
# Additions to a pose's error, in radii, per unit of:
_DISJOINT_PENALTY = 0.1  # the area fraction by which neither surface contains the other
_UNCOVERED_PENALTY = 0.03  # the template's area fraction beyond the scan
_SIZE_PENALTY = 0.02  # the log size ratio
_NEIGHBOURHOOD_RADIUS = 1.3  # times the template's extent: the part of a scan that is resampled
_REFINEMENT_ITERATIONS = 25
_REFINEMENT_STRIDE = 2  # over the template's samples
_DAMPING_PER_POINT = 3e-4  # small, so that the result does not depend on the start
_OUTLIER_DISTANCE = 0.2  # in radii
_BOUNDARY_SAMPLE_COUNT = 256
# Boundaries are one cut if everywhere this close, in the smaller of √area and the perimeter.
_BOUNDARY_TOLERANCE = 0.035
_MIN_EXTENSION_COSINE = 0.5  # between a triangle's normals before and after its extension
_MAX_EXTENSION_HALVINGS = 12
_MAX_COMPONENT_DISTANCE = 0.3  # in radii; a cropped component that is farther away is removed


class PartialAlignment(NamedTuple):
    """A template's pose on a scan.

    Attributes:
        transform: The transform from the template's coordinates to the scan's.
        error: The residual distance after a quadratic deformation, in the template's radii.
    """

    transform: SimilarityTransform
    error: float


class PartialTemplate:
    """A surface whose boundaries are cuts, prepared for alignment with many scans."""

    def __init__(self, surface: Surface):
        self.surface, self.samples = surface, SurfaceSamples(surface)
        self.radius = self.samples.frame.radius
        self._windows = _list_windows(self.samples)

    @cached_property
    def query(self) -> ClosestPointQuery:
        return ClosestPointQuery(self.surface)

    def align(
        self, scans: Sequence[Surface], guides: Sequence[SimilarityTransform | None]
    ) -> list[PartialAlignment]:
        """Find the template's pose on each scan. `guides` are as for `find_poses`."""
        targets = [*map_in_threads(SurfaceSamples, scans)]
        candidates = find_poses(self.samples, targets, guides, self._list_window_pairs)
        poses = [min(poses, key=self._compute_cost) for poses in candidates]
        neighbourhoods = [
            *map_in_threads(self._sample_neighbourhood, zip(scans, poses, strict=True))
        ]
        items = [
            [(near.get_arrays(True), near.frame.denormalisation.invert().compose(pose.transform))]
            for near, pose in zip(neighbourhoods, poses, strict=True)
        ]
        points = self.samples.points[::_REFINEMENT_STRIDE].astype(np.float32)
        normalisation, alignments = self.samples.frame.denormalisation.invert(), []
        refinements = map_groups(_refine_similarity, points, items)
        for near, pose, [refined] in zip(neighbourhoods, poses, refinements, strict=True):
            transform = near.frame.denormalisation.compose(refined).compose(normalisation)
            alignments.append(PartialAlignment(transform, pose.error))
        return alignments

    def measure_coverage(self, scan: Surface, transform: SimilarityTransform) -> np.ndarray:
        """Return how far within the cuts of `scan` each template vertex is, in template units."""
        vertices = transform.apply(self.surface.vertices)
        return ClosestPointQuery(scan).measure_boundary_depths(vertices) / transform.scale

    def crop(self, scan: Surface, transform: SimilarityTransform, margin: float = 0) -> Surface:
        """Return the part of `scan` that is within `margin` of the template's extent.

        Where the scan ends earlier, its boundary is extended to the template's.
        """
        scan = scan.with_vertices(transform.apply_inverse(scan.vertices))
        cropped = clip_surface(scan, self.query.measure_boundary_depths(scan.vertices) + margin)
        if not len(cropped.faces):
            return cropped
        components = label_components(cropped)
        distances = self.query.compute_distances(cropped.centres)
        excess = (distances - _MAX_COMPONENT_DISTANCE * self.radius) * cropped.areas
        is_near = np.bincount(components, excess)[components] < 0
        cropped = remove_unreferenced(cropped.vertices, cropped.faces[is_near])
        if not is_near.any():
            return cropped
        return cropped.with_vertices(transform.apply(self._extend_boundary(cropped, margin)))

    def has_same_boundary(
        self, scan: Surface, transform: SimilarityTransform, tolerance_factor: float = 1
    ) -> bool:
        """Return whether `scan` ends where the template does, to within an alignment's accuracy."""
        if not (len(scan.boundary_edges) and len(self.surface.boundary_edges)):
            return False
        scan = scan.with_vertices(transform.apply_inverse(scan.vertices))
        perimeter = measure_edge_lengths(self.surface.vertices, self.surface.boundary_edges.T).sum()
        tolerance = (
            tolerance_factor * _BOUNDARY_TOLERANCE * min(np.sqrt(self.surface.area), perimeter)
        )
        return all(
            np.abs(query.measure_boundary_depths(x.sample_boundary(_BOUNDARY_SAMPLE_COUNT))).max()
            < tolerance
            for query, x in ((self.query, scan), (ClosestPointQuery(scan), self.surface))
        )

    def _extend_boundary(self, scan: Surface, margin: float) -> np.ndarray:
        """Return the vertices with the boundary at the template's, where that flips no triangle."""
        boundary, steps = np.unique(scan.boundary_edges), np.zeros_like(scan.vertices)
        depths = self.query.measure_boundary_depths(scan.vertices[boundary]) + margin
        depths *= (depths > 0) & (depths < MAX_EXTENSION * self.radius)
        steps[boundary] = (
            depths[:, None] * self.query.find_boundary_points(scan.vertices[boundary])[1]
        )
        for _ in range(_MAX_EXTENSION_HALVINGS):
            cosines = dot(scan.with_vertices(scan.vertices + steps).normals, scan.normals)
            if not (is_flipped := (cosines < _MIN_EXTENSION_COSINE) & (scan.areas > 0)).any():
                break
            steps[scan.faces[is_flipped]] /= 2
        return scan.vertices + steps

    def _list_window_pairs(self, target: SurfaceSamples) -> list[WindowPair]:
        """Pair each whole surface with the windows of the other that resemble it most."""
        (whole_template, *template_windows), (whole, *windows) = (
            self._windows,
            _list_windows(target),
        )
        pairs = [(whole_template, window) for window in windows]
        pairs += [(window, whole) for window in template_windows]

        def measure_difference(pair: WindowPair) -> float:
            a, b = (window.frame for window in pair)
            size_ratio = a.radius * self.radius / (b.radius * target.frame.radius)
            difference = np.linalg.norm(a.deviations - b.deviations)
            return float(difference + _WINDOW_SIZE_WEIGHT * _measure_size_mismatch(size_ratio))

        return [
            (whole_template, whole),
            *sorted(pairs, key=measure_difference)[:_WINDOW_PAIR_COUNT],
        ]

    def _compute_cost(self, pose: PoseCandidate) -> float:
        size_ratio = pose.transform.scale * np.cbrt(np.linalg.det(pose.stretch)) / self.radius
        return float(
            pose.cost
            + _DISJOINT_PENALTY * (1 - pose.overlaps.max())
            + _UNCOVERED_PENALTY * (1 - pose.overlaps[0])
            + _SIZE_PENALTY * _measure_size_mismatch(abs(size_ratio))
        )

    def _sample_neighbourhood(self, item: tuple[Surface, PoseCandidate]) -> SurfaceSamples:
        """Sample the scan near the template, where a long scan would have few samples."""
        scan, pose = item
        extent = np.linalg.norm(self.samples.points, axis=1).max()
        distances = np.linalg.norm(pose.to_template(scan.vertices), axis=1)
        near = clip_surface(scan, _NEIGHBOURHOOD_RADIUS * extent - distances)
        return SurfaceSamples(near if len(near.faces) else scan)


def _measure_size_mismatch(size_ratio: float) -> float:
    return min(abs(np.log(size_ratio)), _MAX_LOG_SIZE_RATIO)


def _list_windows(samples: SurfaceSamples) -> list[Window]:
    """Return the whole surface, and then what would remain if it were cut further."""
    surface, frame = samples.surface, samples.frame
    directions = np.vstack([frame.axes.T, -frame.axes.T])
    if len(edges := surface.boundary_edges):
        loops, ends = label_boundary_loops(surface), frame.normalise(surface.vertices[edges])
        lengths = np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1)
        longest = np.argsort(-np.bincount(loops, lengths))[:_MAX_CUT_COUNT]
        directions = normalise(((loops == longest[:, None]) * lengths) @ ends.mean(axis=1))
    windows = [Window.from_samples(samples)]
    for heights in directions @ samples.points.T:
        limits = np.quantile(heights, _WINDOW_FRACTIONS)
        windows += [Window.from_samples(samples, heights <= limit) for limit in limits]
    return windows


@jax.default_matmul_precision("highest")
def _refine_similarity(
    points: Array, item: tuple[SampleArrays, SimilarityTransform]
) -> SimilarityTransform:
    scan, start = item
    surface = IcpSurface(scan.points, scan.normals, conormals=scan.conormals)
    damping = _DAMPING_PER_POINT * len(points)
    loss = IcpLoss(damping, outlier_distance=_OUTLIER_DISTANCE, scale_weight=0.0)
    result = run_icp(points, surface, get_item(start, None), loss, _REFINEMENT_ITERATIONS)
    return get_item(result.transform, 0)
