"""A graph's stiffness and mass matrices K and M, as operators on many columns at once.

The inverse of K + M is the nested dissection that also preconditions `GraphLaplacian`. Concrete
operands are processed by NumPy, because a compiled program would serve only one connectivity.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from geomjax.batching.modes import get_array_module
from geomjax.sparse.dissection import dissect, number_slots
from geomjax.sparse.multifrontal import Fronts, eliminate_blocks, plan_fronts
from geomjax.sparse.products import Operator, Pattern, build_pattern, build_product, sum_by_index


class _Stage(NamedTuple):
    boundary: np.ndarray  # the indices of each block's boundary among the slots of later stages
    updates: Pattern  # adds the blocks' contributions to those slots


class GraphPlan(NamedTuple):
    """All that the solver derives from a graph. Nodes that are not free are held at zero."""

    edges: np.ndarray
    is_free: np.ndarray
    pattern: Pattern  # of the diagonal, the edges and the reversed edges
    fronts: list[Fronts]
    stages: list[_Stage]
    slot_nodes: np.ndarray
    node_slots: np.ndarray


class Pencil(NamedTuple):
    """K is the Laplacian with the weights `stiffness`. M has the entries `mass` on the edges."""

    stiffness: Any
    mass: Any
    node_mass: Any  # the row sums of M


def plan_graph(edges: np.ndarray, is_free: np.ndarray) -> GraphPlan:
    """Prepare the solves for any weights on the (2, E) `edges`."""
    indices = np.arange(len(is_free))
    rows, columns = np.hstack([[indices, indices], edges, edges[::-1]])
    pattern, blocks = build_pattern(rows, columns, len(indices)), dissect(edges, len(indices))
    nodes, slots = number_slots(blocks)
    stages, start = [], 0
    for interior, boundary in blocks:
        start += interior.size
        coupled = np.where(boundary < 0, -1, slots[boundary] - start)
        targets = np.hstack([np.full_like(interior, -1), coupled]).ravel()
        sources = np.flatnonzero(targets >= 0)
        updates = build_pattern(targets[sources], sources, len(nodes) - start)
        stages.append(_Stage(np.maximum(coupled, 0), updates))
    fronts = plan_fronts(pattern.rows, pattern.columns, blocks)
    return GraphPlan(edges, is_free, pattern, fronts, stages, np.maximum(nodes, 0), slots)


def build_operators(plan: GraphPlan, pencil: Pencil, dtype: Any) -> tuple[Operator, Operator]:
    """Return the products with M and with (K + M)⁻¹, for (nodes, columns) arrays."""
    xp, pattern = get_array_module(pencil), plan.pattern
    is_kept = plan.is_free[pattern.rows] & plan.is_free[pattern.columns]

    def assemble_entries(row_sums: Any, entries: Any) -> Any:
        entries = xp.tile(entries, 2)
        diagonal = row_sums - sum_by_index(plan.edges.ravel(), entries, len(row_sums))
        return xp.concatenate([diagonal, entries])[pattern.order]

    mass = xp.where(is_kept, assemble_entries(pencil.node_mass, pencil.mass), 0).astype(dtype)
    shifted = assemble_entries(pencil.node_mass, pencil.mass - pencil.stiffness)
    shifted = xp.where(is_kept, shifted, pattern.rows == pattern.columns)
    factors = [x.astype(dtype) for x in eliminate_blocks(plan.fronts, shifted)]
    updates = [
        build_product(x.updates, xp.ones(len(x.updates.rows), dtype), len(y) * y.shape[2])
        for x, y in zip(plan.stages, factors, strict=True)
    ]
    return build_product(pattern, mass, len(plan.is_free)), partial(
        _apply_inverse, plan, factors, updates
    )


def _apply_inverse(plan: GraphPlan, factors: list[Any], updates: list[Operator], block: Any) -> Any:
    """Apply the inverse by forward and backward substitution."""
    xp, column_count = get_array_module(block), block.shape[1]
    remainder, interiors = block.take(plan.slot_nodes, axis=0), []
    for factor, sum_updates in zip(factors, updates, strict=True):
        block_count, size, _ = factor.shape
        interior, remainder = remainder[: block_count * size], remainder[block_count * size :]
        solved = factor.mT @ interior.reshape(block_count, size, column_count)
        interiors.append(solved[:, :size])
        if len(remainder):
            remainder += sum_updates(solved.reshape(-1, column_count))
    for stage, factor, interior in reversed([*zip(plan.stages, factors, interiors, strict=True)]):
        if len(remainder):
            boundary = remainder.take(stage.boundary, axis=0)
            interior = interior + factor[:, :, factor.shape[1] :] @ boundary
        remainder = xp.concatenate([interior.reshape(-1, column_count), remainder])
    return remainder.take(plan.node_slots, axis=0)
