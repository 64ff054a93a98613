"""Selection of ω from the variances of a cohort's rotations and stretches."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from geomjax._core.validation import is_known_true
from geomjax.batching import LazyBatch
from geomjax.errors import InputError
from geomjax.manifolds import Point, Product
from geomjax.models.training import collect_shapes, encode_for_fit
from geomjax.spaces import Shapes, ShapeSpace
from geomjax.spaces.gradient_based import PolarSpace
from geomjax.stats.mean import compute_mean_step, find_mean_or_raise
from geomjax.stats.samples import normalise_weights


def balanced_omega(space: ShapeSpace, shapes: Shapes) -> Array:
    """Compute the ω at which rotations and stretches each hold half of the total variance.

    Args:
        space: A DCM or FCM space. Its reference is used, and its ω is ignored.
        shapes: A cohort, or (N, V, 3) vertices.

    Returns:
        The scalar ω, for `space.with_metric(omega=...)`.

    Raises:
        InputError: If the metric has no ω, or the rotations or the stretches do not vary.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> bool(gj.balanced_omega(gj.FundamentalCoordinates(cohort[0]), cohort) > 0)
        True
    """
    cohort = collect_shapes(space, shapes)
    if not isinstance(space, PolarSpace):
        raise InputError(f"The {space.name} metric has no parameter omega.")
    factors, variances = cast(Product, space.cell_manifold).factors, []
    with encode_for_fit(space, cohort) as points:
        batches = LazyBatch(_get_rotations, None, points), LazyBatch(_get_stretches, None, points)
        for kind, factor, batch in zip(("rotations", "stretches"), factors, batches, strict=True):
            mean = find_mean_or_raise(factor, batch, name=f"The mean of the {kind}")
            _, variance = compute_mean_step(factor, mean, batch, normalise_weights(None, batch))
            is_constant = factor.is_rounding_error(mean, variance)
            if is_known_true(is_constant):
                raise InputError(
                    f"The shapes' {kind} do not vary, so no omega balances them. Set omega."
                )
            variances.append(jnp.where(is_constant, jnp.nan, variance))
    return space.compute_omega(variances[1] / variances[0])


def _get_rotations(_: None, point: Point) -> Point:
    return point[0]


def _get_stretches(_: None, point: Point) -> Point:
    return point[1]
