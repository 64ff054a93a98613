"""95% intervals that allow for persons with several rows, and for cross-validation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from geomjax.errors import InputError

NORMAL_QUANTILE = 1.959964  # 97.5th percentile of the standard normal distribution


class Estimate(NamedTuple):
    """A value with its 95% confidence interval.

    Attributes:
        value: The point estimate.
        low: The lower limit.
        high: The upper limit.

    Examples:
        >>> f"{gj.Estimate(0.8, 0.7, 0.9):.1f}"
        '0.8 (95% interval 0.7 to 0.9)'
    """

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} (95% interval {self.low:{spec}} to {self.high:{spec}})"


def get_variance_inflation(cross_validated: bool) -> float:
    """Return the factor by which cross-validation can inflate a variance.

    Subject i contributes to the score of j and j to that of i, so under the null hypothesis each
    pair counts twice. With a strong signal, the factor is conservative.
    """
    return 2.0 if cross_validated else 1.0


def estimate_proportion(
    proportion: float, variance: Callable[[np.ndarray], np.ndarray]
) -> Estimate:
    """Return the score interval, as Wilson's: all θ within 1.96 standard errors evaluated at θ."""
    thetas = np.append(np.linspace(0, 1, 10_001), proportion)
    inside = thetas[(thetas - proportion) ** 2 <= NORMAL_QUANTILE**2 * variance(thetas)]
    return Estimate(float(proportion), float(inside.min()), float(inside.max()))


def estimate_mean(values: np.ndarray, person: np.ndarray, cross_validated: bool) -> Estimate:
    """Return the mean, with a t interval from the variance clustered by person (NaN for one)."""
    from scipy.special import stdtrit

    mean, count = float(values.mean()), len(np.unique(person))
    if count < 2:
        return Estimate(mean, np.nan, np.nan)
    error = (
        np.linalg.norm(np.bincount(person, values - mean))
        / len(values)
        * (count / (count - 1)) ** 0.5
    )
    margin = (
        float(stdtrit(count - 1, 0.975) * error) * get_variance_inflation(cross_validated) ** 0.5
    )
    return Estimate(mean, mean - margin, mean + margin)


def validate_scores(scores: ArrayLike, ndim: int = 1) -> np.ndarray:
    scores = np.asarray(scores, float)
    if scores.ndim != ndim or not scores.size:
        raise InputError(
            f"Expected scores of shape {'(N,)' if ndim == 1 else '(N, K)'}, got {scores.shape}."
        )
    if len(invalid := np.flatnonzero(~np.isfinite(scores.reshape(len(scores), -1)).all(axis=1))):
        raise InputError(f"Subject {invalid[0]} has no finite score. Exclude the subject.")
    return scores


def validate_classes(positive: ArrayLike, count: int, name: str) -> np.ndarray:
    positive = np.asarray(positive)
    if positive.dtype != bool or positive.shape != (count,):
        raise InputError(
            f"{name} must be {count} booleans, got {positive.dtype} of shape {positive.shape}. "
            "Compare first, as in `grade >= 2`."
        )
    if positive.all() or not positive.any():
        raise InputError(f"{name} is the same for all subjects, so there is nothing to compare.")
    return positive
