"""The final shape of a fitted scan, its uncertainty, and the measures of its plausibility."""

from typing import NamedTuple

import jax
import numpy as np

from geomjax.mesh.geometry import compute_radius
from geomjax.mesh.processing.surface import Surface
from geomjax.models.fitting.plausibility import (
    MAX_MIRROR_GAIN,
    MIN_POSE_MARGIN,
    FitFailure,
    has_extreme_scores,
)
from geomjax.models.fitting.pose_search import LANDMARK_DEVIATION
from geomjax.models.fitting.reconstruction.detail import Detail, SurfaceMatches, fit_detail
from geomjax.models.fitting.reconstruction.posterior import compute_outlier_distance
from geomjax.models.fitting.reconstruction.prior import ShapePrior
from geomjax.models.fitting.reconstruction.scans import MIN_POINT_COUNT
from geomjax.models.fitting.reconstruction.stages import (
    Placement,
    ScanFit,
    assign_vertices,
    measure_step,
)

# Lengths are in the unit of `ShapePrior`.
_MIN_SCAN_RADIUS = 0.15
_MAX_RESIDUAL_RATIO = 2.0  # unseen shapes reach 1.5, and other bones have 2.2 or more
_MAX_NOISE = 0.1
_MAX_OUTLIER_FRACTION = 0.5
_MAX_LANDMARK_DISTANCE = 4 * LANDMARK_DEVIATION  # for the median landmark
# A mirror image whose surface is farther than this distance is not a symmetry of the structure,
# and may have only this much higher a log posterior.
_MIN_MIRROR_DISTANCE, _MAX_ASYMMETRIC_MIRROR_GAIN = 0.05, 5.0
# Deviations that are estimated from K modes give the errors heavier tails. As for Student's t, the
# quantiles grow by about 1 + this/K.
_TAIL_COEFFICIENT, _MIN_MODE_COUNT = 2.0, 4
# Residual ratios and their factors on the deviations. Ratios from 0.5 to 1 occur by chance. Smaller
# ones show that the model is more complete than the lower bounds of the prior assume.
_SMALL_RATIO_FACTORS = (0.25, 0.5), (0.55, 1.0)
_TWO_SIDED_QUANTILE, _ONE_SIDED_QUANTILE = 1.96, 1.645  # of the standard normal distribution at 95%


class Assessment(NamedTuple):
    """The fields of a `Reconstruction` that describe its vertices and its scan."""

    vertices: np.ndarray
    uncertainty: np.ndarray
    surface_uncertainty: np.ndarray
    distance: np.ndarray
    scan_distances: np.ndarray
    outlier_fraction: np.ndarray
    observed_fraction: np.ndarray
    failure: np.ndarray


def assess_fit(prior: ShapePrior, fit: ScanFit) -> Assessment:
    """Add the scan's detail to the fitted shape, and return it in the scan's coordinates."""
    state, vertex_count = fit.state, len(prior.labels)
    if not np.isfinite(state.vertices).all():
        return _create_empty_assessment(prior, fit)
    surface = prior.mean.with_vertices(state.vertices)
    correction = jax.tree.map(np.float64, state.transform)
    transforms = [correction.compose(placement.transform) for placement in fit.placements]
    limit = float(compute_outlier_distance(state.noise, prior.deviation))
    matches, outlier_fractions = [], []
    for part, transform in zip(fit.parts, transforms, strict=True):
        faces = prior.select_faces(part.label)
        faces = faces[fit.observations.is_present[prior.labels[faces[:, 0]]]]
        target = Surface(surface.vertices, faces)
        points, normals = transform.apply(part.points), transform.rotate(part.normals)
        closest = SurfaceMatches.from_points(target, points, normals)
        is_inlier = (np.abs(closest.distances) < limit) & closest.is_parallel & ~closest.is_beyond
        if is_inlier.sum() < MIN_POINT_COUNT / 2:
            return _create_empty_assessment(prior, fit)
        matches.append(SurfaceMatches(*(array[is_inlier] for array in closest)))
        outlier_fractions.append(1 - is_inlier.sum() / np.sum(~closest.is_beyond))
    inliers = SurfaceMatches(*map(np.concatenate, zip(*matches, strict=True)))
    cells = np.asarray(prior.model.shape_space.faces)
    is_mesh = all(part.is_mesh for part in fit.parts)
    detail = fit_detail(cells, vertex_count, inliers, limit, is_mesh)
    shape = surface.vertices + detail.heights[:, None] * surface.vertex_normals

    owners = assign_vertices(prior, fit.parts)
    vertices, distance = np.empty_like(shape), np.empty(vertex_count)
    for index, (part, transform) in enumerate(zip(fit.parts, transforms, strict=True)):
        vertices[owners == index] = transform.apply_inverse(shape[owners == index])
        distance[owners == index] = part.compute_distances(vertices[owners == index])
    scale = transforms[0].scale
    radii, half_widths = _compute_uncertainties(fit, surface.vertex_normals, detail)
    if is_mesh:  # where the scan is, the distance from the true surface is known
        half_widths = np.maximum(half_widths, scale * distance * (detail.point_counts > 0.5))
    distances = np.abs(detail.distances) / scale
    areas = surface.incidence @ surface.areas
    outlier_fraction = max(outlier_fractions)
    return Assessment(
        vertices,
        np.maximum(radii, half_widths) / scale,
        half_widths / scale,
        distance,
        np.array([distances.mean(), np.quantile(distances, 0.95)]),
        np.array(outlier_fraction),
        np.array(areas[detail.point_counts > 0].sum() / areas.sum()),
        np.array(_find_failure(prior, fit, outlier_fraction)),
    )


