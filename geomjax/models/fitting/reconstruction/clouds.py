"""The normals and the flat caps of a point cloud."""

import numpy as np

from geomjax.mesh.geometry import compute_radius
from geomjax.mesh.processing.surface import build_kd_tree

_NEIGHBOUR_COUNT = 16  # points that give a normal
_MIN_POINT_COUNT = 1000  # in a sparser cloud, a neighbourhood is not planar
_MAX_FLATNESS = 0.2  # min over median variance of a neighbourhood that has a normal
_CANDIDATE_COUNT, _REFINEMENT_COUNT = 64, 3  # planes that are tried, and fits of the best one
_MAX_CAP_COUNT = 2
_NOISE_WIDTH, _MIN_WIDTH = 3.0, 0.002  # half a cap's thickness: in deviations, and in radii
_PARALLEL_COSINE = 0.9
_MIN_CAP_FRACTION, _MAX_CAP_FRACTION = 0.04, 0.45  # of the points; with more, the shape is a plate
_MAX_OUTSIDE_FRACTION = 0.1  # of the points that have normals, which may lie beyond a cap
_MAX_SAG = 0.1  # of a quadric over the cap, relative to half its thickness. A dome has about 0.5.


def estimate_normals(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return unit normals of either sign, or zeros where unknown, and the noise along them."""
    if len(points) < _MIN_POINT_COUNT:
        return np.zeros_like(points), 0
    offsets = points[build_kd_tree(points).query(points, _NEIGHBOUR_COUNT)[1]]
    offsets -= offsets.mean(axis=1, keepdims=True)
    variances, axes = np.linalg.eigh(offsets.mT @ offsets / (_NEIGHBOUR_COUNT - 3))
    normals = axes[..., 0] * (variances[:, :1] < _MAX_FLATNESS * variances[:, 1:2])
    return normals, float(np.sqrt(np.median(np.abs(variances[:, 0]))))


def find_cap_points(points: np.ndarray, normals: np.ndarray, noise: float) -> np.ndarray:
    """Return the mask of the shuffled `points` in flat layers that bound the cloud."""
    is_cap, has_normal = np.zeros(len(points), bool), normals.any(axis=1)
    width = max(_NOISE_WIDTH * noise, _MIN_WIDTH * compute_radius(points))
    for _ in range(_MAX_CAP_COUNT):
        indices = np.flatnonzero(has_normal & ~is_cap)
        if len(indices) < _CANDIDATE_COUNT:
            break
        plane = _fit_largest_plane(points[indices], normals[indices], width)
        if plane is None:
            break
        is_in_layer = is_cap | (np.abs((points - plane[0]) @ plane[1]) < width)
        if is_in_layer.mean() < _MAX_CAP_FRACTION:
            is_cap = is_in_layer
    return is_cap


def _fit_largest_plane(
    points: np.ndarray, normals: np.ndarray, width: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a point and the normal of the plane with the most points, if it is a cap."""
    points, origin = points - points[0], points[0]
    directions = normals[:_CANDIDATE_COUNT]
    heights = directions @ points.T
    heights -= heights.diagonal()[:, None]
    masks = (np.abs(heights) < width) & (np.abs(directions @ normals.T) > _PARALLEL_COSINE)
    mask = masks[masks.sum(axis=1).argmax()]
    for _ in range(_REFINEMENT_COUNT):
        if mask.sum() < _NEIGHBOUR_COUNT:
            return None
        centre = points[mask].mean(axis=0)
        axes = np.linalg.eigh(np.cov(points[mask].T))[1]
        heights, x, y = ((points - centre) @ axes).T
        mask = (np.abs(heights) < width) & (np.abs(normals @ axes[:, 0]) > _PARALLEL_COSINE)
    outside_fraction = min(np.mean(heights > width), np.mean(heights < -width))
    if mask.mean() < _MIN_CAP_FRACTION or outside_fraction > _MAX_OUTSIDE_FRACTION:
        return None
    basis = np.column_stack([x * x, x * y, y * y, x, y, np.ones_like(x)])[mask]
    sag = np.std(basis @ np.linalg.lstsq(basis, heights[mask])[0])
    return (origin + centre, axes[:, 0]) if sag < _MAX_SAG * width else None
