"""The means of a large cohort, of its groups and of their folds, in few passes.

From a sample's mean, one step brings most factors of a shape space to rounding error. The few whose
samples are widely dispersed, such as the rotations at a thin triangle, need many steps. So the pass
also stores those factors of every point, and their means are found in memory.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from geomjax._core.compilation import CachedProgram
from geomjax.batching import (
    broadcast_if_distributed,
    cache_if_fits,
    select_items,
    sum_and_map,
    weighted_sum,
)
from geomjax.batching.batches import ItemFn
from geomjax.batching.modes import can_stream
from geomjax.events import ConvergenceEvent, emit_event
from geomjax.manifolds import Manifold, Point
from geomjax.manifolds.factor_subsets import (
    Subset,
    get_copy_coordinates,
    list_curved_powers,
    replace_copies,
    restrict_manifold,
    restrict_point,
)
from geomjax.manifolds.group_factors import may_lack_mean
from geomjax.stats import samples
from geomjax.stats.barycentre import (
    find_barycentre,
    find_barycentre_in_program,
    find_sample_barycentre,
    get_tolerance,
)
from geomjax.stats.mean import (
    NO_MEAN_REMEDY,
    SUM_ERROR_FACTOR,
    compute_mean_step,
    compute_mean_update,
    find_mean_or_raise,
    log_at,
)

_DISPERSED_COUNT = 32  # copies of each curved power whose means are found in memory

type RowFn = Callable[[Array], Array]  # of a point's logarithm


class MeanEstimate(NamedTuple):
    """`residual` is the relative size of the last step towards `mean`, as in the iteration."""

    mean: Point
    residual: Any


def find_cohort_mean(
    manifold: Manifold,
    points: Point,
    weights: Any = None,
    start: Point | None = None,
    tolerance: float | None = None,
) -> Point:
    """`find_mean_or_raise`. From a good `start`, a large cohort takes one pass."""
    weights = samples.normalise_weights(weights, points)
    if should_estimate(manifold, points, weights):
        [estimate], _ = estimate_means(manifold, points, weights > 0, weights, start)
        start, residual = estimate
        if residual <= (tolerance or get_tolerance(start)):
            emit_event(ConvergenceEvent("The mean", 1, float(residual)))
            return start
    return find_mean_or_raise(manifold, points, weights, start=start, tolerance=tolerance)


def find_group_means(
    manifold: Manifold, points: Point, masks: np.ndarray, names: Sequence[str], weights: Any
) -> list[Point]:
    """Return the mean of each row of the (G, N) `masks`. Errors call the means by `names`."""
    starts: list[Any] = [None] * len(masks)
    if should_estimate(manifold, points, weights):
        starts = [estimate.mean for estimate in estimate_means(manifold, points, masks, weights)[0]]
    return [
        find_mean_or_raise(manifold, points, weights * mask, name, start=start)
        for mask, name, start in zip(masks, names, starts, strict=True)
    ]


def should_estimate(manifold: Manifold, points: Point, weights: Any) -> bool:
    """Return whether `estimate_means` saves passes."""
    is_streamed = can_stream(manifold, points, weights)
    return is_streamed and samples.is_large(weights) and not may_lack_mean(manifold)


def estimate_means(
    manifold: Manifold,
    points: Point,
    masks: np.ndarray,
    weights: np.ndarray,
    base: Point | None = None,
    compute_row: RowFn | None = None,
) -> tuple[list[MeanEstimate], Any]:
    """Take one step from `base` towards the mean of each row of `masks`, all in one pass.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        masks: The (G, N) members of each group, or (N,) for one group.
        weights: The (N,) sample weights.
        base: A point near all the means. By default it is the mean of a sample.
        compute_row: A function of a point's logarithm at `base`, which the pass also evaluates.

    Returns:
        The estimates, and the results of `compute_row` for the points in any group.
    """
    rows = np.flatnonzero(np.atleast_2d(masks).any(axis=0) * weights)
    points, masks = select_items(points, rows), np.atleast_2d(masks)[:, rows]
    weights = samples.normalise_weights(weights[rows], points)
    if base is None:
        base = find_sample_barycentre(compute_mean_update, manifold, points, weights)
    subset = _select_dispersed(manifold, base, points, weights)

    # A cell holds the points that belong to the same groups, so the cells partition the batch.
    memberships, cells = np.unique(masks, axis=1, return_inverse=True)
    cell_rows = [np.flatnonzero(cells == cell) for cell in range(memberships.shape[1])]
    fn, shared = _build_item_fn(compute_row), (manifold, base, subset)
    sums, results = zip(
        *(sum_and_map(fn, shared, select_items(points, i), weights[i]) for i in cell_rows),
        strict=True,
    )
    order = np.argsort(np.concatenate(cell_rows))
    copies, results = jax.tree.map(lambda *y: np.concatenate(y)[order], *results)
    fractions = memberships / (masks @ weights.astype(float))[:, None]
    steps, variances = (fractions @ np.array(terms) for terms in zip(*sums, strict=True))

    estimates = []
    for mask, step, variance in zip(masks, steps.astype(weights.dtype), variances, strict=True):
        for position, indices in subset.items():
            get_copy_coordinates(manifold, position, step)[:, indices] = 0
        mean, squared_scale = _take_step(manifold, base, step)
        squared_scale = float(squared_scale) + SUM_ERROR_FACTOR * variance
        residual = np.sqrt(np.square(step, dtype=float).sum() / (squared_scale or 1))
        if subset:
            solution = find_barycentre_in_program(
                compute_mean_update,
                restrict_manifold(manifold, subset),
                copies,
                weights * mask,
                restrict_point(jax.device_get(base), subset),
            )
            mean = replace_copies(mean, subset, solution.value)
            residual = np.maximum(residual, np.asarray(solution.residual))
        estimates.append(MeanEstimate(*broadcast_if_distributed(points, (mean, residual))))
    return estimates, results


def find_fold_means(
    manifold: Manifold,
    points: Point,
    members: np.ndarray,
    folds: np.ndarray,
    name: str,
    start: Point | None,
) -> list[Point]:
    """Return the mean of the `members`, and then the mean of those outside each of the `folds`.

    In a large group, the last pass of the first mean gives the step to each of the others. That
    step is short, and its error is smaller again by the curvature times the variance.
    """
    in_fold = members & (folds == np.arange(folds.max() + 1)[:, None])
    if not samples.is_large(members):
        rows = np.flatnonzero(members)
        group = cache_if_fits(select_items(points, rows))  # it may fit where the cohort does not
        mean = find_mean_or_raise(manifold, group, None, name, start=start)
        return [mean] + [
            find_mean_or_raise(manifold, group, ~mask, "A fold's mean", start=mean)
            for mask in in_fold[:, rows]
        ]

    weights = samples.normalise_weights(members, points)
    sums, variances = np.zeros((len(in_fold), manifold.dim)), np.zeros(len(in_fold))

    def update(manifold: Manifold, p: Point, batch: Point, given: Any, scale: Any) -> Any:
        if len(given) != len(members):  # the sample that gives the starting point
            return compute_mean_update(manifold, p, batch, given, scale)
        for fold in np.flatnonzero(in_fold.any(axis=1)):
            step = compute_mean_step(manifold, p, batch, weights * in_fold[fold])
            sums[fold], variances[fold] = step
        totals = sums.sum(axis=0), SUM_ERROR_FACTOR * variances.sum()
        return tuple(total.astype(weights.dtype) for total in totals)

    solution = find_barycentre(update, manifold, points, weights, start)
    mean, total = solution.value_or_raise(name, NO_MEAN_REMEDY), sums.sum(axis=0)
    steps = (total - sums) / (1 - in_fold.sum(axis=1, keepdims=True) / members.sum()) - total
    fold_means = [_take_step(manifold, mean, step)[0] for step in steps.astype(weights.dtype)]
    return [mean, *broadcast_if_distributed(points, fold_means)]


def _select_dispersed(
    manifold: Manifold, base: Point, points: Point, weights: np.ndarray
) -> Subset:
    """Return the copies of each curved power in which a sample lies furthest from `base`."""
    powers = list_curved_powers(manifold, _DISPERSED_COUNT)
    if not (powers and should_estimate(manifold, points, weights)):
        return {}
    rows = samples.sample_rows(weights, samples.SAMPLE_SIZE)
    sample = select_items(points, rows)
    squares = np.asarray(weighted_sum(_square_logarithm, (manifold, base), sample, weights[rows]))
    subset = {}
    for position, power in powers.items():
        variances = get_copy_coordinates(manifold, position, squares).sum(axis=0)
        subset[position] = np.argsort(variances / np.asarray(power.weights))[-_DISPERSED_COUNT:]
    return jax.device_get(broadcast_if_distributed(points, subset))


def _square_logarithm(base: tuple[Manifold, Point], q: Point) -> Array:
    return log_at(base, q) ** 2


@cache
def _build_item_fn(compute_row: RowFn | None) -> ItemFn:
    def summarise_point(shared: tuple[Manifold, Point, Subset], q: Point) -> Any:
        manifold, base, subset = shared
        v = log_at((manifold, base), q)
        row = compute_row(v) if compute_row else None
        return (v, manifold.inner(base, v, v)), (restrict_point(q, subset), row)

    return summarise_point


@CachedProgram
def _take_step(manifold: Manifold, p: Point, v: Array) -> tuple[Point, Array]:
    return manifold.exp(p, v), manifold.squared_rounding_scale(p)
