"""Smoothing and differences on a grid, for NumPy and JAX arrays."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np

from geomjax.batching.modes import get_array_module

_MAX_PASS_VARIANCE = 0.5  # voxels²; up to this, a three-point kernel is positive semi-definite


def smooth_grid(values: Any, variances: Sequence[float]) -> Any:
    """Diffuse along the leading axes, by one of `variances`, in voxels², per axis.

    The operator is symmetric and positive semi-definite, and it preserves constants.
    """
    xp = get_array_module(values)
    for axis, variance in enumerate(variances):
        if not variance:
            continue
        size, pass_count = values.shape[axis], ceil(variance / _MAX_PASS_VARIANCE)
        if pass_count == 1:
            previous, following = get_neighbours(values, axis)
            values = (1 - variance) * values + variance / 2 * (previous + following)
        else:  # one matrix product, however wide the kernel is
            step = smooth_grid(np.eye(size), [variance / pass_count])
            kernel = np.linalg.matrix_power(step, pass_count).astype(values.dtype)
            values = xp.moveaxis(xp.tensordot(kernel, values, (1, axis)), 0, axis)
    return values


def get_neighbours(values: Any, axis: int) -> tuple[Any, Any]:
    """Return the previous and the next value along `axis`. The edge values are repeated."""
    xp, prefix = get_array_module(values), (slice(None),) * axis
    padded = xp.concatenate([values[*prefix, :1], values, values[*prefix, -1:]], axis)
    return padded[*prefix, :-2], padded[*prefix, 2:]
