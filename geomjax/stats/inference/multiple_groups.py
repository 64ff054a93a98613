"""Tests of any number of groups: all at once, and pair by pair.

Each pair is permuted alone, so a third group that differs cannot affect its level. Holm's
correction then controls the family-wise error rate, whichever of the hypotheses are true.
"""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from geomjax._core.blas import limit_blas_threads
from geomjax._core.options import DEFAULT_PERMUTATION_COUNT
from geomjax._core.validation import host_only
from geomjax.batching import count_items
from geomjax.errors import InputError
from geomjax.manifolds import Manifold, Point
from geomjax.stats.covariates import validate_covariates
from geomjax.stats.inference.coordinates import compute_coordinates, compute_singular_pairs
from geomjax.stats.inference.duplicates import merge_duplicates
from geomjax.stats.inference.hypotheses import (
    Significance,
    compute_group_means,
    run_multivariate_tests,
    validate_groups,
)
from geomjax.stats.inference.permutations import PermutedDesign
from geomjax.stats.mean import find_mean_or_raise
from geomjax.stats.samples import validate_batch


class Contrast(NamedTuple):
    """The comparison of two among several groups.

    Attributes:
        labels: The two labels.
        distance: The geodesic distance between their means.
        goodall: Goodall's F test of these two groups, without a correction.
        hotelling: Hotelling's T² test of these two groups, without a correction.
        p_goodall: The p-value of `goodall`, with Holm's correction over all pairs.
        p_hotelling: The p-value of `hotelling`, with Holm's correction over all pairs.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(30, 2))
        >>> result = gj.stats.compare_multiple_groups(gj.Euclidean(2), points, [*"abc"] * 10)
        >>> [contrast.labels for contrast in result.contrasts]
        [('a', 'b'), ('a', 'c'), ('b', 'c')]
    """

    labels: tuple[Any, Any]
    distance: float
    goodall: Significance
    hotelling: Significance
    p_goodall: float
    p_hotelling: float


class MultipleGroupComparison(NamedTuple):
    """The comparison of several groups' means.

    Attributes:
        labels: The G labels, in sorted order.
        counts: The number of rows in each group.
        means: The mean of each group, at equal nuisance covariates if there are any.
        goodall: Goodall's F test of all groups, which is a Procrustes ANOVA.
        pillai: The MANOVA of all groups by Pillai's trace, on `pillai.degrees[0] / (G - 1)`
            principal components. Its `explained` is the trace over its largest possible value.
        contrasts: The comparison of each pair of groups.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(30, 2))
        >>> gj.stats.compare_multiple_groups(gj.Euclidean(2), points, [*"abc"] * 10).counts
        (10, 10, 10)
    """

    labels: tuple[Any, ...]
    counts: tuple[int, ...]
    means: tuple[Point, ...]
    goodall: Significance
    pillai: Significance
    contrasts: tuple[Contrast, ...]


@host_only()
def compare_multiple_groups(
    manifold: Manifold,
    points: Point,
    groups: ArrayLike,
    *,
    nuisance: Any = None,
    persons: Any = None,
    equal_spread: bool = True,
    n_modes: int | None = None,
    permutations: int = DEFAULT_PERMUTATION_COUNT,
    seed: int = 0,
) -> MultipleGroupComparison:
    """Test whether several groups have the same mean, and which pairs of them differ.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        groups: (N,) labels with at least two distinct values.
        nuisance: (N,) or (N, Z) covariates to adjust for.
        persons: (N,) labels of the independent units, as in `compare_groups`.
        equal_spread: If False, variances may differ between subjects, and the level is approximate.
        n_modes: The number of principal components for Pillai's and Hotelling's tests. By default,
            each test chooses it as in `compare_groups`.
        permutations: The number of random permutations of each test.
        seed: The seed of the permutations.

    Returns:
        A `MultipleGroupComparison`.

    Raises:
        InputError: If there is only one group, the points do not vary, or the design of all groups
            or of a pair is singular.
        ConvergenceError: If a mean does not converge.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(30, 2))
        >>> points[::3] += 3
        >>> result = gj.stats.compare_multiple_groups(gj.Euclidean(2), points, [*"abc"] * 10)
        >>> [contrast.p_goodall < 0.01 for contrast in result.contrasts]
        [True, True, False]
    """
    points = validate_batch(points)
    labels, group_index = validate_groups(groups, count_items(points))
    mean = find_mean_or_raise(manifold, points)
    coordinates = compute_coordinates(manifold, mean, points)
    persons = merge_duplicates(coordinates, persons)
    nuisance = None if nuisance is None else validate_covariates(nuisance, len(coordinates))

    def run_tests(indices: tuple[int, ...]) -> tuple[PermutedDesign, Significance, Significance]:
        rows = np.isin(group_index, indices)
        if not np.ptp(coordinates[rows], axis=0).any():
            raise InputError("Their points do not vary.")
        indicators = group_index[rows, None] == np.array(indices[1:])
        covariates = None if nuisance is None else _remove_collinear_columns(nuisance[rows])
        options = covariates, persons[rows], equal_spread, permutations, seed
        design = PermutedDesign(coordinates[rows], indicators, *options)
        return design, *run_multivariate_tests(design, manifold, coordinates[rows], n_modes)

    pairs, pair_tests = [*combinations(range(len(labels)), 2)], []
    with limit_blas_threads():
        design, goodall, pillai = run_tests(tuple(range(len(labels))))
        for i, j in pairs:
            try:
                pair_tests.append(run_tests((i, j))[1:])
            except InputError as error:
                message = f"The groups {labels[i]} and {labels[j]} cannot be compared. {error}"
                raise InputError(message) from error
    means = compute_group_means(manifold, mean, points, group_index, design)
    corrected = _correct_by_holm(np.array([[x.p_value for x in tests] for tests in pair_tests]))
    contrasts = tuple(
        Contrast((labels[i], labels[j]), float(manifold.dist(means[i], means[j])), *tests, *p)
        for (i, j), tests, p in zip(pairs, pair_tests, corrected.tolist(), strict=True)
    )
    counts = tuple(np.bincount(group_index).tolist())
    return MultipleGroupComparison(labels, counts, tuple(means), goodall, pillai, contrasts)


def _remove_collinear_columns(covariates: np.ndarray) -> np.ndarray | None:
    """Return a basis of the centred columns. Within two groups, some may be constant."""
    varying = covariates[:, np.ptp(covariates, axis=0) > 0]
    if not varying.size:
        return None
    return compute_singular_pairs(((varying - varying.mean(axis=0)) / varying.std(axis=0)).T)[0].T


def _correct_by_holm(p_values: np.ndarray) -> np.ndarray:
    """Return Holm's step-down p-values, for each column as one family."""
    order = p_values.argsort(axis=0)
    scaled = np.take_along_axis(p_values, order, axis=0) * np.arange(len(order), 0, -1)[:, None]
    corrected = np.maximum.accumulate(scaled).clip(max=1)
    return np.take_along_axis(corrected, order.argsort(axis=0), axis=0)
