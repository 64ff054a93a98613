"""Tests of differences and trends, on the logarithms at the mean of all points.

That mean does not depend on the labels, so the permutation tests are exact on any manifold.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from geomjax._core.dtypes import get_float_dtype
from geomjax._core.options import DEFAULT_PERMUTATION_COUNT
from geomjax._core.validation import host_only
from geomjax.batching import count_items
from geomjax.errors import InputError
from geomjax.manifolds import Manifold, Point
from geomjax.stats import samples
from geomjax.stats.covariates import factorise_labels
from geomjax.stats.inference.coordinates import compute_coordinates, compute_singular_pairs
from geomjax.stats.inference.duplicates import merge_duplicates
from geomjax.stats.inference.permutations import (
    PermutedDesign,
    compute_p_values,
    estimate_min_p_value,
    generate_permutations,
)
from geomjax.stats.mean import compute_mean_step, find_mean_or_raise
from geomjax.stats.pca.tangent import DEFAULT_MAX_MODES
from geomjax.stats.samples import validate_batch


class Significance(NamedTuple):
    """The result of a hypothesis test.

    Attributes:
        statistic: An F ratio, or the RV coefficient.
        p_value: The permutation p-value, which assumes only that subjects are exchangeable.
        p_parametric: The p-value from the F distribution. NaN for the RV coefficient, if a person
            has several rows, or without `equal_spread`.
        degrees: The degrees of freedom of the F distribution.
        explained: The fraction of the nuisance-adjusted sum of squares that the effect explains.
        p_least: An estimate of the smallest `p_value` that the design allows.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2))
        >>> points[10:] += 3
        >>> result = gj.compare_groups(gj.Euclidean(2), points, ["a"] * 10 + ["b"] * 10)
        >>> result.goodall.degrees
        (2, 36)
    """

    statistic: float
    p_value: float
    p_parametric: float
    degrees: tuple[int, int]
    explained: float
    p_least: float


class GroupComparison(NamedTuple):
    """The comparison of two groups' means.

    Attributes:
        labels: The two labels, in sorted order.
        counts: The number of rows in each group.
        means: The mean of each group, at equal nuisance covariates if there are any.
        distance: The geodesic distance between the means.
        goodall: Goodall's F test.
        hotelling: Hotelling's T² test, on `hotelling.degrees[0]` principal components.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2))
        >>> points[10:] += 3
        >>> result = gj.compare_groups(gj.Euclidean(2), points, ["a"] * 10 + ["b"] * 10)
        >>> result.labels, result.counts
        (('a', 'b'), (10, 10))
    """

    labels: tuple[Any, Any]
    counts: tuple[int, int]
    means: tuple[Point, Point]
    distance: float
    goodall: Significance
    hotelling: Significance


@host_only()
def compare_groups(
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
) -> GroupComparison:
    """Test whether two groups have the same mean, by Goodall's F (1991) and Hotelling's T².

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        groups: (N,) labels with two distinct values.
        nuisance: (N,) or (N, Z) covariates to adjust for.
        persons: (N,) labels. Persons, not rows, are then the independent units. Repeated and
            near-identical points always count as one person.
        equal_spread: If False, variances may differ between subjects, and the level is approximate.
        n_modes: The number of principal components for Hotelling's test. By default all, if they
            are fewer than the residual degrees of freedom, and otherwise a third of those.
        permutations: The number of random permutations.
        seed: The seed of the permutations.

    Returns:
        A `GroupComparison`.

    Raises:
        InputError: If there are not two groups, the points do not vary, or the design is singular.
        ConvergenceError: If a mean does not converge.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2))
        >>> points[10:] += 3
        >>> result = gj.compare_groups(gj.Euclidean(2), points, ["a"] * 10 + ["b"] * 10)
        >>> result.goodall.p_value < 0.01
        True
    """
    points = validate_batch(points)
    labels, group_index = _validate_two_groups(groups, count_items(points))
    mean = find_mean_or_raise(manifold, points)
    coordinates = compute_coordinates(manifold, mean, points)
    persons = merge_duplicates(coordinates, persons)
    design = PermutedDesign(
        coordinates, group_index, nuisance, persons, equal_spread, permutations, seed
    )
    goodall, hotelling = run_multivariate_tests(design, manifold, coordinates, n_modes)
    counts = len(group_index) - int(group_index.sum()), int(group_index.sum())
    first, second = compute_group_means(manifold, mean, points, group_index, design)
    distance = float(manifold.dist(first, second))
    return GroupComparison(labels, counts, (first, second), distance, goodall, hotelling)


@host_only()
def regression_test(
    manifold: Manifold,
    points: Point,
    covariates: Any,
    *,
    nuisance: Any = None,
    persons: Any = None,
    equal_spread: bool = True,
    permutations: int = DEFAULT_PERMUTATION_COUNT,
    seed: int = 0,
) -> Significance:
    """Test whether the points depend on the covariates, jointly, by Goodall's F (1991).

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        covariates: (N,) or (N, C) numbers, or a `DesignMatrix`.
        nuisance: (N,) or (N, Z) covariates to adjust for.
        persons: (N,) labels. Persons, not rows, are then the independent units. Repeated and
            near-identical points always count as one person.
        equal_spread: If False, variances may differ between subjects, and the level is approximate.
        permutations: The number of random permutations.
        seed: The seed of the permutations.

    Returns:
        A `Significance`.

    Raises:
        InputError: If the points do not vary, or a covariate is missing, constant or collinear.
        ConvergenceError: If the mean does not converge.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2))
        >>> gj.regression_test(gj.Euclidean(2), points, points[:, 0]).p_value < 0.01
        True
    """
    points = validate_batch(points)
    coordinates = compute_coordinates(manifold, find_mean_or_raise(manifold, points), points)
    persons = merge_duplicates(coordinates, persons)
    design = PermutedDesign(
        coordinates, covariates, nuisance, persons, equal_spread, permutations, seed
    )
    axes, singular_values = compute_singular_pairs(
        design.remove_nuisance(coordinates.T * design.scales)
    )
    [fraction], [p] = _compute_explained_fractions(design, axes, singular_values[:, None] ** 2)
    return _run_goodall_test(design, manifold, coordinates, fraction, p)


@host_only()
def covariation_test(
    manifold: Manifold,
    points: Point,
    others: Point,
    other_manifold: Manifold | None = None,
    *,
    persons: Any = None,
    permutations: int = DEFAULT_PERMUTATION_COUNT,
    seed: int = 0,
) -> Significance:
    """Test whether the two blocks of `partial_least_squares` covary, by their RV coefficient.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        others: (N, C) numbers, or N points of `other_manifold`.
        other_manifold: The manifold of `others`, or None for numbers.
        persons: (N,) labels of the independent units, as in `compare_groups`.
        permutations: The number of random permutations.
        seed: The seed of the permutations.

    Returns:
        A `Significance` whose statistic is the RV coefficient.

    Raises:
        InputError: If the blocks differ in length, or one does not vary.
        ConvergenceError: If a mean does not converge.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2))
        >>> round(gj.covariation_test(gj.Euclidean(2), points, 2 * points).statistic, 3)
        1.0
    """
    blocks = []
    for block_manifold, batch in samples.validate_two_blocks(
        manifold, points, other_manifold, others
    ):
        axes, singular_values = compute_singular_pairs(
            compute_coordinates(block_manifold, find_mean_or_raise(block_manifold, batch), batch).T
        )
        blocks.append(axes.T * singular_values / np.sum(singular_values**4) ** 0.25)
    narrow, wide = sorted(blocks, key=np.size)

    def compute_rv(permuted_rows: np.ndarray) -> np.ndarray:
        products = permuted_rows.reshape(-1, len(wide)) @ wide
        return np.square(products).reshape(len(permuted_rows), -1).sum(axis=1)

    observed, person = (
        float(compute_rv(narrow.T[None])[0]),
        merge_duplicates(np.hstack(blocks), persons),
    )
    min_p_value = estimate_min_p_value(narrow.T[:1], person, permutations)
    permuted = np.concatenate(
        [*map(compute_rv, generate_permutations(narrow.T, person, permutations, seed))]
    )
    p = float(compute_p_values(observed, permuted))
    return Significance(observed, p, np.nan, (0, 0), observed, min_p_value)


def run_multivariate_tests(
    design: PermutedDesign, manifold: Manifold, coordinates: np.ndarray, n_modes: int | None
) -> tuple[Significance, Significance]:
    """Return Goodall's test, and Pillai's on `n_modes` components: Hotelling's for one effect."""
    axes, singular_values = compute_singular_pairs(
        design.remove_nuisance(coordinates.T * design.scales)
    )
    effect, residual = design.degrees
    max_mode_count = min(len(axes), residual)
    if n_modes is None:
        n_modes = max_mode_count if max_mode_count < residual else max(max_mode_count // 3, 1)
    if not 1 <= n_modes <= max_mode_count:
        name = "Hotelling" if effect == 1 else "Pillai"
        raise InputError(
            f"n_modes for {name}'s test must be from 1 to {max_mode_count}, got {n_modes}."
        )
    weights = np.column_stack([singular_values**2, np.arange(len(axes)) < n_modes])
    fractions, p = _compute_explained_fractions(design, axes, weights)
    goodall = _run_goodall_test(design, manifold, coordinates, fractions[0], p[0])
    root_count = min(n_modes, effect)  # the largest value of Pillai's trace
    degrees = n_modes * effect, root_count * (residual + root_count - n_modes)
    return goodall, _run_f_test(design, degrees, fractions[1] * n_modes / root_count, p[1])


def compute_group_means(
    manifold: Manifold, mean: Point, points: Point, group_index: np.ndarray, design: PermutedDesign
) -> list[Point]:
    """Return each group's mean, at equal nuisance covariates. `design` tests their indicators."""
    masks = np.unique(group_index)[:, None] == group_index
    if len(design.nuisance) == 1:
        return [find_mean_or_raise(manifold, points, mask, start=mean) for mask in masks]
    dtype = get_float_dtype(mean)
    differences = [
        compute_mean_step(manifold, mean, points, row)[0] for row in design.estimator.astype(dtype)
    ]
    offsets = (np.eye(len(masks)) - masks.mean(axis=1))[:, 1:]
    return [manifold.exp(mean, v) for v in (offsets @ np.array(differences)).astype(dtype)]


def validate_groups(groups: ArrayLike, row_count: int) -> tuple[tuple[Any, ...], np.ndarray]:
    """Return the sorted labels, and each row's index into them."""
    labels, index = factorise_labels(groups, "group")
    if len(index) != row_count:
        raise InputError(f"Got {len(index)} group labels for {row_count} subjects.")
    if len(labels) < 2:
        raise InputError(f"Expected at least two groups, got {len(labels)}.")
    return tuple(labels), index


def _validate_two_groups(groups: ArrayLike, row_count: int) -> tuple[tuple[Any, Any], np.ndarray]:
    labels, index = validate_groups(groups, row_count)
    if len(labels) != 2:
        raise InputError(
            f"Expected two groups, got {len(labels)}. Select two, or test all of them with "
            "`stats.compare_multiple_groups`."
        )
    return (labels[0], labels[1]), index


def _compute_explained_fractions(
    design: PermutedDesign, axes: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, list[float]]:
    """Return the explained fraction and its p-value, for each column of axis `weights`."""

    def compute_fractions(rows: np.ndarray) -> np.ndarray:
        squares = np.square(rows.reshape(-1, rows.shape[-1]) @ axes.T)
        return squares.reshape(*rows.shape[:2], -1).sum(axis=1) @ weights / weights.sum(axis=0)

    [observed] = compute_fractions(design.tested[None])
    permuted = np.concatenate([*map(compute_fractions, design.generate_permuted())])
    return observed, [
        float(compute_p_values(*pair)) for pair in zip(observed, permuted.T, strict=True)
    ]


def _run_goodall_test(
    design: PermutedDesign, manifold: Manifold, coordinates: np.ndarray, fraction: float, p: float
) -> Significance:
    row_count, rank = coordinates.shape  # for example, planar shapes in 3D span a subspace
    dim = rank if rank < min(row_count - 1, DEFAULT_MAX_MODES) else manifold.intrinsic_dim
    effect, residual = (degrees * dim for degrees in design.degrees)
    return _run_f_test(design, (effect, residual), fraction, p)


def _run_f_test(
    design: PermutedDesign, degrees: tuple[int, int], fraction: float, p: float
) -> Significance:
    from scipy.special import fdtrc

    fraction = min(float(fraction), 1.0)
    f = fraction / (1 - fraction) * degrees[1] / degrees[0] if fraction < 1 else np.inf
    parametric = float(fdtrc(*degrees, f)) if design.independent else np.nan
    return Significance(f, p, parametric, degrees, fraction, design.p_least)
