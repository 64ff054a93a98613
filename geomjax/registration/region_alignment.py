"""Rigid alignment of regions without correspondence, by matching their signed distance maps."""

from itertools import product

import numpy as np

from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.images.grids import build_covering_grid, resample_image
from geomjax.images.regions import Region
from geomjax.mesh.handedness import describe_mirror_error
from geomjax.registration.transforms import SimilarityTransform, build_rotation

# Lengths are relative to the root mean square radius of a region.
_BAND_WIDTH, _MARGIN = 0.25, 0.5
_MAX_VOXEL_COUNT = {2: 2**14, 3: 2**16}  # of the distance map that is moved
_SAMPLE_COUNT = 1000
_ROTATION_PENALTY = 1e-4  # per squared radian; fixes the rotation of a symmetric region
_NEAR_ANGLE = np.pi / 6  # a smaller rotation keeps the input's orientation
_NEAR_DISCOUNT = 0.6  # on the cost of that orientation, which breaks near-ties
_MIRROR_COST_RATIO = 0.5  # of a reflection's cost to that of the best rotation
_MIN_MIRROR_ERROR = 0.5  # voxels, root mean square; a smaller misfit can be due to the grid
_TOLERANCE, _MAX_EVALUATIONS = 1e-4, 200


def align_region(
    reference: Image, region: Region, scale: float = 1.0, rejects_mirrored: bool = False
) -> SimilarityTransform:
    """Return the map with this `scale` from the distance map `reference` to `region`.

    The search starts from the input's orientation and from each match of the principal axes. With
    `rejects_mirrored`, it raises an `InputError` if a reflection fits clearly better.
    """
    from scipy.optimize import least_squares  # slow to import

    dimension, radius = reference.dimension, region.radius / scale
    distances, positions = np.ravel(reference.voxels), reference.compute_grid_points()
    positions = np.asarray(positions, float).reshape(-1, dimension)
    interior = positions[distances < 0]
    band = np.flatnonzero(np.abs(distances) < max(_BAND_WIDTH * radius, reference.spacing.max()))
    band = np.random.default_rng(0).permutation(band)[:_SAMPLE_COUNT]
    points, targets = positions[band] - interior.mean(axis=0), distances[band]
    # The map of a smaller region must still cover the reference's band.
    excess = max(scale * np.sqrt(interior.var(axis=0).sum()) - region.radius, 0)
    moving, centroid = compute_surrounding_map(region, 2 * excess), region.points.mean(axis=0)

    def build_pose(x: np.ndarray, start: np.ndarray) -> SimilarityTransform:
        vector = np.r_[np.zeros(3 - len(x[dimension:])), x[dimension:]]
        rotation = start @ build_rotation(vector)[:dimension, :dimension]
        return SimilarityTransform(rotation, centroid + region.radius * x[:dimension], scale)

    def compute_residuals(x: np.ndarray, start: np.ndarray) -> np.ndarray:
        # Single precision in the map limits the step of the finite differences, so x is offset.
        values = resample_image(moving, build_pose(x - 1, start).apply(points)) / scale
        differences = (values - targets) / (radius * len(points) ** 0.5)
        return np.r_[differences, _ROTATION_PENALTY**0.5 * (x[dimension:] - 1)]

    candidates, direct_cost, mirrored_cost = [], np.inf, np.inf
    for start in _list_orientations(interior, region.points, rejects_mirrored):
        result = least_squares(
            compute_residuals,
            np.ones(3 * dimension - 3),
            ftol=_TOLERANCE,
            xtol=_TOLERANCE,
            diff_step=1e-3,
            max_nfev=_MAX_EVALUATIONS,
            args=(start,),
        )
        if np.linalg.det(start) < 0:
            mirrored_cost = min(mirrored_cost, result.cost)
            continue
        pose, direct_cost = build_pose(result.x - 1, start), min(direct_cost, result.cost)
        is_near = np.trace(pose.rotation) > dimension - 2 + 2 * np.cos(_NEAR_ANGLE)
        if result.success:
            candidates.append((result.cost * (_NEAR_DISCOUNT if is_near else 1), pose))
    if not candidates:
        raise InputError(f"its alignment did not converge in {_MAX_EVALUATIONS} steps")
    is_resolved = radius * (2 * direct_cost) ** 0.5 > _MIN_MIRROR_ERROR * reference.spacing.max()
    if is_resolved and mirrored_cost < _MIRROR_COST_RATIO * direct_cost:
        raise InputError(f"it {describe_mirror_error('the reference')}")
    return min(candidates, key=lambda pair: pair[0])[1].shift_input(-interior.mean(axis=0))


def compute_surrounding_map(region: Region, extra_margin: float = 0.0) -> Image:
    """Return a signed distance map around `region`, in its own coordinates."""
    spacing, count = region.mask.spacing.min(), _MAX_VOXEL_COUNT[region.mask.dimension]
    margin = _MARGIN * region.radius + spacing + extra_margin
    grid = build_covering_grid(region.points, margin, spacing, count)
    return region.compute_distance_map(grid, grid.compute_grid_points(), grid.spacing[0])


def _list_orientations(
    points: np.ndarray, targets: np.ndarray, with_reflections: bool
) -> list[np.ndarray]:
    dimension = points.shape[1]
    centred = (x - x.mean(axis=0) for x in (points, targets))
    source_axes, target_axes = (np.linalg.eigh(x.T @ x).eigenvectors for x in centred)
    matches = (target_axes * s @ source_axes.T for s in product((1, -1), repeat=dimension))
    return [np.eye(dimension), *(x for x in matches if with_reflections or np.linalg.det(x) > 0)]
