"""Whether a fit of a model to observations is plausible, and the cause if it is not."""

from enum import IntEnum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.dtypes import matmul
from geomjax._core.validation import is_traced
from geomjax.solvers import Solution, dense

# The min log posterior ratio of the best pose to one that gives another shape. It is large
# because the observations are not independent. Halves of bones have 35 or more.
MIN_POSE_MARGIN = 12.0

# The most by which a mirror image may have the higher log posterior. Nearly symmetric structures
# reach 15 by chance.
MAX_MIRROR_GAIN = 20.0

_MAX_SCORE_RATIO = 3.0  # of the length of the standard scores to its 99th percentile


class FitFailure(IntEnum):
    """The cause of a failed fit."""

    NONE = 0
    NOT_CONVERGED = 1
    EXTREME_SCORES = 2
    POOR_FIT = 3
    AMBIGUOUS_POSE = 4
    MIRRORED = 5
    TOO_SMALL = 6
    OUTLIERS = 7
    LANDMARKS = 8


_CAUSES = {
    FitFailure.NONE: "",
    FitFailure.NOT_CONVERGED: "the optimisation did not converge",
    FitFailure.EXTREME_SCORES: (
        "the fitted scores are implausibly far from the mean; check the structure, its side and "
        "the unit"
    ),
    FitFailure.POOR_FIT: (
        "no plausible shape of the model fits it; check the structure, its side and the unit"
    ),
    FitFailure.AMBIGUOUS_POSE: (
        "its pose is ambiguous, because it fits the model about equally well in different poses; "
        "give landmarks or a larger part"
    ),
    FitFailure.MIRRORED: "its mirror image fits the model better; check its side",
    FitFailure.TOO_SMALL: "it is too small for the model; check the unit",
    FitFailure.OUTLIERS: (
        "most of it lies off the fitted shape; check the structure and the unit, and remove other "
        "structures"
    ),
    FitFailure.LANDMARKS: "its landmarks contradict its surface; check their labels and positions",
}


class FitSolution[Value](Solution[Value]):
    """A `Solution` whose value has a `failure`, which an error then names."""

    def value_or_raise(self, what: str = "The fit", remedy: str = "") -> Value:
        if not is_traced(self) and (cause := describe_failure(self.value.failure)):  # ty: ignore[missing-attribute]
            remedy = f"Cause: {cause}. {remedy}"
        return super().value_or_raise(what, remedy)


def describe_failure(codes: Any) -> str:
    """Return the cause for the first nonzero `FitFailure` in `codes`, or "" if there is none."""
    return _CAUSES[FitFailure(next(filter(None, np.ravel(codes).tolist()), 0))]


def has_extreme_scores(standard_scores: Any) -> Any:
    """Return whether (K,) scores, in standard deviations, are far outside their distribution.

    The limit is generous, because a fit makes up for missing modes with those that it has.
    """
    quantile = len(standard_scores) ** 0.5 + 1.65  # about the 99th percentile of their length
    return (standard_scores**2).sum() > (_MAX_SCORE_RATIO * quantile) ** 2


def estimate_residual_deviation(probes: Array) -> Array:
    """Estimate how far a coordinate of an unseen shape lies from the span of the modes.

    `probes` are the mean shape and the shapes one standard deviation along each of K modes. If
    N = K + 1 shapes have the variances λ, one of them lies at a squared distance of about
    N²/Σ(1/λ) from the span of the others. That is somewhat too large if modes were discarded.
    """
    if len(probes) == 1:
        return jnp.zeros((), probes.dtype)
    rows = (probes[1:] - probes[0]).reshape(len(probes) - 1, -1)
    variances = dense.eigh(matmul(rows, rows.T) / rows.shape[1])[0]
    return len(probes) / jnp.sqrt(jnp.sum(1 / jnp.where(variances > 0, variances, 0)))
