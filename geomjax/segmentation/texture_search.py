"""Gauss-Newton fitting of a shape to a linear texture model.

The texture modes are marginalised, and the Jacobian is that of the mean texture, so the update
matrices are constant (Matthews and Baker, 2004). Each level compares one band of frequencies.
"""

from math import ceil, log
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import matmul
from geomjax._core.module import Module
from geomjax.images.filters import get_neighbours, smooth_grid
from geomjax.images.pyramid import ImagePyramid
from geomjax.registration.transforms import SimilarityTransform
from geomjax.segmentation.warp import Warp
from geomjax.solvers import Solution
from geomjax.solvers.dense import solve
from geomjax.solvers.iterate import iterate

_BAND_RATIO = 4  # of the widths of the two Gaussians whose difference is a level's filter
_LEVEL_RATIO = 2  # of the widths of adjacent levels, at most
_COARSEST_WIDTH = 0.08  # in model units; sets the capture range
_IMAGES_PER_MODE = 5  # more texture modes would also explain misalignment
_MIN_NOISE_FRACTION = 1e-3  # of the mean texture's variance; keeps noise-free data well posed
_LANDMARK_DEVIATION = 0.1  # voxels
_TOLERANCE = 0.01  # voxels; on the root mean square displacement in a step


class TextureSampler(Module):
    """Shape-normalised textures with zero mean and unit variance, which are zero outside `mask`."""

    warp: Warp
    mask: Bool[Array, "*grid 1"]

    def sample(self, pyramid: ImagePyramid, pose: SimilarityTransform, aligned: Array) -> Array:
        """Return the (*grid, C) texture of the shape `pose.apply(aligned)`."""
        texture = self.warp.sample_texture(pyramid, pose, aligned)
        texture = self.mask * (texture - jnp.mean(texture, where=self.mask))
        return texture * lax.rsqrt(jnp.mean(texture**2, where=self.mask) + 1e-10)

    @CachedProgram
    def sample_all(self, pyramids: ImagePyramid, poses: SimilarityTransform, aligned: Any) -> Array:
        """`sample`, for each of several images."""
        subjects = jnp.arange(len(aligned)), poses, aligned
        return lax.map(lambda x: self.sample(pyramids.select(x[0]), *x[1:]), subjects)


class SearchLevel(NamedTuple):
    """The Gauss-Newton model of one band: the gradient is `gain @ texture - offset`."""

    gain: Any
    offset: Any
    hessian: Any


def list_level_widths(warp: Warp) -> np.ndarray:
    """Return the filter widths in voxels, from coarse to fine."""
    coarsest = max(_COARSEST_WIDTH / float(warp.spacing), _LEVEL_RATIO)
    return np.geomspace(coarsest, 1, 1 + ceil(log(coarsest, _LEVEL_RATIO) - 1e-3))


def filter_textures(textures: np.ndarray, mask: np.ndarray, width: float) -> np.ndarray:
    """Return one band of (N, *grid, C) `textures`, with one row for each.

    The operator is symmetric, so it can be moved from a texture into the gain.
    """
    fine, coarse = (
        smooth_grid(textures * mask, [0] + [x**2] * (mask.ndim - 1))
        for x in (width, _BAND_RATIO * width)
    )
    return ((fine - coarse) * mask).reshape(len(textures), -1)


def build_level(
    sampler: TextureSampler, textures: np.ndarray, basis: np.ndarray, width: float, mode_count: int
) -> SearchLevel:
    """Linearise (N, *grid, C) `textures` along the (Q, V, d) displacements `basis`."""
    mask, dimension = np.asarray(sampler.mask), basis.shape[-1]

    def filter_rows(rows: np.ndarray) -> np.ndarray:
        return filter_textures(rows.reshape(-1, *textures.shape[1:]), mask, width)

    mean, slopes = textures.mean(axis=0), []
    for axis in range(dimension):
        is_interior = np.logical_and(*get_neighbours(mask, axis))
        slopes.append(-np.subtract(*get_neighbours(mean, axis)) / 2 * is_interior)
    to_indices = np.linalg.inv(np.asarray(sampler.warp.affine)[:-1, :-1])
    gradient = np.stack(slopes, axis=-1) @ to_indices
    jacobian = filter_rows(np.asarray(_compute_jacobian(sampler.warp, gradient, basis)))

    residuals = filter_rows(textures - mean)
    values, vectors = np.linalg.eigh((residuals @ residuals.T).astype(float))
    count = min(len(textures) // _IMAGES_PER_MODE, mode_count)
    values, vectors = values[::-1].clip(0), vectors[:, ::-1]
    energy = values[count:].sum() / len(textures)
    energy += _MIN_NOISE_FRACTION * np.sum(filter_rows(mean) ** 2)
    # Adjacent residuals are correlated, which counts as a larger variance of independent ones.
    noise = energy / (mask.sum() * mean.shape[-1]) * (4 * np.pi * width**2) ** (dimension / 2)
    # The inverse of noise I + Uᵀ U, by Woodbury's identity.
    modes = vectors[:, :count].T.astype(np.float32) @ residuals
    shrinkage = (1 / (values[:count] + len(textures) * noise)).astype(np.float32)
    weighted = (jacobian - (jacobian @ modes.T * shrinkage) @ modes) / np.float32(noise)
    gain = filter_rows(weighted)
    return SearchLevel(gain, gain @ mean.ravel(), weighted @ jacobian.T)


def fit_level(
    sampler: TextureSampler,
    level: SearchLevel,
    basis: Float[Array, "Q V d"],
    pyramid: ImagePyramid,
    pose: SimilarityTransform,
    scores: Float[Array, " Q"],
    landmarks: Float[Array, "V d"],
    max_steps: Any,
) -> Solution[Array]:
    """Fit the shape `template + scores · basis`, with a standard normal prior on the scores.

    `landmarks` are in the model frame, with NaN where none is given.
    """
    template, spacing = sampler.warp.template, sampler.warp.spacing
    is_given = jnp.isfinite(landmarks).all(axis=1, keepdims=True)
    weight = is_given / (_LANDMARK_DEVIATION * spacing)
    observed = (weight * basis).reshape(len(basis), -1)
    hessian = level.hessian + jnp.eye(len(basis), dtype=basis.dtype) + matmul(observed, observed.T)
    inverse = solve(hessian, jnp.eye(len(basis), dtype=basis.dtype))

    def step(state: tuple[Array, Array, Array]) -> tuple[Any, Array]:
        scores, previous, length = state
        aligned = template + jnp.tensordot(scores, basis, 1)
        gradient = matmul(level.gain, sampler.sample(pyramid, pose, aligned).ravel()) - level.offset
        gradient += matmul(observed, jnp.where(is_given, weight * (aligned - landmarks), 0).ravel())
        update = -matmul(inverse, gradient + scores)
        displacements = jnp.tensordot(update, basis, 1) / spacing
        # An image with more contrast than the mean overshoots, which reverses the update.
        length *= jnp.where(jnp.sum(displacements * previous) < 0, 0.5, 1)
        residual = jnp.sqrt(jnp.mean(jnp.sum(displacements**2, axis=1)))
        return (scores + length * update, displacements, length), residual

    one = jnp.ones((), scores.dtype)
    start = scores, jnp.zeros_like(template), one
    solution = iterate(step, start, jnp.inf * one, _TOLERANCE, max_steps)
    return solution.with_value(solution.value[0])


@CachedProgram
def _compute_jacobian(warp: Warp, gradient: Array, basis: Array) -> Array:
    return lax.map(lambda x: jnp.sum(gradient * warp.interpolate(x)[..., None, :], -1), basis)
