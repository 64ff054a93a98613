"""Alignment of surfaces without correspondence."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.marks import mark_slow


@pytest.mark.parametrize("scale", [1, mark_slow(1000)])
def test_align_surface_recovers_any_pose(femurs, scale):
    target, remeshed = femurs[0], gj.remesh(femurs[0], 400)
    for rotation in Rotation.random(4, rng=0):
        moving = remeshed.with_vertices(scale * rotation.apply(remeshed.vertices) + 500)
        result = gj.align_surface(moving, target, scale=scale != 1)
        assert np.abs(result.vertices - remeshed.vertices).max() < 0.02 * np.ptp(target.vertices)
        transformed = result.scale * moving.vertices @ result.rotation.T + result.translation
        assert_allclose(transformed, result.vertices)
