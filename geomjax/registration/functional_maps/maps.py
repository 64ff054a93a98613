"""Functional maps (Ovsjanikov et al., 2012) between two surfaces."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from geomjax._core.blas import limit_blas_threads
from geomjax._core.validation import host_only, validate_integer
from geomjax.batching import map_in_threads
from geomjax.errors import ConvergenceError, InputError
from geomjax.mesh import Mesh
from geomjax.mesh.processing.closest_point import ClosestPoints
from geomjax.mesh.processing.surface import Surface
from geomjax.mesh.topology import get_cell_name
from geomjax.mesh.validation import describe_defect
from geomjax.registration.functional_maps.basis import (
    DEFAULT_BASIS_SIZE,
    MIN_BASIS_SIZE,
    SpectralBasis,
)
from geomjax.registration.functional_maps.precise_map import locate_points
from geomjax.registration.functional_maps.search import search_both_orientations, search_map
from geomjax.registration.functional_maps.zoomout import BasisPair, orthogonalise_matrix

_MIRRORED_RATIO = 0.7  # of the residuals, under which the surfaces are mirror images


@dataclass(frozen=True, eq=False)
class FunctionalMap:
    """A map from the vertices of a source surface onto a target surface.

    Attributes:
        vertex_indices: (V,) a target vertex for each source vertex.
        points: (V, 3) precise images of the source vertices, in the target's coordinates.
        corner_indices: (V, 3) target vertices of the triangles that contain `points`.
        weights: (V, 3) barycentric coordinates of `points` on those corners.
        matrix: (k, k) orthogonal C, with Φ_source C ≈ Φ_target at the images. Φ holds the
            eigenfunctions after the constant, of the surfaces scaled to unit area.
        residual: The mean squared error of that equation. It is 0 for an isometry, about 0.07 for
            the bones of two people, and over 0.15 for unrelated shapes.

    Examples:
        >>> source, target = gj.datasets.femur_cohort(12, 150)[:2]
        >>> gj.registration.compute_functional_map(source, target).points.shape[1]
        3
    """

    vertex_indices: Int[np.ndarray, " V"]
    points: Float[np.ndarray, "V 3"]
    corner_indices: Int[np.ndarray, "V 3"]
    weights: Float[np.ndarray, "V 3"]
    matrix: Float[np.ndarray, "k k"]
    residual: float

    def transfer_values(self, values: ArrayLike) -> np.ndarray:
        """Return values of the target's vertices at the source's vertices.

        Args:
            values: (V_target, ...) numbers, which are interpolated. Integers and booleans are
                labels, and come from the nearest corner.

        Returns:
            (V, ...) values.
        """
        located = ClosestPoints(self.points, np.arange(len(self.points)), self.weights)
        return located.interpolate(np.asarray(values), self.corner_indices)


@host_only()
def compute_functional_map(
    source: Mesh,
    target: Mesh,
    landmarks: ArrayLike | None = None,
    *,
    n_eigenfunctions: int = DEFAULT_BASIS_SIZE,
    orientation: Literal["preserve", "reverse"] = "preserve",
) -> FunctionalMap:
    """Map one surface onto another that has a different pose, size and triangulation.

    The surfaces should differ mainly by bending. Each must be connected, and neither may lack a
    part that the other has.

    Args:
        source: A triangle mesh.
        target: A triangle mesh.
        landmarks: (L, 2) indices of source and target vertices that correspond. They choose among
            the maps of a symmetric shape, guide the refinement, and are matched exactly.
        n_eigenfunctions: The size of the last matrix of ZoomOut. It is reduced to a tenth of the
            vertex count for a coarse mesh.
        orientation: "reverse" maps a surface onto its mirror image.

    Returns:
        The map, as target vertices and as precise points.

    Raises:
        InputError: If an argument is invalid, or the surfaces match only as mirror images.
        ConvergenceError: If no map with the requested orientation is found.

    Examples:
        >>> source = gj.datasets.femur_cohort(12, 150)[0]
        >>> result = gj.registration.compute_functional_map(source, source)
        >>> bool(np.all(result.vertex_indices == np.arange(len(source.vertices))))
        True
    """
    if orientation not in ("preserve", "reverse"):
        raise InputError(f"orientation must be 'preserve' or 'reverse', got {orientation!r}.")
    validate_integer("n_eigenfunctions", n_eigenfunctions, MIN_BASIS_SIZE)
    surfaces = {"source": _to_surface(source, "source"), "target": _to_surface(target, "target")}
    indices = _validate_landmarks(landmarks, [len(x.vertices) for x in surfaces.values()])
    with limit_blas_threads():
        first, second = map_in_threads(
            lambda name: SpectralBasis(surfaces[name], n_eigenfunctions, name), surfaces
        )
        pair = BasisPair(first, second, indices)
        if orientation == "reverse":
            match, reversing_residual = search_map(pair, -1), np.inf
        else:
            match, reversing_residual = search_both_orientations(pair)
        if reversing_residual < _MIRRORED_RATIO * (match.residual if match else np.inf):
            raise InputError(
                "source and target match far better as mirror images. Mirror one, or pass "
                "orientation='reverse'. If they are open, check the winding of their triangles."
            )
        if match is None:
            raise ConvergenceError(f"No map with orientation={orientation!r} was found.")
        matrix = orthogonalise_matrix(match.matrix)
        points, faces, weights = locate_points(first.functions[:, : pair.size] @ matrix, second)
    corners = second.surface.faces[faces]
    rows, images = indices.T
    points[rows], weights[rows] = second.surface.vertices[images], [1, 0, 0]
    corners[rows] = images[:, None]
    vertex_indices = corners[np.arange(len(corners)), weights.argmax(axis=1)]
    return FunctionalMap(vertex_indices, points, corners, weights, matrix, match.residual)


def _to_surface(mesh: Mesh, name: str) -> Surface:
    if not isinstance(mesh, Mesh) or get_cell_name(mesh.faces) != "triangles":
        raise InputError(f"{name} must be a Mesh of triangles.")
    surface = Surface(mesh.vertices, mesh.faces)
    if defect := describe_defect(surface.vertices, None):
        raise InputError(f"In {name}, {defect}.")
    if not surface.area > 0:
        raise InputError(f"{name} has no triangle with a nonzero area.")
    return surface


def _validate_landmarks(landmarks: ArrayLike | None, vertex_counts: list[int]) -> np.ndarray:
    if landmarks is None or not np.size(landmarks):
        return np.empty((0, 2), int)
    indices = np.asarray(landmarks)
    if indices.dtype.kind not in "iu" or indices.shape[1:] != (2,):
        raise InputError(
            f"landmarks must be (L, 2) vertex indices, got {indices.dtype} {indices.shape}."
        )
    if (is_invalid := ((indices < 0) | (indices >= vertex_counts)).any(axis=1)).any():
        raise InputError(
            f"landmarks has the pair {indices[is_invalid][0].tolist()}, but source and target "
            f"have {vertex_counts[0]} and {vertex_counts[1]} vertices."
        )
    return indices
