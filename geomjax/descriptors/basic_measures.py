"""Sizes and dimensionless ratios of outlines, surfaces and volumes."""

from typing import Any

import numpy as np

from geomjax._core.validation import host_only, is_traced
from geomjax.batching.modes import as_array, get_array_module
from geomjax.descriptors.outlines.polygons import (
    Outlines,
    measure_polygon_area,
    stack_outlines,
    to_points,
)
from geomjax.descriptors.outlines.series import contract
from geomjax.errors import InputError
from geomjax.mesh import Cohort, Mesh
from geomjax.mesh.topology import extract_surface, find_edges, orient_faces

type Measures = dict[str, Any]


def compute_basic_measures(shapes: Mesh | Cohort | Outlines, *, closed: bool = True) -> Measures:
    """Compute the sizes and the shape ratios of outlines or meshes. The coordinates can be traced.

    An outline has `area` A, `perimeter` P, `circularity` 4πA / P² and `elongation`. An open one has
    `length`, `chord` and their ratio, `sinuosity`. A mesh has `area` A, `volume` V, `sphericity`
    ∛(36πV²) / A, `elongation` and `flatness`. With the principal moments λ₁ ≥ λ₂ ≥ λ₃ of the
    enclosed region, elongation is √(λ₁ / λ₂) and flatness is √(λ₂ / λ₃). A surface with a boundary
    has the moments of the surface itself, and NaN for its volume and sphericity.

    Args:
        shapes: One outline or several, as for `compute_elliptic_fourier`, or a `Mesh` or a `Cohort`
            of triangles or tetrahedra. The faces must be concrete.
        closed: Whether an edge joins each outline's last point to its first.

    Returns:
        Each measure by name: a scalar for one shape, or an (N,) array for several.

    Raises:
        InputError: If `shapes` are neither planar outlines nor orientable meshes.

    Examples:
        >>> measures = gj.descriptors.compute_basic_measures([[0, 0], [3, 0], [3, 1], [0, 1]])
        >>> float(measures["perimeter"]), round(float(measures["elongation"]), 6)
        (8.0, 3.0)
    """
    if _has_cells(shapes):
        vertices, is_batch = _stack_vertices(shapes)
        if is_traced(shapes.faces):
            raise InputError("The faces must be concrete. Trace only the vertices.")
        measures = _measure_meshes(vertices, np.asarray(shapes.faces))
    else:
        curves, is_batch = stack_outlines(shapes)
        measures = _measure_outlines(curves, closed)
    return measures if is_batch else {name: values[0] for name, values in measures.items()}


@host_only()
def compute_solidity(shapes: Mesh | Cohort | Outlines) -> np.ndarray:
    """Compute the area of an outline, or the volume of a mesh, over that of its convex hull.

    Args:
        shapes: Closed outlines or meshes, as for `compute_basic_measures`.

    Returns:
        A scalar for one shape, or an (N,) array. It is NaN for a shape that encloses nothing.

    Raises:
        InputError: If `shapes` are neither planar outlines nor orientable meshes.

    Examples:
        >>> dart = [[0, 0], [2, 1], [4, 0], [2, 4]]
        >>> float(gj.descriptors.compute_solidity(dart))
        0.75
    """
    from scipy.spatial import ConvexHull

    if _has_cells(shapes):
        sizes = compute_basic_measures(shapes)["volume"]
        points = _stack_vertices(shapes)[0][:, np.unique(shapes.faces)]
    else:
        curves, is_batch = stack_outlines(shapes)
        points = to_points(curves)
        sizes = abs(measure_polygon_area(points if is_batch else points[0]))
    pairs = zip(points, np.ravel(sizes), strict=True)
    ratios = [size / ConvexHull(x).volume if size > 0 else np.nan for x, size in pairs]
    return np.reshape(ratios, np.shape(sizes))[()]


def _has_cells(shapes: Any) -> bool:
    return isinstance(shapes, Mesh | Cohort) and len(shapes.faces) > 0


def _stack_vertices(shapes: Mesh | Cohort) -> tuple[Any, bool]:
    vertices = as_array(shapes.vertices, float)
    return (vertices, True) if vertices.ndim == 3 else (vertices[None], False)


def _measure_outlines(curves: Any, closed: bool) -> Measures:
    xp = get_array_module(curves)
    length, chord = abs(xp.diff(curves, axis=1)).sum(axis=1), abs(curves[:, -1] - curves[:, 0])
    if not closed:
        with np.errstate(divide="ignore"):
            return {"length": length, "chord": chord, "sinuosity": length / chord}
    points = to_points(curves - curves.mean(axis=1, keepdims=True))
    area, perimeter = abs(measure_polygon_area(points)), length + chord
    starts, ends = points, xp.roll(points, -1, axis=1)
    cone_areas = starts[..., 0] * ends[..., 1] - starts[..., 1] * ends[..., 0]
    corners = xp.stack([0 * starts, starts, ends], axis=2)
    return {
        "area": area,
        "perimeter": perimeter,
        "circularity": 4 * np.pi * area / perimeter**2,
        "elongation": _compute_axis_ratios(corners, cone_areas)[:, 0],
    }


def _measure_meshes(vertices: Any, cells: np.ndarray) -> Measures:
    xp, is_solid = get_array_module(vertices), cells.shape[1] == 4
    vertices = vertices - vertices.mean(axis=1, keepdims=True)
    # The area of the boundary of tetrahedra does not depend on its orientation.
    faces = (
        extract_surface(np.zeros(vertices.shape[1:]), cells) if is_solid else orient_faces(cells)
    )
    corners = vertices[:, faces]
    normals = xp.cross(corners[:, :, 1] - corners[:, :, 0], corners[:, :, 2] - corners[:, :, 0])
    weights = xp.linalg.norm(normals, axis=-1) / 2
    area = weights.sum(axis=1)
    volume = xp.full_like(area, np.nan)
    if is_solid or (np.bincount(find_edges(faces)[1].ravel()) == 2).all():
        cones = xp.concatenate([0 * corners[:, :, :1], corners], axis=2)
        corners = vertices[:, cells] if is_solid else cones
        u, v, w = (corners[:, :, index] - corners[:, :, 0] for index in (1, 2, 3))
        weights = (u * xp.cross(v, w)).sum(axis=-1) / 6
        weights = abs(weights) if is_solid else weights
        volume = abs(weights.sum(axis=1))
    ratios = _compute_axis_ratios(corners, weights)
    return {
        "area": area,
        "volume": volume,
        "sphericity": (36 * np.pi * volume**2) ** (1 / 3) / area,
        "elongation": ratios[:, 1],
        "flatness": ratios[:, 0],
    }


def _compute_axis_ratios(corners: Any, measures: Any) -> Any:
    """Return the ratios of consecutive principal axes of a signed sum of simplices, shortest first.

    A simplex with K corners v and their sum s has the mean moment (Σ vvᵀ + ssᵀ) / (K (K + 1)).
    """
    xp, corner_count = get_array_module(corners), corners.shape[2]
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = measures / measures.sum(axis=1, keepdims=True)
        sums = corners.sum(axis=2, keepdims=True)
        centroids = contract("nf,nfki->ni", weights, sums) / corner_count
        vectors = xp.concatenate([corners, sums], axis=2)
        moments = contract("nfki,nfkj->nij", weights[..., None, None] * vectors, vectors)
        moments = moments / (corner_count * (corner_count + 1))
        covariances = moments - centroids[:, :, None] * centroids[:, None]
        axes = abs(xp.linalg.eigvalsh(xp.nan_to_num(covariances))) ** 0.5
        return axes[:, 1:] / axes[:, :-1]
