"""Snakes: level-set segmentation without a shape prior or training."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.compilation import CachedProgram
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.images.regions import Region
from geomjax.mesh import Mesh
from geomjax.segmentation.evolution import evolve_field
from geomjax.solvers import Solution

_MIN_SMOOTHING = 0.7  # voxels; with a narrower kernel, the level sticks to the grid
_TOLERANCE = 1e-3  # on the change of the field in one step: about that fraction of a voxel


@host_only()
def evolve_snake(
    image: Image, start: Image | Mesh, *, smoothing: float = 1.0, max_steps: int = 5000
) -> Solution[Image]:
    """Move a contour or a surface until it separates two regions of different mean intensity.

    Each voxel beside the contour joins the region whose mean is nearer (Chan and Vese, 2001), while
    curvature keeps the contour smooth. The contour can split and merge, but does not jump to an
    object that it does not touch.

    Args:
        image: A grey or colour image in two or three dimensions.
        start: The initial region: a mask, a closed surface, or a polygon in the plane. It must
            overlap the object enough to differ from the background in its mean.
        smoothing: The width of the smoothing kernel in voxels, at least 0.7. Structures of a
            smaller radius vanish. Increase it for a noisy image.
        max_steps: The iteration limit. A step moves the contour by less than `smoothing` voxels.

    Returns:
        A `Solution` with a field on the grid of `image`, from -1 inside to 1 outside.
        `gj.images.extract_zero_level` gives the contour. If the region vanishes or fills the image,
        `converged` is false and the residual is NaN.

    Raises:
        InputError: If `image` is constant, `start` has no boundary in it, or `smoothing` is out of
            range.

    Examples:
        >>> radii = np.linalg.norm(np.indices((41, 41)) - 20, axis=0)
        >>> image, start = gj.images.Image(1.0 * (radii < 15)), gj.images.Image(radii < 5)
        >>> field = gj.segmentation.evolve_snake(image, start).value_or_raise()
        >>> bool(((field.voxels < 0) == (radii < 15)).all())
        True
    """
    if not isinstance(image, Image):
        raise InputError(f"image must be an Image, got {type(image).__name__}.")
    if not _MIN_SMOOTHING <= smoothing < np.inf:
        raise InputError(f"smoothing must be at least {_MIN_SMOOTHING} voxels, got {smoothing}.")
    try:
        region = Region.from_shape(start)
    except InputError as error:
        raise InputError(f"start is invalid: {error}.") from None
    if region.mask.dimension != image.dimension:
        raise InputError(
            f"start must be {image.dimension}D like image, got {region.mask.dimension}D."
        )
    field = 1 - 2 * region.sample_occupancy(image.compute_grid_points(), image.spacing.min())
    if not field.min() < 0 < field.max():
        raise InputError("start must cover a part of image, in the same world coordinates.")
    voxels = np.asarray(image.normalise().voxels, np.float32).reshape(*image.grid_shape, -1)
    if not np.ptp(voxels.reshape(field.size, -1), axis=0).any():
        raise InputError("image must not be constant.")
    solution = _evolve(voxels, field, max_steps, max(float(smoothing) ** 2, 0.5))
    return solution.with_value(image.with_voxels(solution.value))


@partial(CachedProgram, static_argnums=3)
def _evolve(voxels: Array, field: Array, max_steps: int, variance: float) -> Solution[Array]:
    def compute_force(field: Array) -> Array:
        """(|I - inside|² - |I - outside|²) / |outside - inside|², which is ±1 at the two means."""
        axes, weights = tuple(range(field.ndim)), field[..., None]
        inside, outside = (jnp.sum(x * voxels, axes) / x.sum() for x in (1 - weights, 1 + weights))
        contrast = outside - inside
        return jnp.sum((2 * voxels - inside - outside) * contrast, -1) / jnp.sum(contrast**2)

    return evolve_field(field, compute_force, variance, _TOLERANCE, max_steps)
