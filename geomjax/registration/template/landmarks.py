"""Guiding landmarks, which fix a template's pose and displace it along the surface."""

from collections.abc import Sequence

import numpy as np

from geomjax.linalg.procrustes import fit_rotation_on_host
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.surface import Surface
from geomjax.registration.lddmm.momenta import compute_gram_matrix
from geomjax.registration.samples import PrincipalFrame
from geomjax.registration.transforms import SimilarityTransform

_MAX_DISAGREEMENT = 0.3  # in radii: landmark sets that differ more are not averaged
_MAX_SURFACE_DISTANCE = 0.15  # in radii: a landmark that is farther away only guides the pose
_KERNEL_WIDTH = 0.6  # in radii: the range over which a landmark displaces the template
_KERNEL_RIDGE = 0.02  # lets landmarks that nearly coincide disagree


def fit_guide(
    landmarks: np.ndarray | None, template_landmarks: np.ndarray | None, frame: PrincipalFrame
) -> SimilarityTransform | None:
    """Return the similarity from a scan to a template's normalised coordinates, if there is one."""
    if landmarks is None or template_landmarks is None:
        return None
    pairs = np.array([landmarks, frame.normalise(template_landmarks)])
    pairs = pairs[:, np.isfinite(pairs).all(axis=(0, 2))]
    if pairs.shape[1] < 3:
        return None
    centroids = pairs.mean(axis=1)
    x, y = pairs - centroids[:, None]
    scale = np.linalg.norm(y) / np.linalg.norm(x)
    transform = SimilarityTransform(fit_rotation_on_host(x, y), centroids[1], scale)
    return transform.shift_input(-centroids[0])


def average_landmarks(landmark_sets: Sequence[np.ndarray], radius: float) -> np.ndarray | None:
    """Return the mean of the (L, 3) sets that agree with the most central one.

    The sets were mapped to a template without guidance, so some may be in a wrong pose.
    """
    if not landmark_sets:
        return None
    sets = np.ma.masked_invalid(landmark_sets)
    distances = np.sqrt(np.square(sets[:, None] - sets).sum(axis=3).mean(axis=2)).filled(radius)
    is_agreeing = distances[distances.sum(axis=1).argmin()] < _MAX_DISAGREEMENT * radius
    return np.asarray(sets[is_agreeing].mean(axis=0).filled(np.nan))


def warp_to_landmarks(
    mesh: Surface, template: Surface, template_landmarks: np.ndarray, landmarks: np.ndarray
) -> Surface:
    """Displace the deformed `mesh` smoothly, so that the template's landmarks meet the scan's.

    `template` and its landmarks are in normalised coordinates.
    """
    is_given = np.isfinite(template_landmarks + landmarks).all(axis=1)
    closest = ClosestPointQuery(template)(template_landmarks[is_given])
    distances = np.linalg.norm(closest.points - template_landmarks[is_given], axis=1)
    is_near = distances < _MAX_SURFACE_DISTANCE
    offsets = landmarks[is_given] - closest.interpolate(mesh.vertices, mesh.faces)
    centres = closest.points[is_near] / _KERNEL_WIDTH
    matrix = compute_gram_matrix(centres, centres) + _KERNEL_RIDGE * np.eye(len(centres))
    interpolation = compute_gram_matrix(template.vertices / _KERNEL_WIDTH, centres)
    return mesh.with_vertices(
        mesh.vertices + interpolation @ np.linalg.solve(matrix, offsets[is_near])
    )