def _create_empty_assessment(prior: ShapePrior, fit: ScanFit) -> Assessment:
    count = len(prior.labels)
    shapes = (count, 3), count, count, count, 2, (), ()
    failure = FitFailure.TOO_SMALL if _is_too_small(prior, fit) else FitFailure.POOR_FIT
    return Assessment._make([*(np.full(shape, np.nan) for shape in shapes), np.array(failure)])


def _compute_uncertainties(
    fit: ScanFit, normals: np.ndarray, detail: Detail
) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% bounds of each vertex's error, and of its distance from the true surface."""
    factor = 1 + _TAIL_COEFFICIENT / max(len(fit.state.scores), _MIN_MODE_COUNT)
    ratio = float(fit.errors.residual_ratio)
    factor *= max(ratio, np.interp(ratio, *_SMALL_RATIO_FACTORS))
    covariances = factor**2 * fit.errors.covariances.astype(float)
    normal_variances = np.einsum("vi,vij,vj->v", normals, covariances, normals)
    surface_variances = 1 / (1 / (normal_variances + detail.variance) + detail.precisions)
    # Satterthwaite's approximation of a squared length by a scaled χ², and Wilson and Hilferty's
    # of its quantile.
    traces = np.trace(covariances, axis1=1, axis2=2)
    spreads = 2 / 9 * np.sum(covariances**2, axis=(1, 2)) / traces**2
    radii = np.sqrt(traces * (1 - spreads + _ONE_SIDED_QUANTILE * np.sqrt(spreads)) ** 3)
    return radii, _TWO_SIDED_QUANTILE * np.sqrt(surface_variances)


def _find_failure(prior: ShapePrior, fit: ScanFit, outlier_fraction: float) -> FitFailure:
    """Return the most specific cause that applies."""
    state, ratio = fit.state, float(fit.errors.residual_ratio)
    mirrored = [placement for placement in fit.placements if _fits_better_mirrored(placement)]
    # The search assumes typical residuals, so it overstates its margin if they are larger.
    margin = min(placement.margin for placement in fit.placements) / max(ratio, 1) ** 2
    checks = {
        FitFailure.TOO_SMALL: _is_too_small(prior, fit),
        FitFailure.LANDMARKS: _measure_landmark_distance(fit) > _MAX_LANDMARK_DISTANCE,
        FitFailure.MIRRORED: any(p.mirror_pose_margin > MIN_POSE_MARGIN for p in mirrored),
        FitFailure.OUTLIERS: outlier_fraction > _MAX_OUTLIER_FRACTION,
        FitFailure.POOR_FIT: not (ratio < _MAX_RESIDUAL_RATIO and state.noise < _MAX_NOISE),
        FitFailure.EXTREME_SCORES: has_extreme_scores(state.scores),
        FitFailure.AMBIGUOUS_POSE: bool(mirrored) or not margin > MIN_POSE_MARGIN,
        FitFailure.NOT_CONVERGED: not measure_step(prior, state) <= 1,
    }
    return next((failure for failure, applies in checks.items() if applies), FitFailure.NONE)


def _fits_better_mirrored(placement: Placement) -> bool:
    is_symmetric = placement.mirror_distance < _MIN_MIRROR_DISTANCE
    limit = MAX_MIRROR_GAIN if is_symmetric else _MAX_ASYMMETRIC_MIRROR_GAIN
    return -placement.mirror_margin > limit


def _is_too_small(prior: ShapePrior, fit: ScanFit) -> bool:
    radius = max(compute_radius(part.points) for part in fit.parts)
    return prior.model.shape_space.keeps_size and radius < _MIN_SCAN_RADIUS * prior.unit


def _measure_landmark_distance(fit: ScanFit) -> float:
    if not (landmarks := fit.observations.landmarks).weights.any():
        return 0
    offsets = fit.state.transform.apply(landmarks.points) - fit.state.vertices[landmarks.indices]
    return float(np.median(np.linalg.norm(offsets, axis=1)[landmarks.weights > 0]))
