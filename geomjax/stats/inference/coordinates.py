"""Points of a manifold as rows of at most N numbers on the host."""

import numpy as np

from geomjax.batching import LazyBatch, count_items, load_batch
from geomjax.errors import InputError
from geomjax.manifolds import Manifold, Point
from geomjax.stats import samples
from geomjax.stats.covariates import as_numbers
from geomjax.stats.mean import log_at
from geomjax.stats.pca.tangent import DEFAULT_MAX_MODES, TangentPCA, compute_pca_at

_ROUNDING_MULTIPLE = 30  # in units of eps; directions with less variation are dropped
_MIN_SINGULAR_RATIO = 1e-6  # to the largest singular value; smaller ones count as zero
_MIN_RELATIVE_DEVIATION = 1e-10  # of a column, to its magnitude; below it, the column is constant


def compute_coordinates(
    manifold: Manifold, mean: Point, points: Point, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return (N, rank) principal coordinates with the inner products of the logarithms at `mean`.

    If these are too large for memory, only the leading modes of the points with `weights` count.
    """
    tangents, row_count = LazyBatch(log_at, (manifold, mean), points), count_items(points)
    if row_count * manifold.dim > samples.MAX_RESIDENT_ELEMENTS:
        used_count = row_count if weights is None else int(np.count_nonzero(weights))
        mode_count = min(used_count - 1, manifold.dim, DEFAULT_MAX_MODES)
        pca = compute_pca_at(manifold, mean, points, mode_count, weights)
        tangents = LazyBatch(TangentPCA.along_modes, pca, tangents)
    rows = np.asarray(load_batch(tangents))
    squared_rounding = (_ROUNDING_MULTIPLE * np.finfo(rows.dtype).eps) ** 2 * float(
        manifold.squared_rounding_scale(mean)
    )
    axes, singular_values = compute_singular_pairs(rows.T)
    if not (is_nonzero := singular_values**2 > row_count * squared_rounding).any():
        raise InputError("The shapes do not vary, so there is nothing to test.")
    return (axes.T * singular_values)[:, is_nonzero][:, : manifold.intrinsic_dim]


def compute_singular_pairs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the right singular vectors and the singular values of `rows`, in float64."""
    if len(rows) <= rows.shape[1]:
        _, singular_values, axes = np.linalg.svd(rows.astype(float), full_matrices=False)
    else:
        chunks = (chunk.astype(float) for chunk in np.array_split(rows, 1 + rows.size // 2**20))
        squares, vectors = np.linalg.eigh(sum(chunk.T @ chunk for chunk in chunks))
        singular_values, axes = np.sqrt(np.maximum(squares[::-1], 0)), vectors.T[::-1]
    is_nonzero = singular_values >= _MIN_SINGULAR_RATIO * singular_values[0]
    return axes[is_nonzero], singular_values[is_nonzero]


def validate_descriptors(descriptors: object) -> np.ndarray:
    """Return (N, K) finite float64 numbers, with any further axes flattened."""
    rows = np.asarray(as_numbers(descriptors))
    if not rows.ndim or not rows.size:
        raise InputError(f"Expected descriptors of shape (N, K), got {rows.shape}.")
    rows = rows.reshape(len(rows), -1)
    if not (is_finite := np.isfinite(rows).all(axis=1)).all():
        raise InputError(f"Subject {is_finite.argmin()} lacks a descriptor. Exclude the subject.")
    return rows


def compute_column_scales(rows: np.ndarray) -> np.ndarray:
    """Return the factors that standardise each column. A constant column gets 0."""
    deviations = rows.std(axis=0)
    if not (is_varying := deviations > _MIN_RELATIVE_DEVIATION * abs(rows).max(axis=0)).any():
        raise InputError("The descriptors do not vary, so there is nothing to compare.")
    return 1 / np.where(is_varying, deviations, np.inf)
