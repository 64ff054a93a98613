"""First and second derivatives of distances and decoding, against finite differences."""

import pytest

import geomjax as gj
from geomjax.batching import get_item
from tests.helpers.oracle import assert_derivatives, perturb_space


@pytest.mark.slow
def test_distance_and_decode_derivatives(space_type, x64, femurs):
    """Differentiate in the reference, the metric and the shapes. One shape is the reference."""

    def compute_outputs(space, x):
        space = perturb_space(space, x[0])
        space_manifold, points = space.manifold, space.encode(x[1:])
        p, q = get_item(points, 0), get_item(points, 1)
        return space_manifold.dist(p, q), space.decode(
            get_item(space_manifold.geodesic(p, q, 0.5), None)
        )

    twice = ["forward"] if space_type is gj.GLCoordinates else ["forward", "reverse"]
    assert_derivatives(
        compute_outputs, femurs.vertices[[0, 0, 1]], space_type(femurs[0]), step=1e-4, twice=twice
    )
