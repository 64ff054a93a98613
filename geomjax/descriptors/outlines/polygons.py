"""Outlines as polygons in the complex plane: batches of them, their validation and resampling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from geomjax._core.validation import host_only, is_traced, validate_integer
from geomjax.batching.modes import as_array, get_array_module
from geomjax.errors import BadSubjects, InputError
from geomjax.mesh import Cohort, Mesh

# One (P, 2) outline, an (N, P, 2) batch, or a sequence of outlines with any numbers of points.
type Outlines = Any

MIN_POINT_COUNT = 3


def stack_outlines(outlines: Outlines) -> tuple[Any, bool]:
    """Return (N, P) complex points, and whether `outlines` is a batch.

    Shorter outlines repeat their last point, which adds only edges of length zero.
    """
    outlines = outlines.vertices if isinstance(outlines, Mesh | Cohort) else outlines
    is_ragged = isinstance(outlines, Sequence) and len(outlines) > 0
    if is_ragged and (isinstance(outlines[0], Mesh) or np.ndim(outlines[0]) == 2):
        points, is_batch = _pad_outlines([_as_points(x, (2,)) for x in outlines]), True
    else:
        points = _as_points(outlines, (2, 3))
        points, is_batch = (points, True) if points.ndim == 3 else (points[None], False)
    if is_traced(points):
        return points[..., 0] + 1j * points[..., 1], is_batch
    curves = np.array(points, order="C").view(complex)[..., 0]
    _check_curves(curves, is_batch)
    return curves, is_batch


def to_points(curves: Any) -> Any:
    """Convert complex points to coordinates along a new last axis."""
    return get_array_module(curves).stack([curves.real, curves.imag], axis=-1)


def measure_polygon_area(polygons: Any) -> Any:
    """Return the area of (..., P, 2) polygons: positive if they turn from the x to the y axis."""
    offsets = polygons - polygons[..., :1, :]
    x, y = offsets[..., 0], offsets[..., 1]
    return (x[..., :-1] * y[..., 1:] - y[..., :-1] * x[..., 1:]).sum(axis=-1) / 2


def compute_mean_curve(curves: np.ndarray) -> np.ndarray:
    """Return the full Procrustes mean of (N, P) curves, centred and in the pose of the first."""
    centred = curves - curves.mean(axis=1, keepdims=True)
    preshapes = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    mean = np.linalg.svd(preshapes, full_matrices=False)[2][0]
    return mean * np.vdot(mean, centred[0])


def list_sample_positions(point_count: int, closed: bool) -> np.ndarray:
    """Return equally spaced fractions of the arc length. An open outline includes both ends."""
    validate_integer("n_points", point_count, MIN_POINT_COUNT)
    return np.linspace(0, 1, point_count, endpoint=not closed)


def sample_curves(curves: np.ndarray, positions: np.ndarray, closed: bool) -> np.ndarray:
    """Return the points of (N, P) `curves` at (M,) or (N, M) fractions of their arc lengths."""
    if closed:
        curves, positions = np.hstack([curves, curves[:, :1]]), positions % 1
    edge_lengths = np.abs(np.diff(curves, prepend=curves[:, :1]))
    lengths = edge_lengths.cumsum(axis=1)
    targets = positions * lengths[:, -1:]
    return np.array([*map(np.interp, targets, lengths, curves, strict=True)])


@host_only()
def resample_outline(
    points: Outlines, n_points: int, *, closed: bool = True
) -> Float[np.ndarray, "*N n_points 2"]:
    """Place points at equal arc lengths along an outline, from its first point.

    Args:
        points: One (P, 2) outline, an (N, P, 2) batch, or a sequence of outlines of any lengths.
        n_points: The number of points in each result.
        closed: Whether an edge joins the last point to the first. An open outline keeps both ends.

    Returns:
        An (n_points, 2) array, or an (N, n_points, 2) array for several outlines.

    Raises:
        InputError: If an outline is not finite or has no length, or `n_points` is less than 3.

    Examples:
        >>> gj.descriptors.resample_outline([[0, 0], [1, 0], [4, 0]], 3, closed=False).tolist()
        [[0.0, 0.0], [2.0, 0.0], [4.0, 0.0]]
    """
    curves, is_batch = stack_outlines(points)
    samples = to_points(sample_curves(curves, list_sample_positions(n_points, closed), closed))
    return samples if is_batch else samples[0]


def _as_points(outline: Any, ranks: tuple[int, ...]) -> Any:
    try:
        if isinstance(outline, np.ndarray):  # skips the search for tracers, once per outline
            points = outline.astype(float, copy=False)
        else:
            points = as_array(outline.vertices if isinstance(outline, Mesh) else outline, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"An outline must be a (P, 2) array of numbers: {error}") from error
    if points.ndim not in ranks or points.shape[-1] != 2 or not points.size:
        raise InputError(f"An outline must have shape (P, 2), got {points.shape}.")
    return points


def _pad_outlines(outlines: list[Any]) -> Any:
    counts = np.array([len(x) for x in outlines])
    indices = np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    indices += (counts.cumsum() - counts)[:, None]
    return get_array_module(outlines).concatenate(outlines).take(indices, axis=0)


def _check_curves(curves: np.ndarray, is_batch: bool) -> None:
    causes = {
        "has no length: all its points coincide.": (curves == curves[:, :1]).all(axis=1),
        "has a coordinate that is missing or not finite.": ~np.isfinite(curves).all(axis=1),
    }
    errors = {int(i): cause for cause, mask in causes.items() for i in np.flatnonzero(mask)}
    if errors and not is_batch:
        raise InputError(f"The outline {errors[0]}")
    if errors:
        raise BadSubjects({i: f"Outline {i} {cause}" for i, cause in errors.items()})
