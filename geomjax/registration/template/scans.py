"""A subject's raw surface, with what the user states about it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError
from geomjax.mesh.processing.clipping import clip_by_planes
from geomjax.mesh.processing.surface import Surface

_MIN_LANDMARK_SPREAD = 0.02  # second over first principal deviation; under it, they are collinear


class Scan(NamedTuple):
    """A repaired surface, mirrored if it is left.

    Attributes:
        surface: The surface, without what the user's cutting planes remove.
        landmarks: (L, 3) guiding landmarks, of which missing ones are NaN, or None.
    """

    surface: Surface
    landmarks: np.ndarray | None = None


type LoadFn = Callable[[int], Scan]


def prepare_scan(
    surface: Surface,
    name: str,
    is_left: bool,
    planes: np.ndarray | None,
    landmarks: np.ndarray | None,
) -> Scan:
    """Validate and apply (K, 2, 3) `planes` and (L, 3) `landmarks`, which are not yet mirrored."""
    if planes is not None:
        if not (np.isfinite(planes).all() and planes[:, 1].any(axis=1).all()):
            raise InputError(f"Each plane of {name} needs a finite point and a nonzero normal.")
        surface = clip_by_planes(surface, planes)
        if not len(surface.faces):
            raise InputError(
                f"The planes of {name} remove all of it. A normal must point to the removed side."
            )
    if landmarks is not None:
        validate_landmarks(landmarks, name)
    if not is_left:
        return Scan(surface, landmarks)
    return Scan(surface.reflect_x(), None if landmarks is None else landmarks * [-1, 1, 1])


def validate_landmarks(landmarks: np.ndarray, name: str) -> None:
    """Raise unless the landmarks that are not NaN determine a pose."""
    if landmarks.ndim != 2 or landmarks.shape[1] != 3:
        raise InputError(f"The landmarks of {name} must have shape (L, 3), got {landmarks.shape}.")
    points = landmarks[np.isfinite(landmarks).all(axis=1)]
    spreads = np.linalg.svdvals(points - points.mean(axis=0)) if len(points) >= 3 else np.zeros(2)
    if not spreads[1] > _MIN_LANDMARK_SPREAD * spreads[0]:
        raise InputError(f"{name} needs at least 3 landmarks that are not on one line.")
