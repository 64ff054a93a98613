"""The combined model of shape and texture (Cootes, Edwards and Taylor, 2001)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.blas import limit_blas_threads
from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import cast
from geomjax._core.module import Module
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.images.grids import build_covering_grid
from geomjax.images.interpolation import is_in_grid
from geomjax.images.pyramid import ImagePyramid, build_pyramid
from geomjax.manifolds import Euclidean
from geomjax.mesh import Cohort, Mesh
from geomjax.segmentation.similarities import build_similarity, count_pose_parameters
from geomjax.segmentation.texture_search import (
    SearchLevel,
    TextureSampler,
    build_level,
    fit_level,
    list_level_widths,
)
from geomjax.segmentation.training_set import build_training_set
from geomjax.segmentation.warp import Warp
from geomjax.solvers import Solution
from geomjax.stats import TangentPCA, tangent_pca

# Lengths are in model units, in which the shape's root mean square radius is 1.
_MAX_VOXEL_COUNT = 2**15  # of the texture
_MAX_SEARCH_MODE_COUNT = 30  # of the shape, and of the texture
_POSE_DEVIATION = 0.1  # the expected error of a start, for each parameter of the pose
_MAX_SEARCH_STEPS = 200  # per level
_INVERSION_STEP_COUNT = 40  # half steps, each of which about halves the error of the inverse warp


class AppearanceModel(Module):
    """A generative model of shape and texture, as `fit_appearance_model` returns it.

    A texture is the image warped to the mean shape, with zero mean and unit variance. Shapes are in
    the model frame, where the mean shape is centred and has a root mean square radius of 1.

    Attributes:
        template: The mean shape.
        shape_pca: The modes of the aligned vertices.
        texture_pca: The modes of the textures.
        pca: The combined modes, of the weighted shape scores followed by the texture scores.
        shape_weight: The factor that gives the shape scores the texture scores' total variance.
        sampler: The warp, and the mask of the texture.
        search_basis: The displacements that `search` combines, per standard deviation.
        search_levels: The update matrices of `search`, from coarse to fine.

    Examples:
        >>> images, _, shapes, _ = gj.datasets.generate_phantoms(10)
        >>> model = gj.segmentation.fit_appearance_model(images, shapes)
        >>> model.synthesise(model.scores(images[0], shapes[0])).dimension
        2
    """

    template: Mesh
    shape_pca: TangentPCA
    texture_pca: TangentPCA
    pca: TangentPCA
    shape_weight: Array
    sampler: TextureSampler
    search_basis: Float[Array, "Q V d"]
    search_levels: SearchLevel

    def sample_texture(self, image: Image, shape: Mesh | ArrayLike) -> Image:
        """Return the texture of `image`, given its `shape` in world coordinates."""
        pose, aligned = self.sampler.warp.split_pose(self._validate_shape(shape))
        return self._to_image(self.sampler.sample(self._build_pyramid(image), pose, aligned))

    def scores(self, image: Image, shape: Mesh | ArrayLike) -> Float[Array, " K"]:
        """Return the combined scores of `image` and its `shape` in world coordinates."""
        aligned = self.sampler.warp.split_pose(self._validate_shape(shape))[1]
        texture = self.sample_texture(image, shape).voxels.reshape(self.texture_pca.mean.shape)
        shape_scores = self.shape_weight * self.shape_pca.scores(aligned)
        return self.pca.scores(jnp.r_[shape_scores, self.texture_pca.scores(texture)])

    def shape(self, scores: ArrayLike) -> Float[Array, "V d"]:
        """Return the vertices in the model frame for (K,) `scores`. Omitted scores are zero."""
        return self.shape_pca.point(self._split_scores(scores)[0] / self.shape_weight)

    def texture(self, scores: ArrayLike) -> Image:
        """Return the texture on the mean shape for (K,) `scores`. Omitted scores are zero."""
        return self._to_image(self.texture_pca.point(self._split_scores(scores)[1]))

    def synthesise(
        self, scores: ArrayLike, image: Image | None = None, shape: Mesh | ArrayLike | None = None
    ) -> Image:
        """Warp the texture for `scores` to the shape for `scores`.

        Args:
            scores: (K,) combined scores, for example from `pca.sample_scores`.
            image: The image whose grid the result has. The default is the texture's grid.
            shape: (V, d) world coordinates in `image`, whose pose the result has. The default is
                the model frame.

        Returns:
            The image, with zeros outside the texture.
        """
        warp, texture = self.sampler.warp, self.texture(scores)
        grid = texture if image is None else image
        targets = jnp.asarray(grid.compute_grid_points())
        if shape is not None:
            targets = warp.split_pose(self._validate_shape(shape))[0].apply_inverse(targets)
        field = texture.with_voxels(warp.interpolate(self.shape(scores) - warp.template))
        return grid.with_voxels(_unwarp_texture(texture, field, targets))

    def search(
        self, image: Image, start: Mesh | ArrayLike, landmarks: ArrayLike | None = None
    ) -> Solution[Array]:
        """Fit the model to an image from a nearby pose, from coarse to fine.

        This finds a local optimum. `train_segmenter(method="aam")` needs no start, is more
        accurate, and checks its result.

        Args:
            image: The image.
            start: (V, d) world coordinates. The search starts from the mean shape in their pose.
            landmarks: (V, d) known world coordinates, with NaN for the unknown vertices.

        Returns:
            A `Solution` with the (V, d) world coordinates.

        Raises:
            InputError: If an argument does not match the model.
        """
        vertices = self._validate_shape(start)
        landmarks = jnp.nan * vertices if landmarks is None else jnp.asarray(landmarks, float)
        if landmarks.shape != vertices.shape:
            raise InputError(f"landmarks must have shape {vertices.shape}, got {landmarks.shape}.")
        return _search(self, self._build_pyramid(image), vertices, landmarks)

    def _split_scores(self, scores: ArrayLike) -> list[Array]:
        if np.ndim(scores) != 1:
            raise InputError(f"scores must have shape (K,), got {np.shape(scores)}.")
        return jnp.split(self.pca.point(scores), [len(self.shape_pca.variances)])

    def _to_image(self, texture: Array) -> Image:
        voxels = texture[..., 0] if texture.shape[-1] == 1 else texture
        return Image(voxels, self.sampler.warp.affine)

    def _validate_shape(self, shape: Any) -> Array:
        vertices = jnp.asarray(getattr(shape, "vertices", shape), float)
        if vertices.shape != (expected := self.template.vertices.shape):
            raise InputError(f"Expected vertices of shape {expected}, got {vertices.shape}.")
        return vertices

    @host_only()
    def _build_pyramid(self, image: Image) -> ImagePyramid:
        dimension = self.template.vertices.shape[1]
        if not isinstance(image, Image) or image.dimension != dimension:
            raise InputError(f"image must be a {dimension}D Image.")
        return build_pyramid(image.with_channel_count(self.texture_pca.mean.shape[-1]))


@host_only()
def fit_appearance_model(
    images: Sequence[Image],
    shapes: Cohort | ArrayLike,
    n_modes: int | None = None,
    *,
    margin: float = 0.3,
) -> AppearanceModel:
    """Fit a model of shape, of shape-normalised texture, and of their correlation.

    Args:
        images: At least five grey or colour images, in two or three dimensions.
        shapes: Their shapes in correspondence: a cohort, or (N, V, d) world coordinates.
        n_modes: The number of combined modes. The default is min(N - 1, 100).
        margin: The extent of the texture beyond the convex hull of the mean shape, relative to that
            shape's root mean square radius.

    Returns:
        The `AppearanceModel`.

    Raises:
        BadSubjects: If a shape is invalid or lies outside its image.
        InputError: If there are too few images, or an option is out of range.

    Examples:
        >>> images, _, shapes, _ = gj.datasets.generate_phantoms(10)
        >>> gj.segmentation.fit_appearance_model(images, shapes, 3).pca.variances.shape
        (3,)
    """
    if not 0 <= margin <= 1:
        raise InputError(f"margin must be from 0 to 1, got {margin}.")
    cohort = shapes if isinstance(shapes, Cohort) else Cohort(shapes)
    training_set = build_training_set(images, cohort)
    template, aligned = np.asarray(training_set.template.vertices), training_set.aligned
    sampler = build_sampler(template, margin, training_set.resolution, _MAX_VOXEL_COUNT)
    textures = np.asarray(sampler.sample_all(training_set.pyramids, training_set.poses, aligned))
    shape_pca, texture_pca = (tangent_pca(Euclidean(*x.shape[1:]), x) for x in (aligned, textures))
    # Identical shapes vary only by rounding, which must not be amplified.
    shape_variance = max(float(shape_pca.total_variance), template.size * 1e-8)
    weight = jnp.sqrt(jnp.maximum(texture_pca.total_variance, 1e-8) / shape_variance)
    scores = jnp.hstack([weight * shape_pca.scores(aligned), texture_pca.scores(textures)])
    pca = tangent_pca(Euclidean(scores.shape[1]), scores, n_modes)

    zero = jnp.zeros(count_pose_parameters(template.shape[1]))
    motions = jnp.moveaxis(jax.jacfwd(lambda x: build_similarity(x).apply(template))(zero), -1, 0)
    modes = (shape_pca.modes * shape_pca.deviations[:, None])[:_MAX_SEARCH_MODE_COUNT]
    basis = np.vstack([_POSE_DEVIATION * motions, modes.reshape(-1, *template.shape)], dtype="f")
    with limit_blas_threads():
        widths = list_level_widths(sampler.warp)
        levels = [
            build_level(sampler, textures, basis, width, _MAX_SEARCH_MODE_COUNT) for width in widths
        ]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *levels)
    pcas = shape_pca, texture_pca, pca
    return AppearanceModel(training_set.template, *pcas, weight, sampler, jnp.array(basis), stacked)


def build_sampler(
    template: np.ndarray, margin: float, spacing: float, max_voxel_count: int
) -> TextureSampler:
    """Return the sampler of the convex hull of `template`, and of a `margin` around it."""
    from scipy.spatial import ConvexHull  # slow to import

    margin = max(margin, spacing)
    grid = build_covering_grid(template, margin, spacing, max_voxel_count)
    # The hull of small polyhedra around the vertices is never flat.
    directions = np.indices([3] * grid.dimension).reshape(grid.dimension, -1).T - 1.0
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1)
    hull = ConvexHull((template[:, None] + margin * directions).reshape(-1, grid.dimension))
    points, mask = grid.compute_grid_points(), np.ones(grid.grid_shape, bool)
    for plane in hull.equations:
        mask &= points @ plane[:-1] + plane[-1] <= 0
    return TextureSampler(Warp.from_grid(grid, template), jnp.asarray(mask[..., None]))


@CachedProgram
def _unwarp_texture(texture: Image, field: Image, targets: Array) -> Array:
    """Sample `texture` at the points x with x + field(x) = target."""
    points = lax.fori_loop(
        0, _INVERSION_STEP_COUNT, lambda _, x: (x + targets - field.sample(x)) / 2, targets
    )
    is_inside = is_in_grid(texture.grid_shape, [*jnp.unstack(texture.to_indices(points), axis=-1)])
    values = texture.sample(points)
    return values * (is_inside if values.ndim == is_inside.ndim else is_inside[..., None])


@CachedProgram
def _search(
    model: AppearanceModel, pyramid: ImagePyramid, start: Array, landmarks: Array
) -> Solution[Array]:
    model = cast(model, start.dtype)
    sampler, basis = model.sampler, model.search_basis
    pose = sampler.warp.split_pose(start)[0]
    targets = pose.apply_inverse(landmarks)

    def fit(scores: Array, level: SearchLevel) -> tuple[Array, Solution[Array]]:
        solution = fit_level(
            sampler, level, basis, pyramid, pose, scores, targets, _MAX_SEARCH_STEPS
        )
        return solution.value, solution

    scores, solutions = lax.scan(fit, jnp.zeros(len(basis), start.dtype), model.search_levels)
    vertices = pose.apply(sampler.warp.template + jnp.tensordot(scores, basis, 1))
    vertices = jnp.where(jnp.isfinite(targets), landmarks, vertices)
    return Solution(
        vertices, solutions.converged[-1], solutions.steps.sum(), solutions.residual[-1]
    )
