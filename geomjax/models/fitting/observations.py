"""Fitting a model to observed landmarks, or to points on a surface."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, Int

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import cast, safe_sqrt
from geomjax._core.nan_masking import mask_failed_gradients
from geomjax._core.validation import is_traced, validate_positive
from geomjax.batching import get_item
from geomjax.batching.modes import as_array
from geomjax.errors import InputError
from geomjax.mesh.correspondence import split_origin
from geomjax.mesh.mesh import as_coordinates
from geomjax.mesh.processing.point_distances import compute_squared_distances, partition_faces
from geomjax.mesh.topology import extract_surface
from geomjax.models.fitting.optimisation import (
    ShapeFit,
    centre_model,
    decode_probe_shapes,
    fit_with_probes,
    validate_model,
)
from geomjax.models.fitting.plausibility import (
    MAX_MIRROR_GAIN,
    MIN_POSE_MARGIN,
    FitFailure,
    FitSolution,
    estimate_residual_deviation,
    has_extreme_scores,
)
from geomjax.models.fitting.pose_search import SEARCH_SAMPLE_COUNT, SearchSurface, search_pose
from geomjax.models.fitting.poses import PoseLike, compute_rms_radius, validate_pose
from geomjax.models.fitting.surface_samples import BarycentricSamples, measure_surface_radius
from geomjax.models.shape_model import ShapeModel
from geomjax.registration.icp import IcpSurface
from geomjax.registration.transforms import SimilarityTransform, fit_similarity
from geomjax.solvers import Solution

_DEFAULT_NOISE = 0.01  # as a fraction of the mean shape's root mean square radius
_MIN_NOISE = 1000  # in units of machine epsilon times that radius
# Of the root mean square residual to that which the noise and the missing modes explain.
_MAX_RESIDUAL_RATIO = 2.5


class _Data(NamedTuple):
    """A Gaussian `loss` of `residual_count` terms, whose targets had `origin` subtracted."""

    loss: Partial | None
    noise: Array
    residual_count: int
    origin: Array


class _Start(NamedTuple):
    """The initial pose and standard scores, and the `FitFailure` of the search for them."""

    pose: SimilarityTransform
    scores: Array | None = None
    failure: Any = 0


def fit_landmarks(
    model: ShapeModel,
    indices: Int[ArrayLike, " L"],
    positions: Float[ArrayLike, "L d"],
    noise: ArrayLike | None = None,
    *,
    max_steps: int = 500,
) -> Solution[ShapeFit]:
    """Find the most probable shape and pose, given observed positions of some vertices.

    Args:
        model: The shape model, in a space whose shapes are vertices.
        indices: The (L,) indices of the observed vertices.
        positions: Their (L, d) positions, in any pose. L must be at least d.
        noise: The standard deviation of each coordinate. By default, 1% of the mean shape's root
            mean square radius.
        max_steps: The maximum number of evaluations of the loss.

    Returns:
        A `Solution` whose value is a `ShapeFit` in the coordinates of `positions`. If the scores
        or the residuals are implausibly large, `converged` is false and `value.cause` says why.

    Raises:
        InputError: If `model` has no vertices, there are too few positions, a position is not
            finite, an index is out of range, or `noise` is not positive.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> fit = gj.fit_landmarks(model, np.arange(0, 150, 10), cohort.vertices[1, ::10]).value
        >>> fit.vertices.shape
        (150, 3)
    """
    space = validate_model(model)
    targets, origin = _prepare_points(model, "positions", positions)
    index_array, vertex_count = as_array(indices), len(model.mean_shape)
    is_valid = index_array.dtype.kind in "iu" and index_array.shape == (len(targets),)
    if is_valid and not is_traced(index_array):
        is_valid = index_array.min() >= 0 and index_array.max() < vertex_count
    if not is_valid:
        raise InputError(
            f"indices must have one integer from 0 to {vertex_count - 1} for each of "
            f"{len(targets)} positions."
        )
    pose = _fit_initial_pose(model.mean_shape, index_array, targets, not space.keeps_size)
    noise = _resolve_noise(model, noise, pose.scale)
    loss = Partial(_compute_landmark_loss, index_array, targets, noise)
    data = _Data(loss, noise, targets.size, origin)
    return _fit_data(model, _decode_probes(model), data, _Start(pose), max_steps)


def fit_points(
    model: ShapeModel,
    points: Float[ArrayLike, "P 3"],
    noise: ArrayLike | None = None,
    *,
    pose: PoseLike | None = None,
    max_steps: int = 500,
) -> Solution[ShapeFit]:
    """Find the most probable shape and pose, given points on its surface without correspondence.

    The loss is Gaussian. For a raw scan with stray points, use `models.reconstruct_shape`.

    Args:
        model: A shape model of triangle or tetrahedral meshes.
        points: (P, 3) points on the surface. P must be at least 3.
        noise: The standard deviation of their distances from the surface. By default, 1% of the
            mean shape's root mean square radius.
        pose: The initial rotation and translation of the mean shape, optionally followed by a
            scale. If None, a global search finds it, for any part of the surface.
        max_steps: The maximum number of evaluations of the loss.

    Returns:
        A `Solution` whose value is a `ShapeFit` in the coordinates of `points`. If the fit is
        implausible, or the search finds no unique pose, `converged` is false and `value.cause`
        says why.

    Raises:
        InputError: If `model` has no surface or is a traced model of tetrahedra, there are too few
            points, a point is not finite, or `noise` or `pose` is invalid.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> gj.fit_points(model, cohort.vertices[1, ::2]).value.vertices.shape
        (150, 3)
    """
    faces = validate_model(model).faces
    targets, origin = _prepare_points(model, "points", points)
    mean = lax.stop_gradient(model.mean_shape)
    if not len(faces):
        raise InputError("A model of landmarks has no surface. Use `fit_landmarks`.")
    if faces.shape[1] == 4:
        if is_traced((mean, faces)):
            raise InputError(
                "A model of tetrahedra must be concrete: its surface is extracted on the host."
            )
        faces = jnp.asarray(extract_surface(np.asarray(mean), np.asarray(faces)))
    probes = _decode_probes(model)
    if pose is None:
        operands = lax.stop_gradient((targets, origin, mean))
        start = _search_start(probes, faces, *operands, model.shape_space.keeps_size)
    else:
        given = cast(validate_pose(pose, mean.shape[1]), mean.dtype)
        start = _Start(given._replace(translation=given.translation - origin))
    noise = _resolve_noise(model, noise, start.pose.scale)
    loss = Partial(_compute_surface_loss, partition_faces(mean, faces), targets, noise)
    return _fit_data(model, probes, _Data(loss, noise, len(targets), origin), start, max_steps)


def clamp_noise(noise: Any, radius: Array) -> Array:
    """Bound `noise` from below, so that the loss of rounding errors cannot outweigh the prior."""
    return jnp.maximum(noise, _MIN_NOISE * jnp.finfo(radius.dtype).eps * radius)


def _prepare_points(model: ShapeModel, name: str, points: ArrayLike) -> tuple[Array, Array]:
    """Validate the parameter `name`. Return its centred points and their centroid."""
    points, d = as_coordinates(points), model.mean_shape.shape[1]
    if points.shape[1:] != (d,) or len(points) < d:
        raise InputError(
            f"{name} must have the shape (P, {d}) with at least {d} points, got {points.shape}."
        )
    if not is_traced(points):
        is_finite = np.isfinite(np.asarray(points)).all(axis=1)
        if not is_finite.all():
            raise InputError(f"{name}[{is_finite.argmin()}] is not finite. Remove that point.")
    return cast(split_origin(points), model.mean_shape.dtype)


@jax.jit(static_argnums=3)
def _fit_initial_pose(
    mean_shape: Array, indices: Array, targets: Array, with_scale: bool
) -> SimilarityTransform:
    pairs = lax.stop_gradient((mean_shape[indices], targets))
    return fit_similarity(*pairs, jnp.ones_like(targets[:, 0]), with_scale)


def _resolve_noise(model: ShapeModel, noise: ArrayLike | None, scale: Any) -> Array:
    noise = None if noise is None else validate_positive("noise", noise)
    return _compute_noise(model.mean_shape, noise, scale)


@jax.jit
def _compute_noise(mean_shape: Array, noise: Array | None, scale: Any) -> Array:
    radius = scale * compute_rms_radius(mean_shape)
    noise = _DEFAULT_NOISE * radius if noise is None else noise
    return cast(clamp_noise(noise, radius), mean_shape.dtype)


def _decode_probes(model: ShapeModel) -> Array:
    return decode_probe_shapes(centre_model(lax.stop_gradient(model)), len(model.variances))


@jax.jit(static_argnums=5)
def _search_start(
    probes: Array, faces: Array, points: Array, origin: Array, mean_shape: Array, keeps_size: bool
) -> _Start:
    """Search for the pose of `mean_shape` in the centred `points`, and in their mirror image."""
    samples = BarycentricSamples.from_mesh(probes[0], faces, SEARCH_SAMPLE_COUNT)
    modes = samples.interpolate(jnp.moveaxis(probes[1:] - probes[0], 0, 2))
    surface = SearchSurface.from_samples(
        IcpSurface(samples.interpolate(probes[0]), samples.compute_normals(probes[0]), modes),
        measure_surface_radius(probes[0], faces),
        estimate_residual_deviation(probes),
    )
    centroid = mean_shape.mean(axis=0)
    estimates = lax.map(
        lambda signs: search_pose(surface, points * signs, (origin - centroid) * signs, keeps_size),
        jnp.array([[1, 1, 1], [-1, 1, 1]], points.dtype),
    )
    pose, scores, cost, margin = get_item(estimates, 0)
    if keeps_size:  # remove the search's scale, about the centroid of the points
        anchor = pose.invert().translation
        pose = SimilarityTransform(pose.rotation, 0 * anchor, jnp.ones_like(cost)).shift_input(
            -anchor
        )
    failure = jnp.where(margin > MIN_POSE_MARGIN, 0, FitFailure.AMBIGUOUS_POSE.value)
    is_mirrored = cost - estimates.cost[1] > MAX_MIRROR_GAIN
    failure = jnp.where(is_mirrored, FitFailure.MIRRORED.value, failure)
    return _Start(pose.shift_input(-centroid), scores, failure)


def _fit_data(
    model: ShapeModel, probes: Array, data: _Data, start: _Start, max_steps: int
) -> Solution[ShapeFit]:
    pose, prior = lax.stop_gradient(start.pose), np.ones((), probes.dtype)
    operands: Any = model, probes, data.loss, prior, pose, max_steps, start.scores
    fit = mask_failed_gradients(fit_with_probes) if is_traced(operands) else fit_with_probes
    return _check_fit(
        fit(*operands), model.pca.variances, probes, data._replace(loss=None), start.failure
    )


@jax.jit
def _check_fit(
    solution: Solution[ShapeFit], variances: Array, probes: Array, data: _Data, search_failure: Any
) -> Solution[ShapeFit]:
    """Move the fit to the data's coordinates, and report it as failed if it is implausible."""
    fit = solution.value
    variance = data.noise**2 + (fit.scale * estimate_residual_deviation(probes)) ** 2
    mean_square = 2 * fit.loss * data.noise**2 / data.residual_count
    checks = {
        FitFailure.MIRRORED: search_failure == FitFailure.MIRRORED.value,
        FitFailure.POOR_FIT: mean_square > _MAX_RESIDUAL_RATIO**2 * variance,
        FitFailure.EXTREME_SCORES: has_extreme_scores(
            jnp.where(variances > 0, fit.scores / safe_sqrt(variances), 0)
        ),
        FitFailure.AMBIGUOUS_POSE: search_failure > 0,
    }
    failure = jnp.select([*checks.values()], [code.value for code in checks], fit.failure)
    translation, vertices = fit.translation + data.origin, fit.vertices + data.origin
    fit = replace(fit, translation=translation, vertices=vertices, failure=failure)
    return FitSolution(fit, failure == 0, solution.steps, solution.residual)


def _compute_landmark_loss(indices: Array, targets: Array, noise: Array, vertices: Array) -> Array:
    return 0.5 * jnp.sum(((vertices.at[indices].get(mode="fill") - targets) / noise) ** 2)


def _compute_surface_loss(patches: Array, targets: Array, noise: Array, vertices: Array) -> Array:
    return 0.5 * jnp.sum(compute_squared_distances(targets / noise, vertices / noise, patches))
