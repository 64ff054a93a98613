"""The geodesic B-score: a shape's position on the geodesic from healthy to diseased."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import cast, get_float_dtype
from geomjax._core.fusion import cond_if_any
from geomjax._core.module import Module
from geomjax._core.validation import is_traced
from geomjax.batching import get_item, map_items, pair_items, select_items
from geomjax.batching.modes import as_array, get_array_module
from geomjax.errors import ConvergenceError, InputError
from geomjax.manifolds import Manifold, Point
from geomjax.mesh import Cohort
from geomjax.models.bscore.grouping import (
    Grouping,
    compute_stratum_codes,
    index_strata,
    look_up_strata,
    validate_grouping,
)
from geomjax.models.input_checks import (
    TrainingRange,
    check_inputs,
    check_training_shapes,
    measure_training_range,
)
from geomjax.models.joints.training import articulate_space
from geomjax.models.training import collect_shapes, encode_for_fit
from geomjax.spaces import Representation, Shapes
from geomjax.stats import project_to_geodesic
from geomjax.stats.cohort_means import find_group_means
from geomjax.stats.samples import validate_weights


class BScore(Module):
    """A fitted B-score, with one geodesic per stratum, or a single one without strata.

    Attributes:
        space: The representation.
        origins: A batch of points: each stratum's healthy mean, where the score is 0.
        directions: The tangent vector from the healthy to the diseased mean, at each origin.
        spreads: The standard deviation of each stratum's healthy shapes along its geodesic, as a
            multiple of the direction. The score is 1 at that distance from the origin.
        strata: The labels of the strata in sorted order, or None.
        training_range: The sizes and the handedness that `score` accepts.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> space = gj.PointDistribution(cohort[0])
        >>> diseased = cohort.columns["group"] == "diseased"
        >>> bscore = gj.fit_bscore(space, cohort, diseased, cohort.columns["sex"])
        >>> bscore.strata, bscore.score(cohort[0], "F").shape
        (('F', 'M'), ())
    """

    space: Representation
    origins: Point
    directions: Float[Array, "S D"]
    spreads: Float[Array, " S"]
    strata: tuple[Hashable, ...] | None = eqx.field(static=True)
    training_range: TrainingRange | None = None

    def score(
        self, vertices: Shapes, strata: Any = None, *, allow: Collection[str] = ()
    ) -> Float[Array, "*N"]:
        """Compute the B-scores of shapes.

        Args:
            vertices: One (V, d) shape or `Mesh`, or (N, V, d) vertices or a `Cohort`.
            strata: One label, or one per shape. Numeric labels can be traced. For text labels,
                trace the result of `stratum_index`.
            allow: The checks to disable: "size", "mirrored" or both.

        Returns:
            The scores. They are NaN for a shape that cannot be encoded or projected.

        Raises:
            InputError: If `strata` is missing, unexpected or unknown.
            BadSubjects: If a concrete shape is in another unit than the training shapes, or
                mirrored.
        """
        prepared = self.space.prepare(vertices)
        scores = compute_bscores(self, prepared, strata)
        check_inputs(self.space, self.origins, self.training_range, vertices, prepared, allow)
        return scores

    def stratum_index(self, labels: Any) -> np.ndarray:
        """Return the integers that represent `labels` where `score` is under `jit` or `vmap`.

        An integer label represents itself. Without integer labels, the result indexes `strata`.
        """
        known_labels = self.strata or ()
        return compute_stratum_codes(known_labels)[index_strata(labels, known_labels)]

    def resolve_strata(self, strata: Any, batch_shape: tuple[int, ...]) -> Array | np.ndarray:
        """Validate the labels `strata`, and return their indices with the shape `batch_shape`."""
        if self.strata is None:
            if strata is not None:
                raise InputError(
                    "strata must be None, because this B-score was fitted without strata."
                )
            return np.zeros(batch_shape, np.int32)
        if strata is None:
            raise InputError(
                f"This B-score needs each shape's stratum: pass strata from {self.strata}."
            )
        index = look_up_strata(strata, self.strata)
        if index.shape not in ((), batch_shape):
            raise InputError(
                f"Expected one stratum, or strata of shape {batch_shape}; got {index.shape}."
            )
        return index + np.zeros(batch_shape, np.int32)


def fit_bscore(
    space: Representation,
    shapes: Shapes,
    diseased: ArrayLike,
    strata: Any = None,
    *,
    weights: ArrayLike | None = None,
    allow: Collection[str] = (),
) -> BScore:
    """Fit the geodesic B-score at the space's reference.

    The geodesic runs from the healthy mean through the diseased mean. A shape's score is the signed
    distance of its projection from the healthy mean, in standard deviations of the healthy shapes.
    See Ambellan's thesis, section 5.2.2.

    Args:
        space: The representation, usually `model.space`.
        shapes: A cohort, or (N, V, d) vertices.
        diseased: (N,) booleans. False means healthy.
        strata: (N,) labels such as sex. The direction is then transported to each stratum's healthy
            mean, and the score is scaled by that stratum's healthy spread.
        weights: (N,) sample weights, each of which counts as that many copies of its shape.
        allow: The checks to disable: "size", "mirrored" or both.

    Returns:
        The fitted `BScore`. Judge its separation by `heldout_bscores`.

    Raises:
        BadSubjects: If a shape is invalid, mirrored or in another unit.
        InputError: If a group is too small, or the groups do not differ.
        ConvergenceError: If a mean or a projection does not converge.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> space = gj.PointDistribution(cohort[0])
        >>> diseased = cohort.columns["group"] == "diseased"
        >>> scores = gj.fit_bscore(space, cohort, diseased).score(cohort)
        >>> round(float(scores[~diseased].std()), 2)
        1.0
    """
    cohort = collect_shapes(space, shapes)
    grouping = validate_grouping(diseased, strata, len(cohort))
    check_training_shapes(space, cohort, weights, allow)
    bscore = find_bscore(space, cohort, grouping, weights)
    if space.shape_space and not space.shape_space.articulation:
        space = articulate_space(space, cohort, weights)
    training_range = measure_training_range(space, bscore.origins, cohort, weights)
    return replace(bscore, space=space, training_range=training_range)


def find_bscore(
    space: Representation, cohort: Cohort, grouping: Grouping, weights: ArrayLike | None = None
) -> BScore:
    """`fit_bscore`, without the unit and side checks."""
    weights = validate_weights(weights, len(cohort))
    _check_group_weights(grouping, weights)
    with encode_for_fit(space, cohort) as points:
        means = find_group_means(space.manifold, points, *grouping.list_means(), weights)
        bscore = build_unscaled_bscore(space, means, grouping)
        check_directions(bscore)
        rows = np.flatnonzero(grouping.healthy)
        times = score_points(bscore, select_items(points, rows), grouping.strata[rows, None])
        return scale_bscore(bscore, times[:, 0], grouping, weights[rows])


def _check_group_weights(grouping: Grouping, weights: Any) -> None:
    if is_traced(weights):
        return
    for members, min_count, name in grouping.list_requirements():
        if np.count_nonzero(weights[members]) < min_count:
            kind, _, suffix = name.partition(" ")
            raise InputError(
                f"Too few {kind} shapes{suffix and ' '}{suffix} have a weight above 0."
            )


def build_unscaled_bscore(space: Representation, means: list[Point], grouping: Grouping) -> BScore:
    """Return the B-score with unit spreads, given the means of `grouping.list_means`."""
    origins, directions, spreads = _compute_axes(space.manifold, means)
    return BScore(space, origins, directions, spreads, grouping.labels)


@CachedProgram
def _compute_axes(manifold: Manifold, means: list[Point]) -> tuple[Point, Array, Array]:
    start, end, *stratum_means = means
    origins = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(stratum_means or [start]))
    directions = manifold.log(start, end)[None]
    if stratum_means:
        directions = lax.map(lambda p: manifold.transport(start, p, directions[0]), origins)
    return origins, directions, jnp.ones(len(directions), directions.dtype)


def check_directions(bscore: BScore) -> None:
    """Raise if the geodesics of an unscaled B-score have no direction."""
    if _find_vanishing_axes(bscore).any():
        raise InputError("The healthy and the diseased shapes have the same mean shape.")


def scale_bscore(bscore: BScore, times: Any, grouping: Grouping, weights: Any) -> BScore:
    """Set the spreads, given the unscaled scores and the weights of the healthy subjects."""
    times, strata, spreads = as_array(times), grouping.strata[grouping.healthy], []
    for index, suffix in enumerate(grouping.stratum_suffixes):
        rows = np.flatnonzero(strata == index)
        if not is_traced(times) and np.isnan(times[rows]).any():
            raise ConvergenceError(
                f"The projection onto the disease geodesic{suffix} did not converge. A healthy "
                "shape is too far from it."
            )
        spreads.append(_compute_deviation(times[rows], weights[rows]))
    stacked = get_array_module(spreads).stack(spreads).astype(times.dtype)
    bscore = replace(bscore, spreads=jax.device_put(stacked))
    if (vanishes := _find_vanishing_axes(bscore)).any():
        raise InputError(
            f"The healthy shapes{grouping.stratum_suffixes[vanishes.argmax()]} do not vary in the "
            "direction of disease, so the score has no scale. Check whether they are copies of one "
            "shape."
        )
    return bscore


def _find_vanishing_axes(bscore: BScore) -> np.ndarray:
    """Return whether each spread is within rounding error. A traced one counts as valid."""
    axes = bscore.origins, bscore.directions, bscore.spreads
    result = _are_rounding_errors(bscore.space.manifold, axes)
    return np.zeros(len(result), bool) if is_traced(result) else np.asarray(result)


@CachedProgram
@partial(jax.vmap, in_axes=(None, 0))
def _are_rounding_errors(manifold: Manifold, axis: tuple[Point, Array, Array]) -> Array:
    p, v, spread = axis
    return manifold.is_rounding_error(p, manifold.inner(p, spread * v, spread * v))


def _compute_deviation(values: Array, weights: Any) -> Array:
    xp = get_array_module(values, weights)  # the host sums in float64
    centred = xp.asarray(values) - xp.average(xp.asarray(values), weights=weights)
    deviation = xp.sqrt(xp.average(centred**2, weights=weights))
    return xp.where(xp.count_nonzero(weights) > 1, deviation, np.nan)


def compute_bscores(bscore: BScore, vertices: Any, strata: Any) -> Array:
    """`bscore.score` of prepared vertices, without the unit and side checks."""
    is_batch = bscore.space.is_batch(vertices)
    stratum = bscore.resolve_strata(strata, (len(vertices),) * is_batch)
    # Without the range, the B-scores of folds share the compiled program.
    shared = replace(bscore, training_range=None), bscore.space.manifold
    return map_items(_score_shape, shared, (vertices, stratum), batched=is_batch)


def _score_shape(shared: tuple[BScore, Manifold], subject: tuple[Array, Array]) -> Array:
    (bscore, manifold), (vertices, stratum) = shared, subject
    point = cast(bscore.space, vertices.dtype).encode_one(vertices)
    return score_point(bscore, manifold, point, stratum)


def score_points(bscore: BScore, points: Point, axis_indices: np.ndarray) -> Array:
    """Return the scores of a batch of points on the geodesics at the (N, M) `axis_indices`."""
    subjects = pair_items(points, axis_indices.astype(np.int32))
    return map_items(_score_subject, (bscore, bscore.space.manifold), subjects)


def _score_subject(shared: tuple[BScore, Manifold], subject: tuple[Point, Array]) -> Array:
    return score_on_axes(*shared, *subject)


def score_on_axes(bscore: BScore, manifold: Manifold, point: Point, axis_indices: Array) -> Array:
    """Return one point's score on each of the geodesics at `axis_indices`, and NaN at -1."""
    score = partial(score_point, bscore, manifold, point)
    if len(axis_indices) == 1:
        return score(axis_indices[0])[None]
    nan = jnp.full((), jnp.nan, get_float_dtype(point))
    return lax.map(lambda index: cond_if_any(index >= 0, score, index, nan), axis_indices)


def score_point(bscore: BScore, manifold: Manifold, point: Point, stratum: Array) -> Array:
    """Return the score of one encoded shape, given the index of its stratum."""
    axes = bscore.origins, bscore.directions, bscore.spreads
    stratum_count = len(bscore.spreads)
    origin, direction, spread = cast(
        get_item(axes, stratum if stratum_count > 1 else 0), get_float_dtype(point)
    )
    time = project_to_geodesic(manifold, origin, direction, point)
    is_valid = (stratum >= 0) & (stratum < stratum_count) & bscore.space.is_in_domain(origin, point)
    return jnp.where(is_valid, time.value_or_nan() / spread, jnp.nan)
