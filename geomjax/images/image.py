"""The voxels of a picture or a volume, with their position in the world."""

from math import ceil
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.dtypes import as_floats
from geomjax._core.module import Module
from geomjax._core.validation import is_known_true, is_traced
from geomjax.batching.modes import as_array, get_array_module
from geomjax.errors import InputError
from geomjax.images.interpolation import interpolate_grid, transform_points

_PICTURE_AFFINE = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 1]])  # (row, column) to (x, y)
_TAIL_FRACTION = 0.005  # of the voxels, at each end of the normalised range
_MAX_QUANTILE_SAMPLES = 2**13
_COLOUR_WEIGHTS = 0.299, 0.587, 0.114  # ITU-R BT.601 luma
_MAX_ANISOTROPY = 1.5  # an axis with coarser voxels than this times the finest is not halved


class Image(Module):
    """A grey or colour image in two or three dimensions.

    The arguments are also its attributes. Its methods are differentiable, and accept `vmap`.

    Args:
        voxels: A (*grid) array, or (*grid, C) for C channels. A picture is indexed by row and
            column.
        affine: The (d + 1, d + 1) map from array indices to world coordinates. By default,
            `voxels` has no channel axis, a volume's coordinates are its indices, and a picture's
            are (x, y) = (column, row).
        unit: "mm" if the coordinates are known to be millimetres, and otherwise None.

    Raises:
        InputError: If `voxels` or `affine` has the wrong shape, or `affine` is singular.

    Examples:
        >>> image = gj.images.Image(np.array([[0.0, 2.0], [4.0, 6.0]]))
        >>> image.sample([[0.5, 0.0], [0.0, 0.5]]).tolist()
        [1.0, 2.0]
    """

    voxels: Any
    affine: Float[Array, "n n"] | Float[np.ndarray, "n n"]
    unit: str | None = eqx.field(static=True)

    def __init__(self, voxels: ArrayLike, affine: ArrayLike | None = None, unit: str | None = None):
        self.voxels = voxels = voxels if isinstance(voxels, Array) else as_array(voxels)
        if affine is None:
            affine = _PICTURE_AFFINE if voxels.ndim == 2 else np.eye(4)
            axis_counts = (len(affine) - 1,)
        else:
            affine = as_array(affine, float)
            if affine.shape not in ((3, 3), (4, 4)):
                raise InputError(f"affine must have shape (3, 3) or (4, 4), got {affine.shape}.")
            axis_counts = (len(affine) - 1, len(affine))
        if voxels.ndim not in axis_counts or voxels.dtype.kind not in "fiub" or not voxels.size:
            raise InputError(
                "voxels must be numbers on a grid of two or three axes, like affine, which a "
                f"channel axis requires; got {voxels.dtype} {voxels.shape}."
            )
        if not is_traced(affine) and not (np.isfinite(affine).all() and np.linalg.det(affine)):
            raise InputError(f"affine must be finite and invertible, got {affine.tolist()}.")
        self.affine, self.unit = affine, unit

    @property
    def dimension(self) -> int:
        """The number of spatial axes: 2 or 3."""
        return self.affine.shape[-1] - 1

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The number of voxels along each spatial axis."""
        return self.voxels.shape[: self.dimension]

    @property
    def channel_count(self) -> int:
        """The number of values per voxel."""
        return self.voxels.shape[-1] if self.voxels.ndim > self.dimension else 1

    @property
    def spacing(self) -> Any:
        """The (d,) distances between voxel centres, along each array axis."""
        return (self.affine[:-1, :-1] ** 2).sum(axis=0) ** 0.5

    def with_voxels(self, voxels: ArrayLike) -> Image:
        """Return an image of other `voxels` with the same affine."""
        return Image(voxels, self.affine, self.unit)

    def to_world(self, indices: ArrayLike) -> Any:
        """Return the world coordinates of (..., d) continuous array `indices`."""
        xp = get_array_module(self.affine, indices)
        return xp.stack(transform_points(self.affine, as_array(indices)), axis=-1)

    def to_indices(self, points: ArrayLike) -> Any:
        """Return the continuous array indices of (..., d) world `points`."""
        inverse = get_array_module(self.affine).linalg.inv(self.affine)
        xp = get_array_module(self.affine, points)
        return xp.stack(transform_points(inverse, as_array(points)), axis=-1)

    def compute_grid_points(self) -> Any:
        """Return the (*grid, d) world coordinates of the voxel centres."""
        return self.to_world(np.moveaxis(np.indices(self.grid_shape), 0, -1))

    def sample(self, points: ArrayLike) -> Array:
        """Interpolate multilinearly. The edge values continue outside the image.

        Args:
            points: (..., d) world coordinates.

        Returns:
            The (...) values, or (..., C) for an image with a channel axis.

        Raises:
            InputError: If the last axis of `points` does not have length d.
        """
        if (points := as_array(points)).shape[-1:] != (self.dimension,):
            raise InputError(f"points must have shape (..., {self.dimension}), got {points.shape}.")
        buffer = as_floats(jnp.asarray(self.voxels)).reshape(-1, self.channel_count)
        indices = jnp.unstack(jnp.asarray(self.to_indices(points)), axis=-1)
        values = interpolate_grid(buffer, 0, self.grid_shape, [*indices])
        return values if self.voxels.ndim > self.dimension else values[..., 0]

    def sample_profiles(self, points: ArrayLike, normals: ArrayLike, offsets: ArrayLike) -> Array:
        """Sample along lines.

        Args:
            points: (..., d) world coordinates.
            normals: (..., d) unit vectors.
            offsets: (S,) signed distances along each normal.

        Returns:
            The (..., S) values, or (..., S, C) for an image with a channel axis.
        """
        points, normals = (as_array(x)[..., None, :] for x in (points, normals))
        return self.sample(points + as_array(offsets)[:, None] * normals)

    def normalise(self) -> Image:
        """Map the central 99% of the intensities to the range from 0 to 1.

        Values are clipped to the range from -1 to 2, and those that are not finite count as the
        minimum. A constant image becomes zero.
        """
        xp = get_array_module(self.voxels)
        voxels = xp.asarray(self.voxels, xp.result_type(self.voxels, np.float32))
        step = ceil((voxels.size / _MAX_QUANTILE_SAMPLES) ** (1 / self.dimension))
        if not is_known_true((is_finite := xp.isfinite(voxels)).all()):
            minimum = xp.min(voxels, where=is_finite, initial=xp.finfo(voxels.dtype).max)
            voxels = xp.where(is_finite, voxels, minimum)
        subsample = xp.sort(voxels[(slice(None, None, step),) * self.dimension].ravel())
        tail_count = int(_TAIL_FRACTION * len(subsample))
        lower, upper = subsample[tail_count], subsample[-1 - tail_count]
        width = xp.where(upper > lower, upper - lower, voxels.max() - voxels.min())
        return self.with_voxels(xp.clip((voxels - lower) / xp.where(width > 0, width, 1), -1, 2))

    def with_channel_count(self, channel_count: int) -> Image:
        """Convert between grey and colour. The result has a channel axis.

        Args:
            channel_count: The number of channels of the result.

        Raises:
            InputError: If neither that nor the image's number of channels is 1, and they differ.
        """
        xp = get_array_module(self.voxels)
        voxels = self.voxels.reshape(*self.grid_shape, count := self.channel_count)
        if count == channel_count:
            return self.with_voxels(voxels)
        if count == 1:
            return self.with_voxels(xp.repeat(voxels, channel_count, axis=-1))
        if channel_count != 1:
            raise InputError(f"channel_count must be 1 or {count}, got {channel_count}.")
        weights = _COLOUR_WEIGHTS if count == len(_COLOUR_WEIGHTS) else [1 / count] * count
        return self.with_voxels(voxels @ np.array(weights, np.float32)[:, None])

    def downsample(self) -> Image:
        """Return the next level of a pyramid: smoothed, with half as many voxels per axis.

        An axis whose voxels are already coarser than the others' is kept, so `affine` must be
        concrete.
        """
        xp, spacing = get_array_module(self.voxels), np.asarray(self.spacing)
        voxels = xp.asarray(self.voxels, xp.result_type(self.voxels, np.float32))
        affine = np.array(self.affine)
        for axis in (axes := np.flatnonzero(spacing < _MAX_ANISOTROPY * spacing.min()).tolist()):
            # The binomial filter (1, 3, 3, 1) / 8 is centred between two voxels.
            rows = xp.swapaxes(voxels, 0, axis)
            size, rows = len(rows), xp.concatenate([rows[:1], rows, rows[-1:], rows[-1:]])
            a, b, c, d = (rows[i : i + size : 2] for i in range(4))
            voxels = xp.swapaxes((b + c) * 3 + a + d, 0, axis)
            affine[:, -1] += affine[:, axis] / 2
            affine[:, axis] *= 2
        # The constructor's checks would take longer than a small level's arithmetic.
        return jax.tree.unflatten(jax.tree.structure(self), [voxels * 8.0 ** -len(axes), affine])

    def crop(self, points: ArrayLike) -> Image:
        """Return the smallest block of voxels around concrete (P, d) world `points`."""
        indices, last = self.to_indices(points), np.array(self.grid_shape) - 1
        lower = np.floor(indices.min(axis=0)).clip(0, last).astype(int)
        upper = np.ceil(indices.max(axis=0)).clip(0, last).astype(int)
        affine = np.array(self.affine)
        affine[:-1, -1] = self.to_world(lower)
        return Image(
            self.voxels[*(slice(a, b + 1) for a, b in zip(lower, upper, strict=True))],
            affine,
            self.unit,
        )
