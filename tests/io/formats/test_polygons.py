"""Triangulation of polygons."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from geomjax.io.formats.polygons import split_polygons


@given(st.lists(st.permutations(range(9)).flatmap(lambda p: st.integers(4, 9).map(lambda n: p[:n])),
                min_size=1, max_size=4), st.integers(0, 8))  # fmt: skip
def test_triangulation_ignores_first_corner_and_winding(polygons, start):
    def triangulate(polygons):
        split = split_polygons(np.concatenate(polygons), np.array([*map(len, polygons)]))
        return sorted(map(sorted, split.tolist()))

    assert triangulate(polygons) == triangulate([np.roll(p, start)[::-1] for p in polygons])
    assert len(triangulate(polygons)) == sum(len(p) - 2 for p in polygons)
