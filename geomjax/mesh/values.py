"""Statistics of a cohort's per-vertex values, streamed on the host. NaN marks a missing value."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from geomjax._core.validation import is_known_true
from geomjax.batching import LazyArray, distributed
from geomjax.batching.modes import get_array_module
from geomjax.errors import BadSubjects, InputError
from geomjax.mesh.cohort import Cohort
from geomjax.mesh.mesh import Mesh

MAX_MISSING_FRACTION = 0.25  # of a feature's vertices; a subject that lacks more is invalid

_BLOCK_BYTES = 2**23  # of values that are summed at once


class ValueStatistics(NamedTuple):
    """The distribution of (N, V) or (N, V, C) values, over the subjects that have each vertex.

    Attributes:
        means: (V,) or (V, C) means. They are NaN outside `support`.
        variances: (V,) variances, summed over the components. A missing value counts as the mean.
        support: The (V,) mask of the vertices that have at least half of the usual sample.
    """

    means: np.ndarray
    variances: np.ndarray
    support: np.ndarray


def get_values(shapes: Mesh | Cohort, name: str) -> Any:
    """Return the values `name`, or raise with the names that there are."""
    if name not in shapes.values:
        known = ", ".join(map(repr, shapes.values)) or "none"
        raise InputError(f"The shapes have no per-vertex values named {name!r}; they have {known}.")
    return shapes.values[name]


def compute_value_statistics(values: Any, weights: np.ndarray | None = None) -> ValueStatistics:
    """Make one pass over `values`, with optional (N,) sample `weights`."""
    values = LazyArray.from_array(values)
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
    vertex_count, component_count = values.shape[1], prod(values.shape[2:])
    counts, (sums, squares) = np.zeros(vertex_count), np.zeros((2, vertex_count, component_count))
    local, size = values.local_indices, max(_BLOCK_BYTES // values.row_bytes, 1)
    for rows in (local[start : start + size] for start in range(0, len(local), size)):
        block = np.asarray(values.read(rows), float).reshape(len(rows), vertex_count, -1)
        is_known = np.isfinite(block).all(axis=2)
        block = np.where(is_known[..., None], block, 0)
        counts += np.einsum("n,nv->v", weights[rows], is_known)
        sums += np.einsum("n,nvc->vc", weights[rows], block)
        squares += np.einsum("n,nvc,nvc->vc", weights[rows], block, block)
    if values.local_mask is not None:
        counts, sums, squares = distributed.all_reduce_sum((counts, sums, squares))
    support = (counts > 0) & (counts >= counts.max() / 2)
    means = sums / np.where(support, counts, np.nan)[:, None]
    variances = np.where(support, np.sum(squares - sums * means, axis=1), 0) / weights.sum()
    return ValueStatistics(means.reshape(values.shape[1:]), np.maximum(variances, 0), support)


def compute_mean_values(cohort: Cohort) -> dict[str, np.ndarray]:
    """Return the mean of each of the cohort's values. Constant integers keep their dtype."""
    means = {}
    for name, values in cohort.values.items():
        mean, variances, support = compute_value_statistics(values)
        is_constant = values.dtype.kind != "f" and support.all() and not variances.any()
        means[name] = mean.astype(
            values.dtype if is_constant else np.result_type(values.dtype, "f4")
        )
    return means


def measure_missing_fractions(values: Any, support: np.ndarray) -> np.ndarray:
    """Return for each of N subjects the fraction of the `support` at which it has no value."""

    def measure_block(block: Any) -> np.ndarray:
        is_known = np.isfinite(block).reshape(*block.shape[:2], prod(block.shape[2:])).all(axis=2)
        return np.sum(~is_known & support, axis=1) / max(support.sum(), 1)

    return LazyArray.from_array(values).map_blocks(lambda block: measure_block(np.asarray(block)))


def describe_missing_values(name: str, fraction: float) -> str | None:
    """Return why a subject that lacks `fraction` of a feature is invalid, or None if it is not."""
    if fraction <= MAX_MISSING_FRACTION:
        return None
    if fraction == 1:
        return f"it has no per-vertex values named {name!r}"
    return (
        f"its values {name!r} are missing at {fraction:.0%} of the vertices that have them in "
        f"other subjects, and the limit is {MAX_MISSING_FRACTION:.0%}"
    )


def find_value_errors(cohort: Cohort, supports: Mapping[str, np.ndarray]) -> dict[int, str]:
    """Return a message for each subject that lacks too much of a feature's (V,) support."""
    errors = {}
    for name, support in supports.items():
        fractions = np.ones(len(cohort))
        if name in cohort.values:
            fractions = measure_missing_fractions(cohort.values[name], support)
        for index in np.flatnonzero(fractions > MAX_MISSING_FRACTION).tolist():
            cause = describe_missing_values(name, fractions[index])
            errors[index] = f"{cohort.names[index]} cannot be used: {cause}."
    return errors


def describe_features(
    cohort: Cohort, names: Iterable[str], weights: np.ndarray | None = None
) -> dict[str, ValueStatistics]:
    """Return the statistics of the values `names`, after checking that they can be modelled.

    Raises:
        InputError: If no subject has one of them, or it is equal in all subjects.
        BadSubjects: If some subjects of positive weight lack too much of one.
    """
    statistics = {
        name: compute_value_statistics(get_values(cohort, name), weights) for name in names
    }
    for name, (_, _, support) in statistics.items():
        if not support.any():
            raise InputError(f"The values {name!r} are NaN at all vertices of all subjects.")
    errors = find_value_errors(cohort, {name: s.support for name, s in statistics.items()})
    if errors := {i: error for i, error in errors.items() if weights is None or weights[i]}:
        raise BadSubjects(errors)
    for name, (means, variances, support) in statistics.items():
        rounding = np.finfo(np.float32).eps * np.abs(means[support]).max()
        if variances.max() <= rounding**2:
            raise InputError(
                f"The values {name!r} are equal in all subjects, so they are no feature."
            )
    return statistics


def mask_values(values: Any, is_known: Any) -> Any:
    """Return (..., V) or (..., V, C) `values` with NaN outside the (..., V) mask `is_known`."""
    if is_known_true(is_known):
        return values  # integers stay integers
    mask = is_known if values.ndim == is_known.ndim else is_known[..., None]
    return get_array_module(values, is_known).where(mask, values, np.nan)


def reduce_components(values: Any) -> np.ndarray:
    """Return (V,) `values` as they are, and the norms of (V, C) ones."""
    return np.asarray(values) if np.ndim(values) == 1 else np.linalg.norm(values, axis=1)


def merge_values(computed: Mapping[str, Any], carried: Mapping[str, Any]) -> dict[str, Any]:
    """Return both sets of values. A `carried` name gets the prefix input_ if it is `computed`."""
    renamed = {f"input_{name}" if name in computed else name: x for name, x in carried.items()}
    return renamed | dict(computed)
