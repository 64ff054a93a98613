"""Active appearance search with a cascade of learned update matrices.

As in Cootes et al. (2001), a matrix maps the shape-normalised texture to a correction of the shape.
As in Xiong and De la Torre (2013), each stage is a ridge regression on the errors of the last one.
"""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from geomjax._core.blas import limit_blas_threads
from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import matmul
from geomjax._core.module import Module
from geomjax.images import Image
from geomjax.images.grids import build_covering_grid
from geomjax.images.pyramid import ImagePyramid
from geomjax.mesh.processing.surface import build_kd_tree, sample_farthest_points
from geomjax.registration.transforms import SimilarityTransform
from geomjax.segmentation.search import SearchResult, ShapeSearch
from geomjax.segmentation.texture_features import CELL_SIZES, compute_cell_features
from geomjax.segmentation.training_set import TrainingSet
from geomjax.segmentation.warp import Warp, compute_affine_modes, compute_smooth_modes
from geomjax.solvers.dense import solve

# Lengths are in model units, in which the shape's root mean square radius is 1.
_STAGE_COUNT = 4
_MIN_COARSE_SPACING = 0.06  # of the first stage's grid; sets the capture range
_MARGINS = {2: 4, 3: 2}  # cells around the vertices, by dimension
_MAX_VOXEL_COUNT = 2**16  # of a stage's grid
_MAX_MODE_COUNT = 100  # of the training shapes, in the basis of the updates
_SMOOTH_MODE_COUNT, _SMOOTH_MODE_WIDTH = 15, 0.4  # per axis; freedom beyond the training shapes
_START_SPREAD = 0.04  # of each affine parameter of a training start
_EXAMPLES_PER_IMAGE, _MAX_EXAMPLE_COUNT = 30, 1500
_EXCHANGED_FRACTION = 0.6  # of the examples, which get the error of another example
_SMOOTH_NOISE_RATIO = 0.5  # to the size of the errors, in those examples
_REGION_COUNT, _REGION_WIDTH = 8, 0.7  # the width is relative to a region's radius
_MIN_FEATURE_WEIGHT = 0.1  # a region ignores the cells with a smaller weight
_RIDGE_PENALTY = 1.0  # for features of unit total variance
_SHAPE_WEIGHT = 1 / 3  # of the current shape as a regressor, which learns the shape prior
_LANDMARK_VARIANCE = 1e-3  # relative to that of a stage's error


class UpdateStage(Module):
    """One step of the search.

    Attributes:
        warp: The grid of the texture.
        cells: The indices of the cells near the vertices.
        matrix: The (F + Q + 1, Q) map from their features, the current shape's coordinates in the
            basis, and a constant, to the update.
        error_root: The (Q, Q) square root of the covariance of the error after this stage.
    """

    warp: Warp
    cells: Int[Array, " cells"]
    matrix: Array
    error_root: Array


class ActiveAppearanceSearch(ShapeSearch):
    """A search from coarse to fine, by one linear update per stage.

    Attributes:
        basis: (Q, V, d) orthonormal displacements: the shape modes, affine maps and smooth fields.
        stages: The updates, in order.
    """

    name: ClassVar[str] = "aam"
    basis: Float[Array, "Q V d"]
    stages: tuple[UpdateStage, ...]

    @classmethod
    def train(cls, training_set: TrainingSet, key: Array) -> Self:
        generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        variation = float(np.sqrt(training_set.aligned.var(axis=0).mean()))
        with limit_blas_threads():
            trainer = _Trainer(training_set, generator)
            finest = float(trainer.build_grid(training_set.resolution).spacing[0])
            coarsest = max(_MIN_COARSE_SPACING, 2 * finest, variation / 2)
            stages = []
            for spacing in np.geomspace(coarsest, finest, _STAGE_COUNT):
                stages.append(trainer.train_stage(spacing))
                trainer.exchange_errors()
        return cls(jnp.float32(trainer.basis).reshape(-1, *trainer.template.shape), tuple(stages))

    def search(
        self, pyramid: ImagePyramid, pose: SimilarityTransform, landmarks: Float[Array, "V d"]
    ) -> SearchResult:
        template, basis = self.stages[0].warp.template, self.basis.reshape(len(self.basis), -1)
        is_given = jnp.isfinite(landmarks).all(axis=1, keepdims=True)
        vertices = pose.apply(template)
        for stage in self.stages:
            pose, aligned = stage.warp.split_pose(vertices)
            features = _read_features(stage.warp, stage.cells, pyramid, pose, aligned)
            inputs = jnp.r_[features, matmul(basis, (aligned - template).ravel()), 1]
            aligned += matmul(matmul(inputs, stage.matrix), basis).reshape(template.shape)
            # The expected error, given its values at the landmarks.
            offsets = jnp.where(is_given, pose.apply_inverse(landmarks) - aligned, 0)
            errors = matmul(stage.error_root, basis).reshape(self.basis.shape)
            observed = (errors * is_given).reshape(basis.shape)
            noise = _LANDMARK_VARIANCE * jnp.sum(stage.error_root**2) / template.size
            system = matmul(observed, observed.T) + noise * jnp.eye(len(basis), dtype=basis.dtype)
            weights = solve(system, matmul(observed, offsets.ravel()))
            vertices = pose.apply(aligned + jnp.tensordot(weights, errors, 1))
        return SearchResult(jnp.where(is_given, landmarks, vertices))


