"""The part of each scan that lies in a template's region."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from geomjax.batching import map_in_threads
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.cuts import Cap, find_caps, remove_caps
from geomjax.mesh.processing.repair import describe_topology, fill_holes
from geomjax.mesh.processing.surface import Surface
from geomjax.registration.partial import MAX_EXTENSION, PartialAlignment, PartialTemplate
from geomjax.registration.template.landmarks import average_landmarks, fit_guide
from geomjax.registration.template.scans import Scan

MIN_COVERAGE = 0.95  # of the region's area; the rest is extrapolated along the boundary

MIN_DISSIMILAR_ERROR = 0.05  # in radii; an alignment with a smaller error is trusted
_CAP_EDGE_WIDTH = 1.0  # in edge lengths of the template
_MAX_ERROR = 0.1  # in radii; above it, a scan is no part of the template
_MAX_TRUNCATED_FRACTION = 0.01  # of the template's area that is far beyond a scan's cuts
_MAX_FRAGMENT_AREA_RATIO = 0.6  # to the region's; a smaller scan may be too short to be aligned
MIN_CROPPED_FRACTION = 0.2  # of the region's area; a smaller crop indicates a wrong structure


class CroppedScan(NamedTuple):
    """The part of a scan to which the template is fitted.

    Attributes:
        scan: That part, or None if the scan lacks too much of the region.
        coverage: The fraction of the region's area that the scan contains.
        used_fraction: The fraction of the scan's area that is in the region.
        cut_count: The number of the scan's open boundaries and flat caps.
    """

    scan: Scan | None
    coverage: float = 1.0
    used_fraction: float = 1.0
    cut_count: int = 0


class Region:
    """Crops scans to the extent of a template.

    Args:
        template: The template. Its own flat caps are cuts, and close the cropped scans too.
        landmarks: Its (L, 3) guiding landmarks, if any.
    """

    def __init__(self, template: Surface, landmarks: np.ndarray | None):
        self._template, self._landmarks = template, landmarks
        caps = [] if len(template.boundary_edges) else find_caps(template)
        # Remeshing rounds a cap's edge, where the surface no longer shows the shaft's direction.
        extra_depth = _CAP_EDGE_WIDTH * template.spacing
        self._caps = [
            Cap(np.array([point - extra_depth * normal, normal]), depth + extra_depth, area)
            for (point, normal), depth, area in caps
        ]

    @cached_property
    def _partial(self) -> PartialTemplate:
        return PartialTemplate(remove_caps(self._template, self._caps))

    def crop_scans(self, scans: Sequence[Scan]) -> list[CroppedScan]:
        """Crop each scan. An uncut scan of an uncut template needs no alignment."""
        opened = open_scans(scans)
        is_cut = len(self._template.boundary_edges) > 0 or bool(self._caps)
        indices = [i for i, x in enumerate(opened) if is_cut or len(x.surface.boundary_edges)]
        results = [CroppedScan(scan) for scan in scans]
        if indices:
            alignments = align_scans(self._partial, self._landmarks, [opened[i] for i in indices])
            items = [
                (scans[i], opened[i].surface, x) for i, x in zip(indices, alignments, strict=True)
            ]
            for i, result in zip(indices, map_in_threads(self._crop_scan, items), strict=True):
                results[i] = result
        return results

    def _crop_scan(self, item: tuple[Scan, Surface, PartialAlignment]) -> CroppedScan:
        (scan, opened, (transform, error)), partial = item, self._partial
        region, cut_count = partial.surface, describe_topology(opened).boundary_count
        area = transform.scale**2 * region.area
        uncropped = CroppedScan(scan, cut_count=cut_count)
        area_ratio = opened.area / region.area
        if cut_count and area_ratio < _MAX_FRAGMENT_AREA_RATIO and error > MIN_DISSIMILAR_ERROR:
            return CroppedScan(None, area_ratio, 1.0, cut_count)
        if not error < _MAX_ERROR:  # the fit will report it
            return uncropped

        if not self._caps and partial.has_same_boundary(opened, transform):
            return uncropped._replace(scan=scan._replace(surface=opened))

        depths = partial.measure_coverage(opened, transform)
        coverage = measure_area_fraction(region, depths > 0)
        # A flat part of the anatomy can be taken for a cap, but then the template lies on it.
        distances = ClosestPointQuery(scan.surface).compute_distances(
            transform.apply(region.vertices)
        )
        is_far = distances > MAX_EXTENSION * transform.scale * partial.radius
        is_truncated = (
            measure_area_fraction(region, is_far & (depths < 0)) > _MAX_TRUNCATED_FRACTION
        )
        is_open = len(region.boundary_edges) > 0
        if is_truncated or (is_open and coverage < MIN_COVERAGE):
            return CroppedScan(None, coverage, min(coverage * area / opened.area, 1), cut_count)
        if not is_open:
            return uncropped._replace(coverage=coverage)

        cropped = partial.crop(opened, transform, max((cap.depth for cap in self._caps), default=0))
        if cropped.area < MIN_CROPPED_FRACTION * area:
            return uncropped
        if self._caps:
            cropped = fill_holes(cropped, np.inf)
            if not cut_count and scan.surface.area - cropped.area < sum(x.area for x in self._caps):
                return uncropped  # the template's flat part is anatomy
        used_fraction = min(cropped.area / scan.surface.area, 1)
        return CroppedScan(scan._replace(surface=cropped), coverage, used_fraction, cut_count)


def open_scans(scans: Sequence[Scan]) -> list[Scan]:
    """Remove the flat caps, so that every cut is an open boundary."""
    return [*map_in_threads(lambda scan: scan._replace(surface=remove_caps(scan.surface)), scans)]


def align_scans(
    template: PartialTemplate, landmarks: np.ndarray | None, scans: Sequence[Scan]
) -> list[PartialAlignment]:
    """Align a template with (L, 3) `landmarks`, or None, to scans without caps."""
    guides = [fit_guide(scan.landmarks, landmarks, template.samples.frame) for scan in scans]
    return template.align([scan.surface for scan in scans], guides)


def estimate_landmarks(template: Surface, scans: Sequence[Scan]) -> np.ndarray | None:
    """Return the mean position on `template` of the scans' landmarks, if they have any."""
    if not (scans := open_scans([scan for scan in scans if scan.landmarks is not None])):
        return None
    partial = PartialTemplate(remove_caps(template))

    def average_positions(landmarks: np.ndarray | None) -> np.ndarray | None:
        pairs = zip(scans, align_scans(partial, landmarks, scans), strict=True)
        positions = [x.transform.apply_inverse(scan.landmarks) for scan, x in pairs]
        return average_landmarks(positions, partial.radius)

    return average_positions(average_positions(None))


def measure_area_fraction(surface: Surface, vertex_mask: np.ndarray) -> float:
    return min(float(surface.areas @ vertex_mask[surface.faces].mean(axis=1) / surface.area), 1)
