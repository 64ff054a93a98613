"""Signed distance maps, in world units."""

from itertools import product

import numpy as np

from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.images.filters import get_neighbours
from geomjax.images.image import Image

_PROPAGATION_COUNT = 2  # sweeps, each of which passes closest points on by one voxel
_MIN_CROSSING = 1e-6  # voxels; keeps the reciprocal finite for a voxel on the zero level


@host_only()
def compute_signed_distance(mask: Image) -> Image:
    """Compute the distance from the boundary of a mask. It is negative inside.

    The boundary lies halfway between adjacent voxel centres. Voxels may be anisotropic.

    Args:
        mask: An image with one channel, whose non-zero voxels are inside.

    Returns:
        The distances on the grid of `mask`, in the unit of its affine.

    Raises:
        InputError: If `mask` has several channels, is not finite, or has no boundary.

    Examples:
        >>> mask = gj.images.Image(np.array([[0, 0, 1, 1]]), np.diag([1.0, 2.0, 1.0]))
        >>> gj.images.compute_signed_distance(mask).voxels.round(2).tolist()
        [[3.0, 1.0, -1.0, -3.0]]
    """
    voxels = get_scalar_voxels(mask, "mask")
    return compute_level_distance(mask.with_voxels(np.where(voxels, -1.0, 1.0)))


def get_scalar_voxels(image: Image, name: str) -> np.ndarray:
    """Return the (*grid) voxels of the argument `name`, which must be finite scalars."""
    if not isinstance(image, Image):
        raise InputError(f"{name} must be an Image, got {type(image).__name__}.")
    if image.channel_count != 1:
        raise InputError(f"{name} must have one channel, got {image.channel_count}.")
    if not np.isfinite(voxels := np.asarray(image.voxels)).all():
        raise InputError(f"{name} must have only finite values.")
    return voxels.reshape(image.grid_shape)


def compute_level_distance(field: Image) -> Image:
    """Return the signed distance from the zero level of `field`, interpolated between voxels.

    Each voxel beside the level gets its closest point on the plane through the crossings along
    the axes (Sethian, 1996). Any other voxel takes the point of the nearest such voxel, or
    a closer one of its neighbours.
    """
    from scipy.ndimage import distance_transform_edt  # slow to import

    values, spacing = np.asarray(field.voxels, np.float32), np.asarray(field.spacing)
    is_inside = values < 0
    if is_inside.all() or not is_inside.any():
        raise InputError("The mask must have voxels inside and outside, but it is constant.")
    slopes = np.zeros((field.dimension, *values.shape), np.float32)  # ±1 / distance to a crossing
    for axis in range(field.dimension):
        slope = slopes[axis]
        for sign, other in zip((-1, 1), get_neighbours(values, axis), strict=True):
            is_crossed = (other < 0) != is_inside
            fractions = values[is_crossed] / (values - other)[is_crossed]
            candidates = sign / (np.maximum(fractions, _MIN_CROSSING) * spacing[axis])
            current = slope[is_crossed]
            slope[is_crossed] = np.where(np.abs(candidates) > np.abs(current), candidates, current)
    squared_norms = np.sum(slopes**2, axis=0)
    nearest = tuple(distance_transform_edt(squared_norms == 0, spacing, False, True))
    steps = slopes[:, *nearest] / squared_norms[nearest] / spacing.reshape(-1, *[1] * values.ndim)
    matrix = np.asarray(field.affine[:-1, :-1], np.float32)
    offsets = np.tensordot(matrix, np.float32(nearest - np.indices(values.shape) + steps), 1)
    for _ in range(_PROPAGATION_COUNT):
        _adopt_closer_points(offsets, matrix, squared_norms == 0)
    distances = np.linalg.norm(offsets, axis=0)
    return field.with_voxels(np.where(is_inside, -distances, distances))


def _adopt_closer_points(offsets: np.ndarray, matrix: np.ndarray, is_free: np.ndarray) -> None:
    """Replace (d, *grid) `offsets` to the level where a neighbour's point is closer."""
    squares = np.sum(offsets**2, axis=0)
    for axis, sign in product(range(len(offsets)), (1, -1)):
        ends = (slice(None, -1), slice(1, None))[::sign]
        target, source = ((slice(None),) * axis + (end,) for end in ends)
        candidates = offsets[:, *source] + sign * matrix[:, axis].reshape(-1, *[1] * len(offsets))
        candidate_squares = np.einsum("i...,i...->...", candidates, candidates)
        is_closer = (candidate_squares < squares[target]) & is_free[target]
        np.copyto(offsets[:, *target], candidates, where=is_closer)
        np.copyto(squares[target], candidate_squares, where=is_closer)
