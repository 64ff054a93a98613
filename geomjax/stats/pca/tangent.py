"""Principal component analysis in the tangent space at the mean."""

from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import as_floats, cast, matmul, safe_sqrt
from geomjax._core.fusion import is_cpu_backend, materialise
from geomjax._core.module import Module
from geomjax._core.nan_masking import contract_rows
from geomjax.batching import (
    LazyBatch,
    broadcast_if_distributed,
    count_items,
    load_batch,
    map_items,
    pad_batch,
)
from geomjax.batching.modes import as_array, can_stream, enter_mode
from geomjax.errors import InputError
from geomjax.manifolds import Manifold, Point
from geomjax.solvers import Solution
from geomjax.stats.mean import NO_MEAN_REMEDY, find_mean_or_raise, frechet_mean, log_at
from geomjax.stats.pca.eigenvectors import compute_principal_axes
from geomjax.stats.pca.lanczos import compute_leading_axes, get_basis_size
from geomjax.stats.samples import (
    has_small_items,
    is_batch,
    normalise_weights,
    validate_batch,
)

DEFAULT_MAX_MODES = 100
MAX_EXACT_ELEMENTS = 2**23  # of all tangent vectors; a larger batch uses block Lanczos


class TangentPCA(Module):
    """A mean with its principal modes of variation.

    Attributes:
        manifold: The manifold of the points.
        mean: The point at which the tangent space is taken.
        modes: (K, dim) orthonormal tangent vectors. Beyond the data's rank, rows are zero.
        variances: (K,) variances along the modes, largest first, divided by the number of points.
        total_variance: The mean squared distance from the mean.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [2.0, 1.0], [4.0, 0.0], [6.0, 1.0]])
        >>> pca = gj.tangent_pca(gj.Euclidean(2), points)
        >>> np.allclose(pca.point(pca.scores(points)), points, atol=1e-5)
        True
    """

    manifold: Manifold
    mean: Point
    modes: Float[Array, "K dim"]
    variances: Float[Array, " K"]
    total_variance: Array

    @property
    def deviations(self) -> Array:
        """The (K,) standard deviations along the modes."""
        return safe_sqrt(self.variances)

    def leading(self, k: int) -> TangentPCA:
        """Return the PCA with only the first `k` modes."""
        modes, variances = jax.device_put((as_array(self.modes)[:k], as_array(self.variances)[:k]))
        return TangentPCA(self.manifold, self.mean, modes, variances, self.total_variance)

    def scores(self, points: Point) -> Array:
        """Return the (K,) or (N, K) coordinates of `points` along the modes."""
        return self.along_modes(self.tangents(points))

    def tangents(self, points: Point) -> Array:
        """Return the (dim,) or (N, dim) logarithms of `points` at the mean."""
        batched = is_batch(points, self.mean)
        return map_items(log_at, (self.manifold, self.mean), points, batched=batched)

    def along_modes(self, tangents: Array) -> Array:
        """Return the scores of (dim,) or (N, dim) `tangents` at the mean."""
        return project_onto_modes([tangents], self.modes)

    def point(self, scores: ArrayLike) -> Point:
        """Return the point or batch with (K,) or (N, K) `scores`. Omitted last scores are zero."""
        scores = as_floats(jnp.asarray(scores))
        if scores.ndim not in (1, 2) or scores.shape[-1] > len(self.modes):
            raise InputError(
                f"Expected scores of shape (K,) or (N, K) with K at most {len(self.modes)}, "
                f"got {scores.shape}."
            )
        tangents = _combine_modes(scores, self.modes[: scores.shape[-1]])
        return map_items(exp_at, (self.manifold, self.mean), tangents, batched=scores.ndim == 2)

    def sample_scores(self, key: Array, n: int | None = None) -> Array:
        """Draw (K,) scores, or (`n`, K), from the model's normal distribution with `key`."""
        shape = self.variances.shape if n is None else (n, *self.variances.shape)
        return jax.random.normal(key, shape, self.variances.dtype) * self.deviations

    def sample(self, key: Array, n: int | None = None) -> Point:
        """Draw one point, or a batch of `n`, with the random `key`."""
        return self.point(self.sample_scores(key, n))


