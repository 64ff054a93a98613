"""Eigenvalues from converged eigenvectors, and the implicit derivatives of both.

A repeated eigenvalue has no derivative of its own: a perturbation mixes its eigenvectors by an
amount that is not small. Their span is smooth, and so is the matrix Λ of K X = M X Λ. Λ is diagonal
at the solution, but its derivative has a full block for each repeated eigenvalue.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax._core.implicit import implicit_root
from geomjax.batching.modes import get_array_module
from geomjax.solvers.conjugate_gradients import solve_by_cg
from geomjax.sparse.pencil import GraphPlan, Pencil, build_operators

_CLUSTER_WIDTH = 0.1  # of √eps; closer eigenvalues count as one, since their vectors are unresolved

type Eigenpairs = tuple[Array, Array]  # Λ and X


def compute_rayleigh_quotients(plan: GraphPlan, pencil: Pencil, vectors: Any) -> Any:
    """Return xᵀK x / xᵀM x for each column, from differences along edges, which do not cancel."""
    xp = get_array_module(vectors)
    squares = vectors.take(plan.edges[0], axis=0) - vectors.take(plan.edges[1], axis=0)
    squares *= squares
    stiffness, mass = xp.stack([pencil.stiffness, pencil.mass]).astype(vectors.dtype) @ squares
    return stiffness / (pencil.node_mass.astype(vectors.dtype) @ (vectors * vectors) - mass)


def find_clusters(eigenvalues: Array) -> Array:
    """Return the (k, k) mask of the pairs of ascending `eigenvalues` that count as equal."""
    width = _CLUSTER_WIDTH * float(np.finfo(eigenvalues.dtype).eps) ** 0.5
    is_distinct = jnp.diff(eigenvalues) > width * (jnp.abs(eigenvalues[1:]) + width)
    labels = jnp.append(0, jnp.cumsum(is_distinct))
    return labels[:, None] == labels


def attach_derivatives(
    plan: GraphPlan, pencil: Pencil, eigenvalues: Array, vectors: Array, count: int
) -> Eigenpairs:
    """Return Λ and X as functions of `pencil`. Use only their first `count` columns.

    The span ends at the widest gap after those, so that it does not divide a cluster. Later
    columns become zero.
    """
    gaps = jnp.append(jnp.diff(eigenvalues[count - 1 :]), 0)
    is_kept = jnp.arange(len(eigenvalues)) < count + jnp.argmax(gaps)
    root = jnp.diag(eigenvalues), jnp.where(is_kept, vectors, 0)
    return implicit_root(_compute_residual, _solve_linearised, root, (plan, pencil))


def _apply_pencil(plan: GraphPlan, pencil: Pencil, vectors: Array) -> tuple[Array, Array]:
    """Return K `vectors` and M `vectors`."""
    first, second = plan.edges
    differences = vectors[first] - vectors[second]

    def apply_laplacian(weights: Array) -> Array:
        flux = weights[:, None] * differences
        return jnp.zeros_like(vectors).at[first].add(flux).at[second].add(-flux)

    weighted = pencil.node_mass[:, None] * vectors - apply_laplacian(pencil.mass)
    is_free = plan.is_free[:, None]
    return apply_laplacian(pencil.stiffness) * is_free, weighted * is_free


@jax.default_matmul_precision("highest")
def _compute_residual(root: Eigenpairs, args: tuple[GraphPlan, Pencil]) -> Eigenpairs:
    """Return Xᵀ M X / 2, which is constant, and K X - M X Λ."""
    matrix, vectors = root
    forces, weighted = _apply_pencil(*args, vectors)
    return vectors.T @ weighted / 2, forces - weighted @ matrix


@jax.default_matmul_precision("highest")
def _solve_linearised(
    root: Eigenpairs, args: tuple[GraphPlan, Pencil], rhs: Eigenpairs
) -> Eigenpairs:
    """Return -dΛ and -dX, where X does not rotate within a cluster."""
    (matrix, vectors), (gram_change, force_change) = root, rhs
    values, weighted = jnp.diagonal(matrix), _apply_pencil(*args, vectors)[1]
    is_equal, couplings = find_clusters(values), vectors.T @ force_change
    gaps = jnp.where(is_equal, 1, values[:, None] - values)
    inside = vectors @ jnp.where(is_equal, gram_change, couplings / gaps)

    def project_vectors(block: Array) -> Array:
        return block - vectors @ (weighted.T @ block)

    def project_forces(block: Array) -> Array:
        return block - weighted @ (vectors.T @ block)

    # K - λ M is definite outside the span of X. Within the span, the operator is M.
    @jax.default_matmul_precision("highest")
    def apply_shifted(block: Array) -> Array:
        forces, masses = _apply_pencil(*args, project_vectors(block))
        return project_forces(forces - masses * values) + weighted @ (weighted.T @ block)

    solve = build_operators(*lax.stop_gradient(args), vectors.dtype)[1]
    precondition = jax.default_matmul_precision("highest")(solve)
    outside = solve_by_cg(apply_shifted, project_forces(force_change), precondition).value
    return jnp.where(is_equal, -couplings, 0), inside + outside
