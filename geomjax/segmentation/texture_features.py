"""Features of a shape-normalised texture that do not depend on local brightness or contrast."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from geomjax.images.filters import get_neighbours, smooth_grid

CELL_SIZES = {2: 3, 3: 2}  # voxels along each axis of a cell, by dimension
# Fractions of the texture's mean energy, which limit the gain in a flat region.
_GRADIENT_FLOOR, _INTENSITY_FLOOR = 0.1, 0.3
_INTENSITY_WEIGHT = 0.5  # relative to a bin of the histogram
_MIN_ENERGY = 1e-10  # of normalised intensities; keeps the features of a constant image finite


def compute_cell_features(texture: Float[Array, "*grid C"]) -> Float[Array, "cells F"]:
    """Return each cell's histogram of oriented gradients, and its contrast to the neighbours."""
    dimension = texture.ndim - 1
    window = (CELL_SIZES[dimension],) * dimension + (1,)

    def pool(values: Array) -> Array:
        return lax.reduce_window(values, 0.0, lax.add, window, window, "VALID")

    def normalise(values: Array, variance: float, floor: float) -> Array:
        energy = smooth_grid(jnp.mean(values**2, axis=-1, keepdims=True), [variance] * dimension)
        return values * lax.rsqrt(energy + floor * energy.mean() + _MIN_ENERGY)

    slopes = [jnp.subtract(*get_neighbours(texture, axis)) for axis in range(dimension)]
    if dimension == 2:
        slopes += [(slopes[0] + sign * slopes[1]) * 0.5**0.5 for sign in (1, -1)]
    bins = [pool(jnp.maximum(sign * slope, 0)) for slope in slopes for sign in (1, -1)]
    histograms = jnp.sqrt(normalise(jnp.concatenate(bins, axis=-1), 0.5, _GRADIENT_FLOOR))
    means = pool(texture)
    contrasts = normalise(means - smooth_grid(means, [1.0] * dimension), 1.0, _INTENSITY_FLOOR)
    features = jnp.concatenate([histograms, _INTENSITY_WEIGHT * contrasts], axis=-1)
    return features.reshape(-1, features.shape[-1])
