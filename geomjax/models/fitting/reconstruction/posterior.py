"""The posterior distribution of a shape and its pose, given points on its surface.

Each Gauss-Newton step matches the points to the surface, weights them robustly, and solves for all
parameters at once. Coordinates are those of `ShapePrior`. The points move and the model stays.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from geomjax._core.fusion import materialise, serialise_on_cpu
from geomjax.batching.modes import get_array_module
from geomjax.linalg.algebra import Vec3
from geomjax.linalg.matrix_functions import so3_exp, so3_log
from geomjax.mesh.processing.nearest_points import find_nearest_points
from geomjax.models.fitting.pose_search import LANDMARK_DEVIATION
from geomjax.models.fitting.reconstruction.prior import ANY_STRUCTURE, LinearPrior
from geomjax.registration.icp import IcpLandmarks, is_overhanging
from geomjax.registration.transforms import SimilarityTransform

STEP_COUNT = 4  # per call of `refine_fit`
_POSE_SIZE = 7  # a rotation vector, a translation and the log scale
_POSE_DAMPING = 1.0  # the precision of a step in each of those
_LABEL_DISTANCE = 100.0  # a fourth coordinate per structure, which keeps labelled points on theirs
MIN_NORMAL_COSINE = 0.6  # between the normals of a point and of its match
_OUTLIER_DEVIATIONS = 5.0  # of the residuals, at which a point's weight reaches zero
_MIN_OUTLIER_DISTANCE = (
    2.5  # the lower bound of that distance, in deviations of the prior's residual
)
_NOISE_INFLATION = 2.5  # on the measured noise, for the same reason as `LinearPrior.min_noise`
_KERNEL_MODE_COUNT = 6  # the number of modes at which both estimates of the error count equally
_VERTEX_CHUNK = 512


class Observations(NamedTuple):
    """What a scan shows.

    Attributes:
        points: (P, 3) points.
        normals: Their unit normals, or zeros where those are unknown.
        labels: Their structures, or `ANY_STRUCTURE` for all of them.
        weights: 1, or 0 for padding.
        is_oriented: Whether all normals of a structure point to the same side.
        is_present: Whether each of the S structures has points.
        landmarks: Known positions of vertices.
    """

    points: Any
    normals: Any
    labels: Any
    weights: Any
    is_oriented: Any
    is_present: Any
    landmarks: IcpLandmarks


class FitState(NamedTuple):
    """The parameters of a fit.

    Attributes:
        transform: The transform of the points.
        poses: The (S,) rigid transforms of the structures, about their centroids.
        pose_factors: The (S, 6, 6) square roots of the prior covariances of their twists.
        pose_whiteners: The inverses of those.
        scores: The (K,) standard scores.
        coefficients: The (3, B) coefficients of the basis.
        base: The (V, 3) shape to which the displacements are added.
        vertices: The (V, 3) shape to which the next step matches the points.
        noise: The robust standard deviation of the points' distances from it.
        step_length: The root mean square displacement along the normals in the last step.
    """

    transform: SimilarityTransform
    poses: SimilarityTransform
    pose_factors: Any
    pose_whiteners: Any
    scores: Any
    coefficients: Any
    base: Any
    vertices: Any
    noise: Any
    step_length: Any


class ErrorEstimate(NamedTuple):
    """The errors that are expected of a fit.

    Attributes:
        covariances: The (V, 3, 3) covariance of each vertex, if the shape is as far from the
            model as is typical.
        residual_ratio: That distance for this shape, relative to the typical one, in the
            structure where it is largest.
    """

    covariances: Any
    residual_ratio: Any


class _Sites(NamedTuple):
    """N points of the fitted surface, with everything that their derivatives need."""

    points: Array
    labels: Array
    modes: Array
    basis: Array


def refine_fit(
    shared: tuple[LinearPrior, Array], item: tuple[Observations, FitState]
) -> tuple[FitState, Array]:
    """Take some steps, and return the Cholesky factor of the posterior's precision too.

    `shared` has the prior, and 1 if the scale is free or 0 if it is fixed.
    """
    (prior, is_scale_free), (observations, state) = shared, item
    size = _POSE_SIZE + 6 * len(prior.centroids) + state.scores.size + state.coefficients.size
    take_step = partial(_take_step, prior, is_scale_free, observations)
    initial = state, jnp.zeros((size, size), state.base.dtype)
    with jax.default_matmul_precision("highest"):
        return lax.fori_loop(0, STEP_COUNT, lambda _, x: take_step(x[0]), initial)


def estimate_errors(
    shared: tuple[LinearPrior, Array], item: tuple[FitState, Array]
) -> ErrorEstimate:
    """Combine the posterior covariance Σ with the errors of a leave-one-out study.

    K modes describe N = K + 1 training shapes. Had one of them been left out and scanned like
    this, the error of the parameters would be proportional to Σ w, where w is its direction among
    the modes m. The mean of its square over all w is about (N/tr Σₘₘ)² Σₘ Σₘᵀ. Unlike Σ, this does
    not rely on the kernel of the residuals, but it needs enough modes.
    """
    (prior, is_scale_free), (state, factor) = shared, item
    mode_count, size = len(state.scores), len(factor)
    modes = slice(size - state.coefficients.size - mode_count, size - state.coefficients.size)
    kernel_weight = _KERNEL_MODE_COUNT / (_KERNEL_MODE_COUNT + mode_count)
    invert = serialise_on_cpu(partial(solve_triangular, lower=True))
    identity = jnp.eye(size, dtype=factor.dtype)
    with jax.default_matmul_precision("highest"):
        # With Σ = root rootᵀ, every covariance is root M rootᵀ for a well-conditioned M.
        root = invert(factor, identity).T
        held_out = root[modes].T * (mode_count + 1) / jnp.sum(root[modes] ** 2)
        from_noise = identity - root[_POSE_SIZE:].T @ root[_POSE_SIZE:]  # Σ Jᵀ J Σ
        from_poses = root[_POSE_SIZE : modes.start].T @ root[_POSE_SIZE : modes.start]
        middle = kernel_weight * identity + (1 - kernel_weight) * (
            held_out @ held_out.T + from_noise + from_poses
        )
        columns = root @ serialise_on_cpu(jnp.linalg.cholesky)(middle)
        held_out_coefficients = root[modes.stop :] @ held_out

        def compute_covariances(sites: _Sites) -> Array:
            fields = _compute_displacements(prior, is_scale_free, state, sites, columns)
            return fields @ fields.mT

        vertex_count = len(prior.labels)
        sites = _Sites(state.vertices, prior.labels, prior.modes, prior.basis)
        padding = -vertex_count % _VERTEX_CHUNK
        chunks = jax.tree.map(
            lambda x: jnp.concatenate([x, jnp.zeros((padding, *x.shape[1:]), x.dtype)]).reshape(
                (vertex_count + padding) // _VERTEX_CHUNK, _VERTEX_CHUNK, *x.shape[1:]
            ),
            sites,
        )
        covariances = lax.map(compute_covariances, chunks).reshape(-1, 3, 3)[:vertex_count]

    # The expected squares of the coefficients: under the kernel, and for a held-out shape.
    expected = kernel_weight * (1 - jnp.sum(root[modes.stop :] ** 2, axis=1))
    expected += (1 - kernel_weight) * jnp.sum(held_out_coefficients**2, axis=1)
    membership = jax.ops.segment_sum(prior.basis**2, prior.labels, len(prior.centroids))
    membership = jnp.tile(membership / membership.sum(axis=0), 3)
    squares = jnp.sum(membership * state.coefficients.ravel() ** 2, axis=1)
    ratios = squares / (jnp.sum(membership * expected, axis=1) + 1)
    return ErrorEstimate(covariances, jnp.sqrt(ratios.max()))


def compute_outlier_distance(noise: Any, deviation: Any) -> Any:
    """Return the distance at which a point's weight reaches zero."""
    xp = get_array_module(noise, deviation)
    return xp.maximum(_OUTLIER_DEVIATIONS * noise, _MIN_OUTLIER_DISTANCE * deviation)


