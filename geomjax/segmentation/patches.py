"""The intensities around a point, as features that do not depend on brightness or contrast."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.fusion import materialise
from geomjax.images.interpolation import transform_points
from geomjax.images.pyramid import ImagePyramid

_MIN_CONTRAST = 0.02  # of the normalised range; limits the amplification of noise in a flat patch
_CONTEXT_RATIO = 2.5  # of the outer grid's step to the inner one's
# The first axis of a boundary's frame is its normal.
_GRID_SHAPES: dict[int, list[tuple[int, ...]]] = {
    2: [(11, 11), (11, 11)],
    3: [(7, 5, 5), (5, 5, 5)],
}

# Standard deviations of the augmentation.
_LOG_GAMMA_SPREAD, _RAMP_SPREAD, _SHEAR_SPREAD = 0.25, 0.05, 0.07
_LOG_GAIN_SPREAD, _OFFSET_SPREAD = 0.25, 0.1  # the normalised range depends on the field of view
_MAX_NOISE = 0.05
_DARK_BORDER_PROBABILITY = 0.3


class Patch(NamedTuple):
    """Samples at `centre + axes @ offset`.

    Attributes:
        centre: (d,) world coordinates.
        axes: (d, d) world vectors, as columns.
        step: The distance between adjacent samples, which selects the level of the pyramid.
    """

    centre: Array
    axes: Array
    step: Any


def build_grid(shape: Sequence[int]) -> np.ndarray:
    """Return the (S, d) offsets of a centred grid with unit spacing."""
    offsets = np.indices(shape).reshape(len(shape), -1).T
    return (offsets - (np.array(shape) - 1) / 2).astype(np.float32)


def read_grid(
    pyramid: ImagePyramid, patch: Patch, offsets: Any, key: Array | None = None
) -> tuple[Array, Array]:
    """Return the standardised samples, and their mean and log contrast. A `key` augments them."""
    points = jnp.stack(transform_points(jnp.c_[patch.axes, patch.centre], offsets), axis=-1)
    values = materialise(pyramid.sample(points, patch.step))
    if key is not None:
        values = _augment_intensities(values, offsets, pyramid.contains(points), key)
    values = values - (mean := values.mean())
    contrast = jnp.sqrt(jnp.mean(values**2) + _MIN_CONTRAST**2)
    return (values / contrast).ravel(), jnp.stack([4 * mean - 2, jnp.log(contrast) + 2])


def read_features(pyramid: ImagePyramid, patch: Patch, key: Array | None = None) -> Array:
    """Return the samples on an inner grid of `patch`, and on a coarser one around it."""
    inner, outer = map(build_grid, _GRID_SHAPES[len(patch.centre)])
    context = Patch(patch.centre, _CONTEXT_RATIO * patch.axes, _CONTEXT_RATIO * patch.step)
    return jnp.concatenate(
        [*read_grid(pyramid, patch, inner, key), *read_grid(pyramid, context, outer, key)]
    )


def draw_distortion(key: Array, dimension: int) -> Array:
    """Return a random (d, d) matrix near the identity."""
    return jnp.eye(dimension) + _SHEAR_SPREAD * jax.random.normal(key, (dimension, dimension))


def _augment_intensities(values: Array, offsets: Any, is_inside: Array, key: Array) -> Array:
    """Vary the contrast curve, the shading, the noise, and the values outside the image."""
    normal = jax.random.normal(key, (3 + offsets.shape[1],))
    uniform = jax.random.uniform(jax.random.fold_in(key, 1), (4,))
    values = jnp.where(is_inside[:, None] | (uniform[0] > _DARK_BORDER_PROBABILITY), values, 0)
    # A parabola through (0, 0) and (1, 1) approximates a gamma curve, at a fraction of its cost.
    values += 1.5 * _LOG_GAMMA_SPREAD * normal[0] * jnp.clip(values * (1 - values), 0)
    ramp: Any = sum(
        _RAMP_SPREAD * normal[3 + i] * x / abs(x).max() for i, x in enumerate(offsets.T)
    )
    # Drawing noise per sample would cost more than the sampling: take a window of a fixed table.
    table = np.random.default_rng(0).standard_normal((16 * len(values), values.shape[1]), "f")
    start = (uniform[1] * 15 * len(values)).astype(int)
    noise = jax.lax.dynamic_slice_in_dim(table, start, len(values))
    values += ramp[:, None] + _MAX_NOISE * uniform[2] * uniform[3] * noise
    return values * jnp.exp(_LOG_GAIN_SPREAD * normal[1]) + _OFFSET_SPREAD * normal[2]
