"""Nested dissection of a graph, on the host: the order in which to eliminate its nodes."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from geomjax.sparse.graph import build_adjacency

_MAX_LEAF_SIZE = 48  # nodes in a subgraph that is factorised as one dense block
_CUTS_PER_STAGE = 3  # bisection levels merged into one stage; more gives fewer, larger products
_SMOOTHING_STEPS = 8  # neighbour averages of the hop counts, which break ties and straighten cuts


class Blocks(NamedTuple):
    """One stage: independent blocks, one per row, as node indices padded with -1."""

    interior: np.ndarray  # the nodes that the block eliminates
    boundary: np.ndarray  # the nodes of later stages that it is coupled to


def dissect(edges: np.ndarray, node_count: int) -> list[Blocks]:
    """Split a graph with (2, E) `edges` into stages, from the leaves to the top separators.

    Only connectivity is used. Meshes in correspondence therefore get tables of equal sizes, and
    share compiled programs.
    """
    depth = max(int(np.ceil(np.log2(node_count / _MAX_LEAF_SIZE))), 0)
    source, target = build_adjacency(edges, node_count).tocsr().nonzero()  # sorted by source
    path = np.zeros(node_count, int)  # the side taken at each cut, one bit per cut
    level = np.full(node_count, depth)  # the cut at which the node becomes a separator
    for cut in range(depth):
        is_unassigned = level == depth
        is_active = is_unassigned[source] & is_unassigned[target]
        i, j = source[is_active], target[is_active]
        row_starts = np.append(0, np.bincount(i, minlength=node_count).cumsum()).astype(j.dtype)
        graph = sparse.csr_array((np.ones(len(i)), j, row_starts), shape=(node_count, node_count))
        rank = _rank_along_subgraphs(graph, path, np.flatnonzero(is_unassigned))
        size = np.bincount(path[is_unassigned], minlength=2**cut)
        # The separator is taken from the first side, so enlarge that by half of a trial separator.
        for _ in range(2):
            side = (2 * rank >= size[path]).astype(int)
            separator = np.flatnonzero((graph @ side > 0) & (side == 0))
            size = size + np.bincount(path[separator], minlength=2**cut)
        path = 2 * path + side
        level[separator] = cut

    stages, is_eliminated = [], np.zeros(node_count, bool)
    for stage_level in [*range(depth, 0, -_CUTS_PER_STAGE), 0]:
        nodes = np.flatnonzero((level >= stage_level) & ~is_eliminated)
        is_eliminated[nodes] = True
        block = path >> (depth - stage_level)
        is_outgoing = is_eliminated[source] & ~is_eliminated[target]
        coupled = np.unique(block[source[is_outgoing]] * node_count + target[is_outgoing])
        interior = _build_padded_table(block[nodes], nodes, 2**stage_level)
        boundary = _build_padded_table(coupled // node_count, coupled % node_count, 2**stage_level)
        if len(nodes):
            stages.append(Blocks(interior, boundary))
    return stages


def number_slots(plan: list[Blocks]) -> tuple[np.ndarray, np.ndarray]:
    """Return the node of each slot of the interiors, or -1 for padding, and each node's slot."""
    nodes = np.concatenate([blocks.interior.ravel() for blocks in plan])
    return nodes, np.argsort(nodes)[np.count_nonzero(nodes < 0) :]


def _rank_along_subgraphs(
    graph: sparse.csr_array, subgraph: np.ndarray, nodes: np.ndarray
) -> np.ndarray:
    """Return the rank of each of `nodes` along the longest direction of its subgraph."""
    component_count, component = csgraph.connected_components(graph, connection="strong")

    def compute_distance_from_farthest(distance: np.ndarray) -> np.ndarray:
        farthest = np.zeros(component_count, int)
        np.maximum.at(farthest, component, distance * len(component) + np.arange(len(component)))
        return csgraph.dijkstra(graph, indices=farthest % len(component), min_only=True).astype(int)

    from_start = compute_distance_from_farthest(
        compute_distance_from_farthest(np.zeros_like(component))
    )
    position = (from_start - compute_distance_from_farthest(from_start)).astype(float)
    degree = np.diff(graph.indptr)
    for _ in range(_SMOOTHING_STEPS):
        position = (position + graph @ position) / (1 + degree)

    order = np.lexsort((position[nodes], component[nodes], subgraph[nodes]))
    rank = np.zeros(len(subgraph), int)
    rank[nodes[order]] = _rank_within_groups(subgraph[nodes[order]])
    return rank


def _rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return the index of each entry within its run of equal sorted `groups`."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _build_padded_table(row: np.ndarray, values: np.ndarray, row_count: int) -> np.ndarray:
    order = np.argsort(row, kind="stable")
    table = np.full((row_count, np.bincount(row, minlength=1).max()), -1)
    table[row[order], _rank_within_groups(row[order])] = values[order]
    return table
