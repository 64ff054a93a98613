"""Learning an appearance model from images without landmarks (Kokkinos and Yuille, 2007)."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from geomjax._core.blas import limit_blas_threads
from geomjax._core.compilation import CachedProgram
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.images.pyramid import ImagePyramid
from geomjax.mesh import Cohort
from geomjax.segmentation.appearance_model import (
    AppearanceModel,
    build_sampler,
    fit_appearance_model,
)
from geomjax.segmentation.texture_search import (
    SearchLevel,
    TextureSampler,
    build_level,
    filter_textures,
    fit_level,
    list_level_widths,
)
from geomjax.segmentation.training_set import build_training_set
from geomjax.segmentation.warp import compute_affine_modes, compute_smooth_modes
from geomjax.solvers import Solution
from geomjax.solvers.iterate import iterate_on_host

# Lengths are in model units, in which the control grid's root mean square radius is 1.
_CONTROL_COUNTS = {2: 6, 3: 4}  # along each axis, by dimension
_COVERAGE = 0.8  # of each side of an image, by the control grid
_MAX_VOXEL_COUNTS = {2: 2**13, 3: 2**15}  # of the texture
_AFFINE_DEVIATION = 0.05  # of the initial prior, per parameter
_SMOOTH_DEVIATION, _SMOOTH_WIDTH = 0.03, 0.5  # of its Gaussian process
# Of the learned covariance, relative to the initial one. Without an upper limit, the images that
# match nothing would widen it, and then drift further.
_VARIANCE_LIMITS = 0.05, 1.0
_MODE_COUNT = 5  # of the texture, during the alignment
_STEPS_PER_ROUND = 5
_TOLERANCE = 0.1  # voxels of the texture; on the median image's displacement in a round


class LearnedAppearance(NamedTuple):
    """The result of `learn_appearance_model`.

    Attributes:
        model: The appearance model, whose shapes are the control points.
        vertices: The (N, V, d) control points in each image, which are in correspondence.
        correlations: The (N,) correlation of each aligned image's fine detail with that of their
            mean. Inspect the images with the lowest, because their alignment may be wrong.

    Examples:
        >>> images = gj.datasets.generate_phantoms(10).images
        >>> gj.segmentation.learn_appearance_model(images).value.vertices.shape
        (10, 36, 2)
    """

    model: AppearanceModel
    vertices: Float[np.ndarray, "N V d"]
    correlations: Float[np.ndarray, " N"]


@host_only()
def learn_appearance_model(
    images: Sequence[Image], n_modes: int | None = None, *, max_rounds: int = 50
) -> Solution[LearnedAppearance]:
    """Learn correspondence and an appearance model together, by expectation maximisation.

    A grid of control points starts in the middle of each image. Each round deforms it to match the
    current model, and then estimates the mean texture, the texture modes and the covariance of the
    deformations again. The rounds proceed from coarse to fine.

    Args:
        images: At least five images that show the same structure in about the same position and
            orientation. Offsets of up to about a twentieth of the image are recovered.
        n_modes: The number of combined modes. The default is min(N - 1, 100).
        max_rounds: The iteration limit at each resolution.

    Returns:
        A `Solution` with a `LearnedAppearance`. The residual is the root mean square displacement
        of the median image's control points in the last round, in voxels of the texture.

    Raises:
        BadSubjects: If an image is constant.
        InputError: If there are too few images, or they differ in dimension.

    Examples:
        >>> images = gj.datasets.generate_phantoms(10).images
        >>> bool(gj.segmentation.learn_appearance_model(images).converged)
        True
    """
    training_set = build_training_set(images, Cohort(_place_control_grids(images)))
    template, poses = np.asarray(training_set.template.vertices), training_set.poses
    voxel_count = _MAX_VOXEL_COUNTS[template.shape[1]]
    sampler = build_sampler(template, 0, training_set.resolution, voxel_count)
    smooth_modes = _SMOOTH_DEVIATION * compute_smooth_modes(template, _SMOOTH_WIDTH, len(template))
    prior = np.vstack([_AFFINE_DEVIATION * compute_affine_modes(template), smooth_modes])
    _, sizes, axes = np.linalg.svd(prior.reshape(len(prior), -1), full_matrices=False)
    prior = sizes[:, None] * axes

    def run_round(width: float, mode_count: int, state: tuple[Any, Any]) -> tuple[Any, float]:
        """The state is the deformations and a root of their covariance, as scores of `prior`."""
        scores, root = state
        basis = np.float32(root @ prior).reshape(-1, *template.shape)
        aligned = np.float32(template + (scores @ prior).reshape(-1, *template.shape))
        textures = np.asarray(sampler.sample_all(training_set.pyramids, poses, aligned))
        level = build_level(sampler, textures, basis, width, mode_count)
        start = np.float32(scores @ np.linalg.inv(root))
        updated = np.asarray(_fit_all(sampler, level, basis, training_set.pyramids, poses, start))
        updated = (updated - updated.mean(axis=0)) @ root  # the template stays the mean shape
        uncertainty = root.T @ np.linalg.solve(level.hessian + np.eye(len(root)), root)
        values, vectors = np.linalg.eigh(updated.T @ updated / len(updated) + uncertainty)
        changes = np.linalg.norm((updated - scores) @ prior, axis=1) / len(template) ** 0.5
        residual = np.median(changes) / float(sampler.warp.spacing)
        return (updated, (vectors * values.clip(*_VARIANCE_LIMITS) ** 0.5).T), residual

    # Texture modes come last, because they would otherwise explain the misalignment.
    schedule = [*((width, 0) for width in list_level_widths(sampler.warp)), (1.0, _MODE_COUNT)]
    state, steps = (np.zeros((len(images), len(prior))), np.eye(len(prior))), 0
    with limit_blas_threads():
        for width, mode_count in schedule:
            step = partial(run_round, width, mode_count)
            solution = iterate_on_host(step, state, _TOLERANCE, max_rounds)
            state, steps = solution.value, steps + int(solution.steps)
        aligned = np.float32(template + (state[0] @ prior).reshape(-1, *template.shape))
        textures = np.asarray(sampler.sample_all(training_set.pyramids, poses, aligned))
        details = filter_textures(textures, np.asarray(sampler.mask), 1.0)
    details /= np.linalg.norm(details, axis=1, keepdims=True)
    correlations = details @ (mean := details.mean(axis=0)) / np.linalg.norm(mean)
    vertices = poses.apply(aligned)
    model = fit_appearance_model(images, vertices, n_modes, margin=0)
    report: Any = solution.converged, np.int32(steps), solution.residual
    return Solution(LearnedAppearance(model, vertices, correlations), *report)


def _place_control_grids(images: Sequence[Image]) -> np.ndarray:
    """Return one grid along the world axes, centred in each image and scaled to its size."""
    if isinstance(images, Image) or not all(isinstance(image, Image) for image in images):
        raise InputError("images must be a sequence of Image objects.")
    if len(dimensions := {image.dimension for image in images}) != 1:
        raise InputError(f"images must have one dimension, got {sorted(dimensions)}.")
    dimension = dimensions.pop()
    centres = np.array([x.to_world((np.array(x.grid_shape) - 1) / 2) for x in images])
    extents = np.array([np.abs(x.affine[:-1, :-1]) @ x.grid_shape for x in images])
    # Millimetres are comparable between images. Otherwise the image's size is the only cue.
    is_calibrated = all(image.unit for image in images)
    sizes = np.ones(len(images)) if is_calibrated else extents.prod(axis=1) ** (1 / dimension)
    axis = np.linspace(-0.5, 0.5, _CONTROL_COUNTS[dimension]) * _COVERAGE
    grid = np.array([*product(axis, repeat=dimension)]) * np.median(extents / sizes[:, None], 0)
    return centres[:, None] + sizes[:, None, None] * grid


@CachedProgram
def _fit_all(
    sampler: TextureSampler,
    level: SearchLevel,
    basis: Array,
    pyramids: ImagePyramid,
    poses: Any,
    scores: Array,
) -> Array:
    def fit(subject: tuple[Array, Any, Array]) -> Array:
        index, pose, start = subject
        pyramid, unknown = pyramids.select(index), jnp.full_like(basis[0], jnp.nan)
        return fit_level(
            sampler, level, basis, pyramid, pose, start, unknown, _STEPS_PER_ROUND
        ).value

    return lax.map(fit, (jnp.arange(len(scores)), poses, scores))
