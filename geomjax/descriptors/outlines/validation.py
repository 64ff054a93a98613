"""Detection of outlines that were digitised wrongly, or that do not belong to their cohort."""

from collections.abc import Collection

import numpy as np

from geomjax._core.options import DEFAULT_HARMONIC_COUNT
from geomjax.descriptors.outlines.alignment import align_spectra, find_mean_spectrum
from geomjax.descriptors.outlines.polygons import (
    MIN_POINT_COUNT,
    Outlines,
    compute_mean_curve,
    stack_outlines,
)
from geomjax.descriptors.outlines.series import compute_spectra, interpolate_spectrum
from geomjax.mesh.handedness import describe_mirror_error

_MIN_CHECKED_POINT_COUNT = 16  # with fewer, long edges and sharp turns are ordinary
_MAX_GAP_FRACTION = 0.2  # of the perimeter, between the ends of a closed outline
_MAX_GAP_RATIO = 3  # of that gap, to the longest other edge
_MIN_MEAN_TURN_COSINE = -0.25  # below it, the points zigzag
_MIRRORED_RATIO = 0.5  # of the mirror image's distance from the mean, to the outline's
_MIN_MIRRORED_RATIO = 1.5  # of a mirrored outline's distance, to the cohort's median
_ROUNDING_DISTANCE = 1e-6
_MIN_UNLIKE_DISTANCE = 0.3  # full Procrustes distance from the mean
_MIN_UNLIKE_RATIO = 4  # of that distance, to the cohort's median


def describe_outline_defect(points: np.ndarray, closed: bool) -> str | None:
    """Return a predicate that states why (P, 2) `points` are not an outline, or None."""
    if len(missing := np.flatnonzero(~np.isfinite(points).all(axis=1))):
        return f"lacks the coordinates of its point {missing[0] + 1}. Fill them in, or remove it."
    curve = points @ [1, 1j]
    if (count := len(np.unique(curve))) < MIN_POINT_COUNT:
        return f"has {count} distinct points, and an outline needs {MIN_POINT_COUNT}."
    edges = np.diff(curve)
    edges, gap = edges[edges != 0], abs(curve[-1] - curve[0])
    if len(edges) < _MIN_CHECKED_POINT_COUNT:
        return None
    lengths, turns = abs(edges), np.sign(edges[1:] / edges[:-1]).real
    if np.average(turns, weights=lengths[1:]) < _MIN_MEAN_TURN_COSINE:
        return "has points that are not in order along the outline. Export them in that order."
    fraction = gap / (gap + lengths.sum())
    if closed and fraction > _MAX_GAP_FRACTION and gap > _MAX_GAP_RATIO * lengths.max():
        return (
            f"seems to be open: the gap between its ends is {fraction:.0%} of its perimeter. To "
            "close it, repeat its first point. If the outlines are open, pass closed=False."
        )
    return None


def find_mismatched_outlines(
    outlines: Outlines, closed: bool, template: np.ndarray | None, allow: Collection[str]
) -> dict[int, str]:
    """Return a predicate for each outline that is mirrored, or unlike the others or `template`."""
    spectra = compute_spectra(stack_outlines(outlines)[0], DEFAULT_HARMONIC_COUNT, closed)
    if template is None:
        others, mean = "the others", find_mean_spectrum(spectra, closed)
    else:
        others, known = "the template", stack_outlines(template)[0]
        mean = interpolate_spectrum(compute_mean_curve(known), DEFAULT_HARMONIC_COUNT, closed)
    distances = align_spectra(spectra, mean, closed).distances
    typical = np.median(distances) if template is None else _measure_spread(known)
    errors = {}
    if "unlike" not in allow:
        limit = max(_MIN_UNLIKE_DISTANCE, _MIN_UNLIKE_RATIO * typical)
        for index in np.flatnonzero(distances > limit).tolist():
            errors[index] = (
                f"is unlike {others}: its Procrustes distance is {distances[index]:.2g}. If it is "
                "of the same structure, pass allow='unlike'."
            )
    if "mirrored" not in allow:
        mirrored = align_spectra(spectra.conj()[..., ::-1], mean, closed).distances
        is_atypical = distances > _MIN_MIRRORED_RATIO * typical + _ROUNDING_DISTANCE
        for index in np.flatnonzero(
            is_atypical & (mirrored < _MIRRORED_RATIO * distances)
        ).tolist():
            errors[index] = describe_mirror_error(others, can_allow=True)
    return errors


def _measure_spread(curves: np.ndarray) -> float:
    """Return the root mean square full Procrustes distance of (M, P) `curves` from their mean."""
    centred, mean = curves - curves.mean(axis=1, keepdims=True), compute_mean_curve(curves)
    cosines = abs(centred @ mean.conj()) / np.linalg.norm(centred, axis=1) / np.linalg.norm(mean)
    return float(abs(1 - np.mean(cosines**2)) ** 0.5)
