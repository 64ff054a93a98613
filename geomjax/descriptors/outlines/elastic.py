"""Elastic matching of outlines by dynamic programming, which has no local minima.

The cost is the squared distance between square-root velocity functions (Srivastava et al., 2011).
"""

import numpy as np

INTERVAL_COUNT = 128  # per outline

# The intervals of the reference and of the outline that one step can cover.
_STEPS = np.array([(1, 1), (1, 2), (2, 1), (2, 3), (3, 2), (1, 4), (4, 1)])
_CHUNK_SIZE = 32  # outlines that are matched at once


def match_elastically(curves: np.ndarray, reference: np.ndarray, closed: bool) -> np.ndarray:
    """Return the (N, M + 1) fractions of `curves` that match the points of `reference`.

    Both have M + 1 complex points, for M = `INTERVAL_COUNT`. Those of `curves` are at equal arc
    lengths, and approximately in correspondence. A closed outline repeats its first point, and
    its fractions increase by 1 from any start.
    """
    centred = curves - curves.mean(axis=1, keepdims=True)
    curves = centred * (centred.conj() @ reference)[:, None]
    chunks = (curves[i : i + _CHUNK_SIZE] for i in range(0, len(curves), _CHUNK_SIZE))
    return np.vstack([_match_chunk(chunk, reference, closed) for chunk in chunks])


def _match_chunk(curves: np.ndarray, reference: np.ndarray, closed: bool) -> np.ndarray:
    count = INTERVAL_COUNT
    tangents, expected = np.sign(np.diff(curves)), np.sign(np.diff(reference))
    if closed:
        # Least squares can prefer a wrong quarter turn of a nearly symmetric outline. The path
        # covers the reference twice, so that its middle part does not depend on its free ends.
        tangents = tangents[:, None] * 1j ** np.arange(4)[:, None]
        expected, first_row = np.tile(np.roll(expected, count // 2), 2), count // 2
        initial_costs = np.zeros(tangents.shape)
    else:
        tangents, first_row = np.pad(tangents, [(0, 0), (0, _STEPS.max())])[:, None], 0
        initial_costs = np.where(np.arange(tangents.shape[-1]), np.inf, np.zeros(tangents.shape))
    costs, choices = _accumulate_costs(tangents, expected, initial_costs)

    fractions = np.empty((len(curves), count + 1))
    for index, final_costs in enumerate(costs):
        turn, column = divmod(int(final_costs.argmin()), count) if closed else (0, count)
        path = [(len(expected), column)]
        while (row := path[-1][0]) > 0:
            step = _STEPS[choices[row, index, turn, path[-1][1] % tangents.shape[-1]]]
            path.append((row - step[0], path[-1][1] - step[1]))
        rows, columns = np.transpose(path[::-1])
        fractions[index] = np.interp(first_row + np.arange(count + 1), rows, columns) / count
    excess = fractions[:, -1:] - fractions[:, :1]
    return fractions[:, :1] + (fractions - fractions[:, :1]) / excess


def _accumulate_costs(
    tangents: np.ndarray, expected: np.ndarray, initial_costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the least cost at each column of the last row, and the best step into each cell.

    The columns are cyclic. A step of a rows and b columns costs a + b - 2 √(ab) cos(angle).
    """
    # By length, the mean tangent of the intervals that end at each column.
    means = {
        length: np.mean([np.roll(tangents, k + 1, axis=-1) for k in range(length)], axis=0)
        for length in range(1, _STEPS.max() + 1)
    }
    costs, choices = [initial_costs], np.zeros((len(expected) + 1, *tangents.shape), np.int8)
    for row in range(1, len(expected) + 1):
        best = np.full(tangents.shape, np.inf)
        for index, (a, b) in enumerate(_STEPS.tolist()):
            if a <= row:
                factor = 2 * (a * b) ** 0.5 * expected[row - a : row].mean().conj()
                totals = np.roll(costs[-a], b, axis=-1) + (a + b) - (factor * means[b]).real
                choices[row][totals < best] = index
                np.minimum(best, totals, out=best)
        costs = [*costs[1 - _STEPS.max() :], best]
    return costs[-1], choices
