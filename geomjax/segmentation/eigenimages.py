"""Eigenimages: principal components of whole images (Sirovich and Kirby, 1987)."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.module import Module
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.manifolds import Euclidean
from geomjax.spaces.level_set import map_rows
from geomjax.stats import TangentPCA, tangent_pca

_MAX_VOXEL_COUNT = 2**16  # of the default grid


class Eigenimages(Module):
    """A mean image with its modes of variation, as `fit_eigenimages` returns it.

    Attributes:
        mean: The mean image. Its grid covers the first training image.
        pca: The modes and their variances, for arrays of the shape of `mean.voxels`.

    Examples:
        >>> images = [gj.images.Image(np.full((4, 4), x)) for x in (1.0, 2.0, 6.0)]
        >>> model = gj.segmentation.fit_eigenimages(images, 1)
        >>> round(float(model.reconstruct(model.scores(images[2])).voxels.mean()), 3)
        6.0
    """

    mean: Image
    pca: TangentPCA

    @property
    def modes(self) -> list[Image]:
        """The eigenimages, which have unit norm, in the order of `pca.variances`."""
        return [self.mean.with_voxels(x.reshape(self.mean.voxels.shape)) for x in self.pca.modes]

    @property
    def variance_ratios(self) -> Float[Array, " K"]:
        """The fraction of the total variance along each mode."""
        return self.pca.variances / self.pca.total_variance

    @host_only("To trace the projection, call `pca.scores` on resampled voxels.")
    def resample(self, image: Image) -> Image:
        """Return `image` stretched to the grid of `mean`."""
        return self.mean.with_voxels(_stretch_image(image, self.mean))

    def scores(self, images: Image | Sequence[Image]) -> Float[Array, "*N K"]:
        """Return the (K,) scores of an image of any size, or the (N, K) scores of several."""
        if isinstance(images, Image):
            return self.pca.scores(jnp.asarray(self.resample(images).voxels))
        return self.pca.scores(_stack_images(images, self.mean))

    def reconstruct(self, scores: ArrayLike) -> Image:
        """Return the image for (K,) `scores`. Omitted trailing scores are zero."""
        if np.ndim(scores) != 1:
            raise InputError(f"scores must have shape (K,), got {np.shape(scores)}.")
        return self.mean.with_voxels(self.pca.point(scores))


@host_only()
def fit_eigenimages(
    images: Sequence[Image], n_modes: int | None = None, grid_shape: Sequence[int] | None = None
) -> Eigenimages:
    """Stretch images to one grid, and compute their mean and principal modes.

    Intensities are used as they are. Call `Image.normalise` first if they are not comparable.

    Args:
        images: At least two images of any sizes, in two or three dimensions. If some are grey and
            some in colour, all become grey.
        n_modes: The number of modes. The default is min(N - 1, 100).
        grid_shape: The voxel count along each axis of the first image. The default is that image's
            own grid, reduced to about 65,000 voxels.

    Returns:
        The `Eigenimages`.

    Raises:
        BadSubjects: If an image has another dimension, or values that are not finite.
        InputError: If there are fewer than two images, or an option is out of range.

    Examples:
        >>> images = [gj.images.Image(np.eye(size)) for size in (8, 12, 20)]
        >>> gj.segmentation.fit_eigenimages(images, grid_shape=(6, 6)).modes[0].grid_shape
        (6, 6)
    """
    if isinstance(images, Image) or len(images) < 2 or not isinstance(first := images[0], Image):
        raise InputError("images must be a sequence of at least 2 Image objects.")
    sizes = np.array(first.grid_shape)
    if grid_shape is None:
        factor = min(_MAX_VOXEL_COUNT / sizes.prod(), 1) ** (1 / first.dimension)
        grid_shape = np.ceil(factor * sizes).astype(int).tolist()
    counts = np.asarray(grid_shape)
    if counts.shape != sizes.shape or counts.dtype.kind not in "iu" or counts.min() < 1:
        raise InputError(f"grid_shape must be {len(sizes)} positive integers, got {grid_shape}.")
    affine = np.array(first.affine) * np.append(sizes / counts, 1)
    affine[:-1, -1] = first.to_world((sizes / counts - 1) / 2)
    is_colour = all(getattr(x, "channel_count", 1) == first.channel_count > 1 for x in images)
    shape = (*counts.tolist(), *[first.channel_count] * is_colour)
    grid = Image(np.zeros(shape, np.float32), affine, first.unit)
    pca = tangent_pca(Euclidean(*shape), _stack_images(images, grid), n_modes)
    return Eigenimages(grid.with_voxels(pca.mean), pca)


def _stack_images(images: Sequence[Image], grid: Image) -> np.ndarray:
    return np.stack([*map_rows(lambda row: _stretch_image(images[row], grid), images).values()])


def _stretch_image(image: Image, grid: Image) -> np.ndarray:
    """Resize with Keys' cubic filter, antialiased, after matching the directions of the axes."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    if not isinstance(image, Image) or image.dimension != grid.dimension:
        raise InputError(f"image must be a {grid.dimension}D Image.")
    voxels = np.asarray(image.with_channel_count(grid.channel_count).voxels, np.float32)
    if not np.isfinite(voxels).all():
        raise InputError("image must have only finite values.")
    target_axes, axes = (np.asarray(x.affine[:-1, :-1] / x.spacing) for x in (grid, image))
    cosines = target_axes.T @ axes
    order = linear_sum_assignment(np.abs(cosines), maximize=True)[1]
    voxels = voxels.transpose(*order, -1)
    for axis, count in enumerate(grid.grid_shape):
        ratio = (size := voxels.shape[axis]) / count
        offsets = ((np.arange(count) + 0.5) * ratio - 0.5)[:, None] - np.arange(size)
        x = np.minimum(np.abs(offsets) / max(ratio, 1), 2).astype(np.float32)
        weights = np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, (1 - x) * (2 - x) ** 2 / 2)
        weights = weights[:: -1 if cosines[axis, order[axis]] < 0 else 1]
        voxels = np.tensordot(weights / weights.sum(axis=1, keepdims=True), voxels, (1, axis))
        voxels = np.moveaxis(voxels, 0, axis)
    return voxels.reshape(grid.voxels.shape)