def _take_step(
    prior: LinearPrior, is_scale_free: Array, observations: Observations, state: FitState
) -> tuple[FitState, Array]:
    points, samples = state.transform.apply(observations.points), prior.samples
    sample_labels = prior.labels[samples.corners[:, 0]]
    sample_points = samples.interpolate(state.vertices)
    distance = _LABEL_DISTANCE * (observations.labels[0] != ANY_STRUCTURE)
    sample_offsets = jnp.where(
        observations.is_present[sample_labels], distance * sample_labels, -2 * _LABEL_DISTANCE
    )
    nearest = find_nearest_points(
        jnp.column_stack([points, distance * observations.labels]),
        jnp.column_stack([sample_points, sample_offsets]),
    )
    matched = jax.tree.map(lambda x: x[nearest], samples)
    normals = matched.compute_normals(state.vertices)
    weights, noise = _weigh_points(
        prior, observations, state, sample_points[nearest] - points, normals, nearest
    )

    vertices = _compute_vertices(prior, state)
    arrays = vertices, prior.modes, prior.basis
    positions, modes, basis = materialise([matched.interpolate(x) for x in arrays])
    sites = _Sites(positions, sample_labels[nearest], modes, basis)
    deviation = jnp.maximum(_NOISE_INFLATION * noise, prior.min_noise)
    directions = normals * (jnp.sqrt(weights) / deviation)[:, None]
    rows = _linearise(prior, is_scale_free, state, sites, directions)
    residuals = jnp.sum(directions * (points - positions), axis=1)

    landmarks = observations.landmarks
    indices = jnp.repeat(landmarks.indices, 3)
    sites = _Sites(*(x[indices] for x in (vertices, prior.labels, prior.modes, prior.basis)))
    axes = jnp.kron(landmarks.weights[:, None] / LANDMARK_DEVIATION, jnp.eye(3, dtype=rows.dtype))
    offsets = jnp.repeat(state.transform.apply(landmarks.points), 3, axis=0) - sites.points
    rows = jnp.vstack([rows, _linearise(prior, is_scale_free, state, sites, axes)])
    residuals = jnp.append(residuals, jnp.sum(axes * offsets, axis=1))

    twists = jnp.hstack([so3_log(state.poses.rotation), state.poses.translation])
    twists = jnp.sum(state.pose_whiteners * twists[:, None], axis=2)
    parameters = jnp.concatenate([twists.ravel(), state.scores, state.coefficients.ravel()])
    precision = jnp.ones_like(rows[0]).at[:_POSE_SIZE].set(_POSE_DAMPING)
    factor, step = serialise_on_cpu(_solve_normal_equations)(
        rows.T @ rows + jnp.diag(precision), residuals @ rows - jnp.pad(parameters, (_POSE_SIZE, 0))
    )

    pose, twists, scores, coefficients = _split_parameters(prior, step)
    twists = jnp.sum(state.pose_factors * twists[:, None], axis=2)
    increment = SimilarityTransform(so3_exp(pose[:3]), pose[3:6], jnp.exp(is_scale_free * pose[6]))
    state = state._replace(
        transform=increment.invert().compose(state.transform),
        poses=SimilarityTransform(
            so3_exp(twists[:, :3]) @ state.poses.rotation,
            state.poses.translation + twists[:, 3:],
            state.poses.scale,
        ),
        scores=state.scores + scores,
        coefficients=state.coefficients + coefficients,
        noise=noise,
        step_length=deviation * jnp.linalg.norm(rows @ step) / jnp.sqrt(weights.sum()),
    )
    return state._replace(vertices=_compute_vertices(prior, state)), factor


