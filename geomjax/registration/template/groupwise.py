"""Group-wise refinement: vertices move along their surfaces to minimise the particle entropy.

Q = H(shapes) − Σ H(each shape's vertices). The first term is ½ log det(Σ + α) of the aligned
shapes. Its gradient for one shape is proportional to the residual of a ridge regression on the
others. The second is the mean logarithm of the triangle areas, which keeps the vertices uniform.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse

from geomjax.batching import map_in_threads
from geomjax.events import ProgressEvent, emit_event
from geomjax.linalg.procrustes import fit_rotation_on_host
from geomjax.mesh.operators.laplacian import Laplacian
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.surface import Surface, normalise, project_to_tangent
from geomjax.mesh.processing.surface_distance import FlippedFaceDetector
from geomjax.registration.template.closest_point_fit import EQUILATERAL_WEIGHT
from geomjax.registration.template.projection import (
    project_vertices,
    repair_flipped_faces,
)
from geomjax.registration.transforms import SimilarityTransform
from geomjax.sparse.host_solve import factorise_positive_definite

MIN_SHAPE_COUNT = 4  # for a regression of each shape on the others

_ITERATIONS = 8
_PROCRUSTES_ITERATIONS = 3  # updates of the mean, if none is given
_RIDGE = 0.05  # α, relative to the mean variance of a mode
_UNIFORMITY_WEIGHT = 10.0  # of the second entropy, relative to the squared residual
_MIN_AREA_RATIO = 0.1  # to a triangle's initial area; bounds the gradient of its logarithm
_SMOOTHING_RADIUS = 6.0  # of the displacements, in edge lengths
_STEP_SIZE = 0.6  # fraction of the smoothed negative gradient


class _Smoother:
    """Smooths vertex values by (I + radius² L)⁻¹, as if all triangles were equilateral."""

    def __init__(self, surface: Surface):
        laplacian = Laplacian(surface.faces, EQUILATERAL_WEIGHT, len(surface.vertices))
        stiffness = laplacian.build_stiffness_matrix()
        matrix = sparse.eye_array(stiffness.shape[0]) + _SMOOTHING_RADIUS**2 * stiffness
        self.solve = factorise_positive_definite(matrix)


def refine_correspondence(
    meshes: Sequence[Surface],
    targets: Sequence[ClosestPointQuery],
    template: Surface,
    reference_shapes: np.ndarray | None = None,
) -> list[Surface]:
    """Refine each mesh against the (M, V, 3) `reference_shapes`, or else against the others."""
    initial_meshes = meshes = list(meshes)
    smoother = _Smoother(template)
    fixed = None if reference_shapes is None else superimpose_shapes(reference_shapes)[0]
    for _ in range(_ITERATIONS):
        shapes = np.array([mesh.vertices for mesh in meshes])
        if fixed is None:
            aligned, inverses = superimpose_shapes(shapes)
            residuals = _compute_leave_one_out_residuals(aligned)
        else:
            aligned, inverses = superimpose_shapes(shapes, fixed.mean(axis=0))
            residuals = _compute_residuals(aligned, fixed)
        residuals = inverses.scale[:, None, None] * inverses.rotate(residuals)
        items = zip(meshes, initial_meshes, targets, residuals, strict=True)
        meshes = list(map_in_threads(partial(_take_gradient_step, smoother), items))
        emit_event(ProgressEvent(len(meshes) / _ITERATIONS))
    repair = partial(_repair_or_revert, FlippedFaceDetector(template))
    return list(map_in_threads(repair, zip(meshes, initial_meshes, targets, strict=True)))


def superimpose_shapes(
    shapes: np.ndarray, mean: np.ndarray | None = None
) -> tuple[np.ndarray, SimilarityTransform]:
    """Centre (N, V, 3) shapes, scale them to unit norm, and rotate them to `mean` or their own.

    Returns:
        The aligned shapes, and the N transforms that map them back to `shapes`.
    """
    centroids = shapes.mean(axis=1)
    centred = shapes - centroids[:, None]
    sizes = np.linalg.norm(centred, axis=(1, 2))
    aligned = centred[:1]
    for _ in range(_PROCRUSTES_ITERATIONS if mean is None else 1):
        rotations = fit_rotation_on_host(centred, aligned.mean(axis=0) if mean is None else mean)
        inverses = SimilarityTransform(rotations.mT, centroids, sizes)
        aligned = inverses.apply_inverse(shapes)
    return aligned, inverses


def _prepare_regression(aligned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 3 V) deviations from the mean, and their regularised inverse Gram matrix."""
    deviations = (aligned - aligned.mean(axis=0)).reshape(len(aligned), -1)
    gram = deviations @ deviations.T
    ridge = _RIDGE * gram.trace() / len(gram) + 1e-20
    return deviations, np.linalg.inv(gram + ridge * np.eye(len(gram)))


def _compute_leave_one_out_residuals(aligned: np.ndarray) -> np.ndarray:
    deviations, inverse = _prepare_regression(aligned)
    inverse -= inverse.mean(axis=0)  # constrains the coefficients of the others to sum to 1
    return (inverse @ deviations / np.diag(inverse)[:, None]).reshape(aligned.shape)


def _compute_residuals(aligned: np.ndarray, reference_shapes: np.ndarray) -> np.ndarray:
    basis, inverse = _prepare_regression(reference_shapes)
    deviations = (aligned - reference_shapes.mean(axis=0)).reshape(len(aligned), -1)
    return (deviations - deviations @ basis.T @ inverse @ basis).reshape(aligned.shape)


def _take_gradient_step(
    smoother: _Smoother, item: tuple[Surface, Surface, ClosestPointQuery, np.ndarray]
) -> Surface:
    mesh, initial, target, residual = item
    normals = mesh.vertex_normals
    max_weight = len(residual) * (_SMOOTHING_RADIUS * mesh.spacing) ** 2 / 4
    weight = min(_UNIFORMITY_WEIGHT * np.sum(residual**2), max_weight)
    descent = weight * _compute_uniformity_gradient(mesh, initial) - residual
    steps = smoother.solve(project_to_tangent(descent, normals))
    steps = _STEP_SIZE * project_to_tangent(steps, normals)
    lengths = np.minimum(np.linalg.norm(steps, axis=1), mesh.spacing / 2)
    vertices = mesh.vertices + normalise(steps) * lengths[:, None]
    return project_vertices(mesh.with_vertices(vertices), target)


def _compute_uniformity_gradient(mesh: Surface, initial: Surface) -> np.ndarray:
    """Return the (V, 3) gradient of the mean log area, weighted by the `initial` areas."""
    opposite_edges = np.roll(mesh.corners, 1, axis=1) - np.roll(mesh.corners, -1, axis=1)
    areas = np.maximum(mesh.areas, _MIN_AREA_RATIO * initial.areas)
    weights = initial.areas / initial.area / areas
    at_corners = np.cross(mesh.normals[:, None], opposite_edges) * weights[:, None, None] / 2
    sums = [np.bincount(mesh.faces.ravel(), x) for x in at_corners.reshape(-1, 3).T]
    gradient = np.column_stack(sums)
    gradient[mesh.boundary_edges] = 0
    return gradient


def _repair_or_revert(
    detect_flipped: FlippedFaceDetector, item: tuple[Surface, Surface, ClosestPointQuery]
) -> Surface:
    """Repair the refined mesh. Return the initial one if that has fewer flipped triangles."""
    mesh, initial, target = item
    mesh = repair_flipped_faces(mesh, target, initial, detect_flipped)
    is_worse = detect_flipped(mesh, target).sum() > detect_flipped(initial, target).sum()
    return initial if is_worse else mesh
