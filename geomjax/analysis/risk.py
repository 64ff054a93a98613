"""The association of a score with a binary outcome: the Mann-Whitney test and logistic risk."""

from contextlib import suppress
from math import erfc
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import host_only
from geomjax.analysis.intervals import (
    NORMAL_QUANTILE,
    Estimate,
    estimate_proportion,
    get_variance_inflation,
    validate_classes,
    validate_scores,
)
from geomjax.errors import InputError
from geomjax.solvers import Solution
from geomjax.solvers.iterate import iterate_on_host
from geomjax.stats.inference.persons import index_persons

# Firth's estimate is used if the unpenalised slope's standard error is this many times larger.
_MAX_ERROR_RATIO = 1.5


class Separation(NamedTuple):
    """The Mann-Whitney comparison of two groups.

    Attributes:
        auc: The probability that a positive subject scores higher than a negative one.
        p_value: The two-sided p-value for an AUC of ½, by the normal approximation.

    Examples:
        >>> scores, positive = np.arange(6.0), np.array([0, 0, 1, 0, 1, 1], bool)
        >>> result = gj.separation(scores, positive)
        >>> result.auc.low < result.auc.value < result.auc.high
        True
    """

    auc: Estimate
    p_value: float


class Risk(NamedTuple):
    """A logistic regression whose log odds are `coefficients` · (1, score).

    Attributes:
        coefficients: The intercept and the slope.
        covariance: The (2, 2) covariance of the coefficients.
        penalised: Whether Firth's penalty was used, because the score separates the outcomes
            completely or nearly, and the maximum likelihood slope is infinite or unstable.
        separation: The comparison of the subjects with and without the outcome.
        scores: The (N,) training scores.
        outcome: The (N,) training outcomes.

    Examples:
        >>> scores, positive = np.arange(6.0), np.array([0, 0, 1, 0, 1, 1], bool)
        >>> gj.fit_risk(scores, positive).at([0.0, 5.0]).shape
        (3, 2)
    """

    coefficients: Float[np.ndarray, " 2"]
    covariance: Float[np.ndarray, "2 2"]
    penalised: bool
    separation: Separation
    scores: Float[np.ndarray, " N"]
    outcome: Bool[np.ndarray, " N"]

    @property
    def odds_ratio(self) -> Estimate:
        """The odds ratio per unit of the score."""
        margins = NORMAL_QUANTILE * np.sqrt(self.covariance[1, 1]) * np.array([0, -1, 1])
        with np.errstate(over="ignore"):
            return Estimate(*np.exp(self.coefficients[1] + margins).tolist())

    def at(self, scores: ArrayLike) -> np.ndarray:
        """Return the (3, ...) risk at `scores`, and its lower and upper 95% limits."""
        x = np.stack(np.broadcast_arrays(1.0, np.asarray(scores, float)), axis=-1)
        log_odds = x @ self.coefficients
        margin = NORMAL_QUANTILE * np.sqrt(np.sum(x @ self.covariance * x, axis=-1))
        return _compute_logistic(np.array([log_odds, log_odds - margin, log_odds + margin]))


@host_only()
def separation(
    scores: Float[ArrayLike, " N"],
    positive: Bool[ArrayLike, " N"],
    *,
    persons: Any = None,
    cross_validated: bool = True,
) -> Separation:
    """Compute the area under the ROC curve, with its interval and the Mann-Whitney p-value.

    Args:
        scores: (N,) held-out scores, or scores of subjects that did not define the score.
        positive: (N,) booleans.
        persons: (N,) identifiers of the persons, whose rows are not independent.
        cross_validated: Whether the scores are cross-validated, which doubles the variance. Pass
            False for subjects that took no part in defining the score.

    Returns:
        A `Separation`.

    Raises:
        InputError: If a score is not finite, or `positive` is not boolean or is constant.

    Examples:
        >>> scores, positive = np.arange(6.0), np.array([0, 0, 1, 0, 1, 1], bool)
        >>> round(gj.separation(scores, positive).auc.value, 3)
        0.889
    """
    scores = validate_scores(scores)
    positive = validate_classes(positive, len(scores), "positive")
    person, positive_count, negative_count = (
        index_persons(persons, len(scores)),
        positive.sum(),
        (~positive).sum(),
    )

    placements = _compute_fraction_below(scores[positive], scores[~positive])
    influence, auc = np.empty(len(scores)), placements.mean()
    influence[positive] = (placements - auc) / positive_count
    influence[~positive] = (
        1 - _compute_fraction_below(scores[~positive], scores[positive]) - auc
    ) / negative_count
    clustering = len(scores) / (person.max() + 1)  # the design effect's upper bound
    if influence.any():
        clustering = max(np.sum(np.bincount(person, influence) ** 2) / np.sum(influence**2), 1)
    factor = (
        clustering * get_variance_inflation(cross_validated) / (positive_count * negative_count)
    )

    def compute_variance(a: Any) -> Any:
        """Return Hanley and McNeil's variance, symmetrised. At ½ it equals Mann and Whitney's."""
        return (
            factor
            * a
            * (1 - a)
            * (1 + ((positive_count + negative_count) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a)))
        )

    return Separation(
        estimate_proportion(auc, compute_variance),
        erfc(abs(auc - 0.5) / (2 * compute_variance(0.5)) ** 0.5),
    )


