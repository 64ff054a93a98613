"""Probabilistic PCA: a normal distribution in the tangent space at the mean."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from geomjax._core.dtypes import matmul
from geomjax._core.module import Module
from geomjax._core.validation import is_traced, validate_positive
from geomjax.batching import map_items
from geomjax.batching.modes import as_array
from geomjax.errors import InputError
from geomjax.manifolds import Point
from geomjax.stats.pca.tangent import TangentPCA, validate_mode_count
from geomjax.stats.samples import is_batch

_DEFAULT_VARIANCE_FRACTION = 0.95  # that the modes explain by default
_MIN_NOISE_FRACTION = 1e-4  # of the variance, which the default modes leave as noise


class ProbabilisticPCA(Module):
    """A normal distribution in the tangent space at the mean.

    Attributes:
        pca: The mean, the modes and the variances along them.
        noise_variance: The variance in every direction orthogonal to the modes.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2))
        >>> model = gj.probabilistic_pca(gj.tangent_pca(gj.Euclidean(2), points), 1)
        >>> model.log_likelihood(points).shape
        (20,)
    """

    pca: TangentPCA
    noise_variance: Array

    def log_likelihood(self, points: Point) -> Array:
        """Return the log-density of the tangent vector of each of `points`, or of one point."""
        return map_items(
            _compute_log_density, self, points, batched=is_batch(points, self.pca.mean)
        )

    def posterior(self, points: Point) -> tuple[Array, Array]:
        """Return the posterior mean and (K,) variances of the noise-free scores of `points`."""
        shrinkage = 1 - self.noise_variance / jnp.maximum(self.pca.variances, self.noise_variance)
        return self.pca.scores(points) * shrinkage, self.noise_variance * shrinkage


def probabilistic_pca(
    pca: TangentPCA, n_modes: int | None = None, noise_variance: ArrayLike | None = None
) -> ProbabilisticPCA:
    """Fit Tipping and Bishop's probabilistic PCA by maximum likelihood.

    Args:
        pca: A `TangentPCA`, such as `model.pca`.
        n_modes: The number of modes to keep. By default, those that explain 95% of the variance,
            but never all modes of nonzero variance.
        noise_variance: By default, the remaining variance divided by the remaining dimension.

    Returns:
        A `ProbabilisticPCA`.

    Raises:
        InputError: If `n_modes` is out of range, or leaves no variance for the noise.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2))
        >>> model = gj.probabilistic_pca(gj.tangent_pca(gj.Euclidean(2), points), 1)
        >>> bool(model.noise_variance <= model.pca.variances[0])
        True
    """
    if not isinstance(pca, TangentPCA):
        raise InputError(
            f"pca must be a TangentPCA, such as `model.pca`, got {type(pca).__name__}."
        )
    if n_modes is None:
        if is_traced(pca):
            raise InputError("n_modes is required under jit, vmap or grad.")
        cumulative = np.cumsum(np.asarray(pca.variances, float))
        remaining_fractions = 1 - cumulative / (float(pca.total_variance) or 1)
        required_count = np.sum(remaining_fractions > 1 - _DEFAULT_VARIANCE_FRACTION) + 1
        n_modes = int(min(required_count, np.sum(remaining_fractions > _MIN_NOISE_FRACTION)))
    mode_count = validate_mode_count(n_modes, len(pca.modes) + 1, pca.manifold.intrinsic_dim - 1)
    leading = pca.leading(mode_count)
    if noise_variance is not None:
        return ProbabilisticPCA(leading, validate_positive("noise_variance", noise_variance))
    total = as_array(pca.total_variance)
    residual = total - as_array(leading.variances).sum()
    if not is_traced(residual) and not residual > 100 * jnp.finfo(residual.dtype).eps * total:
        raise InputError(
            f"{mode_count} modes leave no variance for the noise. Reduce n_modes, or give "
            "noise_variance."
        )
    return ProbabilisticPCA(
        leading, jax.device_put(residual / (pca.manifold.intrinsic_dim - mode_count))
    )


def _compute_log_density(model: ProbabilisticPCA, q: Point) -> Array:
    pca, noise = model.pca, model.noise_variance
    tangent = pca.manifold.log(pca.mean, q)
    scores, variances = pca.along_modes(tangent), jnp.maximum(pca.variances, noise)
    residual = tangent - matmul(scores, pca.modes)
    mode_term = jnp.sum(scores**2 / variances + jnp.log(2 * jnp.pi * variances))
    noise_dimension = pca.manifold.intrinsic_dim - len(scores)
    return (
        -(mode_term + jnp.sum(residual**2) / noise + noise_dimension * jnp.log(2 * jnp.pi * noise))
        / 2
    )
