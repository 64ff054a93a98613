"""Level-set segmentation with a prior on signed distance maps (Leventon et al., Tsai et al.)."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from geomjax._core.dtypes import matmul
from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.images.grids import build_covering_grid
from geomjax.images.pyramid import ImagePyramid
from geomjax.images.regions import Region
from geomjax.manifolds import Euclidean
from geomjax.registration.transforms import SimilarityTransform
from geomjax.segmentation.boundary import Boundary
from geomjax.segmentation.evolution import evolve_field
from geomjax.segmentation.region_term import RegionTerm
from geomjax.segmentation.search import SearchResult, ShapeSearch
from geomjax.segmentation.similarities import build_similarity, count_pose_parameters
from geomjax.segmentation.training_set import TrainingSet
from geomjax.solvers.dense import solve
from geomjax.spaces.level_set import map_rows
from geomjax.stats import tangent_pca

# Lengths are in model units, in which the shape's root mean square radius is 1.
_MARGIN = 0.3  # of the grid, around the training shapes
_MAX_VOXEL_COUNT = 2**17
_MAX_MODE_COUNT = 30
_SAMPLE_COUNT = 4096  # voxels near the boundary, at which the prior is fitted
_INDEPENDENT_COUNT = 600  # of these; weighs the region term against the prior
_EDGE_WIDTH = 1.5  # voxels, of the prior's soft edge
_POSE_DEVIATION, _LANDMARK_DEVIATION = 0.15, 0.02
_FIT_STEP_COUNT = 8
_FORCE_GAIN = 2.0  # per unit of log odds; a larger gain reduces the effect of curvature
_PRIOR_WEIGHT = 0.3  # log odds per voxel of distance from the prior's zero level
_EVOLUTION_TOLERANCE, _MAX_EVOLUTION_STEPS = 0.01, 1000
_SMOOTHED_STEP_COUNT, _EXACT_STEP_COUNT = 24, 4  # of the projection of the vertices


class LevelSetSearch(ShapeSearch):
    """Fits the pose and the modes to a learned region term, and then lets the level evolve freely.

    Attributes:
        region_term: The classifier, with the mean distance map.
        modes: (K, *grid) changes of the map per standard deviation.
        vertex_modes: (K, V, d) displacements of the template that go with them.
        samples: Flat indices of voxels near the boundary.
        orientation: 1 if the template's normals point outwards, and otherwise -1.
    """

    name: ClassVar[str] = "level-set"
    region_term: RegionTerm
    modes: Float[Array, " K *grid"]
    vertex_modes: Float[Array, "K V d"]
    samples: Int[Array, " S"]
    orientation: Array

    @classmethod
    def train(cls, training_set: TrainingSet, key: Array) -> Self:
        template, aligned = training_set.template, training_set.aligned
        boundary = Boundary.from_template(template, training_set.is_outline)
        if not boundary.is_closed():
            raise InputError(
                "method='level-set' needs shapes that enclose a region: label images, closed "
                "surfaces or outlines. For landmarks and open surfaces, use 'asm' or 'aam'."
            )
        points = aligned.reshape(-1, aligned.shape[-1])
        grid = build_covering_grid(points, _MARGIN, training_set.resolution, _MAX_VOXEL_COUNT)

        def compute_map(row: int) -> np.ndarray:
            labels, pose = training_set.label_images, jax.device_get(training_set.get_pose(row))
            shape = labels[row] if labels else template.with_vertices(training_set.vertices[row])
            positions, spacing = (
                pose.apply(grid.compute_grid_points()),
                grid.spacing[0] * pose.scale,
            )
            return Region.from_shape(shape).compute_distance_map(grid, positions, spacing).voxels

        maps = np.stack([*map_rows(compute_map, aligned).values()])
        pca = tangent_pca(Euclidean(*grid.grid_shape), maps, min(len(maps) - 1, _MAX_MODE_COUNT))
        deviations = np.asarray(pca.deviations)
        scores = np.asarray(pca.scores(maps)) / np.where(deviations > 0, deviations, 1)
        # The scores are white, so this is the regression of the vertices on them.
        vertex_modes = np.tensordot(scores.T, aligned - template.vertices, 1) / len(maps)
        modes = (pca.modes * deviations[:, None]).reshape(-1, *grid.grid_shape)

        mean = grid.with_voxels(np.asarray(pca.mean))
        region_term = RegionTerm.train(training_set, boundary, mean, maps, key)
        width = 2 * _EDGE_WIDTH * grid.spacing[0]
        band = np.flatnonzero((maps.min(axis=0) < width) & (maps.max(axis=0) > -width))
        samples = np.sort(np.random.default_rng(0).permutation(band)[:_SAMPLE_COUNT])
        normals = boundary.compute_frames(region_term.template)[..., 0]
        orientation = jnp.sign(jnp.sum(normals * region_term.template))
        return cls(region_term, modes, jnp.float32(vertex_modes), jnp.int32(samples), orientation)

    def search(
        self, pyramid: ImagePyramid, pose: SimilarityTransform, landmarks: Float[Array, "V d"]
    ) -> SearchResult:
        term, scores = self.region_term, jnp.zeros(len(self.modes), self.modes.dtype)
        mean, spacing = term.mean, term.mean.spacing[0]
        log_odds = term.compute_log_odds(pyramid, pose, term.coarse_centres)
        change, scores = self._fit_prior(log_odds, scores, pose.apply_inverse(landmarks))
        pose = pose.compose(change)
        log_odds = term.compute_log_odds(pyramid, pose, term.fine_centres)
        change, scores = self._fit_prior(log_odds, scores, targets := pose.apply_inverse(landmarks))

        prior = mean.with_voxels(mean.voxels + jnp.tensordot(scores, self.modes, 1))
        distances = prior.sample(change.apply_inverse(mean.compute_grid_points())) / spacing
        force = jnp.tanh(_FORCE_GAIN * (log_odds + _PRIOR_WEIGHT * distances))
        evolution = evolve_field(
            distances, lambda _: force, 0.5, _EVOLUTION_TOLERANCE, _MAX_EVOLUTION_STEPS
        )
        field = mean.with_voxels(evolution.value)
        start = change.apply(term.template + jnp.tensordot(scores, self.vertex_modes, 1))
        vertices = pose.apply(self._project_vertices(field, start, targets))
        vertices = jnp.where(evolution.converged, vertices, jnp.nan)

        to_world = jnp.c_[pose.scale * pose.rotation, pose.translation]
        affine = jnp.asarray(mean.affine).at[:-1].set(matmul(to_world, mean.affine))
        return SearchResult(vertices, Image(field.voxels, affine))

    def _fit_prior(
        self, log_odds: Array, scores: Array, landmarks: Array
    ) -> tuple[SimilarityTransform, Array]:
        """Match the soft masks of the model and of the region term, by Gauss-Newton steps."""
        mean, template = self.region_term.mean, self.region_term.template
        width, count = _EDGE_WIDTH * mean.spacing[0], count_pose_parameters(mean.dimension)
        points = mean.compute_grid_points().reshape(-1, mean.dimension)[self.samples]
        distances = mean.voxels.ravel()[self.samples]
        modes = self.modes.reshape(len(scores), -1)[:, self.samples]
        observed = mean.with_voxels(jnp.tanh(log_odds / 2))
        is_given = jnp.isfinite(landmarks).all(axis=1, keepdims=True)
        deviations = jnp.r_[jnp.full(count, _POSE_DEVIATION), jnp.ones_like(scores)]

        def compute_residuals(x: Array) -> Array:
            change, scores = build_similarity(x[:count]), x[count:]
            expected = jnp.tanh((distances + matmul(scores, modes)) / width)
            differences = expected - observed.sample(change.apply(points))
            vertices = change.apply(template + jnp.tensordot(scores, self.vertex_modes, 1))
            offsets = jnp.where(is_given, vertices - landmarks, 0) / _LANDMARK_DEVIATION
            weight = (_INDEPENDENT_COUNT / len(points)) ** 0.5
            return jnp.r_[weight * differences, offsets.ravel(), x / deviations]

        def take_step(_: int, x: Array) -> Array:
            jacobian = jax.jacfwd(compute_residuals)(x)
            return x - solve(matmul(jacobian.T, jacobian), matmul(compute_residuals(x), jacobian))

        start = jnp.r_[jnp.zeros(count, scores.dtype), scores]
        x = lax.fori_loop(0, _FIT_STEP_COUNT, take_step, start)
        return build_similarity(x[:count]), x[count:]

    def _project_vertices(self, field: Image, start: Array, landmarks: Array) -> Array:
        """Move the vertices along their normals to the zero level, by a smooth displacement."""
        boundary, step = self.region_term.boundary, field.spacing[0] / 2
        is_given = jnp.isfinite(landmarks).all(axis=1, keepdims=True)
        degrees = jnp.zeros_like(start[:, :1]).at[boundary.edges.ravel()].add(1).clip(1)

        def take_step(index: Array, vertices: Array) -> Array:
            smoothing = boundary.apply_laplacian(vertices - start) / (2 * degrees)
            vertices -= jnp.where(index < _SMOOTHED_STEP_COUNT, smoothing, 0)
            normals = self.orientation * boundary.compute_frames(vertices)[..., 0]
            vertices -= step * field.sample(vertices)[:, None] * normals
            return jnp.where(is_given, landmarks, vertices)

        return lax.fori_loop(0, _SMOOTHED_STEP_COUNT + _EXACT_STEP_COUNT, take_step, start)