def tangent_pca(
    manifold: Manifold,
    points: Point,
    n_modes: int | None = None,
    weights: Float[ArrayLike, " N"] | None = None,
) -> TangentPCA:
    """Compute the mean, and the principal components of the logarithms at the mean.

    This is linearised principal geodesic analysis (Fletcher et al., 2004). Each mode's sign gives
    the most extreme point a positive score; among points within 0.1%, the first decides. A large
    batch is streamed in a few passes, until the variances have a relative error below √ε.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points.
        n_modes: The number of modes. By default min(N - 1, dimension, 100).
        weights: (N,) non-negative weights, which are scaled to sum to 1. By default all are equal.

    Returns:
        A `TangentPCA`.

    Raises:
        InputError: If `n_modes` is out of range, or `weights` is invalid.
        ConvergenceError: If the mean or the modes do not converge.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [2.0, 1.0], [4.0, 0.0], [6.0, 1.0]])
        >>> round(float(gj.tangent_pca(gj.Euclidean(2), points).total_variance), 3)
        5.25
    """
    points = validate_batch(points)
    point_count = count_items(points)
    mode_count = validate_mode_count(n_modes, point_count, manifold.intrinsic_dim)
    if not has_small_items(points) or point_count * manifold.dim > MAX_EXACT_ELEMENTS:
        mean = find_mean_or_raise(manifold, points, weights)
        return compute_pca_at(manifold, mean, points, mode_count, weights)
    points, weights = pad_batch(points, normalise_weights(weights, points), manifold)
    padded_mode_count = validate_mode_count(n_modes, count_items(points), manifold.intrinsic_dim)
    solution = _fit_in_one_program(manifold, points, weights, padded_mode_count)
    pca = solution.value_or_raise("The mean", NO_MEAN_REMEDY)
    return pca if padded_mode_count == mode_count else pca.leading(mode_count)


@partial(CachedProgram, static_argnums=3)
def _fit_in_one_program(
    manifold: Manifold, points: Point, weights: Array, mode_count: int
) -> Solution[TangentPCA]:
    mean = frechet_mean(manifold, points, weights)
    return mean.with_value(compute_pca_at(manifold, mean.value, points, mode_count, weights))


def compute_pca_at(
    manifold: Manifold, mean: Point, points: Point, n_modes: int, weights: ArrayLike | None
) -> TangentPCA:
    """`tangent_pca`, given the mean."""
    tangents = LazyBatch(log_at, (manifold, mean), points)
    normalised = normalise_weights(weights, points)
    shape = count_items(points), manifold.dim
    is_large = prod(shape) > MAX_EXACT_ELEMENTS and min(shape) > get_basis_size(n_modes)
    with enter_mode(tangents, normalised):
        if is_large and can_stream(tangents, normalised):
            solution = compute_leading_axes(tangents, normalised, n_modes)
        else:
            axes = compute_principal_axes(load_batch(tangents), normalised, n_modes)
            axes = broadcast_if_distributed(points, axes)
            total = as_array(axes[2])
            report: Any = total < np.inf, np.int32(1), 0 * total
            solution = Solution(axes, *report)
        axes = solution.value_or_raise("The modes", "The samples hold NaN, or are isotropic noise.")
        return TangentPCA(manifold, mean, *jax.device_put(axes))


def validate_mode_count(n_modes: int | None, point_count: int, dim: int) -> int:
    """Return the number of modes to keep, after checking it against the maximal rank."""
    max_count = min(max(point_count - 1, 0), dim)
    if n_modes is None:
        return min(max_count, DEFAULT_MAX_MODES)
    if not np.issubdtype(np.asarray(n_modes).dtype, np.integer) or not 0 <= n_modes <= max_count:
        raise InputError(f"n_modes must be an integer from 0 to {max_count}, got {n_modes}.")
    return int(n_modes)


def exp_at(base: tuple[Manifold, Point], v: Array) -> Point:
    return base[0].exp(cast(base[1], v.dtype), v)


@CachedProgram
def project_onto_modes(blocks: list[Array], modes: Array) -> Array:
    """Return the scores of tangent vectors, given as consecutive blocks of their last axis."""
    if is_cpu_backend():  # which would copy each slice of the modes, and they are larger
        blocks = [jnp.concatenate(blocks, axis=-1)]
    offsets = np.cumsum([block.shape[-1] for block in blocks[:-1]], dtype=int)
    slices = jnp.split(cast(modes, blocks[0].dtype), offsets, axis=1)
    pairs = zip(blocks, slices, strict=True)
    return reduce(jnp.add, (contract_rows(_multiply_by_modes, *pair) for pair in pairs))


def _multiply_by_modes(tangents: Array, modes: Array) -> Array:
    # On a CPU, the product is up to 7x slower with the modes as its right operand.
    return materialise(matmul(modes, tangents.T)).T


@CachedProgram
def _combine_modes(scores: Array, modes: Array) -> Array:
    return contract_rows(matmul, scores, cast(modes, scores.dtype))
