"""The outlines of 2D masks."""

import numpy as np

from geomjax._core.isosurface import remove_fragments, smooth_mask
from geomjax.descriptors.outlines.polygons import measure_polygon_area
from geomjax.errors import InputError
from geomjax.images import Image

_PADDING = 4  # pixels around a mask, so that its outlines are closed


def extract_outlines(mask: Image) -> list[np.ndarray]:
    """Trace the outer boundary of each component of a 2D mask, without the pixels' staircase.

    Holes are filled, and components that are much smaller than the largest are ignored.

    Args:
        mask: A 2D image whose nonzero pixels are the foreground.

    Returns:
        A (P, 2) polygon for each component, in world coordinates and with positive area. Its last
        point repeats its first.

    Raises:
        InputError: If `mask` is not a 2D image of one channel, or has no foreground region.

    Examples:
        >>> disc = np.linalg.norm(np.indices((41, 41)) - 20, axis=0) < 15
        >>> len(gj.descriptors.extract_outlines(gj.images.Image(disc)))
        1
    """
    from contourpy import contour_generator
    from scipy.ndimage import binary_fill_holes

    if not isinstance(mask, Image) or mask.dimension != 2 or mask.voxels.ndim != 2:
        raise InputError("mask must be a 2D Image of one channel.")
    if not (foreground := np.asarray(mask.voxels) != 0).any():
        raise InputError("it has no foreground pixels")
    padded = np.pad(remove_fragments(foreground), _PADDING)
    try:
        field = smooth_mask(binary_fill_holes(padded))
    except ValueError as error:
        raise InputError(str(error)) from error
    lines = contour_generator(z=field, line_type="Separate").lines(0.5)
    polygons = [mask.to_world(np.asarray(line)[:, ::-1] - _PADDING) for line in lines]
    return [x if measure_polygon_area(x) > 0 else x[::-1] for x in polygons]
