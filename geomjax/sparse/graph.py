"""Graph connectivity on the host."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph


def build_adjacency(
    edges: np.ndarray, n_nodes: int, weights: np.ndarray | None = None
) -> sparse.coo_array:
    """Return the symmetric adjacency matrix of a graph with (2, E) `edges`."""
    weights = np.ones(edges.shape[1]) if weights is None else weights
    entries = np.tile(weights, 2), (edges.ravel(), edges[::-1].ravel())
    return sparse.coo_array(entries, shape=(n_nodes, n_nodes))


def find_components(edges: np.ndarray, n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the connected component of each node, and the first node of each component."""
    _, labels = csgraph.connected_components(build_adjacency(edges, n_nodes), directed=False)
    return labels, np.unique(labels, return_index=True)[1]
