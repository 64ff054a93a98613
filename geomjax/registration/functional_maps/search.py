"""The global search for a map, which ZoomOut alone would leave in the nearest local minimum.

Eigenfunctions are known only up to their signs, and mix where eigenvalues are close. Many such
matrices are improved to agree with the surfaces' third moments, which needs no point map. The best
are refined on few samples. Only fine detail tells a shape's near-symmetries apart, so the last
candidates are compared at full size.
"""

from typing import NamedTuple

import numpy as np

from geomjax.registration.functional_maps.basis import MOMENT_SIZE, SAMPLE_COUNT
from geomjax.registration.functional_maps.zoomout import (
    BasisPair,
    find_nearest_rows,
    list_sizes,
    orthogonalise_matrix,
    refine_matrix,
)

_START_COUNT, _COARSE_COUNT, _FINE_COUNT = 128, 10, 4  # matrices at each stage
_START_SIZE, _COARSE_SIZE = 12, 32
_COARSE_SAMPLE_COUNT, _FINE_SAMPLE_COUNT = 256, 512
_MOMENT_STEPS, _FINAL_STEPS = 4, 2
_MIXING_WIDTH = 0.35  # the difference in log λ over which eigenfunctions mix
_ORIENTATION_WEIGHT = 6.0  # relative to the products' moments
_DISTINCT_DISTANCE = 1.0  # between two starts, in the Frobenius norm
_GOOD_RESIDUAL = 0.09  # bones of two people have about 0.07, and unrelated shapes 0.16
_LANDMARK_WEIGHT = 0.2  # of their mean error, relative to the residual


class Match(NamedTuple):
    """A full-size matrix, with the mean squared difference of matched eigenfunctions."""

    matrix: np.ndarray
    residual: float


def search_both_orientations(pair: BasisPair) -> tuple[Match | None, float]:
    """Return the best orientation-preserving map, and the residual of the best reversing one.

    That is infinite if the first map is so good that no other was sought.
    """
    match = search_map(pair, 1)
    reversing = None if match and match.residual < _GOOD_RESIDUAL else search_map(pair, -1)
    return match, reversing.residual if reversing else np.inf


def search_map(pair: BasisPair, orientation: int) -> Match | None:
    """Return the best map that keeps (1) or reverses (-1) the orientation, if any is found."""
    coarse_size = min(_COARSE_SIZE, pair.size)
    coarse_sizes, sizes = (
        list_sizes(_START_SIZE + 1, coarse_size),
        list_sizes(coarse_size, pair.size),
    )
    starts = _select_distinct(_match_moments(pair, orientation))
    matrices = [refine_matrix(pair, x, coarse_sizes, _COARSE_SAMPLE_COUNT) for x in starts]
    matrices = [x for x in matrices if orientation * _measure_orientation(pair, x) > 0]
    if not matrices:
        return None

    def compute_cost(matrix: np.ndarray) -> float:
        return measure_residual(pair, matrix) + _measure_landmark_error(pair, matrix)

    matrices = sorted(matrices, key=compute_cost)[:_FINE_COUNT]
    matrices = [refine_matrix(pair, x, sizes, _FINE_SAMPLE_COUNT) for x in matrices]
    best = refine_matrix(
        pair,
        min(matrices, key=compute_cost),
        [pair.size] * _FINAL_STEPS,
        SAMPLE_COUNT,
        is_final=True,
    )
    return Match(best, measure_residual(pair, best))


def measure_residual(pair: BasisPair, matrix: np.ndarray) -> float:
    """Return the mean squared difference of the eigenfunctions, whose mean square is 1."""
    samples, size = pair.source.samples[:_FINE_SAMPLE_COUNT], len(matrix)
    queries = pair.source.functions[samples, :size] @ orthogonalise_matrix(matrix)
    rows = pair.target.functions[:, :size]
    return float(np.mean((queries - rows[find_nearest_rows(queries, rows)]) ** 2))


def _measure_orientation(pair: BasisPair, matrix: np.ndarray) -> float:
    leading = matrix[:MOMENT_SIZE, :MOMENT_SIZE]
    moved = np.tensordot(leading, _transform_pairs(pair.target.orientation_moments, leading), 1)
    return float(np.vdot(pair.source.orientation_moments, moved))


def _measure_landmark_error(pair: BasisPair, matrix: np.ndarray) -> float:
    if not len(pair.landmarks):
        return 0.0
    size, (source, target) = len(matrix), pair.landmarks.T
    errors = pair.source.embedding[source, :size] @ matrix - pair.target.embedding[target, :size]
    return _LANDMARK_WEIGHT * float(np.linalg.norm(errors, axis=1).mean())


def _match_moments(pair: BasisPair, orientation: int) -> np.ndarray:
    """Return orthogonal matrices in descending agreement of the moments, by power iteration."""
    source, target, size = pair.source, pair.target, MOMENT_SIZE
    first, second = (np.log(x.eigenvalues[:size]) for x in (source, target))
    gaps = first[:, None] - second - np.mean(first - second)
    mixing = np.exp(-0.5 * (gaps / _MIXING_WIDTH) ** 2) + 1e-3
    # Weight the smooth functions more, since they change least between shapes.
    weights = np.exp(-0.25 * (first - first[0]))
    weights = weights[:, None, None] * weights[:, None] * weights
    factor = orientation * _ORIENTATION_WEIGHT
    terms = [
        (weights * source.product_moments, target.product_moments),
        (factor * weights * source.orientation_moments, target.orientation_moments),
    ]
    known = (
        source.functions[pair.landmarks[:, 0], :size].T
        @ target.functions[pair.landmarks[:, 1], :size]
    )
    known /= max(len(pair.landmarks), 1)
    gradient = np.random.default_rng(0).standard_normal((_START_COUNT, size, size), np.float32)
    for _ in range(_MOMENT_STEPS + 1):
        matrices, gradient = orthogonalise_matrix(gradient * mixing), known
        for moments, other_moments in terms:
            moved = _transform_pairs(other_moments, matrices[:, None])
            gradient = gradient + moments.reshape(size, -1) @ moved.reshape(-1, size, size**2).mT
    scores = np.sum(gradient * matrices, axis=(1, 2))
    return matrices[np.argsort(-scores), :_START_SIZE, :_START_SIZE]


def _transform_pairs(moments: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Express the last two axes of the target's `moments` in the source's basis."""
    return matrices @ moments @ matrices.mT


def _select_distinct(matrices: np.ndarray) -> list[np.ndarray]:
    selected = []
    while len(matrices) and len(selected) < _COARSE_COUNT:
        selected.append(matrices[0])
        matrices = matrices[
            np.linalg.norm(matrices - matrices[0], axis=(1, 2)) > _DISTINCT_DISTANCE
        ]
    return selected
