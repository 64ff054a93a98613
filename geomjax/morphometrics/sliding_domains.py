"""The curves and surfaces of one specimen, along which its semilandmarks slide."""

from typing import Protocol

import numpy as np

from geomjax.errors import InputError
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.surface import Surface, dot, normalise


class SlidingDomain(Protocol):
    """A set of M semilandmarks with k degrees of freedom each.

    Attributes:
        indices: Their (M,) indices among the landmarks.
        points: Their (M, d) current positions.
    """

    indices: np.ndarray
    points: np.ndarray

    def compute_tangents(self) -> np.ndarray:
        """Return (M, k, d) orthonormal tangents."""

    def move_points(self, displacements: np.ndarray) -> None:
        """Move the points by about (M, d) tangent `displacements`, without leaving the domain."""


class CurveDomain:
    """The interior points of the curve `landmarks[indices]`, whose two ends are fixed.

    They slide along the polyline `outline`, or else along a cubic spline through the landmarks.
    """

    def __init__(self, landmarks: np.ndarray, indices: np.ndarray, outline: np.ndarray | None):
        from scipy.interpolate import CubicSpline, make_interp_spline  # slow to import

        self.indices, points = indices[1:-1], landmarks[indices]
        if outline is None:
            knots = _measure_arc_lengths(points)
            if not np.diff(knots).min() > 0:
                raise InputError("two consecutive landmarks coincide")
            boundary = "periodic" if indices[0] == indices[-1] else "not-a-knot"
            self._curve, parameters = CubicSpline(knots, points, bc_type=boundary), knots
        else:
            outline, parameters = _locate_on_polyline(points, outline, indices[0] == indices[-1])
            self._curve = make_interp_spline(_measure_arc_lengths(outline), outline, k=1)
        self._parameters, self._limits = parameters[1:-1], parameters[[0, -1]]
        self._half_spacing = np.diff(parameters).mean() / 2
        self.points = self._curve(self._parameters)

    def compute_tangents(self) -> np.ndarray:
        # A chord as long as the spacing ignores finer noise, such as the steps between pixels.
        ends = np.clip(self._parameters + self._half_spacing * np.array([[-1], [1]]), *self._limits)
        before, after = self._curve(ends)
        return normalise(after - before)[:, None]

    def move_points(self, displacements: np.ndarray) -> None:
        parameters = self._parameters + dot(self.compute_tangents()[:, 0], displacements)
        self._parameters = np.sort(np.clip(parameters, *self._limits))
        self.points = self._curve(self._parameters)


class SurfaceDomain:
    """The points `landmarks[indices]`, which are projected onto `surface`."""

    def __init__(self, landmarks: np.ndarray, indices: np.ndarray, surface: Surface):
        self.indices, self._query = indices, ClosestPointQuery(surface)
        self._project_points(landmarks[indices], None)

    def compute_tangents(self) -> np.ndarray:
        normals = self._normals
        first = normalise(np.cross(normals, np.eye(3)[np.abs(normals).argmin(axis=1)]))
        return np.stack([first, np.cross(normals, first)], axis=1)

    def move_points(self, displacements: np.ndarray) -> None:
        self._project_points(self.points + displacements, self._normals)

    def _project_points(self, points: np.ndarray, normals: np.ndarray | None) -> None:
        """The previous `normals` keep a point from crossing to the other side of a thin part."""
        closest, surface = self._query(points, normals), self._query.surface
        self.points = closest.points
        self._normals = normalise(closest.interpolate(surface.vertex_normals, surface.faces))


def _measure_arc_lengths(points: np.ndarray) -> np.ndarray:
    return np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())


def _locate_on_polyline(
    points: np.ndarray, outline: np.ndarray, is_closed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return `outline` in the direction of `points`, and their arc lengths along it."""
    if outline.ndim != 2 or outline.shape[1] != points.shape[1] or not np.isfinite(outline).all():
        raise InputError(f"its outline must be finite, of shape (P, {points.shape[1]})")
    outline = np.vstack([outline, outline[:1]]) if is_closed else outline
    outline = outline[np.diff(_measure_arc_lengths(outline), prepend=-1) > 0]
    if len(outline) < 2:
        raise InputError("its outline has fewer than 2 distinct points")
    for polyline in outline, outline[::-1]:
        knots, edges = _measure_arc_lengths(polyline), np.diff(polyline, axis=0)
        offsets = points[:, None] - polyline[:-1]
        fractions = np.clip(dot(offsets, edges) / dot(edges, edges), 0, 1)
        residuals = offsets - fractions[..., None] * edges
        nearest = dot(residuals, residuals).argmin(axis=1)
        lengths = (
            knots[nearest] + fractions[np.arange(len(points)), nearest] * np.diff(knots)[nearest]
        )
        if is_closed:  # the curve starts anywhere, so it is followed over two laps
            lengths = lengths[0] + np.append((lengths[:-1] - lengths[0]) % knots[-1], knots[-1])
            polyline = np.vstack([polyline, polyline[1:]])
        if np.diff(lengths).min() >= 0 and lengths[-1] > lengths[0]:
            return polyline, lengths
    raise InputError("its landmarks are not in order along its outline")
