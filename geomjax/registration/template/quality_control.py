"""Detection of unreliable template fits. No threshold depends on the unit of length."""

from collections.abc import Collection

import numpy as np

from geomjax.registration.template.fitting import TemplateFitResults

_MIRRORED_ERROR_RATIO = 0.7  # a surface is mirrored if reflection reduces its pose error this far
_DISSIMILAR_ERROR_RATIO = 1.7  # to the median pose error; above it, a surface is dissimilar
# Bounds on the resulting threshold, in radii.
_MIN_ERROR_THRESHOLD = 0.05
_MAX_ERROR_THRESHOLD = 0.13
_MAX_UNCALIBRATED_ERROR_THRESHOLD = 0.075  # for a small cohort or an external template
_MIN_COHORT_SIZE = 5  # for the median pose error to be representative
_MAX_DISTANCES = np.array([0.1, 0.4, 5])  # mean, 95th percentile and maximum, in edge lengths
_MAX_UNMATCHED_AREA_FRACTION = 0.005


def detect_mirrored(pose_errors: np.ndarray) -> np.ndarray:
    """Return the mask of the surfaces whose mirror image fits much better."""
    return pose_errors[:, 1] < _MIRRORED_ERROR_RATIO * pose_errors[:, 0]


def detect_dissimilar(pose_errors: np.ndarray, is_mean_template: bool = True) -> np.ndarray:
    """Return the mask of the surfaces that differ from the template in every pose.

    The final surface distance cannot show this, since a diffeomorphism can map the template onto a
    different structure.
    """
    errors = pose_errors.min(axis=1)
    fitted_errors = errors[~np.isnan(errors)]
    is_calibrated = is_mean_template and len(fitted_errors) >= _MIN_COHORT_SIZE
    max_threshold = _MAX_ERROR_THRESHOLD if is_calibrated else _MAX_UNCALIBRATED_ERROR_THRESHOLD
    threshold = _DISSIMILAR_ERROR_RATIO * np.median(fitted_errors) if len(fitted_errors) else 0
    return errors > np.clip(threshold, _MIN_ERROR_THRESHOLD, max_threshold)


def find_plausible_fits(pose_errors: np.ndarray) -> np.ndarray:
    """Return the mask of the surfaces that are fitted, and neither mirrored nor dissimilar."""
    is_unfitted = np.isnan(pose_errors[:, 0])
    return ~(is_unfitted | detect_mirrored(pose_errors) | detect_dissimilar(pose_errors))


def find_poor_fits(
    fits: TemplateFitResults, allow: Collection[str], is_mean_template: bool
) -> dict[int, str]:
    """Return by index the message of each poor fit, as a predicate to follow the subject's name."""
    is_mirrored = detect_mirrored(fits.pose_errors)
    is_dissimilar = detect_dissimilar(fits.pose_errors, is_mean_template)
    messages = {}
    for i in np.flatnonzero(~fits.is_short).tolist():
        distances, edge_length = fits.distances[i], fits.length_scales[i]
        if not fits.has_converged[i]:
            messages[i] = "has a fit that did not converge. Check for spikes and very thin regions."
        elif is_dissimilar[i] and "unlike" not in allow:
            messages[i] = (
                "is unlike the template in every pose: a different structure, or a "
                "failed segmentation. If its shape is real, pass allow='unlike'."
            )
        elif is_mirrored[i] and "mirrored" not in allow:
            messages[i] = (
                "fits far better as a mirror image. Use left=... to state each surface's true side."
            )
        elif not (distances <= _MAX_DISTANCES * edge_length).all():
            messages[i] = (
                f"fits poorly: the mean distance is {distances[0]:.2g}, and the maximum "
                f"{distances[2]:.2g}. Check for interior surfaces and for regions that it or the "
                "other subjects lack, or use more vertices."
            )
        elif (fraction := fits.unmatched_area_fraction[i]) > _MAX_UNMATCHED_AREA_FRACTION:
            messages[i] = f"lacks {fraction:.1%} of the template's surface. It may be cut off."
        elif count := fits.flipped_face_counts[i]:
            messages[i] = (
                f"fits with {count} flipped or collapsed triangles. Check for a region that is cut "
                "off, a spike or a thin ridge."
            )
    return messages


def find_short_scans(fits: TemplateFitResults) -> dict[int, str]:
    """Return by index the message of each scan that is left out, as `find_poor_fits` does."""
    return {
        i: f"is cut short: it covers only {fits.coverage[i]:.0%} of the modelled region."
        for i in np.flatnonzero(fits.is_short).tolist()
    }
