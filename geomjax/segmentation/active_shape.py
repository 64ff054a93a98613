"""Active shape models: learned appearance proposes positions, and the shape model weighs them."""

from functools import partial
from math import ceil, log
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from geomjax._core.dtypes import matmul
from geomjax.batching import map_in_threads
from geomjax.images.pyramid import ImagePyramid
from geomjax.models import ShapeModel
from geomjax.registration.transforms import SimilarityTransform
from geomjax.segmentation.boundary import Boundary
from geomjax.segmentation.point_predictor import PointPredictor
from geomjax.segmentation.search import SearchResult, ShapeSearch
from geomjax.segmentation.similarities import build_similarity, count_pose_parameters
from geomjax.segmentation.training_set import TrainingSet
from geomjax.solvers import cg
from geomjax.solvers.dense import solve

# Lengths are in model units, in which the shape's root mean square radius is 1.
_MIN_COARSE_SPREAD = 0.12  # covers the error of the pose search
_LEVEL_RATIO = 2.5  # between the spreads of adjacent levels, at most
_ITERATIONS_PER_LEVEL = 3
_COARSE_VERTEX_COUNT = 300  # at least; an iteration on a coarse level reads only so many patches
_COARSE_STEP_COUNT, _FINE_STEP_COUNT = 2500, 8000
_MAX_INDEPENDENT_COUNT = 100  # the errors of more vertices than this are correlated
_POSE_DEVIATION = 0.3  # damps the update of a pose that the vertices do not determine
_LANDMARK_DEVIATION = 1e-3
_MODEL_ERROR = 0.5  # of a level's spread
_STIFFNESS = 1.2  # of the free-form step


class _State(NamedTuple):
    """`instance` is the model's shape for `scores`, which are in standard deviations."""

    pose: SimilarityTransform
    scores: Array
    instance: Array
    vertices: Array


