"""Weighted graph Laplacians and their preconditioners."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from geomjax._core.compilation import CachedProgram
from geomjax._core.module import Module
from geomjax.linalg.algebra import Vec3
from geomjax.solvers import Solution
from geomjax.solvers.conjugate_gradients import inner, solve_by_cg
from geomjax.sparse.dissection import Blocks, dissect
from geomjax.sparse.factorisation import BlockFactor
from geomjax.sparse.graph import build_adjacency, find_components
from geomjax.sparse.segment_sum import SegmentSum, put_gather_indices, put_indices, take

_ROUNDING_MULTIPLE = 8  # of eps; a direct solve leaves about 3 in each unknown


class GraphLaplacian(Module):
    """(L x)ᵢ = Σⱼ wᵢⱼ (xᵢ - xⱼ), plus xᵢ at the first node of each component.

    The extra term makes L definite. It changes no solution whose right-hand side sums to zero on
    each component, other than by choosing the constant. Fields are (3, nodes) arrays.

    The weights given here are factorised into the preconditioner. It remains valid after
    `with_weights`, but a solve needs more iterations the more the weights differ.
    """

    edges: Array
    weights: Array
    ends: SegmentSum  # the 2 E ends of edges, by node
    column_nodes: Array  # the node of each column of the table of `ends`
    neighbours: Array  # the node at the opposite end of each table entry
    weight_table: Array  # the weight of each table entry
    pinned: Array
    factorised_table: Array  # the `weight_table` of `factor`
    plan: list[Blocks]
    factor: BlockFactor

    def __init__(self, edges: np.ndarray, n_nodes: int, weights: np.ndarray):
        self.edges, self.weights = put_indices(edges), jax.device_put(weights)
        self.ends = SegmentSum(edges, n_nodes)
        self.column_nodes = put_gather_indices(
            np.concatenate([np.arange(n_nodes), self.ends.spill_owners])
        )
        self.neighbours = put_gather_indices(edges[::-1].ravel()[self.ends.items])
        self.weight_table = _arrange_weights(self.ends, self.weights)
        self.pinned = jax.device_put(
            np.isin(np.arange(n_nodes), find_components(edges, n_nodes)[1])
        )
        self.plan = jax.tree.map(put_indices, dissect(edges, n_nodes))
        self.factorised_table, self.factor = self.weight_table, self._factorise()

    def with_weights(self, weights: Array) -> GraphLaplacian:
        """Replace the weights and keep the preconditioner. This is traceable."""
        return eqx.tree_at(
            lambda g: (g.weights, g.weight_table),
            self,
            (weights, _arrange_weights(self.ends, weights)),
        )

    def refactored(self) -> GraphLaplacian:
        """Recompute the preconditioner for the current weights, on the host."""
        return eqx.tree_at(
            lambda g: (g.factorised_table, g.factor), self, (self.weight_table, self._factorise())
        )

    def apply(self, field: Array) -> Array:
        """Return L field."""
        rows = Vec3.from_array(field)
        # Take differences first, because degree · x - Σ w x would cancel.
        differences = take(rows, self.column_nodes) - take(rows, self.neighbours)
        sums = self.ends.sum_arranged(differences * self.weight_table).to_array()
        return sums + jnp.where(self.pinned, field, 0)

    def precondition(self, field: Array) -> Array:
        """Return L⁻¹ field, for the weights that were factorised."""
        return lax.stop_gradient(self.factor)(field)

    def solve(self, rhs: Array) -> Solution[Array]:
        """Return L⁻¹ `rhs` for the current weights, by conjugate gradients."""
        table, factorised = lax.stop_gradient((self.weight_table, self.factorised_table))
        diagonal = self.ends.sum_arranged(table) + self.pinned
        change = self.ends.sum_arranged(jnp.abs(table - factorised)) / diagonal
        staleness = jnp.sqrt(inner(change, change) / len(change))

        def estimate_error(x: Array, residual: Array) -> Array:
            # After a direct solve, a Jacobi step is only rounding error. That misses smooth errors,
            # which come from changed weights and have the relative size of their change.
            step = residual / diagonal
            relative_step = jnp.sqrt(inner(step, step) / inner(x, x))
            is_rounding_error = relative_step <= _ROUNDING_MULTIPLE * jnp.finfo(x.dtype).eps
            return jnp.where(is_rounding_error, relative_step + staleness, jnp.inf)

        return solve_by_cg(self.apply, rhs, self.precondition, estimate_error=estimate_error)

    def _factorise(self) -> BlockFactor:
        edges, weights, pinned, plan = jax.device_get(
            (self.edges, self.weights, self.pinned, self.plan)
        )
        coupling = build_adjacency(edges, len(pinned), weights.astype(float))
        matrix = sparse.diags_array(coupling.sum(axis=1) + pinned) - coupling
        return BlockFactor(matrix.tocoo(), plan)


@CachedProgram
def _arrange_weights(ends: SegmentSum, weights: Array) -> Array:
    return ends.arrange(jnp.tile(weights, 2))
