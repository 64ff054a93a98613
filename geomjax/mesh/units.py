"""Detection of shapes whose size indicates another unit of length."""

import numpy as np

from geomjax.batching import LazyArray
from geomjax.mesh.geometry import measure_cells

_MIN_UNIT_RATIO = 2.54  # inches against centimetres, the closest pair of common units
_RATIO_TOLERANCE = 1.15  # for the real difference in size that accompanies a change of unit
_MIN_CLUSTER_RATIO = 1.8  # clusters closer than this are never attributed to a unit
_MAX_REAL_GAP = 4  # ratio between consecutive sizes above which no real range is assumed
_MIN_GAP_RATIO = 3  # to the median gap, so that a sparse growth series is one cluster
_MIN_SEPARATION = 5  # standard deviations between clusters; a uniform range gives 3.5
_SMALL_SAMPLE_PENALTY = 12  # over the shape count, added to _MIN_SEPARATION
_MIN_RANGE_MARGIN = 1.25  # factor by which a new shape may always exceed the training range


def find_unit_outliers(sizes: np.ndarray, reference_size: float | None = None) -> np.ndarray:
    """Return the mask of the sizes that form a separate cluster, at least a unit's ratio away.

    A continuous range has no such cluster, however wide it is. The accepted cluster is the one
    that contains `reference_size`, or else the largest; a tie goes to the first size.
    """
    has_reference = reference_size is not None
    logs = np.log(np.append(reference_size, sizes) if reference_size is not None else sizes)

    def select_cluster(members: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
        labels = np.where(members, np.searchsorted(boundaries, logs), -1)
        counts = np.bincount(labels[members])[labels] * members
        return labels == labels[0 if has_reference else counts.argmax()]

    def split_at_gaps(min_gap: float) -> np.ndarray:
        return select_cluster(np.ones(len(logs), bool), ordered[:-1][gaps > min_gap])

    ordered, max_gap = np.sort(logs), np.log(_MAX_REAL_GAP)
    gaps = np.diff(ordered)
    median_gap = np.quantile(gaps, 0.5, method="lower") if len(gaps) > 1 else 0
    min_gap = np.clip(
        _MIN_GAP_RATIO * median_gap, np.log(_MIN_UNIT_RATIO / _RATIO_TOLERANCE), max_gap
    )
    accepted = contiguous = split_at_gaps(min_gap)
    while len(boundary := _find_cluster_boundary(logs[accepted])):
        accepted = select_cluster(accepted, boundary)
    # The tail of a wide real range has gaps too.
    is_within_range = np.abs(logs - logs[accepted].mean()) < _MIN_SEPARATION * logs[accepted].std()
    is_tail = is_within_range & ~contiguous & split_at_gaps(max_gap)
    return ~(accepted | is_tail)[int(has_reference) :]


def compute_size_bounds(sizes: np.ndarray) -> tuple[float, float]:
    """Return the interval of sizes that are compatible with the unit of the training `sizes`.

    A size outside it is far from their range, and a change of unit could explain that.
    """
    smallest, largest = float(np.min(sizes)), float(np.max(sizes))
    margin = max(_MIN_RANGE_MARGIN, (largest / smallest) ** 0.25)
    ratio = _MIN_UNIT_RATIO / _RATIO_TOLERANCE
    return min(smallest / margin, largest / ratio), max(largest * margin, smallest * ratio)


def confirm_rescaling(
    shapes: LazyArray, ratios: np.ndarray, reference: np.ndarray, faces: np.ndarray
) -> np.ndarray:
    """Return the mask of the `shapes` whose size `ratios` to `reference` hold locally and globally.

    A spike, a bend or a twist changes at most one of the median edge and the median radius.
    """

    def measure_medians(shape: np.ndarray) -> np.ndarray:
        radius = np.median(np.linalg.norm(shape - np.median(shape, axis=0), axis=1))
        edge = np.sqrt(np.median(measure_cells(shape, faces)[1])) if len(faces) else radius
        return np.array([radius, edge])

    with np.errstate(all="ignore"):
        logs = np.log(
            shapes.apply_to_rows(measure_medians, (float, 2)) / measure_medians(reference)
        )
        return (np.isfinite(logs) & (logs / np.log(ratios)[:, None] > 0.5)).all(axis=1)


def _find_cluster_boundary(logs: np.ndarray) -> np.ndarray:
    """Return the largest value of the lower cluster, or an empty array if there is one cluster."""
    count, ordered = len(logs), np.sort(logs)
    if count < 3:
        return np.empty(0)
    centred, lower_counts = ordered - ordered.mean(), np.arange(1, count)
    inverse_counts = 1 / lower_counts + 1 / (count - lower_counts)
    distances = -np.cumsum(centred)[:-1] * inverse_counts  # between the means of each split
    within_sum_of_squares = np.maximum(
        centred @ centred - distances**2 / inverse_counts, np.finfo(float).eps
    )
    deviations = np.sqrt(within_sum_of_squares / (count - 2))
    standard_errors = deviations * np.sqrt(inverse_counts)
    min_distances = np.log(_MIN_UNIT_RATIO / _RATIO_TOLERANCE) - 2 * standard_errors
    is_unit = distances > np.maximum(min_distances, np.log(_MIN_CLUSTER_RATIO))
    separations = distances / deviations * is_unit
    if separations.max() < _MIN_SEPARATION + _SMALL_SAMPLE_PENALTY / count:
        return np.empty(0)
    return ordered[[separations.argmax()]]


def describe_unit_error(others: str, ratio: float) -> str:
    """Return the predicate of a message about a shape `ratio` times the size of `others`."""
    return (
        f"is {ratio:.4g} times the size of {others}, so it seems to be in another unit of length. "
        "Convert it; if its size is real, pass allow='size'."
    )