@host_only()
def fit_risk(
    scores: Float[ArrayLike, " N"],
    outcome: Bool[ArrayLike, " N"],
    *,
    persons: Any = None,
    cross_validated: bool = True,
) -> Risk:
    """Fit a logistic regression of a binary outcome on a score.

    Args:
        scores: (N,) held-out scores, or scores of subjects that did not define the score.
        outcome: (N,) booleans.
        persons: (N,) identifiers of the persons, whose rows are not independent.
        cross_validated: Whether the scores are cross-validated, which doubles the variance. Pass
            False for subjects that took no part in defining the score.

    Returns:
        A `Risk`.

    Raises:
        InputError: If `scores` or `outcome` is constant, or a score is not finite.
        ConvergenceError: If the regression does not converge.

    Examples:
        >>> scores, positive = np.arange(6.0), np.array([0, 0, 1, 0, 1, 1], bool)
        >>> gj.fit_risk(scores, positive).odds_ratio.value > 1
        True
    """
    scores = validate_scores(scores)
    outcome = validate_classes(outcome, len(scores), "outcome")
    if not np.ptp(scores):
        raise InputError("All subjects have the same score, so the risk cannot be regressed on it.")
    standardise = np.array([[1, -scores.mean() / scores.std()], [0, 1 / scores.std()]])
    x = np.column_stack([np.ones(len(scores)), scores]) @ standardise
    beta = _fit_logistic(x, outcome, penalised=True).value_or_raise(
        "The logistic regression", "Check the scores for extreme values."
    )
    penalised = True
    case_scores, control_scores = scores[outcome], scores[~outcome]
    if case_scores.min() < control_scores.max() and case_scores.max() > control_scores.min():
        with suppress(np.linalg.LinAlgError):  # the information vanishes near separation
            unpenalised = _fit_logistic(x, outcome, penalised=False)
            variances = [
                _linearise(x, outcome, b, False)[0][1, 1] for b in (unpenalised.value, beta)
            ]
            if unpenalised.converged and 0 < variances[0] <= _MAX_ERROR_RATIO**2 * variances[1]:
                beta, penalised = unpenalised.value, False
    person = index_persons(persons, len(scores))
    inverse, gradients = _linearise(x, outcome, beta, penalised)
    by_person = np.array([np.bincount(person, column) for column in gradients.T])
    sandwich = inverse @ by_person @ by_person.T @ inverse
    covariance = sandwich if persons is not None and sandwich[1, 1] > inverse[1, 1] else inverse
    covariance = standardise @ covariance @ standardise.T * get_variance_inflation(cross_validated)
    comparison = separation(scores, outcome, persons=persons, cross_validated=cross_validated)
    return Risk(standardise @ beta, covariance, penalised, comparison, scores, outcome)


def _fit_logistic(x: np.ndarray, outcome: np.ndarray, penalised: bool) -> Solution[np.ndarray]:
    """Maximise the likelihood, with Firth's penalty if `penalised`, by damped Newton steps."""

    def step(beta: np.ndarray) -> tuple[np.ndarray, float]:
        inverse, gradients = _linearise(x, outcome, beta, penalised)
        update = inverse @ gradients.sum(axis=0)
        relative_update = np.abs(update).max() / (1 + np.abs(beta).max())
        return beta + update / max(2 * relative_update, 1) * (
            0.5 if penalised else 1
        ), relative_update

    return iterate_on_host(step, np.zeros(2), 1e-10, 500)


def _linearise(
    x: np.ndarray, outcome: np.ndarray, beta: np.ndarray, penalised: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverse information at `beta`, and each row's term of the gradient."""
    risk = _compute_logistic(x @ beta)
    inverse = np.linalg.inv(x.T * (risk * (1 - risk)) @ x)
    leverage = risk * (1 - risk) * np.sum(x @ inverse * x, axis=1)
    return inverse, (outcome - risk + penalised * leverage * (0.5 - risk))[:, None] * x


def _compute_fraction_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the fraction of `others` below each of `values`. A tie counts as half."""
    others = np.sort(others)
    return (others.searchsorted(values) + others.searchsorted(values, "right")) / (2 * len(others))


def _compute_logistic(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))
