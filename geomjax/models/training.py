"""Encoding of training shapes, with errors that name the invalid subjects."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import cast, get_float_dtype
from geomjax._core.validation import is_traced
from geomjax.batching import cache_if_fits, load_item, make_resident, map_items
from geomjax.batching.modes import enter_mode
from geomjax.errors import BadSubjects, ConvergenceError, InputError
from geomjax.manifolds import Point
from geomjax.mesh import Cohort
from geomjax.spaces import Representation

_CENTRE_CANDIDATE_COUNT = 9  # subjects that are tried as the centre of the domain test


def collect_shapes(space: Representation, shapes: Any) -> Any:
    """Return `space.collect(shapes)`, on the accelerator if there is one and they fit."""
    if not isinstance(space, Representation):
        raise InputError(
            f"space must be a shape space, such as `model.space`; got {type(space).__name__}."
        )
    cohort = space.collect(shapes)
    if isinstance(cohort, Cohort) and not is_traced((space, cohort.stored)):
        cohort.stored = make_resident(cohort.stored)
    return cohort


@contextmanager
def encode_for_fit(space: Representation, cohort: Cohort) -> Generator[Point]:
    """Yield the subjects' points. A failure in the block names the subjects that caused it.

    Traced shapes cannot be validated, so NaN propagates to the results instead.
    """
    if is_traced((space, cohort.stored, getattr(cohort, "values", None))):
        yield space.encode(cohort)
        return
    points = cache_if_fits(space.encode_lazily(cohort))
    with enter_mode(points):
        errors = _find_out_of_domain(space, cohort, points)
    if errors:
        raise BadSubjects(errors)
    try:
        yield points
    except ConvergenceError:
        if errors := explain_failures(space, cohort, map_items(_compute_checksum, None, points)):
            raise BadSubjects(errors) from None
        raise


def explain_failures(
    space: Representation, cohort: Cohort, results: ArrayLike, centres: Sequence[Point] = ()
) -> dict[int, str]:
    """Return a message for each subject whose row of `results` is not finite.

    `centres` are the points with which the subjects were compared.
    """
    errors = {}
    is_finite = np.isfinite(np.asarray(results)).reshape(len(cohort), -1).all(axis=1)
    for index in np.flatnonzero(~is_finite).tolist():
        shape = np.asarray(cohort.stored[index])
        if shape.shape != space.input_shape:  # it lacks the features
            shape = space.prepare(cohort[index])
        if defect := space.describe_defect(shape):
            cause = f"{defect}. Repair it."
        elif not all(_is_in_domain((space, centre), space.encode(shape)) for centre in centres):
            cause = _describe_half_turn(space)
        else:
            cause = (
                "it is nearly degenerate, or too far from the reference to be compared with it. "
                "Check it, or compute in float64."
            )
        errors[index] = f"{cohort.names[index]}: {cause}"
    return errors


def _find_out_of_domain(space: Representation, cohort: Cohort, points: Point) -> dict[int, str]:
    """Find the subjects a half turn from a typical one. They would make the mean unusable."""
    if not space.breaks_at_half_turns:
        return {}
    outliers = np.arange(len(cohort))
    candidates = np.linspace(0, len(cohort) - 1, _CENTRE_CANDIDATE_COUNT).astype(int)
    for candidate in np.unique(candidates):
        shared = space, load_item(points, candidate)
        is_inside = np.asarray(map_items(_is_in_domain, shared, points))
        outliers = min(outliers, np.flatnonzero(~is_inside), key=len)
        if not len(outliers):
            break
    return {i: f"{cohort.names[i]}: {_describe_half_turn(space)}" for i in outliers.tolist()}


def _describe_half_turn(space: Representation) -> str:
    return (
        f"a region is rotated by nearly a half turn from the mean shape, which "
        f"{space.name.upper()} cannot represent. Use FCM: FundamentalCoordinates."
    )


@CachedProgram
def _is_in_domain(shared: tuple[Representation, Point], point: Point) -> Array:
    space, centre = shared
    return space.is_in_domain(cast(centre, get_float_dtype(point)), point)


def _compute_checksum(_: None, point: Point) -> Array:
    return jnp.stack([leaf.sum() for leaf in jax.tree.leaves(point)]).sum()
