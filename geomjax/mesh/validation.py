"""Detection of defects in one shape, described as clauses for error messages."""

from collections.abc import Sequence

import numpy as np

from geomjax.mesh.geometry import DEGENERACY_THRESHOLD, measure_cells

_MAX_LISTED_LANDMARKS = 9  # in one message, after the first


def describe_defect(
    vertices: np.ndarray, faces: np.ndarray | None, reference: np.ndarray | None = None
) -> str | None:
    """Describe the first defect, or return None. If `faces` is None, check only coordinates."""
    if faces is not None and not len(faces):
        return describe_missing_landmarks(vertices)
    if not np.isfinite(vertices).all():
        is_invalid = ~np.isfinite(vertices).all(axis=1)
        return _describe_first(
            "vertex {} has a coordinate that is not finite (NaN or infinite)", is_invalid
        )
    if faces is None:
        return None
    measures, max_squared_lengths = measure_cells(vertices, faces)
    if defect := describe_collapse(measures, max_squared_lengths, faces):
        return defect
    if reference is None or faces.shape[1] == 3:
        return None
    return describe_inversion(measures * measure_cells(reference, faces)[0] < 0)


def describe_missing_landmarks(vertices: np.ndarray, labels: Sequence[str] = ()) -> str | None:
    """Name the landmarks without finite coordinates. They count from 1, as in result tables."""
    indices = np.flatnonzero(~np.isfinite(vertices).all(axis=1)).tolist()
    if not indices:
        return None
    first, *others = indices
    is_named = labels and labels[first] not in ("", str(first + 1))
    name = f"landmark {first + 1}" + (f" ('{labels[first]}')" if is_named else "")
    numbers = [str(index + 1) for index in others[:_MAX_LISTED_LANDMARKS]]
    numbers += ["..."] * (len(others) > _MAX_LISTED_LANDMARKS)
    return f"{name} is missing or not finite" + f" (also {', '.join(numbers)})" * bool(others)


def describe_collapse(
    measures: np.ndarray, max_squared_lengths: np.ndarray, faces: np.ndarray
) -> str | None:
    """Describe the first collapsed cell, given the results of `measure_cells`, or return None."""
    is_tetrahedral = faces.shape[1] == 4
    scales = max_squared_lengths**1.5 if is_tetrahedral else max_squared_lengths
    is_valid = np.abs(measures) > DEGENERACY_THRESHOLD * scales
    if is_valid.all():
        return None
    cell, limit = (
        ("tetrahedron", "a plane") if is_tetrahedral else ("triangle", "a line or a point")
    )
    corners = ", ".join(map(str, faces[is_valid.argmin()]))
    return _describe_first(
        f"{cell} {{}} has collapsed to {limit} (its vertices are {corners})", ~is_valid
    )


def describe_inversion(inverted: np.ndarray) -> str | None:
    """Describe the first tetrahedron in the mask `inverted`, or return None."""
    if inverted.all():
        return "every tetrahedron is inside out, so it is a mirror image of the reference"
    return _describe_first("tetrahedron {} has turned inside out", inverted)


def _describe_first(message: str, is_invalid: np.ndarray) -> str | None:
    others = f", as have {is_invalid.sum() - 1} more" if is_invalid.sum() > 1 else ""
    return message.format(is_invalid.argmax()) + others if is_invalid.any() else None
