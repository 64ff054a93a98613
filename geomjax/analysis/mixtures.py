"""Mixtures of normal distributions, for scores that fall into clusters."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import multivariate_normal
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.module import Module
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.solvers import Solution

_MAX_COMPONENT_COUNT = 6  # the largest count that the BIC compares
_VARIANCE_FLOOR = 1e-4  # of each score's variance, added to every component's


class Mixture(Module):
    """A mixture of C normal distributions of K scores, in order of decreasing weight.

    Its methods are traceable.

    Attributes:
        weights: (C,) mixture weights, which sum to 1.
        means: (C, K) means, which `model.shape` converts to shapes.
        covariances: (C, K, K) covariances.
        bic: The Bayesian information criterion. Lower is better.

    Examples:
        >>> scores = np.random.default_rng(0).normal(size=(100, 2))
        >>> scores[:40] += 10
        >>> mixture = gj.fit_mixture(scores).value_or_raise()
        >>> mixture.memberships(scores).shape
        (100, 2)
    """

    weights: Float[Array, " C"]
    means: Float[Array, "C K"]
    covariances: Float[Array, "C K K"]
    bic: Array

    def log_density(self, scores: ArrayLike) -> Array:
        """Return the log probability density of (K,) or (N, K) `scores`."""
        return jax.nn.logsumexp(self._compute_log_joint(scores), axis=-1)

    def memberships(self, scores: ArrayLike) -> Array:
        """Return the (C,) or (N, C) posterior probabilities of the components for `scores`."""
        return jax.nn.softmax(self._compute_log_joint(scores), axis=-1)

    def sample(self, key: Array, n: int) -> Array:
        """Draw (`n`, K) scores with the random `key`."""
        component_key, normal_key = jax.random.split(key)
        components = jax.random.categorical(component_key, jnp.log(self.weights), shape=(n,))
        return jax.random.multivariate_normal(
            normal_key, self.means[components], self.covariances[components]
        )

    def _compute_log_joint(self, scores: ArrayLike) -> Array:
        scores = jnp.asarray(scores)
        if scores.shape[-1:] != self.means.shape[1:]:
            raise InputError(f"Expected {self.means.shape[1]} scores, got shape {scores.shape}.")
        log_densities = multivariate_normal.logpdf(
            scores[..., None, :], self.means, self.covariances
        )
        return jnp.log(self.weights) + log_densities


@host_only("The methods of the Mixture that it returns can be traced.")
def fit_mixture(
    scores: Float[ArrayLike, "N K"],
    n_components: int | None = None,
    *,
    seed: int = 0,
    max_steps: int = 1000,
) -> Solution[Mixture]:
    """Fit a Gaussian mixture by scikit-learn's expectation-maximisation, from five starts.

    Each component must hold at least K + 2 subjects, because the likelihood of fewer is unbounded.

    Args:
        scores: (N, K) scores. Pass only the leading modes.
        n_components: The number of components. By default the BIC chooses from 1 to 6.
        seed: The seed of the initialisations.
        max_steps: The maximum number of iterations.

    Returns:
        A `Solution` whose value is a `Mixture`. Its residual is the last gain in mean log-density.

    Raises:
        InputError: If a column is constant or not finite, or there are too few subjects.

    Examples:
        >>> scores = np.random.default_rng(0).normal(size=(100, 2))
        >>> scores[:40] += 10
        >>> mixture = gj.fit_mixture(scores).value_or_raise()
        >>> np.allclose(mixture.weights, [0.6, 0.4])
        True
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    scores = np.asarray(scores, float)
    if (
        scores.ndim != 2
        or not scores.size
        or not (np.isfinite(scores).all() and scores.std(axis=0).all())
    ):
        raise InputError("Expected (N, K) finite scores, of which each column varies.")
    (row_count, score_count), centre, deviations = (
        scores.shape,
        scores.mean(axis=0),
        scores.std(axis=0),
    )
    standardised, fits = (scores - centre) / deviations, []
    for count in range(1, _MAX_COMPONENT_COUNT + 1) if n_components is None else [n_components]:
        if 1 <= count <= row_count // (score_count + 2):
            fit = GaussianMixture(
                count,
                tol=1e-5,
                reg_covar=_VARIANCE_FLOOR,
                max_iter=max_steps,
                n_init=5,
                random_state=seed,
            )
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                fit.fit(standardised)
            if fit.weights_.min() * row_count > score_count + 1.5:
                fits.append(fit)
    if not fits:
        raise InputError(
            f"With {score_count} scores, each component needs {score_count + 2} of the "
            f"{row_count} subjects. Pass fewer "
            "scores, as in scores[:, :2], or reduce n_components."
        )
    best = min(fits, key=lambda fit: fit.bic(standardised))
    order, bic = (
        np.argsort(-best.weights_),
        best.bic(standardised) + 2 * row_count * np.log(deviations).sum(),
    )
    parameters = (
        best.weights_,
        centre + deviations * best.means_,
        np.outer(deviations, deviations) * best.covariances_,
    )
    mixture = Mixture(
        *(jnp.asarray(parameter[order]) for parameter in parameters), jnp.asarray(bic)
    )
    gain = np.abs(np.diff([-np.inf, *best.lower_bounds_])[-1])
    return Solution(mixture, *jax.device_put((best.converged_, best.n_iter_, gain)))
