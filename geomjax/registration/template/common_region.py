"""Selection of the region that the scans of a cohort share."""

from collections.abc import Sequence

import numpy as np

from geomjax.batching import map_in_threads
from geomjax.errors import InputError
from geomjax.mesh.processing.clipping import clip_surface
from geomjax.mesh.processing.remeshing import remesh_surface
from geomjax.mesh.processing.repair import remove_small_components
from geomjax.mesh.processing.surface import Surface
from geomjax.registration.partial import PartialTemplate
from geomjax.registration.template.region import (
    MIN_CROPPED_FRACTION,
    MIN_DISSIMILAR_ERROR,
    align_scans,
    measure_area_fraction,
    open_scans,
)
from geomjax.registration.template.scans import Scan

_REFERENCE_VERTEX_COUNT = 2000  # of the scan on which the cuts are compared
_REFERENCE_CANDIDATE_COUNT, _REFERENCE_TRIAL_COUNT = 3, 6  # scans, and those aligned with each
_MIN_REFERENCE_AREA_RATIO = 0.95  # to the median area
_REFERENCE_ERROR_RATIO = 1.5  # to the best candidate's median error; within it, the first is used
_DISSIMILAR_ERROR_RATIO = 2.5  # to the median error; above it, a scan does not limit the region
_MAX_SHORT_FRACTION = 0.25  # of the scans; the region that all others contain is the baseline
# A scan is short if the baseline area that it lacks exceeds this many interquartile ranges of the
# scans' areas (Tukey's fence), within these bounds on the fraction of the baseline.
_SHORT_FENCE, _MIN_SHORT_LOSS, _MAX_SHORT_LOSS = 1.5, 0.2, 0.35
_PAIRWISE_TOLERANCE_FACTOR = 1.4  # two scans differ √2 times as much as a scan and the mean
_SMOOTHING_ITERATIONS = 4  # of the common region's boundary, since a cut can be ragged
_MARGIN = 0.01  # in radii, between the common region and the nearest cut


def crop_to_common_region(scans: Sequence[Scan], is_required: np.ndarray) -> list[Scan]:
    """Return the scans that contain the region which nearly all share, cropped to it.

    Args:
        scans: A sample of the cohort.
        is_required: The mask of the scans that limit the region however short they are.
    """
    opened = open_scans(scans)
    is_cut = np.array([len(scan.surface.boundary_edges) > 0 for scan in opened])
    short_count = _count_omissible(len(scans))
    if is_cut.sum() <= short_count and not (is_cut & is_required).any():
        return [scan for scan, has_cut in zip(scans, is_cut, strict=True) if not has_cut]

    reference, landmarks = _select_reference(opened)
    alignments = align_scans(reference, landmarks, opened)
    errors = np.array([alignment.error for alignment in alignments])
    max_error = max(_DISSIMILAR_ERROR_RATIO * np.median(errors), MIN_DISSIMILAR_ERROR)
    indices = np.flatnonzero(errors <= max_error)

    def measure_coverage(i: int) -> np.ndarray:
        return reference.measure_coverage(opened[i].surface, alignments[i].transform)

    depths = np.minimum([*map_in_threads(measure_coverage, indices)], reference.radius)
    areas = np.array([opened[i].surface.area / alignments[i].transform.scale ** 2 for i in indices])
    is_kept = is_required[indices] | ~_detect_short(reference.surface, depths, areas)
    kept = indices[is_kept]
    if all(
        reference.has_same_boundary(
            opened[i].surface, alignments[i].transform, _PAIRWISE_TOLERANCE_FACTOR
        )
        for i in kept
    ):
        return [opened[i] for i in kept]

    levels = _smooth_depths(reference.surface, depths[is_kept].min(axis=0))
    surface = clip_surface(reference.surface, levels - _MARGIN * reference.radius)
    if surface.area < MIN_CROPPED_FRACTION * min(opened[i].surface.area for i in kept):
        raise InputError(
            "The scans share almost no region. Register those of one field of view at a time. If "
            "their boundaries are anatomical, pass region='whole'."
        )
    surface = remesh_surface(remove_small_components(surface), _REFERENCE_VERTEX_COUNT // 2, False)
    region = PartialTemplate(surface)

    def crop_scan(i: int) -> Scan:
        return opened[i]._replace(surface=region.crop(opened[i].surface, alignments[i].transform))

    return [scan for scan in map_in_threads(crop_scan, kept) if len(scan.surface.faces)]


def _count_omissible(scan_count: int) -> int:
    return int(_MAX_SHORT_FRACTION * (scan_count + 1))


def _select_reference(scans: Sequence[Scan]) -> tuple[PartialTemplate, np.ndarray | None]:
    """Return the first scan of at least typical extent that the others resemble, and its landmarks.

    This choice rarely changes with the cut of one scan, whereas a median would.
    """
    areas = np.array([scan.surface.area for scan in scans])
    indices = np.flatnonzero(areas >= _MIN_REFERENCE_AREA_RATIO * np.median(areas)).tolist()
    indices = sorted(indices, key=lambda i: scans[i].landmarks is None)[:_REFERENCE_CANDIDATE_COUNT]
    errors = []
    for i in indices:
        others = [scan for j, scan in enumerate(scans) if j != i][:_REFERENCE_TRIAL_COUNT]
        alignments = align_scans(PartialTemplate(scans[i].surface), scans[i].landmarks, others)
        errors.append(np.median([alignment.error for alignment in alignments] or [0]))
    scan = scans[indices[np.argmax(np.array(errors) <= _REFERENCE_ERROR_RATIO * min(errors))]]
    return PartialTemplate(
        remesh_surface(scan.surface, _REFERENCE_VERTEX_COUNT, False)
    ), scan.landmarks


def _detect_short(reference: Surface, depths: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return the mask of the scans that lack much of what the others share.

    `depths` are (N, V) results of `measure_coverage`, and `areas` are at the reference's scale.
    """
    is_shared = np.sum(depths <= 0, axis=0) <= _count_omissible(len(depths))
    fence = _SHORT_FENCE * np.ptp(np.quantile(areas, [0.25, 0.75])) / reference.area
    bounds = np.multiply(
        [_MIN_SHORT_LOSS, _MAX_SHORT_LOSS], measure_area_fraction(reference, is_shared)
    )
    losses = [measure_area_fraction(reference, is_shared & (x <= 0)) for x in depths]
    return np.array(losses) > np.clip(fence, *bounds)


def _smooth_depths(surface: Surface, depths: np.ndarray) -> np.ndarray:
    """Return a smoother function, which is not positive where `depths` are not."""
    smoothed, face_counts = depths, surface.incidence.sum(axis=1)
    for _ in range(_SMOOTHING_ITERATIONS):
        smoothed = surface.incidence @ smoothed[surface.faces].mean(axis=1) / face_counts
    is_outside = depths <= 0
    is_outside[surface.boundary_edges] = True
    return smoothed - smoothed[is_outside].max(initial=0)
