"""The outlines that connect landmarks."""

import numpy as np

from geomjax.mesh.processing.outlines import find_outline_edges


def test_outline_edges_follow_curves_in_any_order():
    t = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    ring = np.column_stack([np.cos(t), np.sin(t)])
    assert len(find_outline_edges(ring)) == 40
    assert len(find_outline_edges(np.vstack([ring[:20], ring[:20] + 5]))) == 38  # two open curves
    shuffled = np.random.default_rng(0).permutation(40)
    for points in ring[shuffled], np.pad(ring, [(0, 0), (0, 1)])[shuffled]:
        assert set(np.diff(shuffled[find_outline_edges(points)]).ravel() % 40) <= {1, 39}
