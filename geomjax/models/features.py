"""The weighting of per-vertex values against shape."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from geomjax._core.options import DEFAULT_FEATURE_WEIGHT
from geomjax._core.validation import is_traced, validate_positive
from geomjax.errors import InputError
from geomjax.manifolds import Point
from geomjax.manifolds.composite import append_point
from geomjax.mesh import Cohort
from geomjax.mesh.operators.laplacian import build_mass_matrix
from geomjax.mesh.values import ValueStatistics
from geomjax.models.training import encode_for_fit
from geomjax.spaces import FeatureSpace, ShapeSpace
from geomjax.stats.cohort_means import find_cohort_mean
from geomjax.stats.mean import compute_mean_step
from geomjax.stats.samples import normalise_weights

type Features = Collection[str] | Mapping[str, float]


def validate_features(features: Features) -> dict[str, float]:
    """Return the weight of each feature, given their names or those weights."""
    features = [features] if isinstance(features, str) else features
    if not isinstance(features, Mapping):
        return dict.fromkeys(features, DEFAULT_FEATURE_WEIGHT)
    if is_traced(features):
        raise InputError("The weights in features must be concrete numbers.")
    for name, weight in features.items():
        validate_positive(f"features[{name!r}]", weight)
    return {name: float(weight) for name, weight in features.items()}


def measure_shape_variance(
    space: ShapeSpace, cohort: Cohort, weights: Any = None, near_mean: Point | None = None
) -> tuple[Point, Any]:
    """Return the mean, and the variance against which features are weighted."""
    manifold = space.manifold
    with encode_for_fit(space, cohort) as points:
        mean = find_cohort_mean(manifold, points, weights, near_mean)
        _, variance = compute_mean_step(manifold, mean, points, normalise_weights(weights, points))
    # If all shapes are equal, any scale in the metric's unit serves.
    is_constant = manifold.is_rounding_error(mean, variance)
    return mean, manifold.squared_rounding_scale(mean) if is_constant else variance


def build_feature_space(
    space: ShapeSpace,
    features: Mapping[str, float],
    statistics: Mapping[str, ValueStatistics],
    shape_variance: Any,
) -> FeatureSpace:
    """Scale each feature so that its area-weighted variance is its weight times that of shape."""
    reference, faces = np.asarray(space.centred, float), np.asarray(space.faces)
    if not reference.any():
        raise InputError("features requires a space with a reference mesh, or atlas=True.")
    areas = build_mass_matrix(reference, faces, True).diagonal() if len(faces) else 1.0
    layout, means, scales = [], [], []
    for name, weight in features.items():
        mean, variances, support = statistics[name]
        squares = areas * support * weight * float(shape_variance) / np.sum(areas * variances)
        layout.append((name, mean.shape[1:], weight))
        means.append(np.nan_to_num(mean).reshape(len(mean), -1))
        scales.append(np.broadcast_to(np.sqrt(squares)[:, None], means[-1].shape))
    arrays = [np.hstack(columns).astype(space.centred.dtype) for columns in (means, scales)]
    return FeatureSpace(space, tuple(layout), *jax.device_put(arrays))


def append_mean_features(space: FeatureSpace, shape_mean: Point) -> Point:
    """Return the mean in `space`, given that in its shape space."""
    dtype = jax.tree.leaves(shape_mean)[0].dtype
    features = jax.device_put(np.zeros(space.means.shape, dtype))
    return append_point(space.base.manifold, shape_mean, features)


def add_features(
    space: ShapeSpace,
    cohort: Cohort,
    features: Mapping[str, float],
    statistics: Mapping[str, ValueStatistics],
    weights: Any = None,
    near_mean: Point | None = None,
) -> tuple[FeatureSpace, Point]:
    """Return the space of shapes with `features`, and the cohort's mean in it."""
    mean, variance = measure_shape_variance(space, cohort, weights, near_mean)
    feature_space = build_feature_space(space, features, statistics, variance)
    return feature_space, append_mean_features(feature_space, mean)
