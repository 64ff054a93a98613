"""A robust regression of each joint's pose on the shape, regularised by leave-one-out errors.

A cohort has few subjects for its modes, so the regression only corrects the slopes that keep the
joint's sides together, and only as far as that predicts subjects that it has not seen.
"""

from typing import Any, NamedTuple

import numpy as np

from geomjax.models.robust import MIN_TRAINING_SHAPES, OUTLIER_THRESHOLD, estimate_distribution
from geomjax.spaces.articulation.model import PoseRegression, transform_distances

_RIDGES = np.geomspace(1e3, 1e-5, 17)  # relative to the largest eigenvalue of the Gram matrix
_MIN_GAIN = 1.25  # factor by which omitting the contact slopes must reduce the squared error
_CHANCE_GAIN = 20  # with N subjects, a regression must reduce it by the factor 1 + this/N
_MIN_DEVIATION = 3e-3  # of a residual twist: in radians, and in radii of a body
_SHRINKAGE = 1.0  # subjects' worth of an isotropic prior on the covariance of the residuals
_MIN_SPREAD = 0.2  # of the transformed distances, relative to their median
_INITIAL_FRACTION = 0.75  # of the subjects: those nearest to the median pose start the fit
_MAX_REFITS = 4
_MAX_REFERENCE_DISTANCE = 0.5  # Mahalanobis distance within which the reference's pose is kept


class _JointFit(NamedTuple):
    slopes: np.ndarray
    intercept: np.ndarray
    coupling: np.ndarray
    precision: np.ndarray
    centre: float
    spread: float


def fit_pose_regression(
    displacements: np.ndarray, twists: np.ndarray, contact_slopes: np.ndarray
) -> tuple[PoseRegression, np.ndarray]:
    """Regress (N, E, 6) `twists` on (N, 3 P) `displacements`, without the outliers.

    Returns:
        The regression, and the (N,) mask of the subjects that are not outliers.
    """
    results = [
        _fit_joint(displacements, joint_twists, slopes)
        for joint_twists, slopes in zip(twists.swapaxes(0, 1), contact_slopes, strict=True)
    ]
    fits, masks = zip(*results, strict=True)
    fields: Any = map(np.array, zip(*fits, strict=True))
    return PoseRegression(*fields), np.all(masks, axis=0)


def _fit_joint(
    x: np.ndarray, y: np.ndarray, contact_slopes: np.ndarray
) -> tuple[_JointFit, np.ndarray]:
    """Several outliers would hide each other, so the first fit uses only the central subjects."""
    if len(x) < MIN_TRAINING_SHAPES:
        intercept = np.mean(y - x @ contact_slopes.T, axis=0)
        fit = _JointFit(contact_slopes, intercept, np.zeros((3, 3)), np.zeros((6, 6)), 0, 1)
        return fit, np.ones(len(x), bool)
    distances = _compute_projection_depths(y - x @ contact_slopes.T)
    count = max(int(np.ceil(_INITIAL_FRACTION * len(x))), MIN_TRAINING_SHAPES - 1)
    is_inlier = distances <= np.sort(distances)[count - 1]
    for _ in range(_MAX_REFITS):
        fit, z_scores = _fit_inliers(x, y, contact_slopes, is_inlier)
        previous, is_inlier = is_inlier, z_scores <= OUTLIER_THRESHOLD
        if (previous == is_inlier).all():
            break
    return fit, is_inlier


def _compute_projection_depths(residuals: np.ndarray) -> np.ndarray:
    """Return each row's largest robust z-score, over the directions that best isolate any row."""
    centred = residuals - residuals.mean(axis=0)
    directions = np.linalg.solve(_shrink(centred.T @ centred, len(centred)), centred.T)
    projections = centred @ directions / np.maximum(np.linalg.norm(directions, axis=0), 1e-300)
    centres, spreads = estimate_distribution(projections, _MIN_DEVIATION)
    return np.max(np.abs(projections - centres) / spreads, axis=1)


def _fit_inliers(
    x: np.ndarray, y: np.ndarray, contact_slopes: np.ndarray, is_inlier: np.ndarray
) -> tuple[_JointFit, np.ndarray]:
    """Return the fit, and each subject's z-score by a fit without that subject."""
    inputs, outputs = x[is_inlier], y[is_inlier]
    # Bodies that only lie near each other need not follow each other's shape.
    (slopes, errors), (free_slopes, free_errors) = (
        _fit_ridge(inputs, outputs - inputs @ prior.T)
        for prior in (contact_slopes, 0 * contact_slopes)
    )
    slopes = slopes + contact_slopes
    log_gain = np.subtract(
        *(np.linalg.slogdet(_shrink(e.T @ e, len(e)))[1] for e in (errors, free_errors))
    )
    if log_gain > 6 * np.log(_MIN_GAIN):
        slopes, errors = free_slopes, free_errors
    intercept = np.mean(outputs - inputs @ slopes.T, axis=0)

    residuals = y - x @ slopes.T - intercept
    residuals[is_inlier] = errors
    own_terms = residuals[:, :, None] * residuals[:, None] * is_inlier[:, None, None]
    scatter = errors.T @ errors
    covariances = _shrink(scatter - own_terms, len(errors) - is_inlier[:, None, None])
    squares = np.vecdot(residuals, np.linalg.solve(covariances, residuals[..., None])[..., 0])
    distances = transform_distances(squares)
    # Where the poses hardly vary, the floor of the covariance sets the scale.
    centre = max(np.median(distances), 1)
    spread = float(estimate_distribution(distances, _MIN_SPREAD * centre)[1])

    covariance = _shrink(scatter, len(errors))
    precision = np.linalg.inv(covariance)
    coupling = np.linalg.solve(covariance[:3, :3], covariance[:3, 3:]).T
    intercept *= intercept @ precision @ intercept > _MAX_REFERENCE_DISTANCE**2
    fit = _JointFit(slopes, intercept, coupling, precision, centre, spread)
    return fit, (distances - centre) / spread


def _shrink(scatter: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """Return the regularised covariances of (..., 6, 6) sums of `count` outer products."""
    variance = np.trace(scatter, axis1=-2, axis2=-1)[..., None, None] / (6 * count)
    return scatter / count + (_SHRINKAGE * variance / count + _MIN_DEVIATION**2) * np.eye(6)


def _fit_ridge(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes and the leave-one-out errors. Each principal axis of `y` has a ridge."""
    contrasts = np.linalg.svd(np.ones((1, len(x))))[2][1:].T  # they remove the intercept
    x, y = contrasts.T @ x, contrasts.T @ y
    values, vectors = np.linalg.eigh(x @ x.T)
    axes = np.linalg.eigh(y.T @ y)[1]
    ridges = _RIDGES[:, None] * max(values[-1], _MIN_DEVIATION**2 * x.shape[1])
    inverses, basis = 1 / (np.maximum(values, 0) + ridges), contrasts @ vectors
    coefficients = inverses[:, :, None] * (vectors.T @ y @ axes)
    errors = basis @ coefficients / (inverses @ basis.T**2)[:, :, None]
    totals = np.square(errors).sum(axis=1)
    # Regress an axis only if that clearly beats its mean, and then with the best ridge.
    is_better = totals[0] > (1 + _CHANCE_GAIN / len(basis)) * totals.min(axis=0)
    best = np.where(is_better, totals.argmin(axis=0), 0)
    selected = best, slice(None), np.arange(6)
    return axes @ coefficients[selected] @ vectors.T @ x, (axes @ errors[selected]).T
