"""The distortion of a map from a triangle surface to the unit sphere, with its derivatives.

For a triangle with the area ratio J and the squared Frobenius norm S of its Jacobian, the energy
density is (J² + 1 + λ S) / 2χ. With χ = J, it is least at J = 1 without shear, and infinite for a
collapsed triangle. χ = (J + √(J² + ε²)) / 2 extends it to flipped triangles, as proposed by
Garanzha et al. (2021).

The triangles are on the last axis of every array, which makes NumPy's inner loops long.
"""

from typing import NamedTuple

import numpy as np

from geomjax.mesh.processing.surface import Surface

_SHEAR_WEIGHT = 0.02  # λ; the area ratios deviate from 1 in proportion to it
_NEXT, _PREVIOUS = [1, 2, 0], [2, 0, 1]
# Added to the squared edge lengths, so that a degenerate triangle has a metric.
_LOCAL_PADDING = 1e-4  # relative to the triangle's mean
_GLOBAL_PADDING = 1e-5  # relative to the surface's mean


class MapState(NamedTuple):
    """A map, and the quantities per triangle on which its energy depends.

    Attributes:
        points: (3, V) unit vectors.
        corners: (3, 3, F) by axis, corner and triangle.
        edges: (3, 3, F) vectors of the sides opposite the corners.
        area_ratios: (F,) J, which is negative for a flipped triangle.
        numerators: (F,) J² + 1 + λ S.
    """

    points: np.ndarray
    corners: np.ndarray
    edges: np.ndarray
    area_ratios: np.ndarray
    numerators: np.ndarray


def regularise_area_ratios(area_ratios: np.ndarray, softness: float) -> np.ndarray:
    """Return χ for ε = `softness`, without cancellation for negative ratios."""
    if not softness:
        return np.maximum(area_ratios, 0)
    larger = (np.abs(area_ratios) + np.hypot(area_ratios, softness)) / 2
    return np.where(area_ratios > 0, larger, softness**2 / (4 * larger))


class DistortionEnergy:
    """The mean energy density over `surface`. It depends only on ratios of edge lengths.

    Attributes:
        faces: (3, F) vertex indices.
        weights: (F,) fractions of the area.
        cotangents: (3, F) of the angles at the corners.
    """

    def __init__(self, surface: Surface):
        self.faces = np.ascontiguousarray(surface.faces.T)
        corners = surface.vertices.T[:, self.faces]
        squares = np.square(corners[:, _PREVIOUS] - corners[:, _NEXT]).sum(axis=0)
        squares = squares / squares.mean()
        squares += _LOCAL_PADDING * squares.mean(axis=0) + _GLOBAL_PADDING
        products = (squares.sum(axis=0) - 2 * squares) / 2  # of the two edges at each corner
        areas = np.sqrt(np.sum(products * products[_NEXT], axis=0)) / 2
        self.weights, self.cotangents = areas / areas.sum(), products / (2 * areas)
        self._scales = 1 / (8 * np.pi * self.weights)  # J per determinant of the corners
        self._edge_weights = _SHEAR_WEIGHT * self._scales * self.cotangents

    def measure_map(self, points: np.ndarray) -> MapState:
        """Return the state of (3, V) unit vectors."""
        corners = points.take(self.faces, axis=1)
        edges = corners[:, _PREVIOUS] - corners[:, _NEXT]
        normals = _cross(edges[:, 1], edges[:, 2])
        ratios = self._scales * np.einsum("if,if->f", corners[:, 0], normals)
        shears = np.einsum("cf,icf,icf->f", self._edge_weights, edges, edges)
        return MapState(points, corners, edges, ratios, ratios**2 + 1 + shears)

    def compute_value(self, state: MapState, softness: float) -> float:
        """Return the energy, which is infinite for a flipped triangle if `softness` is 0."""
        denominators = 2 * regularise_area_ratios(state.area_ratios, softness)
        if not denominators.min() > 0:
            return np.inf
        return float(self.weights @ (state.numerators / denominators))

    def compute_gradient(self, state: MapState, softness: float) -> np.ndarray:
        """Return the (3, V) gradient, which is tangent to the sphere."""
        factors, slopes, by_ratio, by_shear = self._differentiate_terms(state, softness)
        pressures = 2 * state.area_ratios - slopes * state.numerators
        at_corners = factors * (by_shear + pressures * by_ratio)
        gradient = np.array([np.bincount(self.faces.ravel(), x.ravel()) for x in at_corners])
        return gradient - np.sum(gradient * state.points, axis=0) * state.points

    def compute_hessians(self, state: MapState, softness: float, frames: np.ndarray) -> np.ndarray:
        """Return each triangle's (6, 6, F) Hessian, by corner and axis of the (2, 3, V) `frames`.

        It omits the second derivatives of J and χ, which makes it positive semidefinite.
        """
        factors, slopes, by_ratio, by_shear = self._differentiate_terms(state, softness)
        frames = frames.take(self.faces, axis=2)
        by_ratio, by_shear = (
            np.einsum("aicf,icf->caf", frames, x).reshape(6, -1) for x in (by_ratio, by_shear)
        )
        curvatures = 1 - 2 * slopes * state.area_ratios + slopes**2 * state.numerators
        halves = by_ratio[:, None] * (factors * (curvatures * by_ratio - slopes * by_shear))
        hessians = (halves + halves.swapaxes(0, 1)).reshape(3, 2, 3, 2, -1)
        for corner, weights in enumerate(2 * factors * self._edge_weights):
            i, j = _NEXT[corner], _PREVIOUS[corner]
            coupling = weights * np.einsum("aif,bif->abf", frames[:, :, i], frames[:, :, j])
            hessians[i, :, j] -= coupling
            hessians[j, :, i] -= coupling.swapaxes(0, 1)
            for axis in 0, 1:
                hessians[i, axis, i, axis] += weights
                hessians[j, axis, j, axis] += weights
        return hessians.reshape(6, 6, -1)

    def _differentiate_terms(self, state: MapState, softness: float) -> tuple[np.ndarray, ...]:
        """Return weight / 2χ, χ′ / χ, and the (3, 3, F) gradients of J and of λ S."""
        factors = self.weights / (2 * regularise_area_ratios(state.area_ratios, softness))
        slopes = 1 / np.sqrt(state.area_ratios**2 + softness**2)
        by_ratio = self._scales * _cross(state.corners[:, _NEXT], state.edges)
        forces = 2 * self._edge_weights * state.edges
        return factors, slopes, by_ratio, forces[:, _NEXT] - forces[:, _PREVIOUS]


def _cross(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return the cross products along the first axis."""
    return np.array([u[i] * v[j] - u[j] * v[i] for i, j in zip(_NEXT, _PREVIOUS, strict=True)])
