"""Validation of samples of landmark configurations, and of indices into them."""

from typing import Any

import numpy as np

from geomjax.errors import InputError
from geomjax.mesh import Cohort
from geomjax.mesh.mesh import as_coordinates
from geomjax.morphometrics.splines import require_finite


def validate_configurations(name: str, shapes: Any) -> np.ndarray:
    """Return a float64 copy of (N, L, d) complete landmarks, or of a cohort's vertices."""
    array = np.array(
        as_coordinates(shapes.vertices if isinstance(shapes, Cohort) else shapes), float
    )
    if array.ndim != 3 or not len(array) or array.shape[1] < 3:
        raise InputError(f"{name} must have shape (N, L, d) with L >= 3, got {array.shape}.")
    require_finite(name, array)
    if not (has_size := np.ptp(array, axis=1).any(axis=1)).all():
        raise InputError(f"All landmarks of {name}[{has_size.argmin()}] lie at one point.")
    return array


def validate_indices(name: str, indices: Any, landmark_count: int) -> np.ndarray:
    """Return `indices` as an integer array, after checking their range."""
    array = np.asarray(indices)
    if array.size and (
        array.dtype.kind not in "iu" or not 0 <= array.min() <= array.max() < landmark_count
    ):
        raise InputError(
            f"{name} must be integers from 0 to {landmark_count - 1}, got {array.tolist()}."
        )
    return array.astype(int)
