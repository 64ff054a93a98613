"""Eigenpairs of the Laplace-Beltrami operator, by linear finite elements."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from geomjax._core.blas import limit_blas_threads
from geomjax._core.dtypes import get_float_dtype
from geomjax._core.fusion import is_cpu_backend
from geomjax._core.module import Module
from geomjax._core.validation import is_traced
from geomjax.batching import map_in_threads, map_items
from geomjax.batching.modes import detach, get_array_module
from geomjax.errors import InputError
from geomjax.mesh import Cohort, Mesh
from geomjax.mesh.cohort import get_stored_vertices
from geomjax.mesh.operators.laplacian import compute_cell_weights
from geomjax.mesh.topology import extract_surface, find_edges, find_used_vertices
from geomjax.mesh.validation import describe_defect
from geomjax.solvers import Solution
from geomjax.sparse import eigensolver
from geomjax.sparse.eigenpairs import attach_derivatives, compute_rayleigh_quotients, find_clusters
from geomjax.sparse.graph import find_components
from geomjax.sparse.pencil import GraphPlan, Pencil, plan_graph
from geomjax.sparse.products import sum_by_index

type BoundaryCondition = Literal["neumann", "dirichlet"]

_EXTRA_COUNT = 8  # further eigenpairs for derivatives, which complete the last cluster
_MAX_COMPONENT_COUNT = 100


class LaplaceSpectrum(Module):
    """The lowest eigenpairs of -Δ. A cohort adds a leading axis to every attribute.

    Attributes:
        eigenvalues: (k,) ascending values, in 1 / length².
        eigenvectors: (V, k) values at the vertices, orthonormal under the consistent mass matrix.
            The entry of the largest magnitude in each column is positive.
        couplings: (k, k) zeros. Their derivatives, between the eigenvectors of one repeated
            eigenvalue, make the derivatives of the kernel signatures exact.
        converged: Whether `residual` reached the square root of the machine epsilon.
        steps: The number of iterations.
        residual: The largest relative residual of an eigenpair.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> gj.descriptors.compute_laplace_spectrum(mesh, 4).eigenvectors.shape[1]
        4
    """

    eigenvalues: Float[Array, "*N k"] | Float[np.ndarray, "*N k"]
    eigenvectors: Float[Array, "*N V k"] | Float[np.ndarray, "*N V k"]
    couplings: Any
    converged: Any
    steps: Any
    residual: Any


class Eigenproblem(Module):
    """What meshes of one connectivity share."""

    faces: Any
    cell_edges: Any  # (E, F) edge indices
    plan: GraphPlan
    start: Any
    count: int = eqx.field(static=True)
    converged_count: int = eqx.field(static=True)
    zero_count: int = eqx.field(static=True)
    is_complete: bool = eqx.field(static=True)  # whether `start` spans all free vertices


def compute_laplace_spectrum(
    mesh: Mesh | Cohort, n_eigenvalues: int, boundary: BoundaryCondition = "neumann"
) -> LaplaceSpectrum:
    """Return the lowest eigenpairs of the Laplace-Beltrami operator of a surface or a volume.

    The vertices may be traced by `jit`, `vmap` and `grad`. The derivative of a repeated eigenvalue
    is that of the mean of its copies, which is exact for any symmetric function of them.

    Args:
        mesh: Triangles or tetrahedra, or a cohort of them, which shares the preparation.
        n_eigenvalues: The number of eigenpairs. It includes one zero for each component that has
            no Dirichlet boundary.
        boundary: The condition on the boundary of an open surface or a volume.

    Returns:
        The eigenpairs and their convergence report. Under tracing, a failed solve gives NaN.

    Raises:
        InputError: If the mesh is invalid, or has fewer free vertices than `n_eigenvalues`.
        ConvergenceError: If a solve does not converge.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> spectrum = gj.descriptors.compute_laplace_spectrum(mesh, 4)
        >>> float(spectrum.eigenvalues[0]), bool(spectrum.converged)
        (0.0, True)
    """
    with limit_blas_threads():
        spectra = [*solve_spectra(mesh, n_eigenvalues, boundary)]
    if isinstance(mesh, Mesh) or spectra[0].eigenvalues.ndim == 2:
        return spectra[0]
    return jax.tree.map(lambda *rows: np.stack(rows), *spectra)


def solve_spectra(
    mesh: Mesh | Cohort, count: int, boundary: BoundaryCondition, skips_zeros: bool = False
) -> Iterator[LaplaceSpectrum]:
    """Yield the spectrum of each shape on the host, or of all at once on the device."""
    if not isinstance(mesh, Mesh | Cohort) or not len(mesh.faces):
        raise InputError("mesh must be a Mesh or a Cohort of triangles or tetrahedra.")
    vertices, is_batch = get_stored_vertices(mesh), isinstance(mesh, Cohort)
    uses_device = is_traced(vertices) or (is_batch and not is_cpu_backend())
    problem = _plan_problem(mesh, count, boundary, skips_zeros, uses_device)
    if uses_device:
        solution = map_items(
            _solve_on_device, problem, vertices, batched=is_batch, is_expensive=True
        )
        yield _build_spectrum(solution, "The Laplace spectrum")
    elif isinstance(mesh, Mesh):
        yield _solve_on_host(problem, vertices, "the mesh")
    else:
        names = mesh.names
        yield from map_in_threads(
            lambda row: _solve_on_host(problem, vertices[row], names[row]),
            range(len(names)),
            threads_per_core=1,
        )


def _plan_problem(
    mesh: Mesh | Cohort, count: int, boundary: str, skips_zeros: bool, uses_device: bool
) -> Eigenproblem:
    if is_traced(mesh.faces):
        raise InputError("The faces cannot be traced. Trace the vertices: mesh.with_vertices(x).")
    if boundary not in ("neumann", "dirichlet"):
        raise InputError(f"boundary must be 'neumann' or 'dirichlet', got {boundary!r}.")
    vertices, faces = get_stored_vertices(mesh), np.asarray(mesh.faces)
    vertex_count = vertices.shape[-2]
    edges, cell_edges = find_edges(faces)
    is_free = find_used_vertices(vertex_count, faces)
    if boundary == "dirichlet" and faces.shape[1] == 3:
        is_free[edges[:, np.bincount(cell_edges.ravel()) == 1]] = False
    elif boundary == "dirichlet":
        is_free[extract_surface(np.zeros((vertex_count, 3)), faces)] = False
    components = find_components(edges, vertex_count)[0]
    zero_count, free_count = int(np.sum(np.bincount(components, ~is_free) == 0)), is_free.sum()
    limit = free_count - zero_count * skips_zeros
    if not isinstance(count, int | np.integer) or not 1 <= count <= limit:
        raise InputError(f"n_eigenvalues must be an integer from 1 to {limit}, got {count!r}.")
    if zero_count > max(count, _MAX_COMPONENT_COUNT):
        raise InputError(
            f"The mesh has {zero_count} separate components, each with the eigenvalue 0. Merge its "
            "coincident vertices, or remove the fragments."
        )
    count = int(count) + zero_count * skips_zeros
    converged_count = int(min(count + _EXTRA_COUNT * uses_device, free_count))
    dtype = get_float_dtype(np.empty(0, vertices.dtype))
    start = eigensolver.build_start(
        is_free, converged_count, len(np.unique(components[is_free])), dtype
    )
    plan = plan_graph(edges, is_free)
    return Eigenproblem(
        faces,
        cell_edges,
        plan,
        start,
        count,
        converged_count,
        zero_count,
        bool(start.shape[1] == free_count),
    )


def _solve_on_host(problem: Eigenproblem, vertices: Any, name: str) -> LaplaceSpectrum:
    vertices = np.asarray(vertices, float)
    if defect := describe_defect(vertices, None):
        raise InputError(f"In {name}, {defect}.")
    if (vertices == vertices[0]).all():
        raise InputError(f"In {name}, all vertices coincide.")
    pencil, eigenvalue_unit, vector_unit = _assemble_pencil(problem, vertices)
    solution = _find_eigenpairs(problem, pencil)
    (values, vectors), dtype = solution.value, problem.start.dtype
    scaled = values * dtype.type(eigenvalue_unit), vectors * dtype.type(vector_unit)
    couplings = np.zeros((problem.count,) * 2, dtype)
    return _build_spectrum(solution.with_value((*scaled, couplings)), f"The spectrum of {name}")


@jax.default_matmul_precision("highest")
def _solve_on_device(problem: Eigenproblem, vertices: Array) -> Solution[tuple[Array, ...]]:
    pencil, eigenvalue_unit, vector_unit = _assemble_pencil(problem, vertices)
    solution = _find_eigenpairs(problem, lax.stop_gradient(pencil))
    values, vectors = solution.value
    matrix, vectors = attach_derivatives(problem.plan, pencil, values, vectors, problem.count)
    changes, is_equal = jnp.diagonal(matrix) - values, find_clusters(values)
    values += is_equal @ changes / is_equal.sum(axis=1, dtype=values.dtype)
    couplings, count = (matrix - jnp.diag(values)) * eigenvalue_unit, problem.count
    scaled = values[:count] * eigenvalue_unit, vectors[:, :count] * vector_unit
    return solution.with_value((*scaled, couplings[:count, :count]))


def _assemble_pencil(problem: Eigenproblem, vertices: Any) -> tuple[Pencil, Any, Any]:
    """Return the dimensionless matrices, and the units of their eigenvalues and eigenvectors."""
    xp, corner_count = get_array_module(vertices), problem.faces.shape[1]
    dimension, vertices = corner_count - 1, vertices - vertices[problem.faces[0, 0]]
    length = detach(xp.abs(vertices).max())
    weights, measures = compute_cell_weights(vertices / length, problem.faces)
    total = measures.sum()
    # By Weyl's law, λₙ is near 4π n / area, or (6π² n / volume)^⅔.
    density = problem.converged_count * (4 * np.pi if dimension == 2 else 6 * np.pi**2) / total
    unit = density ** (2 / dimension) / eigensolver.LAST_EIGENVALUE
    sum_by_edge = partial(
        sum_by_index, problem.cell_edges.ravel(), length=problem.plan.edges.shape[1]
    )
    shares = measures / (total * corner_count)
    pencil = Pencil(
        sum_by_edge(weights.ravel()) / (unit * total),
        sum_by_edge(xp.tile(shares / (corner_count + 1), len(weights))),
        sum_by_index(problem.faces.T.ravel(), xp.tile(shares, corner_count), len(vertices)),
    )
    return pencil, unit / length**2, total**-0.5 * length ** (-dimension / 2)


def _find_eigenpairs(problem: Eigenproblem, pencil: Pencil) -> Solution[tuple[Any, Any]]:
    xp, count = get_array_module(pencil), problem.converged_count
    solution = eigensolver.find_lowest_eigenvectors(
        problem.plan, pencil, problem.start, count, problem.is_complete
    )
    vectors = solution.value
    values = compute_rayleigh_quotients(problem.plan, pencil, vectors)
    order = xp.argsort(values)
    signs = xp.where(vectors.max(axis=0) >= -vectors.min(axis=0), 1, -1).astype(vectors.dtype)
    values = values[order] * (np.arange(count) >= problem.zero_count)
    return solution.with_value((values, (vectors * signs).take(order, axis=1)))


def _build_spectrum(solution: Solution[tuple[Any, ...]], what: str) -> LaplaceSpectrum:
    remedy = "Remesh the shape if it has collapsed cells, or compute in float64."
    values, vectors, couplings = solution.value_or_raise(what, remedy)
    report = solution.converged, solution.steps, solution.residual
    return LaplaceSpectrum(values, vectors, couplings, *report)