class ActiveShapeSearch(ShapeSearch):
    """A search from coarse to fine, which ends each iteration with a free-form step.

    Attributes:
        model: The shape model, in the model frame.
        modes: (K, V, d) displacements per standard deviation: the model's linearisation.
        boundary: The template's connectivity.
        predictors: The appearance model of each level, stacked along a leading axis.
    """

    name: ClassVar[str] = "asm"
    model: ShapeModel
    modes: Float[Array, "K V d"]
    boundary: Boundary
    predictors: PointPredictor

    @classmethod
    def train(cls, training_set: TrainingSet, key: Array) -> Self:
        model, resolution = training_set.model, training_set.resolution
        boundary = Boundary.from_template(training_set.template, training_set.is_outline)
        variation = np.sqrt(training_set.aligned.var(axis=0).mean())
        coarsest = max(_MIN_COARSE_SPREAD, 2 * variation, 4 * resolution)
        finest = resolution * (1 if len(boundary.cells) else 1.5)
        count = 1 + ceil(log(coarsest / finest, _LEVEL_RATIO))
        spreads = np.geomspace(finest, coarsest, count)

        def train_level(level: int) -> PointPredictor:
            step = max(resolution, spreads[level] / 1.7)
            step_count = _COARSE_STEP_COUNT if level else _FINE_STEP_COUNT
            level_key = jax.random.fold_in(key, level)
            return PointPredictor.train(
                training_set, boundary, spreads[level], step, step_count, level_key
            )

        levels = [*map_in_threads(train_level, range(count))][::-1]
        steps = np.diag(np.sqrt(model.variances))
        modes = (model.shape(steps) - model.shape(-steps)) / 2
        return cls(model, modes, boundary, jax.tree.map(lambda *x: jnp.stack(x), *levels))

    def search(
        self, pyramid: ImagePyramid, pose: SimilarityTransform, landmarks: Float[Array, "V d"]
    ) -> SearchResult:
        mean = self.model.mean_shape
        contexts = self.boundary.locate_points(mean, mean)
        is_given = jnp.isfinite(landmarks).all(axis=1, keepdims=True)

        def run_iteration(stride: int, state: _State, iteration: Array) -> tuple[_State, None]:
            level = iteration // _ITERATIONS_PER_LEVEL
            predictor = jax.tree.map(lambda leaf: leaf[level], self.predictors)
            frames = self.boundary.compute_frames(state.vertices)
            rows = (iteration + np.arange(0, len(mean), stride)) % len(mean)
            found, found_deviations = predictor.predict(
                pyramid, state.pose, state.vertices[rows], frames[rows], contexts[rows]
            )
            targets = state.vertices.at[rows].set(found)
            deviations = jnp.full_like(mean, jnp.inf).at[rows].set(found_deviations / stride**0.5)
            targets = jnp.where(is_given, state.pose.apply_inverse(landmarks), targets)
            deviations = jnp.where(is_given, _LANDMARK_DEVIATION, deviations)
            # The model cannot follow the targets exactly, however certain they are.
            loose_deviations = jnp.hypot(deviations, _MODEL_ERROR * predictor.spread * ~is_given)
            change, scores = self._fit_model(state, targets, frames / loose_deviations[:, None])
            instance = self.model.shape(scores * jnp.sqrt(self.model.variances))
            weights = change.rotation.T @ frames / deviations[:, None]
            residuals = change.apply_inverse(targets) - instance
            vertices = instance + self._smooth_residuals(residuals, weights, predictor)
            return _State(state.pose.compose(change), scores, instance, vertices), None

        iterations = jnp.arange(len(self.predictors.step) * _ITERATIONS_PER_LEVEL)
        stages = [(1, iterations)]
        if (stride := len(mean) // _COARSE_VERTEX_COUNT) > 1:
            coarse, fine = jnp.split(iterations, [len(iterations) - _ITERATIONS_PER_LEVEL])
            stages = [(stride, coarse), (1, fine)]
        state = _State(pose, jnp.zeros(len(self.modes), mean.dtype), mean, mean)
        for stride, iterations in stages:
            state, _ = lax.scan(partial(run_iteration, stride), state, iterations)
        return SearchResult(jnp.where(is_given, landmarks, state.pose.apply(state.vertices)))

    def _fit_model(
        self, state: _State, targets: Array, weights: Array
    ) -> tuple[SimilarityTransform, Array]:
        """Take one Gauss-Newton step on Σ |Wᵀ (x - target)|² + |scores|², for (V, d, d) W."""
        vertex_count, dimension = targets.shape
        zero = jnp.zeros(count := count_pose_parameters(dimension), targets.dtype)
        motions = jax.jacfwd(lambda x: build_similarity(x).apply(state.instance))(zero)
        columns = [motions, self.modes.transpose(1, 2, 0), (targets - state.instance)[..., None]]
        weights = weights * min(1, _MAX_INDEPENDENT_COUNT / vertex_count) ** 0.5
        system = jnp.sum(weights[..., None] * jnp.concatenate(columns, axis=-1)[:, :, None], axis=1)
        system = system.reshape(targets.size, -1)
        products = matmul(system[:, :-1].T, system)
        prior = jnp.r_[zero + _POSE_DEVIATION**-2, jnp.ones_like(state.scores)]
        gradient = products[:, -1] - jnp.r_[zero, state.scores]
        step = solve(products[:, :-1] + jnp.diag(prior), gradient)
        return build_similarity(step[:count]), state.scores + step[count:]

    def _smooth_residuals(
        self, residuals: Array, weights: Array, predictor: PointPredictor
    ) -> Array:
        """Minimise Σ |Wᵀ (u - residual)|² + |u / spread|² + λ Σ |uᵢ - uⱼ|² over the edges."""
        precisions = jnp.sum(weights[:, :, None] * weights[:, None], axis=-1)
        stiffness: Array | float = 0.0
        if self.boundary.edges.size:  # the smoothing length follows the step, not the edges
            first, second = self.model.mean_shape[self.boundary.edges]
            squared_length = jnp.mean(jnp.sum((first - second) ** 2, axis=1))
            stiffness = _STIFFNESS * (predictor.step / predictor.spread) ** 2 / squared_length

        def weigh(values: Array) -> Array:
            return jnp.sum(precisions * values[:, None], axis=-1)

        def apply_operator(values: Array) -> Array:
            damping = values / predictor.spread**2
            return weigh(values) + damping + stiffness * self.boundary.apply_laplacian(values)

        diagonal = (
            jnp.trace(precisions, axis1=1, axis2=2)[:, None] + predictor.spread**-2 + 6 * stiffness
        )
        return cg(apply_operator, weigh(residuals), lambda x: x / diagonal, tolerance=1e-3).value
