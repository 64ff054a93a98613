"""Public functions on surfaces without correspondence."""

import numpy as np

from geomjax._core.validation import host_only
from geomjax.batching import map_in_threads
from geomjax.errors import InputError
from geomjax.mesh import Mesh
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.remeshing import remesh_surface
from geomjax.mesh.processing.repair import repair_surface
from geomjax.mesh.processing.surface import Surface
from geomjax.mesh.processing.surface_distance import (
    SurfaceDistance,
    measure_distances_to,
    summarise_distances,
)
from geomjax.mesh.processing.value_transfer import copy_values, interpolate_values
from geomjax.mesh.topology import get_cell_name
from geomjax.registration.pose_search import find_poses, refine_alignment
from geomjax.registration.samples import SurfaceSamples
from geomjax.stats import Alignment


@host_only()
def remesh(mesh: Mesh, n_vertices: int) -> Mesh:
    """Repair a surface, and triangulate it with nearly equilateral triangles.

    Args:
        mesh: A triangle mesh, or a tetrahedral mesh whose boundary is used.
        n_vertices: The exact vertex count of the result, at least 20.

    Returns:
        A triangle mesh whose vertices lie on the repaired surface, with the interpolated `values`
        of `mesh`. Handles that are much thinner than an edge are closed.

    Raises:
        InputError: If `mesh` is not a valid surface, or `n_vertices` is too small for its topology.

    Examples:
        >>> gj.remesh(gj.datasets.femur_cohort(12, 150)[0], 100).vertices.shape
        (100, 3)
    """
    repaired = repair_surface(mesh)
    surface, values = (
        remesh_surface(repaired, n_vertices),
        copy_values(mesh.values, mesh.vertices, repaired),
    )
    return Mesh(
        surface.vertices, surface.faces, interpolate_values(values, repaired, surface.vertices)
    )


@host_only("procrustes can be traced, for shapes in correspondence.")
def align_surface(mesh: Mesh, target: Mesh, *, scale: bool = False) -> Alignment:
    """Align two surfaces without correspondence, from any initial pose, by multi-start ICP.

    Args:
        mesh: The surface to move.
        target: The fixed surface, with any triangulation.
        scale: Whether to scale `mesh` to the root mean square radius of `target`.

    Returns:
        An `Alignment`, as from `procrustes`, with the (V, 3) aligned vertices of `mesh`.

    Raises:
        InputError: If either mesh is not a valid surface, or is traced.

    Examples:
        >>> target = gj.datasets.femur_cohort(12, 150)[0]
        >>> alignment = gj.align_surface(target.with_vertices(target.vertices + 50), target)
        >>> bool(np.abs(alignment.vertices - target.vertices).max() < 1)
        True
    """
    moving = SurfaceSamples(repair_surface(mesh))
    fixed = SurfaceSamples(repair_surface(target, "The target"))
    transform = refine_alignment(fixed, moving, find_poses(fixed, [moving])[0][0], scale)
    vertices = transform.apply(np.asarray(mesh.vertices))
    return Alignment(vertices, transform.rotation, transform.scale, transform.translation)


@host_only("varifold_distance and current_distance can be traced.")
def surface_distance(first: Mesh, second: Mesh) -> SurfaceDistance:
    """Measure the symmetric distance between two surfaces, without aligning them.

    Args:
        first: A triangle mesh.
        second: Another triangle mesh, with any triangulation.

    Returns:
        The mean, 95th percentile and maximum of the distances from 10,000 uniform samples of each
        surface to the other.

    Raises:
        InputError: If either argument is not a triangle mesh, or is traced.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> gj.surface_distance(mesh, mesh).mean < 1e-3
        True
    """
    for name, mesh in ("first", first), ("second", second):
        if not isinstance(mesh, Mesh) or get_cell_name(mesh.faces) != "triangles":
            raise InputError(f"{name} must be a Mesh of triangles.")

    def measure_one_direction(pair: tuple[Surface, Surface]) -> np.ndarray:
        return measure_distances_to(ClosestPointQuery(pair[0]), pair[1])

    a, b = (Surface(mesh.vertices, mesh.faces) for mesh in (first, second))
    return summarise_distances(map_in_threads(measure_one_direction, [(a, b), (b, a)]))
