"""The B-score, the mode scores and the distance from the mean, from one encoding of each shape."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.dtypes import cast
from geomjax._core.fusion import materialise, unfused_sum
from geomjax.batching import map_chunks, map_items
from geomjax.mesh import Cohort
from geomjax.models.bscore.score import BScore, score_on_axes, score_points
from geomjax.models.joints.training import compute_pose_outlyingness
from geomjax.models.local_residuals import LocalResiduals, ResidualTest, find_worst_vertex
from geomjax.models.shape_model import SHAPES_PER_PRODUCT, ShapeModel
from geomjax.stats.mean import log_at

_NO_POSE_SCORE = -1e30  # finite, because a non-finite score marks a failed shape

type _Shared = tuple[ShapeModel, BScore | None, Any]  # the last is from `ResidualTest.prepare`


class AllScores(NamedTuple):
    """A row for each subject. `bscores` has a column for each geodesic, or one of zeros.

    The fields of `LocalResiduals` follow the modes, and are constant without that test. The last
    field is far below any z-score for a model without relative poses.
    """

    bscores: np.ndarray
    squared_distances: np.ndarray
    modes: np.ndarray
    residual_ratios: np.ndarray
    worst_vertices: np.ndarray
    swap_gains: np.ndarray
    pose_outlyingness: np.ndarray


def compute_all_scores(
    model: ShapeModel,
    bscore: BScore | None,
    cohort: Cohort,
    axis_indices: np.ndarray | None = None,
    vertex_scales: Any = None,
) -> AllScores:
    """Score each shape on the geodesics of `bscore` at its (N, M) `axis_indices`, and the modes."""
    if bscore and bscore.space is not model.space:
        assert axis_indices is not None
        bscores = score_points(bscore, bscore.space.encode_lazily(cohort), axis_indices)
        scores = compute_all_scores(model, None, cohort, None, vertex_scales)
        return scores._replace(bscores=np.asarray(bscores))
    test = None if vertex_scales is None else ResidualTest(model.shape_space, model.mean_shape)
    if bscore and len(bscore.spreads) == 1:
        bscore = _repeat_geodesic(bscore)
    shared = model, bscore, test and test.prepare(vertex_scales)
    subjects = model.space.prepare(cohort), axis_indices
    results = map_chunks(_score_chunk, shared, subjects, min_size=SHAPES_PER_PRODUCT)
    bscores, squared_distances, (ratios, vertex_indices), poses, modes = jax.device_get(results)
    residuals = LocalResiduals(
        ratios.astype(float), vertex_indices.astype(int), np.ones(len(modes))
    )
    if test:
        residuals = test.add_swaps(cohort, residuals)
    return AllScores(bscores, squared_distances, modes, *residuals, poses)


def _repeat_geodesic(bscore: BScore) -> BScore:
    """XLA specialises a program for one geodesic, which would round unlike the scores of a fit."""
    axes = bscore.origins, bscore.directions, bscore.spreads
    repeated = jax.tree.map(lambda x: np.repeat(np.asarray(x), 2, axis=0), axes)
    origins, directions, spreads = jax.device_put(repeated)
    return replace(bscore, origins=origins, directions=directions, spreads=spreads)


def _score_chunk(shared: _Shared, subjects: tuple[Array, Array]) -> tuple[Any, ...]:
    *results, tangents = map_items(_score_one, shared, subjects)
    return *results, shared[0].pca.along_modes(tangents)


def _score_one(shared: _Shared, subject: tuple[Array, Array]) -> tuple[Any, ...]:
    (model, bscore, test), (vertices, axis_indices) = shared, subject
    manifold, mean = model.pca.manifold, model.pca.mean
    point = materialise(cast(model.space, vertices.dtype).encode_one(vertices))
    tangent = log_at((manifold, mean), point)
    squared_distance = jnp.where(
        model.space.is_in_domain(mean, point), unfused_sum(tangent * tangent), jnp.nan
    )
    zero = jnp.zeros_like(squared_distance)
    bscores = score_on_axes(bscore, manifold, point, axis_indices) if bscore else zero[None]
    if space := model.space.shape_space:
        vertices = vertices[:, : space.input_shape[1]]  # without any features
    worst = find_worst_vertex(test, vertices) if test else (zero, jnp.int32(0))
    pose = zero + _NO_POSE_SCORE
    if space and space.articulation:
        pose = compute_pose_outlyingness(space, vertices)
    return bscores, squared_distance, worst, pose, tangent
