"""Cross-validated B-scores: each subject is scored by a B-score fitted without it."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.validation import host_only
from geomjax.batching import broadcast_if_distributed, cache_if_fits, get_item, select_items
from geomjax.manifolds import Point
from geomjax.manifolds.group_factors import may_lack_mean
from geomjax.mesh import Cohort
from geomjax.models.bscore.folds import (
    draw_partitions,
    make_sketch,
    select_partition,
    select_sample,
)
from geomjax.models.bscore.grouping import Grouping, validate_grouping
from geomjax.models.bscore.score import (
    BScore,
    build_unscaled_bscore,
    check_directions,
    scale_bscore,
    score_points,
)
from geomjax.models.dependence import find_ordered_blocks
from geomjax.models.input_checks import check_training_shapes
from geomjax.models.training import collect_shapes, encode_for_fit
from geomjax.spaces import Representation, Shapes
from geomjax.stats.cohort_means import estimate_means, find_fold_means, find_group_means
from geomjax.stats.inference.persons import DEFAULT_FOLD_COUNT
from geomjax.stats.mean import find_mean


@host_only()
def heldout_bscores(
    space: Representation,
    shapes: Shapes,
    diseased: ArrayLike,
    strata: Any = None,
    *,
    persons: Any = None,
    n_folds: int = DEFAULT_FOLD_COUNT,
    seed: int = 0,
) -> Float[np.ndarray, " N"]:
    """Compute each subject's B-score from a `fit_bscore` on the other folds.

    In-sample scores separate even permuted labels, so judge separation and risk by these. All folds
    use the space's reference, which does not depend on the labels. This runs on the host.

    Args:
        space: The representation, usually `model.space`.
        shapes: A cohort, or (N, V, d) vertices.
        diseased: (N,) booleans. False means healthy.
        strata: (N,) labels, as for `fit_bscore`.
        persons: (N,) identifiers. A person's shapes stay in one fold, as near-identical ones do.
        n_folds: The number of folds. They are stratified by group and stratum.
        seed: The seed of the random partitions, of which the one with the typical AUC is used.

    Returns:
        The held-out scores, which do not depend on the order of the rows.

    Raises:
        InputError: If a fold would leave too few subjects, or as for `fit_bscore`.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> space = gj.PointDistribution(cohort[0])
        >>> diseased = cohort.columns["group"] == "diseased"
        >>> gj.heldout_bscores(space, cohort, diseased).shape
        (12,)
    """
    cohort = collect_shapes(space, shapes)
    grouping = validate_grouping(diseased, strata, len(cohort))
    check_training_shapes(space, cohort)
    blocks = find_ordered_blocks(cohort, persons)
    partitions = draw_partitions(grouping, blocks, n_folds, seed)
    return cross_validate(space, cohort, grouping, partitions)[0]


def cross_validate(
    space: Representation, cohort: Cohort, grouping: Grouping, partitions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) held-out scores, and the folds: the typical one of `partitions`."""
    with encode_for_fit(space, cohort) as points:
        fits = fit_folds(space, points, grouping, partitions)
        axis_indices = fits.list_axes(grouping.strata, fits.folds, grouping.healthy)
        times = np.asarray(score_points(fits.stacked, points, axis_indices))
    spreads = fits.compute_spreads(times, grouping)
    return select_heldout(times, spreads, axis_indices, fits.folds), fits.folds


class FoldFits(NamedTuple):
    """The B-scores of N subjects before scaling: fitted to all, and then without each fold.

    The spreads come from the unscaled scores, so one later pass gives both.

    Attributes:
        stacked: The geodesics of all fits, with those of fit k and stratum s at k S + s.
        folds: The (N,) fold of each subject, or -1 without cross-validation.
    """

    stacked: BScore
    folds: np.ndarray

    def get_fit(self, index: int) -> BScore:
        """Return the fit without fold `index` - 1, or at `index` 0 the fit to all subjects."""
        bscore, count = self.stacked, len(self.stacked.strata or [None])
        axes = jax.device_get((bscore.origins, bscore.directions, bscore.spreads))
        rows = slice(index * count, (index + 1) * count)
        origins, directions, spreads = jax.device_put(get_item(axes, rows))
        return BScore(bscore.space, origins, directions, spreads, bscore.strata)

    def list_axes(self, strata: np.ndarray, folds: np.ndarray, is_healthy: Any) -> np.ndarray:
        """Return each subject's geodesic in each fit, or -1 where its score is not needed."""
        fits = np.arange(self.folds.max() + 2)
        is_needed = (fits == 0) | (fits == folds[:, None] + 1) | is_healthy[:, None]
        stratum_count = len(self.stacked.spreads) // len(fits)
        return np.where(is_needed, fits * stratum_count + strata[:, None], -1).astype(np.int32)

    def scale_fit(self, index: int, times: np.ndarray, grouping: Grouping) -> BScore:
        """Return `get_fit(index)` with its spreads, given the scores `times` at `list_axes`."""
        check_directions(bscore := self.get_fit(index))
        is_training = (self.folds + 1 != index) | (index == 0)
        healthy = grouping.healthy
        return scale_bscore(bscore, times[healthy, index], grouping, is_training[healthy])

    def compute_spreads(self, times: np.ndarray, grouping: Grouping) -> np.ndarray:
        """Return the spreads of `stacked`, given the scores `times` at `list_axes`."""
        fits = (self.scale_fit(index, times, grouping) for index in range(times.shape[1]))
        return np.concatenate([fit.spreads for fit in fits])


def fit_folds(
    space: Representation, points: Point, grouping: Grouping, partitions: np.ndarray | None
) -> FoldFits:
    """Fit the geodesics to all points, and without each fold of the typical one of `partitions`."""
    manifold, (masks, names) = space.manifold, grouping.list_means()
    weights = np.ones(masks.shape[1])
    if partitions is None:
        folds = np.full(len(weights), -1)
        means_by_fit = [find_group_means(manifold, points, masks, names, weights)]
    else:
        sketch = make_sketch(manifold.dim, len(weights))
        sample = cache_if_fits(select_items(points, select_sample(partitions)))
        base = find_mean(manifold, sample, None)
        estimates, sketches = estimate_means(manifold, points, masks, weights, base.value, sketch)
        index = select_partition(sketches, grouping, partitions)
        folds = partitions[int(broadcast_if_distributed(points, index))]
        starts = [None if may_lack_mean(manifold) else estimate.mean for estimate in estimates]
        means_by_group = [
            find_fold_means(manifold, points, mask, folds, name, start)
            for mask, name, start in zip(masks, names, starts, strict=True)
        ]
        means_by_fit = [*map(list, zip(*means_by_group, strict=True))]
    fits = [build_unscaled_bscore(space, means, grouping) for means in means_by_fit]
    check_directions(fits[0])
    axes = [(fit.origins, fit.directions, fit.spreads) for fit in fits]
    stacked = jax.tree.map(lambda *leaves: np.concatenate(leaves), *axes)
    origins, directions, spreads = jax.device_put(stacked)
    return FoldFits(BScore(space, origins, directions, spreads, grouping.labels), folds)


def select_heldout(
    times: np.ndarray, spreads: np.ndarray, axis_indices: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Return each subject's score by the fit without its fold, or by the first fit at fold -1."""
    entries = np.arange(len(folds)), folds + 1
    return times[entries] / spreads[axis_indices[entries]]
