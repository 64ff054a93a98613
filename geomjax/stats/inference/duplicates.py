"""Detection of repeated and near-identical rows, which are not independent evidence."""

from typing import Any

import numpy as np

from geomjax._core.blas import limit_blas_threads
from geomjax.sparse.graph import find_components
from geomjax.stats.inference.neighbours import find_neighbours
from geomjax.stats.inference.persons import index_persons

_COMPONENT_COUNT = 16  # principal components in which rows are compared
# The rank of the reference neighbour, which is also the largest set of copies that it detects, and
# the largest ratio of a copy's distance to that neighbour's. A large set could be a real subgroup.
_MAX_RATIO_BY_RANK = {8: 0.35, 32: 0.1}
_MIN_RANK = 3
_ROWS_PER_RANK = 6  # a cluster of more than 1/6 of the rows is a group, not a set of copies
_CHANCE_PAIR_COUNT = 0.05  # expected false detections per cohort
_MIN_DEVIATION_RATIO = 0.03  # to the first component; smaller ones are not amplified further


def merge_duplicates(features: np.ndarray, persons: Any = None) -> np.ndarray:
    """Return each row's block, numbered in order of appearance.

    Rows share a block if they have the same person, or if their (N, K) `features` are equal or
    much closer than chance explains.
    """
    person = index_persons(persons, len(features))
    pairs = person[_find_duplicate_pairs(np.asarray(features, float))]
    pairs = pairs[:, pairs[0] != pairs[1]]
    if not pairs.size:
        return person
    return index_persons(find_components(pairs, person.max() + 1)[0][person], len(person))


def _find_duplicate_pairs(features: np.ndarray) -> np.ndarray:
    """Return (2, P) row indices."""
    if len(rows := np.flatnonzero(np.isfinite(features).all(axis=1))) < len(features):
        return rows[_find_duplicate_pairs(features[rows])]
    if features.shape[1] < 2 or not len(features):  # scalars can tie by chance
        return np.empty((2, 0), int)
    first_rows: dict[bytes, int] = {}
    originals = np.array(
        [first_rows.setdefault(row.tobytes(), i) for i, row in enumerate(features)]
    )
    if len(distinct := np.unique(originals)) == 1:  # the statistic reports that nothing varies
        return np.empty((2, 0), int)
    exact = np.stack([np.arange(len(features)), originals])
    return np.hstack([exact, distinct[_find_near_pairs(features[distinct])]])


def _find_near_pairs(features: np.ndarray) -> np.ndarray:
    """Compare each distance with that to the k-th neighbour, which is no copy.

    For independent rows of intrinsic dimension d, about k·ratioᵈ neighbours of a row lie within
    `ratio` of that distance. The distances to neighbours k and 2k estimate d.
    """
    count = len(features)
    ranks = np.clip(count // _ROWS_PER_RANK, _MIN_RANK, [*_MAX_RATIO_BY_RANK]).tolist()
    if count <= 2 * _MIN_RANK:
        return np.empty((2, 0), int)
    with limit_blas_threads():
        coordinates = _project_onto_components(features - features.mean(axis=0))
        distances, neighbours = find_neighbours(coordinates, 2 * ranks[-1] + 1)
    is_near = np.zeros(distances.shape, bool)
    for rank, max_ratio in zip(ranks, _MAX_RATIO_BY_RANK.values(), strict=True):
        radii = distances[:, rank]
        with np.errstate(all="ignore"):
            inverse_dimension = np.median(np.log2(distances[:, 2 * rank] / radii))
            ratio = min((_CHANCE_PAIR_COUNT / (count * rank)) ** inverse_dimension, max_ratio)
        is_near |= distances < ratio * np.minimum(radii[:, None], radii[neighbours])
    return np.stack([is_near.nonzero()[0], neighbours[is_near]])


def _project_onto_components(centred: np.ndarray) -> np.ndarray:
    """Return leading principal scores, partly whitened so that no single trend dominates."""
    if len(centred) < centred.shape[1]:
        values, vectors = np.linalg.eigh(centred @ centred.T)
        scores = (vectors * np.sqrt(np.abs(values)))[:, -_COMPONENT_COUNT:]
    else:
        scores = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -_COMPONENT_COUNT:]
    deviations = scores.std(axis=0)
    return scores / np.sqrt(np.maximum(deviations, _MIN_DEVIATION_RATIO * deviations.max()))
