"""The device programs of the pose search: rigid screening, and scoring after a deformation.

All coordinates are normalised, and all transforms map the target to the template.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax._core.fusion import materialise
from geomjax.mesh.processing.nearest_points import find_nearest_points
from geomjax.registration.icp import IcpLoss, IcpSurface, run_icp
from geomjax.registration.samples import SampleArrays
from geomjax.registration.transforms import SimilarityTransform, fit_similarity
from geomjax.solvers import dense

DAMPING_PER_POINT = 0.003  # of the rigid steps, relative to a unit weight per point

_SCREENING_ITERATIONS, _SCORING_ITERATIONS = 5, 7
_QUERY_COUNT = 512  # samples that are matched in each direction in the quadratic stage
_NORMAL_WEIGHT = 0.1  # the distance, in radii, that is equivalent to perpendicular normals
_OFFSET_WEIGHT = 0.05  # of a squared offset in the error, relative to its normal component
_POINT_WEIGHT = 0.03  # the same in the quadratic fit, where it constrains boundaries and tips
_STIFFNESS = 0.02  # ridge weight of the quadratic deformation
_DEGREE_WEIGHTS = np.repeat([0.01, 0.2, 1], [1, 3, 6])  # its factor for each monomial, by degree


class ScreeningInput(NamedTuple):
    """Points and normals of two surfaces, and (S, 3, 3) initial rotations."""

    template_points: Any
    template_normals: Any
    target_points: Any
    target_normals: Any
    rotations: Any


class PoseScore(NamedTuple):
    """The result of `score_pose`.

    Attributes:
        transform: The pose, with the scale of the initial one.
        linear_map: The (3, 3) map of row vectors that best approximates the deformation.
        error: The residual distance after the deformation, in the template's radii.
        overlaps: The fractions of the template and of the target within the other's cuts.
    """

    transform: SimilarityTransform
    linear_map: Any
    error: Any
    overlaps: Any


@jax.default_matmul_precision("highest")
def screen_rotations(_: None, item: ScreeningInput) -> tuple[SimilarityTransform, Array]:
    """Return the transforms after rigid ICP from each rotation, and their errors."""
    points, surface = item.target_points, IcpSurface(item.template_points, item.template_normals)
    starts = SimilarityTransform(item.rotations, jnp.zeros_like(item.rotations[:, 0]))
    loss = IcpLoss(damping=DAMPING_PER_POINT * len(points))
    transforms = run_icp(points, surface, starts, loss, _SCREENING_ITERATIONS).transform
    transformed = transforms.apply(points)
    nearest = find_nearest_points(transformed, surface.points)
    offsets, normals = transformed - surface.points[nearest], transforms.rotate(item.target_normals)
    squared_errors = _compute_squared_errors(offsets, normals, surface.normals[nearest])
    return transforms, jnp.sqrt(squared_errors.mean(axis=1))


@jax.default_matmul_precision("highest")
def score_pose(template: SampleArrays, item: tuple[SampleArrays, SimilarityTransform]) -> PoseScore:
    """Fit a quadratic deformation of the template, with closest points in both directions.

    A match at a cut is ignored, since the other surface may extend beyond it.
    """
    target, start = item
    x, normals, conormals = (array[::2] for array in template)
    i, j = np.triu_indices(3)
    basis = materialise(jnp.column_stack([jnp.ones_like(x[:, 0]), x, x[:, i] * x[:, j]]))
    identity = jnp.eye(basis.shape[1], 3, -1, x.dtype)  # the coefficients of x itself
    template_queries, target_queries = (
        jnp.arange(0, len(points), len(points) // _QUERY_COUNT) for points in (x, target.points)
    )

    def take_step(_: int, state: tuple[PoseScore, Array]) -> tuple[PoseScore, Array]:
        transform, deformed = state[0].transform, materialise(basis @ state[1])
        y = materialise(transform.apply(target.points))
        forward = find_nearest_points(deformed[template_queries], y)
        backward = find_nearest_points(y[target_queries], deformed)
        # Template sample a[k] is matched with target sample b[k].
        a, b = materialise(
            (jnp.append(template_queries, backward), jnp.append(forward, target_queries))
        )
        is_inside = ~jnp.stack([conormals[a], target.conormals[b]]).any(axis=2)
        weights = is_inside.all(axis=0).astype(x.dtype)
        overlaps = weights.reshape(2, -1).sum(axis=1) / jnp.stack(
            [is_inside[0, :_QUERY_COUNT].sum(), is_inside[1, _QUERY_COUNT:].sum()]
        ).astype(x.dtype)
        weights /= weights.sum()
        target_normals = materialise(transform.rotate(target.normals[b]))
        squared_errors = _compute_squared_errors(deformed[a] - y[b], normals[a], target_normals)
        coefficients = identity + _fit_deformation(basis[a], y[b] - x[a], target_normals, weights)

        # Transfer the rigid part of the deformation to the pose, where it is not penalised.
        correction = fit_similarity(basis @ coefficients, x, basis[:, 0], with_scale=False)
        coefficients = correction.rotate(coefficients).at[0].add(correction.translation)
        error = jnp.sqrt(weights @ squared_errors)
        score = state[0]._replace(error=error, overlaps=overlaps)
        return score._replace(transform=correction.compose(transform)), coefficients

    initial = PoseScore(start, identity[:3], jnp.zeros((), x.dtype), jnp.zeros(2, x.dtype))
    score, coefficients = lax.fori_loop(0, _SCORING_ITERATIONS, take_step, (initial, identity))
    moments = x.T @ x + 1e-4 * len(x) * identity[1:4]  # regularised for flat shapes
    displacement_map = dense.solve(moments, x.T @ basis @ (coefficients - identity))
    return score._replace(linear_map=identity[1:4] + displacement_map)


def _fit_deformation(basis: Array, offsets: Array, normals: Array, weights: Array) -> Array:
    """Return the (B, 3) coefficients of (P, B) `basis` that best fit (P, 3) `offsets`."""
    count, basis_size = basis.shape
    basis, offsets = materialise([jnp.sqrt(weights)[:, None] * x for x in (basis, offsets)])
    plane_jacobian = materialise((basis[:, :, None] * normals[:, None]).reshape(count, -1))
    point_matrix = jnp.kron(basis.T @ basis, jnp.eye(3, dtype=basis.dtype))
    ridge = np.diag(_STIFFNESS * np.repeat(_DEGREE_WEIGHTS, 3) / basis_size).astype(basis.dtype)
    matrix = plane_jacobian.T @ plane_jacobian + _POINT_WEIGHT * point_matrix + ridge
    forces = normals * jnp.sum(offsets * normals, axis=1, keepdims=True) + _POINT_WEIGHT * offsets
    return dense.solve(matrix, (basis.T @ forces).ravel()).reshape(basis_size, 3)


def _compute_squared_errors(offsets: Array, normals: Array, matched_normals: Array) -> Array:
    """Return the squared distances of matched samples, including their normals' angle.

    The tangential part of an offset has a small weight, since it mainly results from sampling.
    """
    heights, lengths, cosines = (
        sum(u[..., i] * v[..., i] for i in range(3))
        for u, v in ((offsets, matched_normals), (offsets, offsets), (normals, matched_normals))
    )
    squared_sines = 1 - jnp.minimum(cosines**2, 1)
    return heights**2 + _OFFSET_WEIGHT * lengths + _NORMAL_WEIGHT**2 * squared_sines
