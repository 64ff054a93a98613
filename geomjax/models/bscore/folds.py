"""The choice of cross-validation folds for the B-score.

The AUC of one random partition can be far from that of the next. Averaging each subject's scores
over partitions would bias it below ½ without signal. So many partitions are scored in the tangent
space, and the one whose AUC is nearest to their mean is used.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax.errors import InputError
from geomjax.models.bscore.grouping import Grouping
from geomjax.stats import samples
from geomjax.stats.cohort_means import RowFn
from geomjax.stats.inference.persons import DEFAULT_FOLD_COUNT, assign_folds

_MIN_PARTITIONS, _MAX_PARTITIONS = 16, 400
_MAX_SCORE_COUNT = 10**6  # partitions × folds × rows; a large cohort varies less between partitions
_MAX_ELEMENTS = 2**24  # of tangent vectors in memory; longer ones are sketched


def draw_partitions(
    grouping: Grouping, blocks: np.ndarray, n_folds: int = DEFAULT_FOLD_COUNT, seed: int = 0
) -> np.ndarray:
    """Return (R, N) fold indices. Raises unless every fold leaves enough rows for a B-score."""
    if not isinstance(n_folds, int | np.integer) or n_folds < 2:
        raise InputError(f"n_folds must be an integer >= 2, got {n_folds}.")
    classes = np.where(grouping.healthy, grouping.healthy_by_stratum.argmax(axis=0), -1)
    count = np.clip(_MAX_SCORE_COUNT // (n_folds * len(blocks)), _MIN_PARTITIONS, _MAX_PARTITIONS)
    partitions = assign_folds(classes, blocks, n_folds, seed, int(count))
    for members, min_count, name in grouping.list_requirements():
        largest = np.array([np.bincount(folds[members]).max() for folds in partitions])
        if not len(partitions := partitions[members.sum() - largest >= min_count]):
            raise InputError(
                f"Too few persons are {name} to hold any out: a fold leaves under {min_count}."
            )
    return partitions


def select_sample(partitions: np.ndarray) -> np.ndarray:
    """Return about `SAMPLE_SIZE` random rows which, like the folds, do not depend on row order."""
    codes = np.unique(partitions, axis=1, return_inverse=True)[1]
    return np.flatnonzero(codes <= np.sort(codes)[: samples.SAMPLE_SIZE][-1])


def select_partition(tangents: np.ndarray, grouping: Grouping, partitions: np.ndarray) -> np.intp:
    """Return the index of the partition whose held-out AUC is nearest to the mean of all."""
    ranks = _compute_linear_scores(tangents, grouping, partitions).argsort(axis=1).argsort(axis=1)
    rank_sums = ranks[:, ~grouping.healthy].sum(axis=1)  # an affine function of the AUC
    return np.abs(rank_sums - rank_sums.mean()).argmin()


def _compute_linear_scores(
    tangents: np.ndarray, grouping: Grouping, partitions: np.ndarray
) -> np.ndarray:
    """Return the (R, N) held-out Euclidean B-scores of (N, K) `tangents`."""
    is_training = partitions[:, None] != np.arange(partitions.max() + 1)[:, None]

    def compute_weights(members: np.ndarray) -> np.ndarray:
        return (mask := is_training & members) / mask.sum(axis=-1, keepdims=True)

    contrasts = compute_weights(~grouping.healthy) - compute_weights(grouping.healthy)
    tangents = tangents / (np.abs(tangents).max() or 1)
    factors = [contrasts.reshape(-1, len(tangents)).astype(tangents.dtype), tangents, tangents.T]
    projections = np.linalg.multi_dot(factors).reshape(contrasts.shape).astype(float)
    scores = np.empty_like(projections)
    for index, members in enumerate(grouping.healthy_by_stratum):
        weights, rows = compute_weights(members), grouping.strata == index
        centred = projections - np.vecdot(weights, projections)[..., None]
        with np.errstate(all="ignore"):  # the exact fit reports a stratum without spread
            scores[..., rows] = (
                centred[..., rows] / np.vecdot(weights, centred**2)[..., None] ** 0.5
            )
    return np.take_along_axis(scores, partitions[:, None], axis=1)[:, 0]


def make_sketch(dim: int, point_count: int) -> RowFn:
    """Return the function that shortens tangent vectors, so that all fit in memory."""
    return _make_sketch(min(dim, 1 << (_MAX_ELEMENTS // point_count).bit_length() - 1))


@cache
def _make_sketch(width: int) -> RowFn:
    """Return a function that sums the logarithm into `width` entries, with pseudorandom signs.

    This count sketch preserves inner products in expectation, and exactly if nothing overlaps.
    """

    def sketch_logarithm(tangent: Array) -> Array:
        if len(tangent) <= width:
            return tangent
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), len(tangent))
        return jnp.pad(tangent * signs, (0, -len(tangent) % width)).reshape(-1, width).sum(axis=0)

    return sketch_logarithm
