"""Harmonic extension and spatial correlation of values that are known on part of a mesh."""

import jax.numpy as jnp
from jax import Array

from geomjax.mesh.operators.laplacian import Laplacian
from geomjax.solvers import Solution, cg


def extend_harmonically(values: Array, known: Array, cells: Array) -> Solution[Array]:
    """Replace each row of (V, d) `values` that is not `known` by the mean over its incident cells.

    A connected component with no known vertex gets zeros.
    """
    is_free, values = ~known[:, None], values * known[:, None]
    if not len(cells):
        return Solution.exact(values)
    laplacian = Laplacian(cells, 1 / cells.shape[1], len(values))

    def apply_dirichlet_operator(x: Array) -> Array:
        return jnp.where(is_free, laplacian.apply(x * is_free), x)

    rhs = -laplacian.apply(values) * is_free
    solution = cg(apply_dirichlet_operator, rhs, max_steps=len(values))
    return solution.with_value(values + solution.value * is_free)


def estimate_correlation_size(values: Array, known: Array, cells: Array) -> Array:
    """Estimate the vertex count of a correlated region, from the correlation ρ across edges.

    The correlation function exp(-r²/ℓ²) has the integral π ℓ², which covers about 3.6/(1 - ρ)
    vertices of a regular triangulation.
    """
    neighbours = jnp.roll(cells, 1, axis=1)
    is_edge_known = (known[cells] * known[neighbours])[..., None]
    a, b = values[cells] * is_edge_known, values[neighbours] * is_edge_known
    products, differences = jnp.maximum(2 * jnp.sum(a * b), 0), jnp.sum((a - b) ** 2)
    return 1 + 3.6 * products / jnp.where(differences > 0, differences, 1)
