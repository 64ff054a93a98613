"""Detection of shapes that are far from a model, such as failed segmentations."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.mesh import Cohort
from geomjax.models.all_scores import AllScores, compute_all_scores
from geomjax.models.local_residuals import MIN_SWAP_GAIN, ResidualTest
from geomjax.models.robust import MIN_TRAINING_SHAPES, OUTLIER_THRESHOLD, estimate_distribution
from geomjax.models.shape_model import ShapeModel
from geomjax.models.training import collect_shapes
from geomjax.spaces import Shapes, ShapeSpace

_SHAPES_PER_MODE = 10  # with fewer, a mode fits its training shapes far better than new ones
# Of the three logarithms: an outlier is at least 1.5 times as far as usual, or 2.7 at one vertex.
_MIN_SPREADS = 0.1, 0.1, 0.25
_MIN_RESIDUAL_RATIO = 0.5  # smaller ratios occur only where the shapes hardly vary locally
_RESOLUTION = 1e-4  # of a difference between squared distances


class OutlierStatistics(NamedTuple):
    """The distribution of three distances among the training shapes, as JSON values.

    Attributes:
        modes: The indices of the leading modes that no single subject dominates.
        centres: The medians of the log distance from the mean, the log distance from the span of
            `modes`, and the log of the largest per-vertex residual. Format 4 and older lack the
            last.
        spreads: The corresponding robust standard deviations.
        vertex_scales: The typical residual of each vertex, or None in format 4 and older.
    """

    modes: list[int]
    centres: list[float]
    spreads: list[float]
    vertex_scales: list[float] | None = None

    @classmethod
    def from_scores(cls, scores: AllScores, vertex_scales: np.ndarray) -> OutlierStatistics:
        leading = scores.modes[:, : len(scores.modes) // _SHAPES_PER_MODE].astype(float) ** 2
        modes = np.flatnonzero(leading.max(axis=0) < 0.5 * leading.sum(axis=0)).tolist()
        centres, spreads = estimate_distribution(
            _compute_log_distances(scores, modes), _MIN_SPREADS
        )
        return cls(modes, centres.tolist(), spreads.tolist(), vertex_scales.tolist())

    def outlyingness(self, scores: AllScores) -> np.ndarray:
        return np.maximum(self._standardise(scores).max(axis=1), scores.pose_outlyingness)

    def find_local_damage(self, scores: AllScores) -> np.ndarray:
        """Return the mask of the shapes that fail the per-vertex residual test."""
        return (self._standardise(scores)[:, 2:] > OUTLIER_THRESHOLD).any(axis=1)

    def _standardise(self, scores: AllScores) -> np.ndarray:
        distances = _compute_log_distances(scores, self.modes)[:, : len(self.centres)]
        z_scores = (distances - self.centres) / self.spreads
        if self.vertex_scales:
            z_scores[:, 2] = _include_swaps(z_scores[:, 2], scores.swap_gains)
        return z_scores


@host_only()
def outlyingness(
    model: ShapeModel, training: Shapes, shapes: Shapes | None = None
) -> Float[np.ndarray, " N"]:
    """Compute how far each shape is from the model. A value above 4 indicates an outlier.

    The value is the largest of three robust z-scores among the training shapes: of the log distance
    from the mean, of the log distance from the span of the leading modes, and of the log of the
    largest per-vertex residual, which detects spikes and swapped vertices. For several structures,
    a fourth measures how far their relative poses are from those that go with their shapes.

    Args:
        model: The shape model.
        training: The model's training shapes, as a cohort or (N, V, d) vertices.
        shapes: The shapes to assess. By default, the training shapes.

    Returns:
        One value per shape.

    Raises:
        InputError: If fewer than 5 training shapes are valid.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> gj.outlyingness(model, cohort).shape
        (12,)
    """
    cohort = collect_shapes(model.space, training)
    scales = ResidualTest(model.shape_space, model.mean_shape).estimate_scales(cohort)
    training_scores = scores = compute_all_scores(model, None, cohort, None, scales)
    if shapes is not None:
        scores = compute_all_scores(model, None, collect_shapes(model.space, shapes), None, scales)
    is_valid = np.isfinite(training_scores.squared_distances)
    if is_valid.sum() < MIN_TRAINING_SHAPES:
        raise InputError(f"Outlier detection needs at least {MIN_TRAINING_SHAPES} training shapes.")
    valid_scores = AllScores(*(column[is_valid] for column in training_scores))
    return OutlierStatistics.from_scores(valid_scores, scales).outlyingness(scores)


def find_damaged_vertices(space: ShapeSpace, cohort: Cohort) -> dict[int, int]:
    """Return the worst vertex of each shape that fails the per-vertex test against the atlas."""
    if len(cohort) < MIN_TRAINING_SHAPES:
        return {}
    test = ResidualTest(space, space.centred)
    ratios, vertex_indices, swap_gains = test.measure(cohort, test.estimate_scales(cohort))
    logs = np.log(np.maximum(ratios, _MIN_RESIDUAL_RATIO))
    centre, spread = estimate_distribution(logs, _MIN_SPREADS[-1])
    z_scores = _include_swaps((logs - centre) / spread, swap_gains)
    return {int(i): int(vertex_indices[i]) for i in np.flatnonzero(z_scores > OUTLIER_THRESHOLD)}


def _include_swaps(z_scores: np.ndarray, swap_gains: np.ndarray) -> np.ndarray:
    """Raise the z-scores of shapes with two swapped landmarks above the threshold."""
    is_swapped = (swap_gains > MIN_SWAP_GAIN) & (z_scores > 0)
    return np.maximum(
        z_scores, np.where(is_swapped, OUTLIER_THRESHOLD + np.log(swap_gains), -np.inf)
    )


def _compute_log_distances(scores: AllScores, modes: list[int]) -> np.ndarray:
    total = scores.squared_distances.astype(float)
    residual = total - np.sum(scores.modes[:, modes].astype(float) ** 2, axis=1)
    local = np.maximum(scores.residual_ratios, _MIN_RESIDUAL_RATIO) ** 2
    squares = np.column_stack([total, np.maximum(residual, _RESOLUTION * total), local])
    return 0.5 * np.log(np.maximum(squares, np.finfo(float).tiny))
