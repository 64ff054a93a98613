"""All resolutions of an image in one padded buffer, so that many sizes share a program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax.batching.executor import allocate_aligned
from geomjax.errors import InputError
from geomjax.images.image import Image
from geomjax.images.interpolation import interpolate_grid, is_in_grid, transform_points

_LEVEL_COUNT = 10
_MIN_LEVEL_SIZE = 20  # voxels along the longest axis, at which the last level is repeated
_MIN_BUFFER_LENGTH = 2**18  # all smaller images share one program
_MAX_BUFFER_LENGTH = 2**31  # rows are indexed by int32
_MAX_SPACING_RATIO = 1.2  # of a level's spacing to the distance between samples


class ImagePyramid(NamedTuple):
    """The L levels of a normalised image. Several images share `buffer`, and stack the rest.

    Attributes:
        buffer: The (M, C) voxels of all levels, and then padding that is never read.
        starts: (L,) first rows in `buffer`.
        grid_shapes: (L, d) voxel counts.
        to_indices: (L, d, d + 1) affines from world coordinates to array indices.
        spacings: (L,) smallest distances between voxel centres, in ascending order.
    """

    buffer: Any
    starts: Any
    grid_shapes: Any
    to_indices: Any
    spacings: Any

    def select(self, index: Any) -> ImagePyramid:
        """Return one of several images. This is traceable, and does not copy the voxels."""
        return ImagePyramid(self.buffer, *(jnp.asarray(table)[index] for table in self[1:]))

    def sample(self, points: Array, resolution: Any) -> Array:
        """Return the (..., C) values at (..., d) world points that are `resolution` apart."""
        level = jnp.sum(self.spacings[1:] <= _MAX_SPACING_RATIO * resolution)
        _, start, grid_shape, affine, _ = self.select(level)
        indices = transform_points(affine, points)
        return interpolate_grid(jnp.asarray(self.buffer), start, grid_shape, indices)

    def contains(self, points: Array) -> Array:
        """Return whether each of (..., d) world `points` is in the image."""
        return is_in_grid(self.grid_shapes[0], transform_points(self.to_indices[0], points))


def compute_levels(image: Image, resolution: float = 0.0) -> list[Image]:
    """Return the levels of `image` that samples at least `resolution` apart can use."""
    levels = [image]
    while len(levels) < _LEVEL_COUNT and max(levels[-1].grid_shape) > _MIN_LEVEL_SIZE:
        levels.append(levels[-1].downsample())
        if levels[-1].spacing.min() <= _MAX_SPACING_RATIO * resolution:
            del levels[0]
    return levels


def build_pyramids(images: Sequence[Sequence[Image]]) -> ImagePyramid:
    """Pack the levels of several images, each as `compute_levels` returns them, on the host."""
    channel_count = images[0][0].channel_count
    length = sum(level.voxels.size for levels in images for level in levels) // channel_count
    if length >= _MAX_BUFFER_LENGTH:
        raise InputError(
            f"The images must have fewer than {_MAX_BUFFER_LENGTH:,} voxels around the shapes, "
            f"got {length:,}. Use fewer images, or resample them to larger voxels."
        )
    padded_length = min(max(1 << length.bit_length(), _MIN_BUFFER_LENGTH), _MAX_BUFFER_LENGTH - 1)
    buffer = allocate_aligned((padded_length, channel_count), np.dtype(np.float32))
    start, tables = 0, []
    for levels in images:
        rows = []
        for level in levels:
            voxels = level.voxels.reshape(-1, channel_count)
            buffer[start : start + len(voxels)] = voxels
            to_indices = np.linalg.inv(level.affine)[:-1]
            rows.append((start, level.grid_shape, to_indices, level.spacing.min()))
            start += len(voxels)
        tables.append([*zip(*rows, *rows[-1:] * (_LEVEL_COUNT - len(rows)), strict=True)])
    columns = zip(zip(*tables, strict=True), (np.int32,) * 2 + (np.float32,) * 2, strict=True)
    return ImagePyramid(buffer, *(np.array(column, dtype) for column, dtype in columns))


def build_pyramid(image: Image, resolution: float = 0.0) -> ImagePyramid:
    """Return the pyramid of one image, for samples that are at least `resolution` apart."""
    buffer, *tables = build_pyramids([compute_levels(image.normalise(), resolution)])
    return ImagePyramid(buffer, *(table[0] for table in tables))