def _weigh_points(
    prior: LinearPrior,
    observations: Observations,
    state: FitState,
    offsets: Array,
    normals: Array,
    nearest: Array,
) -> tuple[Array, Array]:
    """Return Tukey's weights, and the new estimate of the noise."""
    heights = jnp.abs(jnp.sum(offsets * normals, axis=1))
    lengths = jnp.linalg.norm(offsets, axis=1)
    spacing = np.sqrt(4 * np.pi / len(prior.conormals))
    cosines = jnp.sum(state.transform.rotate(observations.normals) * normals, axis=1)
    # The facing sides of a joint are close and parallel, and only their normals' signs differ.
    labels = prior.labels[prior.samples.corners[nearest, 0]]
    is_member = labels[:, None] == jnp.arange(len(prior.centroids))
    signs = jnp.sign(jnp.sum(cosines[:, None] * is_member, axis=0))[labels]
    cosines = jnp.where(observations.is_oriented, signs * cosines, jnp.abs(cosines))
    is_parallel = (cosines > MIN_NORMAL_COSINE) | ~observations.normals.any(axis=1)
    is_beyond = is_overhanging(Vec3(*offsets.T), Vec3(*prior.conormals[nearest].T))
    is_valid = (observations.weights > 0) & is_parallel & ~(is_beyond & (lengths > 2 * spacing))
    distances = jnp.maximum(heights, lengths - 2 * spacing)

    is_inlier = is_valid & (distances < compute_outlier_distance(state.noise, prior.deviation))
    noise = 1.4826 * jnp.nanmedian(jnp.where(is_inlier, distances, jnp.nan))
    limit = compute_outlier_distance(noise, prior.deviation)
    return is_valid * jnp.maximum(1 - (distances / limit) ** 2, 0) ** 2, noise


