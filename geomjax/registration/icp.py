"""Multi-start iterative closest point (ICP) alignment of points to a sampled surface.

Each iteration matches every point to its nearest surface sample, and takes one damped Gauss-Newton
step in the transform and in the scores of the surface's optional linear modes. All starts advance
together on the device, and the function may be traced.

Coordinates should be centred and of about unit radius: the rotations are about the origin, and one
damping weight serves angles and lengths.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax._core.fusion import materialise, stack
from geomjax.linalg.algebra import Vec3
from geomjax.mesh.processing.nearest_points import find_nearest_points
from geomjax.registration.transforms import SimilarityTransform, build_rotation

_OFFSET_WEIGHT = 0.03  # of a squared offset in a robust distance, relative to its normal component
_OVERHANG_COSINE = 0.5  # with the boundary's conormal, above which an offset leaves the surface


class SampleGrid(NamedTuple):
    """A lookup table of the sample that is nearest to each cell of a regular grid.

    Attributes:
        corner: The (3,) lowest corner of the grid.
        spacing: The edge length of a cell.
        counts: The (3,) numbers of cells along the axes.
        indices: The sample of each cell, in row-major order, followed by padding.
    """

    corner: Array
    spacing: Array
    counts: Array
    indices: Array

    @classmethod
    def from_samples(cls, samples: Array, margin: float, cell_count: int) -> SampleGrid:
        """Cover the bounding box of (M, 3) `samples` and a `margin` by up to `cell_count` cells."""
        extent = jnp.ptp(samples, axis=0) + 2 * margin
        spacing = jnp.cbrt(jnp.prod(extent) / cell_count)
        counts = jnp.maximum(extent / spacing, 1).astype(jnp.int32)
        corner = samples.min(axis=0) - margin + (extent - spacing * counts) / 2
        rows, z = jnp.divmod(jnp.arange(cell_count), counts[2])
        centres = corner + spacing * (jnp.stack([*jnp.divmod(rows, counts[1]), z], axis=1) + 0.5)
        return cls(corner, spacing, counts, find_nearest_points(centres, samples))

    def look_up(self, points: Vec3) -> Array:
        """Return the sample of each point's cell, or of the nearest cell."""
        x, y, z = (
            jnp.clip((axis - self.corner[i]) / self.spacing, 0, self.counts[i] - 1).astype("int32")
            for i, axis in enumerate(jax.tree.leaves(points))
        )
        return _gather(self.indices, materialise((x * self.counts[1] + y) * self.counts[2] + z))


class IcpSurface(NamedTuple):
    """Samples of the surface to which points are aligned.

    Attributes:
        points: (M, 3) positions.
        normals: (M, 3) unit normals.
        modes: (M, 3, K) displacements per unit score, or None for a rigid surface.
        grid: An approximate lookup of the nearest samples. If None, the search is exhaustive.
        conormals: (M, 3) unit vectors that point out of an open boundary, and zero at the samples
            away from one. A robust loss ignores the points beyond the boundary.
    """

    points: Any
    normals: Any
    modes: Any = None
    grid: SampleGrid | None = None
    conormals: Any = None


class IcpLoss(NamedTuple):
    """The loss Σᵢ wᵢ ((nᵢ·eᵢ)² + point_weight |eᵢ|²) + score_weight |scores|².

    eᵢ is the offset from point i to its nearest sample, whose normal is nᵢ, in the points' unit.
    The point-to-plane term converges in far fewer iterations than the point-to-point term.

    Attributes:
        damping: The weight of the squared step length, which limits poorly determined steps.
        point_weight: The weight of the point-to-point term. It must be concrete.
        score_weight: The weight of the prior on the scores.
        outlier_distance: If given as c, a squared distance d² counts as c² d²/(c² + d²), which is
            the robust loss of Geman and McClure.
        scale_weight: If given, the scale is optimised too, with this weight on its squared
            logarithm.
        overhang_cost: The cost of a point beyond a boundary, relative to that of an outlier. At 0,
            the points would slide off the surface; at 1, they would all be forced onto it.
    """

    damping: Any
    point_weight: float = 0.0
    score_weight: Any = 0.0
    outlier_distance: Any = None
    scale_weight: Any = None
    overhang_cost: float = 0.6


class IcpLandmarks(NamedTuple):
    """(L, 3) `points` that are matched to the fixed samples `indices`, with (L,) `weights`."""

    points: Any
    indices: Any
    weights: Any


class IcpResult(NamedTuple):
    """The outcome for each of S starts.

    Attributes:
        transform: S transforms from the points to the surface.
        scores: (S, K) scores of the surface's modes.
        loss: (S,) values of the loss before the last step.
    """

    transform: SimilarityTransform
    scores: Any
    loss: Any


class _Matches(NamedTuple):
    """(S, P) transformed points, their offsets to their samples, and the samples' modes."""

    points: Vec3
    offsets: Vec3
    modes: list[Array]  # (S, P, K) for each axis


