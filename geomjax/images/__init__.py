"""Images in two and three dimensions, and their sampling in world coordinates."""

from geomjax.images.distance_transform import compute_signed_distance
from geomjax.images.image import Image
from geomjax.images.isosurface import extract_zero_level
from geomjax.images.vertex_values import sample_intensities

__all__ = ["Image", "compute_signed_distance", "extract_zero_level", "sample_intensities"]
