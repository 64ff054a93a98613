"""Canonical variate analysis: the axes that best separate groups, relative to their spread."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from geomjax._core.dtypes import get_float_dtype, matmul
from geomjax._core.validation import host_only
from geomjax.batching import count_items, map_items
from geomjax.errors import InputError
from geomjax.manifolds import Manifold, Point
from geomjax.stats.inference.coordinates import (
    compute_column_scales,
    compute_coordinates,
    compute_singular_pairs,
    validate_descriptors,
)
from geomjax.stats.inference.hypotheses import validate_groups
from geomjax.stats.mean import compute_mean_step, find_mean_or_raise, log_at
from geomjax.stats.pca.tangent import exp_at
from geomjax.stats.samples import is_batch, validate_batch

_DEGREES_PER_MODE = 3  # residual degrees of freedom for each principal component, by default
_MIN_WITHIN_FRACTION = 1e-10  # of a direction's variance that must lie within the groups


class CanonicalVariates(NamedTuple):
    """The C = min(G - 1, `n_modes`) canonical variates of G groups.

    Attributes:
        manifold: The manifold of the points, or None for descriptors.
        mean: The mean of all points.
        labels: The G labels, in sorted order.
        scores: The (N, C) scores. Within the groups, their pooled covariance is the identity.
        eigenvalues: The (C,) ratios of the sums of squares between and within the groups.
        distances: The (G, G) Mahalanobis distances between the groups' means.
        coefficients: (C, dim) vectors, whose products with a logarithm at `mean` are its scores.
        directions: (C, dim) tangent vectors at `mean`: the change that accompanies one unit of each
            score, from the regression of the points on the scores.
        n_modes: The number of principal components that were used.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(30, 4))
        >>> result = gj.stats.compute_canonical_variates(None, points, [*"abc"] * 10)
        >>> np.allclose(result.transform(result.predict([1.0, 2.0])), [1, 2])
        True
    """

    manifold: Manifold | None
    mean: Point
    labels: tuple[Any, ...]
    scores: Float[np.ndarray, "N C"]
    eigenvalues: Float[np.ndarray, " C"]
    distances: Float[np.ndarray, "G G"]
    coefficients: Float[np.ndarray, "C dim"]
    directions: Float[np.ndarray, "C dim"]
    n_modes: int

    def transform(self, points: Point) -> Any:
        """Return the (C,) scores of a point, or the (N, C) scores of a batch."""
        if self.manifold is None:
            return (np.asarray(points, float) - self.mean) @ self.coefficients.T
        shared = (self.manifold, self.mean), self.coefficients
        return map_items(_compute_scores, shared, points, batched=is_batch(points, self.mean))

    def predict(self, scores: ArrayLike) -> Point:
        """Return the point that is expected at (C,) `scores`, or a batch for (N, C) scores."""
        if np.shape(scores)[-1:] != self.eigenvalues.shape or np.ndim(scores) > 2:
            raise InputError(
                f"Expected {len(self.eigenvalues)} scores per point, got shape {np.shape(scores)}."
            )
        tangents = np.asarray(scores, self.directions.dtype) @ self.directions
        if self.manifold is None:
            return self.mean + tangents
        base = self.manifold, self.mean
        return map_items(exp_at, base, jnp.asarray(tangents), batched=tangents.ndim == 2)


@host_only()
def compute_canonical_variates(
    manifold: Manifold | None, points: Point, groups: ArrayLike, *, n_modes: int | None = None
) -> CanonicalVariates:
    """Find the axes that maximise the variance between groups, relative to that within them.

    The axes are fitted to the labels, so the scores overstate the separation. Measure it with
    `analysis.cross_validate_discriminant`.

    Args:
        manifold: The manifold of the points, or None for descriptors, which are standardised.
        points: A batch of N points, or (N, K) descriptors.
        groups: (N,) labels with G distinct values.
        n_modes: The number of leading principal components to use. The default is a third of N - G,
            or all of them if they are fewer.

    Returns:
        A `CanonicalVariates`.

    Raises:
        InputError: If there is only one group, `n_modes` is out of range, or the points do not vary
            within the groups.
        ConvergenceError: If the mean does not converge.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(30, 4))
        >>> gj.stats.compute_canonical_variates(None, points, [*"abc"] * 10).scores.shape
        (30, 2)
    """
    if manifold is None:
        points = validate_descriptors(points)
        mean, scales = points.mean(axis=0), compute_column_scales(points)
        axes, singular_values = compute_singular_pairs(((points - mean) * scales).T)
        coordinates = axes.T * singular_values
    else:
        mean = find_mean_or_raise(manifold, points := validate_batch(points))
        coordinates = compute_coordinates(manifold, mean, points)
    labels, group_index = validate_groups(groups, count_items(points))
    n_modes = select_mode_count(n_modes, coordinates.shape[1], group_index)
    components = coordinates[:, :n_modes] - coordinates[:, :n_modes].mean(axis=0)
    scores, eigenvalues = _separate_groups(components, group_index)

    # Both sets of vectors are combinations of the logarithms, whose products `components` has.
    loadings = np.linalg.lstsq(components, scores)[0]
    combinations = np.vstack([loadings.T @ np.linalg.pinv(components), np.linalg.pinv(scores)])
    if manifold is None:
        coefficients, directions = np.split(combinations @ (points - mean), 2)
        coefficients = coefficients * scales**2
    else:
        rows = combinations.astype(get_float_dtype(mean))
        vectors = np.array([compute_mean_step(manifold, mean, points, row)[0] for row in rows])
        coefficients, directions = np.split(vectors, 2)
    centres = np.array([scores[group_index == i].mean(axis=0) for i in range(len(labels))])
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1)
    return CanonicalVariates(
        manifold, mean, labels, scores, eigenvalues, distances, coefficients, directions, n_modes
    )


def select_mode_count(n_modes: int | None, rank: int, group_index: np.ndarray) -> int:
    """Return a number of components whose covariance within the groups can be inverted."""
    residual_degrees = len(group_index) - len(np.unique(group_index))
    if not (max_count := min(rank, residual_degrees)):
        raise InputError("Every group has one subject, so the spread within groups is unknown.")
    if n_modes is None:
        return min(max(residual_degrees // _DEGREES_PER_MODE, 1), max_count)
    if not isinstance(n_modes, int | np.integer) or not 1 <= n_modes <= max_count:
        raise InputError(f"n_modes must be an integer from 1 to {max_count}, got {n_modes}.")
    return int(n_modes)


def _separate_groups(
    components: np.ndarray, group_index: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and the eigenvalues, from the canonical correlations with the groups."""
    counts, basis = np.bincount(group_index), np.linalg.qr(components)[0]
    indicators = np.eye(len(counts))[group_index] / np.sqrt(counts)
    count = min(len(counts) - 1, basis.shape[1])
    _, correlations, axes = np.linalg.svd(indicators.T @ basis, full_matrices=False)
    within = 1 - correlations[:count] ** 2
    if within[0] < _MIN_WITHIN_FRACTION:
        raise InputError("A direction varies only between the groups. Use fewer modes or columns.")
    scores = basis @ axes[:count].T * np.sqrt((len(basis) - len(counts)) / within)
    # On each axis, the first group's mean is below zero.
    signs = np.where(scores[group_index == 0].mean(axis=0) > 0, -1, 1)
    return scores * signs, 1 / within - 1


def _compute_scores(shared: tuple[tuple[Manifold, Point], Array], point: Point) -> Array:
    return matmul(shared[1], log_at(shared[0], point))