def run_icp(
    points: Any,
    surface: IcpSurface,
    starts: SimilarityTransform,
    loss: IcpLoss,
    iteration_count: int,
    weights: Any = None,
    *,
    scores: Array | None = None,
    landmarks: IcpLandmarks | None = None,
) -> IcpResult:
    """Align `points` to `surface` from each of a batch of initial transforms.

    Args:
        points: (P, 3) points, which may cover only part of the surface.
        surface: The samples to match them to.
        starts: S transforms from the points to the surface, with (S, 3, 3) rotations.
        loss: The weights of the loss terms.
        iteration_count: The number of iterations from each start.
        weights: The (P,) non-negative weights wᵢ of the points. By default, 1.
        scores: The (S, K) initial scores. By default, 0.
        landmarks: Known matches, whose weighted squared distances are added to the loss.
    """
    points, surface = jax.tree.map(jnp.asarray, (points, surface))
    dtype, start_count = points.dtype, len(starts.rotation)
    if surface.modes is None:
        surface = surface._replace(modes=jnp.zeros((*surface.points.shape, 0), dtype))
    if scores is None:
        scores = jnp.zeros((start_count, surface.modes.shape[-1]), dtype)
    zeros = jnp.zeros(start_count, dtype)
    starts = SimilarityTransform(*(jnp.asarray(x, dtype) for x in starts))
    state = IcpResult(starts._replace(scale=starts.scale + zeros), scores, zeros)
    weights = jnp.ones_like(points[:, 0]) if weights is None else jnp.asarray(weights, dtype)
    take_step = partial(_take_step, points, weights, landmarks, surface, loss)
    with jax.default_matmul_precision("highest"):
        return lax.fori_loop(0, iteration_count, lambda _, x: take_step(x), state)


def list_cube_rotations() -> np.ndarray:
    """Return the 24 rotations that permute the coordinate axes."""
    from scipy.spatial.transform import Rotation  # slow to import

    return Rotation.create_group("O").as_matrix()


def build_starts(point_axes: Any, surface_axes: Any, rotations: Any) -> SimilarityTransform:
    """Return the identity, followed by transforms that match two frames of principal axes.

    Args:
        point_axes: The points' (3, 3) principal axes, as the columns of a rotation.
        surface_axes: The same for the surface.
        rotations: (S, 3, 3) rotations from the surface's principal coordinates to the points'.
    """
    xp, dtype = point_axes.__array_namespace__(), point_axes.dtype
    with jax.default_matmul_precision("highest"):
        to_points = point_axes @ xp.asarray(rotations, dtype=dtype) @ surface_axes.T
    to_surface = xp.concatenate([xp.eye(3, dtype=dtype)[None], to_points.mT])
    return SimilarityTransform(to_surface, xp.zeros((len(to_surface), 3), dtype=dtype))


def is_overhanging(offsets: Vec3, conormals: Vec3) -> Array:
    """Return whether points lie beyond a boundary, given their `offsets` to the nearest samples."""
    return -offsets.dot(conormals) > _OVERHANG_COSINE * jnp.sqrt(offsets.dot(offsets))


def _take_step(
    points: Array,
    weights: Array,
    landmarks: IcpLandmarks | None,
    surface: IcpSurface,
    loss: IcpLoss,
    state: IcpResult,
) -> IcpResult:
    transform, scores = state.transform, state.scores
    transformed = _transform_points(transform, points)
    nearest = materialise(_find_nearest(transformed, surface, scores))
    matches = _match_samples(transformed, surface, nearest, scores)
    normals = _gather_vectors(surface.normals, nearest)

    # Distances are in the points' unit, so that shrinking the points does not reduce them.
    unit = transform.scale[:, None] ** -2
    offsets = matches.offsets
    heights, lengths = unit * offsets.dot(normals) ** 2, unit * offsets.dot(offsets)
    costs, point_weights = heights + loss.point_weight * lengths, weights * unit
    if loss.outlier_distance is not None:
        limit = loss.outlier_distance**2
        inlier_weights = limit / (limit + costs + _OFFSET_WEIGHT * lengths)
        if surface.conormals is not None:
            is_beyond = is_overhanging(offsets, _gather_vectors(surface.conormals, nearest))
            is_beyond &= lengths > limit
            point_weights *= ~is_beyond
            inlier_weights = jnp.where(is_beyond, 1 - loss.overhang_cost, inlier_weights)
        costs, point_weights = limit * (1 - inlier_weights), point_weights * inlier_weights**2
    value = materialise(costs) @ weights + loss.score_weight * jnp.sum(scores**2, axis=1)

    # Each residual is the component of an offset along a direction: the normal, or each coordinate
    # axis for a point-to-point term.
    ones = jnp.ones_like(transform.scale)[:, None]
    axes = [Vec3(*(x * ones for x in axis)) for axis in np.eye(3).tolist()]
    terms = [(matches, normals, point_weights)]
    if loss.point_weight:
        terms += [(matches, axis, loss.point_weight * point_weights) for axis in axes]
    if landmarks is not None:
        transformed = _transform_points(transform, landmarks.points)
        indices = jnp.broadcast_to(landmarks.indices, transformed.x.shape)
        fixed = _match_samples(transformed, surface, indices, scores)
        terms += [(fixed, axis, unit * landmarks.weights) for axis in axes]
        value += (unit * fixed.offsets.dot(fixed.offsets)) @ landmarks.weights
    with_scale = loss.scale_weight is not None
    rows = jnp.concatenate([_linearise(*term, with_scale) for term in terms], axis=1)

    # The parameters are a rotation vector, a translation, the log scale and the scores.
    log_scales = jnp.log(transform.scale)[:, None][:, :with_scale]
    parameters = jnp.pad(jnp.hstack([log_scales, scores]), [(0, 0), (6, 0)])
    scale_weights = [loss.scale_weight] * with_scale
    prior = jnp.array([0] * 6 + scale_weights + [loss.score_weight] * scores.shape[1], rows.dtype)
    system = (rows.mT @ rows)[:, :-1]
    system += jnp.pad(jnp.diag(loss.damping + prior), [(0, 0), (0, 1)])
    step = _solve_systems(system.at[..., -1].subtract(prior * parameters))

    growth = jnp.exp(step[:, 6]) if with_scale else 1.0
    increment = SimilarityTransform(build_rotation(step[:, :3]), step[:, 3:6], growth)
    if with_scale:
        value += loss.scale_weight * log_scales[:, 0] ** 2
    return IcpResult(increment.compose(transform), scores + step[:, 6 + with_scale :], value)


