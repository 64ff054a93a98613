"""Two-block partial least squares: the pairs of directions of maximal covariance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geomjax._core.dtypes import matmul, safe_sqrt
from geomjax.batching import count_items
from geomjax.errors import InputError
from geomjax.manifolds import Manifold, Point
from geomjax.stats import samples
from geomjax.stats.pca.eigenvectors import compute_principal_axes
from geomjax.stats.pca.tangent import TangentPCA, tangent_pca

_DEFAULT_PAIR_COUNT = 10


class Covariation(NamedTuple):
    """K pairs of directions, one in each block, in order of decreasing covariance.

    Attributes:
        first: The first block's mean and directions, with `scores` and `point`.
        second: The second block's mean and directions.
        covariances: (K,) covariances of the paired scores, divided by N.
        correlations: (K,) in-sample correlations of the paired scores. They are biased upwards,
            so use `covariation_test` for significance.
        shares: (K,) fractions of the total squared covariance.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2))
        >>> pairs = gj.partial_least_squares(gj.Euclidean(2), points, 2 * points)
        >>> round(float(pairs.shares.sum()), 3)
        1.0
    """

    first: TangentPCA
    second: TangentPCA
    covariances: Float[Array, " K"]
    correlations: Float[Array, " K"]
    shares: Float[Array, " K"]


def partial_least_squares(
    manifold: Manifold,
    points: Point,
    others: Point,
    other_manifold: Manifold | None = None,
    n_pairs: int | None = None,
) -> Covariation:
    """Compute the singular vectors of the cross-covariance of two blocks' tangent vectors.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        others: (N, C) numbers, which are not standardised, or N points of `other_manifold`.
        other_manifold: The manifold of `others`, or None for numbers.
        n_pairs: The number of pairs of directions. By default up to 10.

    Returns:
        A `Covariation`.

    Raises:
        InputError: If the blocks differ in length, or `n_pairs` exceeds their rank.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2))
        >>> pairs = gj.partial_least_squares(gj.Euclidean(2), points, 2 * points)
        >>> round(float(pairs.correlations[0]), 3)
        1.0
    """
    blocks = samples.validate_two_blocks(manifold, points, other_manifold, others)
    subject_count = count_items(blocks[0][1])
    pcas, scores = [], []
    for block_manifold, batch in blocks:
        fits_in_memory = subject_count * block_manifold.dim <= samples.MAX_RESIDENT_ELEMENTS
        rank = min(subject_count - 1, block_manifold.intrinsic_dim)
        pcas.append(tangent_pca(block_manifold, batch, rank if fits_in_memory else None))
        scores.append(pcas[-1].scores(batch))
    max_pair_count = min(len(pca.modes) for pca in pcas)
    pair_count = min(max_pair_count, _DEFAULT_PAIR_COUNT) if n_pairs is None else n_pairs
    if not 1 <= pair_count <= max_pair_count:
        raise InputError(f"n_pairs must be from 1 to {max_pair_count}, got {pair_count}.")
    return _compute_pairs(pcas, scores, pair_count)


@jax.jit(static_argnums=2)
def _compute_pairs(pcas: list[TangentPCA], scores: list[Array], pair_count: int) -> Covariation:
    sizes = [safe_sqrt(pca.total_variance) for pca in pcas]  # squared covariances could overflow
    cross = matmul(scores[1].T / sizes[1], scores[0] / sizes[0]) / len(scores[0])
    left, squares, total = compute_principal_axes(
        cross, jnp.ones(len(cross), cross.dtype), pair_count
    )
    values = safe_sqrt(squares)
    right = matmul(left, cross.T) / jnp.where(values > 0, values, 1)[:, None]
    first, second = (
        TangentPCA(
            pca.manifold,
            pca.mean,
            matmul(axes, pca.modes),
            matmul(axes**2, pca.variances),
            pca.total_variance,
        )
        for pca, axes in zip(pcas, (left, right), strict=True)
    )
    covariances, deviation_products = (
        values * sizes[0] * sizes[1],
        first.deviations * second.deviations,
    )
    correlations = covariances / jnp.where(deviation_products > 0, deviation_products, 1)
    return Covariation(first, second, covariances, correlations, squares / total)
