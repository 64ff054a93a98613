"""Regular grids with cubic voxels, along the coordinate axes."""

import numpy as np

from geomjax.images.image import Image


def build_covering_grid(
    points: np.ndarray, margin: float, spacing: float, max_voxel_count: int, block_size: int = 1
) -> Image:
    """Return zeros on a grid around (P, d) `points` and a `margin`.

    `spacing` is increased as far as `max_voxel_count` requires, and each axis has a multiple of
    `block_size` voxels. In the plane, rows run along y, as in a picture.
    """
    points = np.asarray(points, float)
    dimension, extent = points.shape[1], np.ptp(points, axis=0) + 2 * margin
    spacing = max(spacing, float(extent.prod() / max_voxel_count) ** (1 / dimension))
    # Rounding keeps a change of unit from adding a voxel.
    counts = block_size * np.ceil((extent / (spacing * block_size)).round(3)).clip(1).astype(int)
    axes = [1, 0] if dimension == 2 else [0, 1, 2]
    affine = np.eye(dimension + 1)
    affine[:-1, :-1] = spacing * np.eye(dimension)[axes]
    affine[:-1, -1] = (points.min(axis=0) + points.max(axis=0) - spacing * (counts - 1)) / 2
    return Image(np.zeros(counts[axes], np.float32), affine)


def resample_image(image: Image, points: np.ndarray, fill_value: float | None = None) -> np.ndarray:
    """`image.sample` on the host, which compiles nothing for images of many sizes.

    Outside the image the result is `fill_value`, or by default the nearest value.
    """
    from scipy.ndimage import map_coordinates  # slow to import

    indices = np.moveaxis(np.asarray(image.to_indices(points)), -1, 0)
    channels = np.asarray(image.voxels, np.float32).reshape(*image.grid_shape, -1)
    options = {"mode": "nearest"}
    if fill_value is not None:
        options = {"mode": "grid-constant", "cval": fill_value}
    values = [map_coordinates(x, indices, order=1, **options) for x in np.moveaxis(channels, -1, 0)]
    return np.stack(values, axis=-1) if image.voxels.ndim > image.dimension else values[0]
