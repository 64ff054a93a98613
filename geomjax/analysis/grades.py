"""Summaries of a score by grade, with equal weight for each grade."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import host_only
from geomjax._core.values import natural_sort_key
from geomjax.analysis.intervals import Estimate, estimate_mean, validate_scores
from geomjax.errors import InputError
from geomjax.stats.inference.persons import index_persons


class Grades(NamedTuple):
    """The distribution of a score in each of G grades.

    Attributes:
        labels: The grades, in natural sort order.
        counts: (G,) subject counts.
        means: The mean score of each grade.
        quartiles: (G, 3) quartiles of the score.
        edges: (B + 1,) edges of the histogram bins.
        shares: (G, B) fractions of each grade's subjects per bin, divided by G, so that all sum to
            1.

    Examples:
        >>> grades = gj.by_grade([0.0, 1.0, 2.0, 4.0], ["KL0", "KL0", "KL2", "KL2"])
        >>> grades.labels, grades.counts.tolist()
        (['KL0', 'KL2'], [2, 2])
    """

    labels: list[str]
    counts: Int[np.ndarray, " G"]
    means: list[Estimate]
    quartiles: Float[np.ndarray, "G 3"]
    edges: Float[np.ndarray, " B+1"]
    shares: Float[np.ndarray, "G B"]


@host_only()
def by_grade(
    scores: Float[ArrayLike, " N"],
    grades: Any,
    *,
    persons: Any = None,
    cross_validated: bool = True,
) -> Grades:
    """Summarise scores by a grade, such as the Kellgren-Lawrence grade.

    Args:
        scores: (N,) scores.
        grades: (N,) labels of any type.
        persons: (N,) identifiers of the persons, whose rows are not independent.
        cross_validated: Whether the scores are cross-validated, which doubles the variance. Pass
            False for subjects that took no part in defining the score.

    Returns:
        A `Grades`.

    Raises:
        InputError: If a score is not finite, or the lengths differ.

    Examples:
        >>> grades = gj.by_grade([0.0, 1.0, 2.0, 4.0], ["KL0", "KL0", "KL2", "KL2"])
        >>> [mean.value for mean in grades.means]
        [0.5, 3.0]
    """
    scores = validate_scores(scores)
    if np.shape(grades) != scores.shape:
        raise InputError(f"grades must have shape {scores.shape}, got {np.shape(grades)}.")
    texts, person = np.asarray(grades).astype(str), index_persons(persons, len(scores))
    labels = sorted(set(texts.tolist()), key=natural_sort_key)
    masks = [texts == label for label in labels]
    edges = np.histogram_bin_edges(scores, int(np.clip(len(scores) ** 0.5, 4, 40)))
    return Grades(
        labels,
        np.sum(masks, axis=1),
        [estimate_mean(scores[mask], person[mask], cross_validated) for mask in masks],
        np.array([np.quantile(scores[mask], [0.25, 0.5, 0.75]) for mask in masks]),
        edges,
        np.array(
            [np.histogram(scores[mask], edges)[0] / mask.sum() / len(masks) for mask in masks]
        ),
    )
