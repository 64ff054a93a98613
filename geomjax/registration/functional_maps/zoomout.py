"""ZoomOut (Melzi et al., 2019): alternate between a point map and an ever larger functional map.

The matrix C of a map T satisfies Φ_source C ≈ Φ_target ∘ T, and is orthogonal for an isometry.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geomjax.registration.functional_maps.basis import SpectralBasis

_BLOCK_SIZE = 2**18  # distances that are held at once, so that they stay in the cache
_GROWTH = 1.12  # of the matrix size in each iteration
_LANDMARK_WEIGHT = 0.02  # of each landmark, relative to the whole surface
_MAX_TOTAL_LANDMARK_WEIGHT = 0.3


class BasisPair(NamedTuple):
    """Two surfaces, and the (L, 2) indices of the vertices that are known to correspond."""

    source: SpectralBasis
    target: SpectralBasis
    landmarks: np.ndarray

    @property
    def size(self) -> int:
        return min(len(self.source.eigenvalues), len(self.target.eigenvalues))


def list_sizes(start: int, stop: int) -> list[int]:
    """Return matrix sizes that grow geometrically from `start` to `stop`."""
    count = int(np.ceil(np.log(stop / start) / np.log(_GROWTH))) + 1
    return np.unique(np.geomspace(start, stop, count).round().astype(int)).tolist()


def find_nearest_rows(queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the index of the nearest row to each query. Trees are slower in many dimensions."""
    table = np.vstack([rows.T, -0.5 * np.vecdot(rows, rows)])
    queries = np.pad(queries, [(0, 0), (0, 1)], constant_values=1)
    step = max(_BLOCK_SIZE // len(rows), 32)
    blocks = (queries[start : start + step] for start in range(0, len(queries), step))
    return np.concatenate([(block @ table).argmax(axis=1) for block in blocks])


def refine_matrix(
    pair: BasisPair,
    matrix: np.ndarray,
    sizes: Sequence[int],
    sample_count: int,
    is_final: bool = False,
) -> np.ndarray:
    """Return the matrix at the last of `sizes`.

    Each iteration matches the samples of both surfaces, which favours a bijection. They are matched
    to the other surface's samples, or to all its vertices if `is_final`.
    """
    bases = pair.source, pair.target
    a, b = (x.functions[x.samples[:sample_count]] for x in bases)
    all_a, all_b = (x.functions for x in bases) if is_final else (a, b)
    first, second = (x.functions[i] for x, i in zip(bases, pair.landmarks.T, strict=True))
    weight = min(_LANDMARK_WEIGHT, _MAX_TOTAL_LANDMARK_WEIGHT / max(len(pair.landmarks), 1))
    for size in sizes:
        rotation, old = orthogonalise_matrix(matrix), slice(len(matrix))
        forward = find_nearest_rows(a[:, old] @ rotation, all_b[:, old])
        backward = find_nearest_rows(b[:, old] @ rotation.T, all_a[:, old])
        matrix = a[:, :size].T @ all_b[forward, :size] + all_a[backward, :size].T @ b[:, :size]
        matrix = matrix / (2 * sample_count) + weight * first[:, :size].T @ second[:, :size]
    return matrix


def orthogonalise_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the nearest orthogonal matrix to each of (..., k, k) matrices."""
    left, _, right = np.linalg.svd(matrix)
    return left @ right