def _linearise(matches: _Matches, directions: Vec3, weights: Array, with_scale: bool) -> Array:
    """Return the (S, P, n + 1) weighted rows of the Jacobian, followed by the residual."""
    directions = directions * jnp.sqrt(weights)
    columns = jax.tree.leaves((matches.points.cross(directions), directions))
    if with_scale:
        columns.append((matches.points + matches.offsets).dot(directions))
    pairs = zip(columns[3:6], matches.modes, strict=True)
    deformation = -sum(component[..., None] * modes for component, modes in pairs)
    residuals = matches.offsets.dot(directions)[..., None]
    blocks = jnp.moveaxis(stack(columns), 0, -1), deformation, residuals
    return materialise(jnp.concatenate(materialise(blocks), axis=-1))


def _solve_systems(systems: Array) -> Array:
    """Solve (S, n, n + 1) augmented positive definite systems by Gauss-Jordan elimination.

    Thousands of small systems are far faster this way than as separate LAPACK calls.
    """

    def eliminate(k: Array, matrix: Array) -> Array:
        pivot_row, column = materialise((matrix[k] / matrix[k, k], matrix[:, k]))
        is_pivot = (jnp.arange(len(matrix)) == k)[:, None, None]
        return jnp.where(is_pivot, pivot_row, matrix - column[:, None] * pivot_row)

    return lax.fori_loop(0, systems.shape[1], eliminate, jnp.moveaxis(systems, 0, -1))[:, -1].T


def _transform_points(transform: SimilarityTransform, points: Array) -> Vec3:
    """Return the (S, P) components of `transform.apply(points)`, as plain vector loops."""
    matrix = (transform.scale[:, None, None] * transform.rotation)[..., None]
    components = (
        Vec3(*jnp.unstack(matrix[:, i], axis=1)).dot(Vec3(*points.T))
        + transform.translation[:, i, None]
        for i in range(3)
    )
    return materialise(Vec3(*components))


def _find_nearest(points: Vec3, surface: IcpSurface, scores: Array) -> Array:
    if surface.grid is not None:
        nearest = surface.grid.look_up(points)
        if not scores.size:
            return nearest
        # The grid is that of the undeformed surface, so undo the local displacement.
        return surface.grid.look_up(points - _displace_samples(surface, nearest, scores)[0])
    queries = jnp.stack(jax.tree.leaves(points), axis=-1)
    if not scores.size:
        return find_nearest_points(queries, surface.points)
    return lax.map(
        lambda x: find_nearest_points(x[0], surface.points + surface.modes @ x[1]),
        (queries, scores),
    )


def _match_samples(points: Vec3, surface: IcpSurface, indices: Array, scores: Array) -> _Matches:
    displacements, modes = _displace_samples(surface, indices, scores)
    offsets = _gather_vectors(surface.points, indices) + displacements - points
    return _Matches(points, materialise(offsets), modes)


def _displace_samples(
    surface: IcpSurface, indices: Array, scores: Array
) -> tuple[Vec3, list[Array]]:
    """Return the displacements of the (S, P) samples `indices`, and their modes along each axis."""
    modes = [_gather(surface.modes[:, axis], indices) for axis in range(3)]
    return Vec3(*(jnp.einsum("spk,sk->sp", x, scores) for x in modes)), modes


def _gather_vectors(vectors: Array, indices: Array) -> Vec3:
    return Vec3(*(_gather(axis, indices) for axis in vectors.T))


def _gather(array: Array, indices: Array) -> Array:
    return materialise(materialise(array).at[indices].get(mode="clip"))
