"""Nearest neighbours among the rows of a matrix, on the host."""

import numpy as np

from geomjax.batching import map_in_threads

# In 16 dimensions a k-d tree prunes little, so it is faster only for more rows.
_MAX_EXHAUSTIVE_COUNT = 30_000
_BLOCK_PAIRS = 2**19


def find_neighbours(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted (N, count) distances and indices of each centred point's neighbours.

    They include the point itself.
    """
    if len(points) > _MAX_EXHAUSTIVE_COUNT:
        from scipy.spatial import KDTree

        return KDTree(points).query(points, count, workers=-1)
    # |y|²/2 − x·y orders the neighbours y of x. It cancels, so their distances are recomputed.
    right = np.vstack([-points.T, np.vecdot(points, points) / 2])

    def search_block(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys = np.pad(block, [(0, 0), (0, 1)], constant_values=1) @ right
        indices = np.argpartition(keys, count - 1)[:, :count]
        offsets = points[indices] - block[:, None]
        distances = np.sqrt(np.vecdot(offsets, offsets))
        return np.sort(distances), np.take_along_axis(indices, distances.argsort(), axis=1)

    blocks = np.array_split(points, len(points) ** 2 // _BLOCK_PAIRS + 1)
    distances, indices = zip(*map_in_threads(search_block, blocks), strict=True)
    return np.concatenate(distances), np.concatenate(indices)
