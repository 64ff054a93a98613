"""The global search for the pose of a model in points that cover any part of its surface.

Robust ICP runs from thousands of starts with a few points. Each later round keeps the best distinct
results, and uses more points and more modes, since a wrong pose may fit the mean shape best.
Lengths are in units of `measure_surface_radius`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax._core.dtypes import matmul
from geomjax.batching import get_item
from geomjax.mesh.processing.nearest_points import find_nearest_points
from geomjax.models.fitting.surface_samples import generate_quasirandom, normalise_vectors
from geomjax.registration.icp import (
    IcpLandmarks,
    IcpLoss,
    IcpResult,
    IcpSurface,
    SampleGrid,
    run_icp,
)
from geomjax.registration.transforms import SimilarityTransform, build_rotation
from geomjax.solvers import dense

SEARCH_SAMPLE_COUNT = 2048  # of the model's surface
SEARCH_MODE_COUNT = 32
MAX_DEVIATION = 0.08  # bounds the expected residual of a model with few modes
MAX_SEARCH_POINT_COUNT = 1024  # a larger cloud is subsampled at random

_GRID_CELL_COUNT, _GRID_MARGIN = 2**16, 0.3
# Starts about the long axes, with any rotation, and with a contact between the two surfaces.
_AXIAL_START_COUNT, _BOX_START_COUNT, _CONTACT_START_COUNT = 512, 1024, 2048
_ANCHOR_COUNT = 16  # points at which the contact starts touch the surface
_NEIGHBOURHOOD_FRACTION = 0.02  # of the points; it gives a point's density and normal
_MIN_DENSITY_RATIO = 0.4  # to the median density; sparser points are stray
_OBSERVATION_COUNT = 96  # independent observations that all points are worth
_DAMPING, _OVERHANG_COST = 0.03, 0.4  # see `IcpLoss`
_DISTINCT_DISTANCE = 0.1  # root mean square distance of the points, between distinct results
_RIVAL_DISTANCE = 0.3  # the same of the whole shapes, from which two results contradict each other
_FREE_SCALE_DEVIATION = 0.5  # of the log scale, for a model without size
_TYPICAL_RADIUS_RATIO = 0.7  # of a partial scan to the whole, for the first guess of such a scale
_LOG_SCALE_RANGE = -0.5, 0.4  # of the starts, about that guess
_MAX_INLIER_DISTANCE = 0.12  # of a point from its nearest sample, in the test for sliding
# Lower bounds of `_measure_rigidity`: absolute, and relative to that of the whole surface. Bare
# shafts have up to 0.01, and halves of long bones 0.04 or more.
_MIN_RIGIDITY, _MIN_RELATIVE_RIGIDITY = 0.015, 0.3
LANDMARK_DEVIATION = 0.08  # of each coordinate of a landmark


class _Round(NamedTuple):
    """`min_deviation` is that of the residuals, which `mode_count` modes leave at least."""

    point_count: int
    mode_count: int
    iteration_count: int
    min_deviation: float
    scale_deviation: float
    retained_count: int


_ROUNDS = (
    _Round(48, 0, 5, 0.07, 0.06, 128),
    _Round(96, 6, 7, 0.035, 0.03, 12),
    _Round(256, SEARCH_MODE_COUNT, 12, 0.01, 0.02, 0),
)
_OUTLIER_DEVIATIONS = 2.5  # the robust loss's scale, in deviations of the residuals


class SearchSurface(NamedTuple):
    """A model's surface in normalised principal coordinates.

    Attributes:
        samples: The surface, with its lookup grid.
        frame: The transform from those coordinates to the model's.
        deviation: The expected distance of a new shape from the span of the modes.
    """

    samples: IcpSurface
    frame: SimilarityTransform
    deviation: Array

    @classmethod
    def from_samples(cls, samples: IcpSurface, radius: Array, deviation: Array) -> SearchSurface:
        """Normalise `samples` and `deviation`, given `measure_surface_radius` as `radius`."""
        centre = samples.points.mean(axis=0)
        axes = _compute_principal_axes(samples.points - centre)
        frame = SimilarityTransform(axes, centre, radius)
        points = frame.apply_inverse(samples.points)
        normalised = IcpSurface(
            points,
            matmul(samples.normals, axes),
            matmul(axes.T, samples.modes[..., :SEARCH_MODE_COUNT]) / radius,
            SampleGrid.from_samples(points, _GRID_MARGIN, _GRID_CELL_COUNT),
            None if samples.conormals is None else matmul(samples.conormals, axes),
        )
        return cls(normalised, frame, jnp.minimum(deviation / radius, MAX_DEVIATION))


class PoseEstimate(NamedTuple):
    """The best result of a search.

    Attributes:
        transform: The transform from the model's coordinates to the points'.
        scores: The standard scores of the surface's modes.
        cost: Its negative log posterior, up to a constant.
        margin: How much higher that is for the best result with another shape in the points'
            coordinates. It is infinite if there is none, and 0 if the points can slide along the
            surface, as a piece of a shaft or of a sphere can.
    """

    transform: SimilarityTransform
    scores: Array
    cost: Array
    margin: Array


def search_pose(
    surface: SearchSurface,
    points: Array,
    origin: Array,
    keeps_size: Any,
    landmarks: IcpLandmarks | None = None,
) -> PoseEstimate:
    """Find the pose and the leading scores that fit `points` best.

    Args:
        surface: The model's surface.
        points: (P, 3) centred points, which may include stray ones.
        origin: The offset that was subtracted from them. Their input pose is one of the starts.
        keeps_size: Whether the points are in the model's unit. The scale then stays near 1.
        landmarks: Positions in the coordinates of `points`, with weights of 1, or 0 for padding.
    """
    if len(points) > MAX_SEARCH_POINT_COUNT:
        points = points[np.random.default_rng(0).permutation(len(points))[:MAX_SEARCH_POINT_COUNT]]
    points, is_distinct, normals = _select_points(points)
    centre = points.mean(axis=0, where=is_distinct[:, None])
    axes = _compute_principal_axes((points - centre) * is_distinct[:, None])
    variance = jnp.sum((points - centre).var(axis=0, where=is_distinct[:, None]))
    radius_ratio = jnp.sqrt(variance / surface.samples.points.var(axis=0).sum())
    unit = jnp.where(keeps_size, surface.frame.scale, radius_ratio / _TYPICAL_RADIUS_RATIO)
    frame = SimilarityTransform(axes, centre, unit)
    points = frame.apply_inverse(points)
    if landmarks is not None:
        landmarks = landmarks._replace(points=frame.apply_inverse(landmarks.points))

    input_frame = frame._replace(translation=centre + origin)
    input_pose = surface.frame.invert().compose(input_frame)
    starts = _list_starts(surface.samples, points, matmul(normals, axes), input_pose, keeps_size)
    scores = jnp.zeros((len(starts.rotation), 0), points.dtype)
    for settings in _ROUNDS:
        modes = surface.samples.modes[..., : settings.mode_count]
        scores = jnp.pad(scores, [(0, 0), (0, modes.shape[-1] - scores.shape[1])])
        variance = jnp.maximum(surface.deviation, settings.min_deviation) ** 2
        scale_deviation = jnp.where(keeps_size, settings.scale_deviation, _FREE_SCALE_DEVIATION)
        loss = IcpLoss(
            _DAMPING,
            score_weight=variance,
            outlier_distance=_OUTLIER_DEVIATIONS * jnp.sqrt(variance),
            scale_weight=variance / scale_deviation**2,
            overhang_cost=_OVERHANG_COST,
        )
        weights = is_distinct[: settings.point_count].astype(points.dtype)
        weighted_landmarks = landmarks and landmarks._replace(
            weights=landmarks.weights * variance / LANDMARK_DEVIATION**2
        )
        result = run_icp(
            points[: settings.point_count],
            surface.samples._replace(modes=modes),
            starts,
            loss,
            settings.iteration_count,
            weights * jnp.minimum(_OBSERVATION_COUNT / weights.sum(), 1),
            scores=scores,
            landmarks=weighted_landmarks,
        )
        result = result._replace(loss=jnp.nan_to_num(result.loss / (2 * variance), nan=jnp.inf))
        if settings.retained_count:
            starts, scores, _ = _select_distinct(result, points, settings.retained_count)

    best = jnp.argmin(result.loss)
    transform = get_item(result.transform, best).invert()
    transform = frame.compose(transform).compose(surface.frame.invert())
    margin = _find_rival_cost(surface.samples, result, best) - result.loss[best]
    is_sliding = _is_sliding(surface.samples, get_item(result, best), points, is_distinct)
    if landmarks is not None:
        is_sliding &= landmarks.weights.sum() < 2
    margin = jnp.where(is_sliding, 0, margin)
    return PoseEstimate(transform, result.scores[best], result.loss[best], margin)


def _select_points(points: Array) -> tuple[Array, Array, Array]:
    """Order the points by farthest-point sampling, so that every prefix covers them uniformly.

    Also return the mask of those that are no repetition, and the normals of the first ones.
    """
    squares: Any = sum(jnp.square(axis[:, None] - axis) for axis in points.T)
    # Adjust the squared radius of a neighbourhood until it holds enough points.
    target_count = max(_NEIGHBOURHOOD_FRACTION * len(points), 4)
    sample = squares[:: max(len(points) // 64, 1)]

    def adjust_width(_: int, width: Array) -> Array:
        return width * target_count / jnp.median(jnp.sum(sample < width, axis=1))

    width = lax.fori_loop(0, 4, adjust_width, _NEIGHBOURHOOD_FRACTION * jnp.median(sample))
    densities = jnp.sum(squares < width, axis=1)
    is_dense = densities >= _MIN_DENSITY_RATIO * jnp.median(densities)

    def select_farthest(distances: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        index = jnp.argmax(distances)
        return jnp.minimum(distances, squares[index]), (index, distances[index] > 0)

    count = min(len(points), _ROUNDS[-1].point_count)
    initial = jnp.where(is_dense, jnp.inf, -1).astype(points.dtype)
    _, (indices, is_distinct) = lax.scan(select_farthest, initial, length=count)

    def estimate_normal(index: Array) -> Array:
        weights = jnp.exp(-squares[index] / width)[:, None]
        offsets = points - jnp.sum(weights * points, axis=0) / weights.sum()
        return dense.eigh(matmul(offsets.T, weights * offsets))[1][:, 0]

    return points[indices], is_distinct, lax.map(estimate_normal, indices[: 2 * _ANCHOR_COUNT])


def _list_starts(
    surface: IcpSurface,
    points: Array,
    normals: Array,
    input_pose: SimilarityTransform,
    keeps_size: Any,
) -> SimilarityTransform:
    """Return transforms from the points to the surface, both in their principal coordinates."""
    dtype, box_count = points.dtype, _AXIAL_START_COUNT + _BOX_START_COUNT
    log_scales = np.random.default_rng(0).uniform(
        *_LOG_SCALE_RANGE, box_count + _CONTACT_START_COUNT
    )
    scales = jnp.where(keeps_size, 1, jnp.asarray(np.exp(log_scales), dtype))
    box_scales, contact_scales = jnp.split(scales[:, None], [box_count])

    # After a rotation, the points' bounding box lies anywhere within that of the surface.
    rotations, fractions = (jnp.asarray(x, dtype) for x in _list_box_starts())
    rotated = matmul(points[: _ROUNDS[0].point_count], rotations.mT) * box_scales[..., None]
    low = surface.points.min(axis=0) - rotated.min(axis=1)
    high = surface.points.max(axis=0) - rotated.max(axis=1)
    box_starts = SimilarityTransform(rotations, low + fractions * (high - low), box_scales[:, 0])

    # An anchor touches a sample with a parallel normal. The first points are extreme, so skip them.
    positions, angles = generate_quasirandom(_CONTACT_START_COUNT, 2).T
    indices = np.arange(_CONTACT_START_COUNT)
    anchors = (_ANCHOR_COUNT + indices // 2 % _ANCHOR_COUNT) % len(normals)
    samples = (positions * len(surface.points)).astype(int)
    spins = _list_axial_rotations(angles, indices % 2 == 1).astype(dtype)
    sample_frames, anchor_frames = map(_build_frames, (surface.normals[samples], normals[anchors]))
    rotations = matmul(matmul(sample_frames, spins), anchor_frames.mT)
    rotated = contact_scales * jnp.sum(rotations * points[anchors, None], axis=-1)
    contact_starts = rotations, surface.points[samples] - rotated, contact_scales[:, 0]

    arrays = zip(input_pose, box_starts, contact_starts, strict=True)
    return SimilarityTransform(*(jnp.concatenate([a[None], b[1:], c]) for a, b, c in arrays))


def _list_box_starts() -> tuple[np.ndarray, np.ndarray]:
    """Return rotations, and for each a position in the unit cube."""
    axial, general = (generate_quasirandom(n, 6) for n in (_AXIAL_START_COUNT, _BOX_START_COUNT))
    # The Euler angles z, x, z give uniform rotations if the cosine of the second is uniform.
    tilts = build_rotation(np.outer(np.arccos(2 * general[:, 1] - 1), [1, 0, 0]))
    uniform = _list_axial_rotations(general[:, 0]) @ tilts @ _list_axial_rotations(general[:, 2])
    rotations = np.vstack([_list_axial_rotations(axial[:, 0], axial[:, 1] > 0.5), uniform])
    return rotations, np.vstack([axial, general])[:, 3:]


def _list_axial_rotations(turns: np.ndarray, is_flipped: np.ndarray | bool = False) -> np.ndarray:
    """Return rotations by `turns` × 360° about z, after reversing z where `is_flipped`."""
    rotations = build_rotation(np.outer(2 * np.pi * turns, [0, 0, 1]))
    return np.where(np.reshape(is_flipped, (-1, 1, 1)), rotations * [-1, 1, -1], rotations)


def _build_frames(normals: Array) -> Array:
    """Return rotations whose last columns are the (S, 3) unit `normals`."""
    is_along_x = jnp.abs(normals[:, :1]) > 0.7
    helpers = jnp.where(is_along_x, jnp.array([0, 1, 0]), jnp.array([1, 0, 0]))
    tangents = normalise_vectors(jnp.cross(normals, helpers.astype(normals.dtype)))
    return jnp.stack([tangents, jnp.cross(normals, tangents), normals], axis=-1)


def _select_distinct(result: IcpResult, points: Array, count: int) -> IcpResult:
    """Return the `count` best results of which none is near a better one."""
    _, order = lax.top_k(-result.loss, min(8 * count, len(result.loss)))
    result = get_item(result, order)
    positions = result.transform.apply(points[:6]).reshape(len(order), -1).T
    limit = len(positions) / 3 * _DISTINCT_DISTANCE**2

    def select_best(ranks: Array, _: None) -> tuple[Array, Array]:
        index = jnp.argmin(ranks)
        is_near: Any = sum(jnp.square(row - row[index]) for row in positions) < limit
        return ranks + len(order) * is_near.at[index].set(True), index

    _, indices = lax.scan(select_best, jnp.arange(len(order)), length=count)
    return get_item(result, indices)


def _find_rival_cost(surface: IcpSurface, result: IcpResult, best: Array) -> Array:
    displacements = jnp.einsum("mik,sk->smi", surface.modes, result.scores, precision="highest")
    shapes = result.transform.apply_inverse(surface.points + displacements)
    squares = jnp.mean(jnp.sum((shapes - shapes[best]) ** 2, axis=-1), axis=-1)
    is_rival = squares * result.transform.scale[best] ** 2 > _RIVAL_DISTANCE**2
    return jnp.min(result.loss, where=is_rival, initial=jnp.inf)


def _is_sliding(surface: IcpSurface, result: IcpResult, points: Array, is_distinct: Array) -> Array:
    samples = surface.points + matmul(surface.modes, result.scores)
    points = result.transform.apply(points)
    nearest = find_nearest_points(points, samples)
    is_near = jnp.linalg.norm(samples[nearest] - points, axis=1) < _MAX_INLIER_DISTANCE
    weights = (is_near & is_distinct).astype(points.dtype)
    rigidity = _measure_rigidity(surface.points[nearest], surface.normals[nearest], weights)
    whole = _measure_rigidity(surface.points, surface.normals, jnp.ones_like(samples[:, 0]))
    return rigidity < jnp.minimum(_MIN_RIGIDITY, _MIN_RELATIVE_RIGIDITY * whole)


def _measure_rigidity(points: Array, normals: Array, weights: Array) -> Array:
    """Return the minimum fraction of a rigid motion's squared displacement that is normal."""
    weights = weights[:, None] / weights.sum()
    offsets = points - jnp.sum(weights * points, axis=0)
    moments, axes = dense.eigh(matmul(offsets.T, weights * offsets))
    torques = matmul(jnp.cross(offsets, normals), axes) / jnp.sqrt(moments.sum() - moments)
    rows = jnp.hstack([torques, normals])
    return dense.eigh(matmul(rows.T, weights * rows))[0][0]


def _compute_principal_axes(points: Array) -> Array:
    """Return the principal axes of centred points, longest last, as the columns of a rotation."""
    x, y, _ = dense.eigh(matmul(points.T, points))[1].T
    return jnp.stack([x, y, jnp.cross(x, y)], axis=1)