class _Trainer:
    """Displaced copies of the training shapes, which each stage moves as it would unseen ones."""

    def __init__(self, training_set: TrainingSet, generator: np.random.Generator):
        self.pyramids, self.generator = training_set.pyramids, generator
        self.template = template = np.asarray(training_set.template.vertices, np.float32)
        images = generator.permutation(len(training_set.aligned))[:_MAX_EXAMPLE_COUNT]
        self.group_size = min(
            training_set.scale_steps(_EXAMPLES_PER_IMAGE), _MAX_EXAMPLE_COUNT // len(images)
        )
        self.indices = images.repeat(self.group_size)
        self.poses = jax.tree.map(lambda leaf: leaf[self.indices], training_set.poses)
        self.targets = training_set.aligned[self.indices]

        affine_modes = compute_affine_modes(template)
        self.smooth_modes = compute_smooth_modes(template, _SMOOTH_MODE_WIDTH, _SMOOTH_MODE_COUNT)
        offsets = (training_set.aligned[images] - template).reshape(len(images), -1)
        shape_modes = np.linalg.svd(offsets, full_matrices=False).Vh[:_MAX_MODE_COUNT]
        generic_modes = np.vstack([affine_modes, self.smooth_modes]).reshape(-1, template.size)
        _, sizes, basis = np.linalg.svd(np.vstack([shape_modes, generic_modes]), False)
        self.basis = basis[sizes > 1e-5 * sizes[0]].astype(np.float32)
        self.shape_size = np.sqrt(
            template.size * (np.mean(offsets**2) + training_set.resolution**2 / 12)
        )
        # Like the targets, the estimates are in the model frame of the true pose.
        self.estimates = template + _START_SPREAD * self._draw_fields(affine_modes)

    def build_grid(self, spacing: float) -> Image:
        cell_size = CELL_SIZES[dimension := self.template.shape[1]]
        margin = _MARGINS[dimension] * cell_size * spacing
        return build_covering_grid(self.template, margin, spacing, _MAX_VOXEL_COUNT, cell_size)

    def train_stage(self, spacing: float) -> UpdateStage:
        """Fit one update, and apply its cross-validated prediction to the estimates."""
        grid, dimension = self.build_grid(spacing), self.template.shape[1]
        size = CELL_SIZES[dimension]
        counts = [count // size for count in grid.grid_shape]
        centres = grid.to_world(size * np.indices(counts).reshape(dimension, -1).T + (size - 1) / 2)
        margin = _MARGINS[dimension] * size * grid.spacing[0]
        cells = np.flatnonzero(build_kd_tree(self.template).query(centres)[0] < margin)
        warp = Warp.from_grid(grid, self.template)
        examples = self.indices, self.poses, self.estimates
        changes, aligned, features = jax.device_get(
            _read_examples(warp, jnp.int32(cells), self.pyramids, examples)
        )
        errors = changes.apply_inverse(self.targets) - aligned
        coordinates = (aligned - self.template).reshape(len(aligned), -1) @ self.basis.T
        inputs = np.column_stack([features, coordinates])
        mean = inputs.mean(axis=0)
        inputs -= mean

        matrix = np.zeros((len(mean) + 1, len(self.basis)), np.float32)
        updates = np.zeros_like(coordinates)
        for vertex_weights, cell_weights in self._list_regions(centres[cells], margin):
            weights = cell_weights.repeat(features.shape[1] // len(cells))
            weights *= weights > _MIN_FEATURE_WEIGHT
            variance = weights**2 @ np.mean(inputs[:, : len(weights)] ** 2, axis=0)
            shape_weights = np.full(len(self.basis), _SHAPE_WEIGHT / self.shape_size)
            weights = np.r_[weights / np.sqrt(variance + 1e-12), shape_weights].astype(np.float32)
            used = np.flatnonzero(weights)
            design = np.column_stack([inputs[:, used] * weights[used], np.ones_like(inputs[:, 0])])
            targets = (errors * vertex_weights[:, None]).reshape(len(errors), -1) @ self.basis.T
            coefficients, predictions = fit_grouped_ridge(design, targets, self.group_size)
            matrix[used] += coefficients[:-1] * weights[used, None]
            matrix[-1] += coefficients[-1]
            updates += predictions
        matrix[-1] -= mean @ matrix[:-1]

        self.estimates = changes.apply(aligned + (updates @ self.basis).reshape(aligned.shape))
        residuals = errors.reshape(len(errors), -1) @ self.basis.T - updates
        variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
        error_root = np.sqrt(variances.clip(1e-12))[:, None] * axes.T
        return UpdateStage(warp, jnp.int32(cells), jnp.asarray(matrix), jnp.float32(error_root))

    def exchange_errors(self) -> None:
        """Restore the diversity of the estimates, which converge to one for each image."""
        errors = self.generator.permutation(self.estimates - self.targets)
        errors *= self.generator.choice([-1, 1], (len(errors), 1, 1))
        errors += _SMOOTH_NOISE_RATIO * errors.std() * self._draw_fields(self.smooth_modes)
        is_exchanged = self.generator.random((len(errors), 1, 1)) < _EXCHANGED_FRACTION
        self.estimates = np.where(is_exchanged, self.targets + errors, self.estimates)

    def _draw_fields(self, modes: np.ndarray) -> np.ndarray:
        scores = self.generator.normal(size=(len(self.indices), len(modes)))
        return np.tensordot(scores, modes, 1).astype(np.float32)

    def _list_regions(self, cells: np.ndarray, margin: float) -> list[tuple[Any, Any]]:
        """Return a partition of unity of the vertices, with the weights of the cells near each.

        With few images, a regression on all cells would learn their accidental correlations.
        """
        from scipy.spatial.distance import cdist  # slow to import
        from scipy.special import softmax

        count = min(_REGION_COUNT, len(self.template))
        centres = self.template[sample_farthest_points(self.template, count)]
        distances = cdist(centres, self.template)
        radius = distances.min(axis=0).max()
        vertex_weights = softmax(-2 * (distances / max(radius, 1e-3)) ** 2, axis=0)
        width = _REGION_WIDTH * max(radius, margin)
        cell_weights = np.exp(-cdist(centres, cells, "sqeuclidean") / (2 * width**2))
        return [*zip(vertex_weights.astype(np.float32), cell_weights, strict=True)]


def fit_grouped_ridge(
    design: np.ndarray, targets: np.ndarray, group_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ridge coefficients, and each row's prediction from the other groups of rows.

    For A = (X Xᵀ + λ I)⁻¹, the residuals of a held-out group g are A_gg⁻¹ (A y)_g.
    """
    from scipy.linalg import inv  # slow to import

    gram = design @ design.T + _RIDGE_PENALTY * np.eye(len(design), dtype=design.dtype)
    inverse, count = inv(gram, assume_a="pos"), len(design) // group_size
    duals = inverse @ targets
    blocks = np.einsum("gigj->gij", inverse.reshape(count, group_size, count, group_size))
    residuals = np.linalg.solve(blocks, duals.reshape(count, group_size, -1))
    return design.T @ duals, targets - residuals.reshape(targets.shape)


def _read_features(
    warp: Warp, cells: Array, pyramid: ImagePyramid, pose: SimilarityTransform, aligned: Array
) -> Array:
    return compute_cell_features(warp.sample_texture(pyramid, pose, aligned))[cells].ravel()


@CachedProgram
def _read_examples(warp: Warp, cells: Array, pyramids: ImagePyramid, examples: Any) -> Any:
    def read_example(example: tuple[Array, SimilarityTransform, Array]) -> Any:
        index, pose, estimate = example
        change, aligned = warp.split_pose(estimate)
        pyramid = pyramids.select(index)
        return change, aligned, _read_features(warp, cells, pyramid, pose.compose(change), aligned)

    return lax.map(read_example, examples)
