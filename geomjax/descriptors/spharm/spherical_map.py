"""The area-preserving map from a closed surface to the unit sphere."""

import numpy as np
from jaxtyping import Float

from geomjax._core.blas import limit_blas_threads
from geomjax._core.module import Module
from geomjax._core.validation import host_only, validate_integer
from geomjax.descriptors.spharm.distortion_energy import DistortionEnergy
from geomjax.descriptors.spharm.initial_map import compute_initial_map
from geomjax.descriptors.spharm.minimisation import minimise_distortion
from geomjax.descriptors.spharm.spherical_topology import MAX_HANDLE_AREA, repair_to_sphere
from geomjax.errors import InputError
from geomjax.mesh import Mesh
from geomjax.mesh.processing.remeshing import split_long_edges
from geomjax.mesh.processing.repair import repair_surface
from geomjax.mesh.processing.surface import Surface, build_kd_tree, cross, dot, normalise
from geomjax.solvers import Solution

_MAX_STEPS = 500
_MAX_EDGE_LENGTH = 0.12  # in units of √area; a longer edge is bisected
_MAX_WALK_STEPS = 10_000  # to a neighbouring triangle, when a direction is located
_WEIGHT_TOLERANCE = 1e-9  # on barycentric coordinates


class SphericalMap(Module):
    """A one-to-one map from a triangle surface to the unit sphere.

    Attributes:
        mesh: The surface after repair. A clean mesh of genus 0 keeps its vertices, and gains
            others after them if it has very long edges.
        directions: (V, 3) unit vectors, the images of its vertices.

    Examples:
        >>> mesh = gj.descriptors.Spharm(np.eye(4, 3, -1)).to_mesh()
        >>> gj.descriptors.compute_spherical_map(mesh).value.directions.shape
        (1000, 3)
    """

    mesh: Mesh
    directions: Float[np.ndarray, "V 3"]

    @property
    def area_ratios(self) -> Float[np.ndarray, " F"]:
        """Each triangle's fraction of the sphere, over its fraction of the surface.

        The ratio of a flipped triangle is negative.
        """
        surface = Surface(self.mesh.vertices, self.mesh.faces)
        a, b, c = np.asarray(self.directions)[surface.faces.T]
        solid_angles = 2 * np.arctan2(dot(a, cross(b, c)), 1 + dot(a, b) + dot(b, c) + dot(c, a))
        with np.errstate(divide="ignore"):
            return solid_angles / (4 * np.pi) * surface.area / surface.areas


@host_only("compute_spharm_coefficients can be traced, for a fixed map.")
def compute_spherical_map(
    mesh: Mesh, *, max_handle_area: float = MAX_HANDLE_AREA, max_steps: int = _MAX_STEPS
) -> Solution[SphericalMap]:
    """Map a closed surface to the unit sphere, with equal area ratios and little shear.

    The surface is first repaired as by `read_surface`, and its small holes and handles are closed.
    The result does not depend on its pose or its unit of length.

    Args:
        mesh: A closed triangle mesh, or a tetrahedral mesh whose boundary is used.
        max_handle_area: The size of the largest handle to remove, as a fraction of the surface's
            area. The size is the product of the handle's two circumferences.
        max_steps: The limit on the steps of the optimisation.

    Returns:
        A `Solution` whose value is the `SphericalMap`. If it converged, no triangle is flipped and
        the sphere is covered once.

    Raises:
        InputError: If `mesh` is invalid, or has several components, a large hole or a large handle.

    Examples:
        >>> mesh = gj.descriptors.Spharm(np.eye(4, 3, -1) * [1, 2, 3]).to_mesh()
        >>> solution = gj.descriptors.compute_spherical_map(mesh)
        >>> bool(solution.converged), bool(solution.value.area_ratios.min() > 0.8)
        (True, True)
    """
    validate_integer("max_steps", max_steps, 1)
    if not max_handle_area >= 0:
        raise InputError(f"max_handle_area must be a number >= 0, got {max_handle_area!r}.")
    with limit_blas_threads():
        surface = repair_to_sphere(repair_surface(mesh), "The surface", max_handle_area)
        return map_to_sphere(surface, max_steps)


def map_to_sphere(surface: Surface, max_steps: int = _MAX_STEPS) -> Solution[SphericalMap]:
    """Return the map of a `surface` that is homeomorphic to a sphere, and oriented outwards."""
    surface = split_long_edges(surface, _MAX_EDGE_LENGTH * np.sqrt(surface.area), False)
    energy = DistortionEnergy(surface)
    initial = compute_initial_map(surface, energy.cotangents)
    solution = minimise_distortion(energy, initial, max_steps)
    return solution.with_value(SphericalMap(Mesh(surface.vertices, surface.faces), solution.value))


def locate_directions(
    spherical_map: SphericalMap, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (P, 3) vertex indices and barycentric coordinates of (P, 3) unit vectors."""
    sphere = Surface(spherical_map.directions, spherical_map.mesh.faces)
    a, b, c = sphere.corners.swapaxes(0, 1)
    side_normals = np.stack([cross(b, c - b), cross(c, a - c), cross(a, b - a)], axis=1)
    if not dot(side_normals[:, 0], a).min() > 0:
        raise InputError("spherical_map has flipped triangles. Use a map that has converged.")
    faces = build_kd_tree(normalise(sphere.centres)).query(directions)[1]
    weights, active = np.empty(directions.shape), np.arange(len(directions))
    rng = np.random.default_rng(0)
    for _ in range(_MAX_WALK_STEPS):
        volumes = dot(side_normals[faces[active]], directions[active, None])
        weights[active] = volumes / np.abs(volumes).sum(axis=1, keepdims=True)
        is_beyond = weights[active] < -_WEIGHT_TOLERANCE
        # A walk that chose its side by a fixed rule could cycle.
        sides = np.argmax(is_beyond * rng.uniform(1, 2, is_beyond.shape), axis=1)
        is_outside = is_beyond.any(axis=1)
        if not len(active := active[is_outside]):
            return sphere.faces[faces], weights
        faces[active] = sphere.neighbours[sides[is_outside], faces[active]]
    raise InputError("spherical_map does not cover the sphere. Use a map that has converged.")
