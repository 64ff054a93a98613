import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import make_lsq_spline
from scipy.linalg import null_space
from scipy.optimize import least_squares
from scipy.spatial import geometric_slerp

import geomjax as gj
from geomjax.stats import fit_bezier_spline
from tests.helpers.marks import mark_slow

TIMES = np.linspace(0, 1, 30) ** 1.2


@pytest.fixture
def directions(rng):
    """Noisy points on the sphere, along an arch."""
    curve = np.column_stack([np.cos(1.5 * TIMES), np.sin(1.5 * TIMES), 0.4 * np.sin(3 * TIMES)])
    points = rng.normal(curve, 0.03)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


@pytest.mark.parametrize("degree", [mark_slow(1), 3])
def test_euclidean_spline_equals_scipy_least_squares_spline(degree, rng):
    points, weights, years = rng.normal(size=(30, 2)), rng.uniform(0.5, 2, 30), 2000 + TIMES
    knots = 2000 + np.array([0, 0.2, 0.7, 1])
    solution = fit_bezier_spline(
        gj.Euclidean(2), points, years, weights, degree=degree, segments=knots
    )
    vector = np.repeat(knots, [degree + 1, *[max(degree - 1, 1)] * 2, degree + 1])
    expected = make_lsq_spline(years, points, vector, degree, np.sqrt(weights))
    new = np.linspace(1999.99, 2001.01, 17)
    assert_allclose(solution.value_or_raise().predict(new), expected(new), atol=1e-4)


@pytest.mark.parametrize("degree", [2, mark_slow(3)])
def test_closed_spline_equals_constrained_piecewise_polynomial(degree, rng):
    points, times = rng.normal(size=(30, 2)), 7 * TIMES  # more than two periods
    solution = fit_bezier_spline(
        gj.Euclidean(2), points, times, degree=degree, segments=3, period=3
    )
    orders, identity = np.arange(degree + 1), np.eye(3)
    jumps = [
        np.kron(identity, end) - np.kron(np.roll(identity, 1, axis=1), orders == derivative)
        for derivative, end in enumerate([orders**0, orders][:degree])
    ]
    monomials = identity[times.astype(int) % 3][:, :, None] * (times % 1)[:, None, None] ** orders
    basis = monomials.reshape(30, -1) @ null_space(np.vstack(jumps))
    expected = basis @ np.linalg.lstsq(basis, points)[0]
    assert_allclose(solution.value_or_raise().predict(times - 6), expected, atol=1e-4)


def test_spherical_spline_is_smooth_and_minimises_distances(directions):
    spline = fit_bezier_spline(
        gj.Sphere(3), directions, TIMES, degree=2, segments=2
    ).value_or_raise()

    def compute_errors(free):
        a, b, c, d = free.reshape(4, 3) / np.linalg.norm(free.reshape(4, 3), axis=1, keepdims=True)
        joint, errors = geometric_slerp(b, c, 0.5), []
        for time, point in zip(TIMES, directions, strict=True):
            (p, q, r), t = (
                ((a, b, joint), 2 * time) if time < 0.5 else ((joint, c, d), 2 * time - 1)
            )
            fitted = geometric_slerp(geometric_slerp(p, q, t), geometric_slerp(q, r, t), t)
            errors.append((point - fitted) / np.sinc(np.arccos(point @ fitted) / (2 * np.pi)))
        return np.ravel(errors)

    free = np.asarray(spline.control_points, float)[[0, 0, 1, 1], [0, 1, 1, 2]].ravel()
    assert_allclose(spline.residual_variance, np.sum(compute_errors(free) ** 2) / 30, rtol=1e-4)
    assert_allclose(
        spline.residual_variance, least_squares(compute_errors, free).cost / 15, rtol=1e-4
    )
    before, joint, after = np.asarray(spline.predict([0.499, 0.5, 0.501]))
    assert np.linalg.norm(after - 2 * joint + before) < 0.01 * np.linalg.norm(after - joint)
    stopped = fit_bezier_spline(gj.Sphere(3), directions, TIMES, degree=2, segments=2, max_steps=1)
    assert not stopped.converged


@pytest.mark.slow
def test_degree_one_equals_geodesic_regression(directions):
    manifold = gj.Sphere(3)
    spline = fit_bezier_spline(manifold, directions, TIMES, degree=1).value_or_raise()
    trend = gj.geodesic_regression(manifold, directions, TIMES).value_or_raise()
    assert_allclose(spline.r_squared, trend.r_squared, atol=1e-5)
    assert_allclose(spline.predict(TIMES), trend.predict(TIMES), atol=1e-4)


@pytest.mark.slow
def test_gradient_equals_least_squares_weights():
    def predict(values):
        return fit_bezier_spline(gj.Euclidean(), values, TIMES, degree=2).value.predict(0.4)

    expected = np.vander([0.4], 3) @ np.linalg.pinv(np.vander(TIMES, 3))
    assert_allclose(jax.jit(jax.grad(predict))(np.sin(TIMES)), expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segments": 20}, "do not determine the 42 free control points"),
        ({"degree": 0}, "degree must be an integer >= 1"),
        ({"segments": [0, 1, 0.5]}, "increasing knots"),
        ({"segments": [0, 1], "period": 2}, "must span the period 2"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(gj.InputError, match=message):
        fit_bezier_spline(gj.Euclidean(), TIMES, TIMES, **options)
