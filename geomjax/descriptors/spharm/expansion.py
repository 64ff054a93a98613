"""The spherical harmonic expansion of one surface, and the sampling of expansions to meshes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.module import Module
from geomjax._core.options import DEFAULT_SPHARM_DEGREE, MIN_VERTEX_COUNT
from geomjax._core.spherical_harmonics import get_default_vertex_count, triangulate_sphere
from geomjax._core.validation import host_only, validate_integer
from geomjax.batching.modes import as_array
from geomjax.descriptors.spharm.spherical_map import SphericalMap, compute_spherical_map
from geomjax.descriptors.spharm.spherical_topology import MAX_HANDLE_AREA
from geomjax.descriptors.spharm.transform import (
    compute_spharm_coefficients,
    evaluate_spharm,
    get_degree,
    validate_degree,
)
from geomjax.errors import InputError
from geomjax.mesh import Cohort, Mesh


class Spharm(Module):
    """A closed surface as an expansion in real, orthonormal spherical harmonics.

    Attributes:
        coefficients: (K, 3) coefficients of x, y and z, where K = (degree + 1)². Degree l and order
            m have the index l² + l + m, with cos(m φ) for m ≥ 0 and sin(−m φ) otherwise.
        spherical_map: The map over which a mesh was expanded, or None.

    Examples:
        >>> ellipsoid = gj.descriptors.Spharm(np.eye(4, 3, -1) * [1, 2, 3])
        >>> ellipsoid.degree, ellipsoid.to_mesh(100).faces.shape
        (1, (196, 3))
    """

    coefficients: Float[ArrayLike, "K 3"]
    spherical_map: SphericalMap | None = None

    @property
    def degree(self) -> int:
        """The maximum degree."""
        return get_degree(as_array(self.coefficients))

    def to_mesh(self, n_vertices: int | None = None) -> Mesh:
        """Sample the expansion at evenly spaced points of the sphere.

        Args:
            n_vertices: The vertex count, at least 20. The default is 8 K, and at least 1,000.

        Returns:
            A closed triangle mesh, in the coordinates of the surface that was expanded.

        Raises:
            InputError: If `n_vertices` or the shape of `coefficients` is invalid.
        """
        return Mesh(*_sample_sphere(as_array(self.coefficients), n_vertices))


@host_only("compute_spharm_coefficients can be traced, for a fixed map.")
def fit_spharm(
    mesh: Mesh, degree: int = DEFAULT_SPHARM_DEGREE, *, max_handle_area: float = MAX_HANDLE_AREA
) -> Spharm:
    """Expand a closed surface in spherical harmonics (Brechbühler, Gerig and Kübler, 1995).

    The orientation of the sphere is arbitrary, so call `align_spharm` before comparing the
    coefficients of several surfaces.

    Args:
        mesh: A closed triangle mesh of genus 0. Small holes and handles are repaired.
        degree: The maximum degree, from 1 to 60.
        max_handle_area: As in `compute_spherical_map`.

    Returns:
        The expansion, in the coordinates of `mesh`.

    Raises:
        InputError: If `degree` or `mesh` is invalid, or `mesh` has several components, a large
            hole or a large handle.
        ConvergenceError: If the map to the sphere does not converge.

    Examples:
        >>> mesh = gj.descriptors.Spharm(np.eye(4, 3, -1) * [1, 2, 3]).to_mesh()
        >>> gj.descriptors.fit_spharm(mesh, 6).coefficients.shape
        (49, 3)
    """
    validate_degree(degree)
    spherical_map = compute_spherical_map(mesh, max_handle_area=max_handle_area).value_or_raise(
        "The map to the sphere", "Remove spikes and very thin regions, or remesh the surface."
    )
    vertices = spherical_map.mesh.vertices
    return Spharm(compute_spharm_coefficients(vertices, spherical_map, degree), spherical_map)


@host_only("evaluate_spharm can be traced.")
def sample_spharm(
    expansions: Sequence[Spharm] | Float[ArrayLike, "N K 3"],
    n_vertices: int | None = None,
    names: Sequence[str] | None = None,
) -> Cohort:
    """Sample aligned expansions at the same points of the sphere, for a point distribution model.

    Args:
        expansions: N expansions of one degree, or their (N, K, 3) coefficients. They must be
            aligned, as by `align_spharm`.
        n_vertices: As in `Spharm.to_mesh`.
        names: The N subject names.

    Returns:
        The surfaces in correspondence, which `fit_model` accepts.

    Raises:
        InputError: If `expansions` or `n_vertices` is invalid.

    Examples:
        >>> ellipsoids = [np.eye(4, 3, -1) * [1, 2, length] for length in (3, 4)]
        >>> gj.descriptors.sample_spharm(ellipsoids, 100)
        Cohort(2 subjects, 100 vertices and 196 triangles)
    """
    return Cohort(*_sample_sphere(stack_coefficients(expansions), n_vertices), names)


def stack_coefficients(expansions: Any) -> np.ndarray:
    """Return the finite (N, K, 3) coefficients of a list of `Spharm` objects or arrays."""
    if isinstance(expansions, Spharm) or not len(expansions):
        raise InputError("expansions must be a non-empty list. For one, pass [expansion].")
    arrays = [np.asarray(getattr(x, "coefficients", x), float) for x in expansions]
    if len(shapes := {array.shape for array in arrays}) > 1 or arrays[0].ndim != 2:
        raise InputError(f"expansions must have one shape (K, 3), got {sorted(shapes)}.")
    get_degree(coefficients := np.array(arrays))
    if not (is_finite := np.isfinite(coefficients).all(axis=(1, 2))).all():
        raise InputError(f"expansions[{is_finite.argmin()}] has non-finite coefficients.")
    return coefficients


def _sample_sphere(coefficients: Any, n_vertices: int | None) -> tuple[Any, np.ndarray]:
    if n_vertices is None:
        n_vertices = get_default_vertex_count(get_degree(coefficients))
    validate_integer("n_vertices", n_vertices, MIN_VERTEX_COUNT)
    directions, faces = triangulate_sphere(n_vertices)
    return evaluate_spharm(coefficients, directions), faces.copy()