def _compute_vertices(prior: LinearPrior, state: FitState) -> Array:
    shape = state.base + prior.modes @ state.scores + prior.basis @ state.coefficients.T
    centroids = prior.centroids[prior.labels]
    rotated = jnp.sum(state.poses.rotation[prior.labels] * (shape - centroids)[:, None], axis=2)
    return materialise(rotated + centroids + state.poses.translation[prior.labels])


def _linearise(
    prior: LinearPrior, is_scale_free: Array, state: FitState, sites: _Sites, directions: Array
) -> Array:
    """Return the derivative of each site's displacement along its direction."""
    local = jnp.sum(state.poses.rotation[sites.labels] * directions[:, :, None], axis=1)
    blocks = [
        _linearise_poses(prior, is_scale_free, state, sites, directions),
        sum(local[:, axis, None] * sites.modes[:, axis] for axis in range(3)),
        *(local[:, axis, None] * sites.basis for axis in range(3)),
    ]
    return materialise(jnp.hstack(materialise(blocks)))


def _linearise_poses(
    prior: LinearPrior, is_scale_free: Array, state: FitState, sites: _Sites, directions: Array
) -> Array:
    """Return the columns of `_linearise` for the common pose and those of the structures."""
    offsets = sites.points - (prior.centroids + state.poses.translation)[sites.labels]
    twists = jnp.hstack([jnp.cross(offsets, directions), directions])
    twists = jnp.sum(state.pose_factors[sites.labels] * twists[:, :, None], axis=1)[:, None]
    is_member = sites.labels[:, None, None] == jnp.arange(len(prior.centroids))[:, None]
    growth = is_scale_free * jnp.sum(sites.points * directions, axis=1, keepdims=True)
    relative = (twists * is_member).reshape(len(offsets), -1)
    return jnp.hstack([jnp.cross(sites.points, directions), directions, growth, relative])


def _compute_displacements(
    prior: LinearPrior, is_scale_free: Array, state: FitState, sites: _Sites, columns: Array
) -> Array:
    """Return the (N, 3, C) displacements of the sites for C `columns` of parameters.

    The structures' own rotations are small, and are neglected for the deformation.
    """
    _, _, scores, coefficients = _split_parameters(prior, columns)
    fields = []
    for axis in range(3):
        directions = jnp.zeros_like(sites.points).at[:, axis].set(1)
        rigid = _linearise_poses(prior, is_scale_free, state, sites, directions)
        rows = jnp.hstack([rigid, sites.modes[:, axis], sites.basis])
        fields.append(rows @ jnp.vstack([columns[: rigid.shape[1]], scores, coefficients[axis]]))
    return jnp.stack(fields, axis=1)


def _split_parameters(prior: LinearPrior, array: Array) -> tuple[Array, Array, Array, Array]:
    """Split the first axis into the pose, the structures' poses, the scores and coefficients."""
    sizes = _POSE_SIZE, 6 * len(prior.centroids), prior.modes.shape[-1]
    pose, twists, scores, coefficients = jnp.split(array, np.cumsum(sizes))
    rest = array.shape[1:]
    return pose, twists.reshape(-1, 6, *rest), scores, coefficients.reshape(3, -1, *rest)


def _solve_normal_equations(matrix: Array, rhs: Array) -> tuple[Array, Array]:
    # The relative increase of the diagonal outweighs the rounding errors of the product.
    matrix += jnp.diag(jnp.diag(matrix)) * 8 * jnp.finfo(matrix.dtype).eps
    factor = jnp.linalg.cholesky(matrix, symmetrize_input=False)
    return factor, jax.scipy.linalg.cho_solve((factor, True), rhs)
