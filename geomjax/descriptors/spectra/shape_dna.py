"""ShapeDNA (Reuter, Wolter and Peinecke, 2006): the spectrum as a fingerprint of a shape."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Array, Float

from geomjax._core.blas import limit_blas_threads
from geomjax._core.validation import is_traced
from geomjax.batching import map_in_threads
from geomjax.batching.modes import as_array, get_array_module
from geomjax.descriptors.basic_measures import compute_basic_measures
from geomjax.descriptors.spectra.laplace_spectrum import BoundaryCondition, solve_spectra
from geomjax.errors import InputError
from geomjax.mesh import Cohort, Mesh
from geomjax.mesh.cohort import get_stored_vertices

type Normalisation = Literal["area", "volume", "first", "slope", "none"]


def compute_shape_dna(
    shapes: Mesh | Cohort | Sequence[Mesh],
    n_eigenvalues: int = 50,
    normalisation: Normalisation = "area",
    boundary: BoundaryCondition = "neumann",
) -> Float[Array, "*N k"] | Float[np.ndarray, "*N k"]:
    """Return the lowest non-zero Laplace-Beltrami eigenvalues, normalised for size.

    They do not change under rigid motion, reflection, bending or remeshing, so the shapes need no
    correspondence. The vertices may be traced.

    Args:
        shapes: A mesh of triangles or tetrahedra, a cohort, or a sequence of different meshes.
        n_eigenvalues: The number of non-zero eigenvalues.
        normalisation: "area" or "volume" scales each shape to a unit surface area or enclosed
            volume. "first" divides by the first eigenvalue. "slope" divides by the least-squares
            factor c of Weyl's law λₙ = c n^(2/d), for the dimension d. "none" keeps the size.
        boundary: The condition on the boundary of an open surface or a volume.

    Returns:
        (k,) values for a mesh, or (N, k) for several.

    Raises:
        InputError: If an argument is invalid, or "volume" is requested for an open surface.
        ConvergenceError: If a solve does not converge.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> gj.descriptors.compute_shape_dna(mesh, 3, "first")[0].item()
        1.0
    """
    if normalisation not in (choices := get_args(Normalisation.__value__)):
        raise InputError(f"normalisation must be one of {choices}, got {normalisation!r}.")

    def describe_shape(shape: Mesh | Cohort) -> Any:
        spectra = solve_spectra(shape, n_eigenvalues, boundary, skips_zeros=True)
        rows = [spectrum.eigenvalues[..., -n_eigenvalues:] for spectrum in spectra]
        xp, vertices = get_array_module(rows), get_stored_vertices(shape)
        values = xp.vstack([*map(as_array, rows)]).reshape(*vertices.shape[:-2], -1)
        return values * _compute_factors(shape, values, normalisation)[..., None]

    with limit_blas_threads():
        if isinstance(shapes, Mesh | Cohort):
            return describe_shape(shapes)
        if not isinstance(shapes, Sequence) or {type(x) for x in shapes} != {Mesh}:
            raise InputError("shapes must be a Mesh, a Cohort or a non-empty sequence of meshes.")
        apply = map if is_traced(shapes) else partial(map_in_threads, threads_per_core=1)
        rows = [*apply(describe_shape, shapes)]
    return get_array_module(rows).stack(rows)


def _compute_factors(shape: Mesh | Cohort, values: Any, normalisation: str) -> Any:
    xp, faces = get_array_module(values), np.asarray(shape.faces)
    if normalisation == "none":
        return xp.ones(values.shape[:-1], values.dtype)
    if normalisation == "first":
        return 1 / values[..., 0]
    if normalisation == "slope":
        law = np.arange(1, values.shape[-1] + 1, dtype=values.dtype) ** (2 / (faces.shape[1] - 1))
        return (law @ law) / (values * law).sum(axis=-1)
    if is_traced(get_stored_vertices(shape)) or isinstance(shape, Mesh):
        sizes = compute_basic_measures(shape)[normalisation]
    else:  # one at a time, since the cohort may exceed the memory
        sizes = np.array([compute_basic_measures(mesh)[normalisation] for mesh in shape])
    if not is_traced(sizes) and np.isnan(sizes).any():
        raise InputError("normalisation='volume' needs a closed surface. Use 'area'.")
    return xp.asarray(sizes if normalisation == "area" else sizes ** (2 / 3), values.dtype)
