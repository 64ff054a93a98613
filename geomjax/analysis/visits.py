"""Change of a score between a person's visits."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import host_only
from geomjax.analysis.intervals import Estimate, estimate_mean, validate_scores
from geomjax.errors import InputError
from geomjax.stats.inference.persons import index_persons


class Changes(NamedTuple):
    """The change in score of S series, each the visits of one person and side.

    Attributes:
        first: (S,) row indices of the first visits.
        last: (S,) row indices of the last visits.
        change: (S,) last scores minus first scores.
        rate: (S,) least-squares slopes over all visits, per unit of time.
        mean_change: The mean of `change`.
        mean_rate: The mean of `rate`.

    Examples:
        >>> result = gj.changes([0.0, 1.0, 2.0, 5.0], ["a", "a", "b", "b"], [0, 2, 0, 2])
        >>> result.mean_change.value
        2.0
    """

    first: Int[np.ndarray, " S"]
    last: Int[np.ndarray, " S"]
    change: Float[np.ndarray, " S"]
    rate: Float[np.ndarray, " S"]
    mean_change: Estimate
    mean_rate: Estimate


@host_only()
def changes(
    scores: Float[ArrayLike, " N"],
    persons: Any,
    times: Float[ArrayLike, " N"],
    *,
    sides: Any = None,
    cross_validated: bool = True,
) -> Changes:
    """Compute the change of a score between visits, for every series with at least two.

    Args:
        scores: (N,) scores.
        persons: (N,) identifiers.
        times: (N,) numeric times.
        sides: (N,) labels that separate a person's left and right structures.
        cross_validated: Whether the scores are cross-validated, which doubles the variance. Pass
            False for subjects that took no part in defining the score.

    Returns:
        A `Changes`.

    Raises:
        InputError: If a series has two rows at one time, or no series has two visits.

    Examples:
        >>> result = gj.changes([0.0, 1.0, 2.0, 5.0], ["a", "a", "b", "b"], [0, 2, 0, 2])
        >>> result.change.tolist()
        [1.0, 3.0]
    """
    scores, times = validate_scores(scores), np.asarray(times, float)
    if times.shape != scores.shape or not np.isfinite(times).all():
        raise InputError(f"times must be {len(scores)} finite numbers.")
    series = group_visits(persons, times, sides)
    first, last = np.array([rows[[0, -1]] for rows in series]).T
    rate = np.array(
        [
            np.polyfit(times[indices] - times[indices[0]], scores[indices], 1)[0]
            for indices in series
        ]
    )
    change, person = scores[last] - scores[first], index_persons(persons, len(scores))[first]
    means = (estimate_mean(values, person, cross_validated) for values in (change, rate))
    return Changes(first, last, change, rate, *means)


def group_visits(persons: Any, times: np.ndarray, sides: Any) -> list[np.ndarray]:
    """Return the row indices of each series with at least two visits, sorted by time."""
    row_count = len(times)
    series_index = index_persons(persons, row_count) * row_count + (
        0 if sides is None else index_persons(sides, row_count)
    )
    order = np.lexsort((times, series_index))
    series = np.split(order, np.flatnonzero(np.diff(series_index[order])) + 1)
    for rows in series:
        if not np.diff(times[rows]).all():
            raise InputError(
                f"Person {np.asarray(persons)[rows[0]]} has two shapes at one visit. Pass "
                "sides=... if they are left and right."
            )
    if not (series := [rows for rows in series if len(rows) > 1]):
        raise InputError("No person has two visits with a time, so there is no change to measure.")
    return series
