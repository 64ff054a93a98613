"""Sammon's mapping: a planar embedding that preserves distances, especially short ones."""

import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import host_only
from geomjax.analysis.intervals import validate_scores
from geomjax.solvers import Solution
from geomjax.stats.samples import sample_rows

ANCHORS = 400  # subjects to which distances are preserved; the cost is N times this
_TOLERANCE = 1e-7  # relative decrease of the stress at which L-BFGS stops


@host_only()
def sammon(scores: Float[ArrayLike, "N K"]) -> Solution[np.ndarray]:
    """Embed scores in the plane by Sammon's mapping (1969).

    The positions locally minimise the stress Σ (d - D)²/D over Σ D, for the distances D between
    scores and d in the plane. L-BFGS starts from the first two principal axes. With over 400
    subjects, only the distances to a seeded sample of 400 are used.

    Args:
        scores: (N, K) scores.

    Returns:
        A `Solution` whose value is the (N, 2) positions, and whose residual is the stress.

    Raises:
        InputError: If `scores` is not a finite matrix.

    Examples:
        >>> gj.sammon(np.random.default_rng(0).normal(size=(10, 4))).value.shape
        (10, 2)
    """
    from scipy.optimize import minimize
    from scipy.spatial.distance import cdist

    x = validate_scores(scores, 2)
    x, row_count = x - x.mean(axis=0), len(x)
    scale = np.linalg.norm(x) / row_count**0.5 or 1.0
    x, anchors = x / scale, sample_rows(np.ones(row_count), ANCHORS)
    target_distances = cdist(x, x[anchors])
    weights = np.divide(
        1,
        target_distances * target_distances.sum(),
        np.zeros_like(target_distances),
        where=target_distances > 1e-6,
    )

    def compute_stress(flat: np.ndarray) -> tuple[float, np.ndarray]:
        y = flat.reshape(row_count, 2)
        distances = cdist(y, y[anchors])
        errors = distances - target_distances
        coefficients = weights * errors
        value = float(np.vdot(coefficients, errors))
        coefficients /= np.maximum(distances, 1e-12, out=distances)
        gradient = coefficients.sum(axis=1)[:, None] * y - coefficients @ y[anchors]
        gradient[anchors] += coefficients.sum(axis=0)[:, None] * y[anchors] - coefficients.T @ y
        return value, 2 * gradient.ravel()

    axes = np.linalg.svd(x, full_matrices=False)[2][:2]
    start = np.pad(x @ axes.T, [(0, 0), (0, 2 - len(axes))])
    options = {"ftol": _TOLERANCE, "gtol": 1e-12, "maxiter": 5000}
    result = minimize(compute_stress, start.ravel(), method="L-BFGS-B", jac=True, options=options)
    report = (
        np.asarray(result.success or result.fun < _TOLERANCE),
        np.asarray(result.nit),
        np.asarray(result.fun),
    )
    return Solution(scale * result.x.reshape(row_count, 2), *report)  # ty: ignore[invalid-argument-type]
