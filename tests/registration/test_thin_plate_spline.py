import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import RBFInterpolator

import geomjax as gj
from geomjax.registration.thin_plate_spline import compute_spline_weights


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(("dimension", "kernel"), [(2, "thin_plate_spline"), (3, "linear")])
def test_spline_matches_scipy_in_any_unit(dimension, kernel, smoothing, rng):
    controls, points, values = rng.normal(size=(3, 12, dimension))
    controls /= np.sqrt(controls.var(axis=0).sum())
    expected = RBFInterpolator(controls, values, None, smoothing, kernel, degree=1)(points)
    weights = compute_spline_weights(1e3 * controls + 1e5, 1e3 * points + 1e5, smoothing)
    assert_allclose(weights @ values, expected, atol=1e-8)


def test_spline_interpolates_coplanar_control_points(rng):
    controls = rng.normal(size=(8, 3)) * [1, 1, 0]
    assert_allclose(compute_spline_weights(controls, controls), np.eye(8), atol=1e-9)
    with pytest.raises(gj.InputError, match="coincide"):
        compute_spline_weights(np.ones((4, 2)), np.ones((1, 2)))
