"""Principal axes of a sample without some of its rows, from one decomposition of the whole."""

import numpy as np

_SHIFT_COUNT = 200  # samples of the range of the leading eigenvalues
_BASIS_TOLERANCE = 1e-11  # relative singular value below which a resolvent adds nothing
_RANK_TOLERANCE = 1e-10  # relative variance below which an axis is rounding noise
_MIN_MARGIN = 8  # further axes that are kept exactly, which separates the shifts from the poles


class LeftOutProjector:
    """Projects rows of (N, K) `scores` onto the leading principal axes of the other rows.

    In the whole sample's axes, the others' scatter is D − U Uᵀ with a diagonal D. An eigenvector
    with the eigenvalue λ lies in the span of (D − λ)⁻¹ U. The leading λ are far from the trailing
    entries of D, so a few functions of those entries span their resolvents. A Rayleigh-Ritz step
    in that subspace replaces a decomposition of size K.

    Args:
        scores: The sample.
        mode_counts: (M,) increasing numbers of axes.
        max_block_size: The largest number of rows that are left out together.
    """

    def __init__(self, scores: np.ndarray, mode_counts: np.ndarray, max_block_size: int):
        self._mean, self._mode_counts = scores.mean(axis=0), mode_counts
        centred = scores - self._mean
        values, axes = np.linalg.eigh(centred.T @ centred)
        self._values, self._axes = values[::-1], axes[:, ::-1].copy()
        self._coordinates = centred @ self._axes
        last = mode_counts[-1] + max_block_size - 1  # by interlacing, all λ exceed this entry
        self._head_size = min(last + max(last // 4, _MIN_MARGIN), len(values))
        tail = self._values[self._head_size :]
        self._functions = np.empty((0, 0))
        if len(tail):
            min_gap = max(self._values[last] - tail[0], _RANK_TOLERANCE**2 * values[-1])
            gaps = np.geomspace(min_gap, values[-1], _SHIFT_COUNT)
            resolvents = gaps / (gaps + (tail[0] - tail)[:, None])
            functions, weights, _ = np.linalg.svd(resolvents, full_matrices=False)
            self._functions = functions[:, weights > _BASIS_TOLERANCE * weights[0]]

    def project_block(self, rows: np.ndarray) -> np.ndarray:
        """Return the (len(rows), M, K) projections of `rows`, which are left out together."""
        from scipy.linalg import block_diag

        left_out, size = self._coordinates[rows], self._head_size
        other_count = len(self._coordinates) - len(rows)
        shift = -left_out.sum(axis=0) / other_count  # from the sample's mean to the others'
        factor = np.vstack([left_out, other_count**0.5 * shift])
        products = self._functions[:, :, None] * left_out[:, size:].T[:, None]
        tail_basis = np.linalg.qr(products.reshape(len(products), np.prod(products.shape[1:])))[0]

        def reduce(vectors: np.ndarray) -> np.ndarray:
            return np.hstack([vectors[:, :size], vectors[:, size:] @ tail_basis])

        tail_scatter = tail_basis.T * self._values[size:] @ tail_basis
        scatter = block_diag(np.diag(self._values[:size]), tail_scatter)
        values, axes = np.linalg.eigh(scatter - reduce(factor).T @ reduce(factor))
        axes = (axes * (values > _RANK_TOLERANCE * values[-1]))[:, ::-1]
        is_kept = np.arange(len(axes)) < self._mode_counts[:, None]
        reduced = ((reduce(left_out - shift) @ axes)[:, None] * is_kept) @ axes.T
        head, tail = reduced[..., :size], reduced[..., size:] @ tail_basis.T
        return self._mean + (shift + np.concatenate([head, tail], axis=2)) @ self._axes.T
