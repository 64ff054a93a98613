"""The displacement along the normals that makes a fitted surface follow its scan closely."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from geomjax.mesh.operators.laplacian import Laplacian
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.surface import Surface, build_kd_tree, dot
from geomjax.models.fitting.reconstruction.posterior import MIN_NORMAL_COSINE

_BOUNDARY_TOLERANCE = 1e-6  # on barycentric coordinates
_MIN_SIGNAL_FRACTION = 0.05  # of the residuals' variance, which counts as detail and not as noise
_MIN_NOISE_FRACTION = 0.05  # of the same, which counts as noise
# The precision of the detail, times its variance, is about this multiple of the identity plus this
# multiple of the graph Laplacian. It is then correlated over two edges.
_IDENTITY_WEIGHT, _LAPLACIAN_WEIGHT = 0.15, 0.6


class SurfaceMatches(NamedTuple):
    """The closest points on a surface, for P points of a scan.

    Attributes:
        points: The (P, 3) points of the scan.
        corners: The (P, 3) vertices of the closest points' triangles.
        weights: Their barycentric coordinates.
        distances: The (P,) distances, which are positive outside.
        is_beyond: Whether the closest point is on the boundary.
        is_parallel: Whether the point's normal is unknown, or agrees with the surface's.
    """

    points: np.ndarray
    corners: np.ndarray
    weights: np.ndarray
    distances: np.ndarray
    is_beyond: np.ndarray
    is_parallel: np.ndarray

    @classmethod
    def from_points(
        cls, surface: Surface, points: np.ndarray, normals: np.ndarray
    ) -> SurfaceMatches:
        closest = ClosestPointQuery(surface)(points)
        corners, offsets = surface.faces[closest.faces], points - closest.points
        face_normals = surface.normals[closest.faces]
        is_interior = np.ones(len(surface.vertices))
        is_interior[surface.boundary_edges] = 0
        return cls(
            points,
            corners,
            closest.weights,
            np.copysign(np.linalg.norm(offsets, axis=1), dot(offsets, face_normals)),
            (dot(closest.weights, is_interior[corners]) < _BOUNDARY_TOLERANCE)
            & (closest.weights.min(axis=1) < _BOUNDARY_TOLERANCE),
            (np.abs(dot(normals, face_normals)) > MIN_NORMAL_COSINE) | ~normals.any(axis=1),
        )


class Detail(NamedTuple):
    """The result of `fit_detail`.

    Attributes:
        heights: The (V,) displacements along the vertex normals.
        point_counts: The (V,) sums of the points' weights at each vertex.
        precisions: The (V,) inverse variances with which the points alone determine them.
        distances: The (P,) signed distances of the points that remain afterwards.
        variance: The variance of the detail, which is missing where there are no points.
    """

    heights: np.ndarray
    point_counts: np.ndarray
    precisions: np.ndarray
    distances: np.ndarray
    variance: float


def fit_detail(
    cells: np.ndarray, vertex_count: int, matches: SurfaceMatches, limit: float, is_mesh: bool
) -> Detail:
    """Smooth the distances of the inliers `matches`, as far as they differ between neighbours.

    A point's weight falls to zero at the distance `limit`. If the points sample a mesh, their
    errors are systematic, and do not average out.
    """
    from scipy.sparse.linalg import spsolve  # slow to import

    points, distances = matches.points, matches.distances
    neighbours = build_kd_tree(points).query(points, [2])[1][:, 0]
    total = np.mean(distances**2) + (1e-6 * limit) ** 2
    noise = max(np.mean((distances - distances[neighbours]) ** 2) / 2, _MIN_NOISE_FRACTION * total)
    signal = max(total - noise, _MIN_SIGNAL_FRACTION * total)

    row_starts = np.arange(0, matches.corners.size + 1, 3)
    entries = matches.weights.ravel(), matches.corners.ravel(), row_starts
    interpolation = sparse.csr_array(entries, shape=(len(points), vertex_count))
    weighted = interpolation.T * (1 - (distances / limit) ** 2) ** 2
    stiffness = Laplacian(cells, 0.5, vertex_count).build_stiffness_matrix()
    prior = _IDENTITY_WEIGHT * sparse.eye_array(vertex_count) + _LAPLACIAN_WEIGHT * stiffness
    heights = spsolve(
        (weighted @ interpolation + prior * (noise / signal)).tocsc(), weighted @ distances
    )

    remainders, counts = distances - interpolation @ heights, weighted.sum(axis=1)
    local_noise = (weighted @ remainders**2 + noise) / (counts + 1)
    # A vertex with less than one point is extrapolated.
    variances = local_noise + np.maximum(1 - counts, 0) * signal
    precisions = (np.minimum(counts, 1) if is_mesh else counts) / variances
    return Detail(heights, counts, precisions, remainders, signal)
