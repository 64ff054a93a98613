"""Kernel sums, currents and varifolds, geodesic shooting, matching and the atlas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trimesh
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from scipy.special import ive

import geomjax as gj
from geomjax.registration.lddmm import kernel_sums
from tests.helpers.marks import mark_slow
from tests.helpers.rounding import assert_within_rounding

pytestmark = pytest.mark.optimised


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_kernel(x, y, width):
    return np.exp(-cdist(x, y, "sqeuclidean") / width**2)


def build_ellipse(a, b, n):
    t = np.linspace(0, 2 * np.pi, n)
    return np.column_stack([a * np.cos(t), b * np.sin(t)])


def build_sphere(radius, subdivisions=3):
    sphere = trimesh.creation.icosphere(subdivisions, radius)
    return gj.Mesh(sphere.vertices, sphere.faces)


@pytest.mark.parametrize("order", [1, mark_slow(2)])
def test_gaussian_sum_and_derivatives_match_reference(x64, rng, monkeypatch, order):
    monkeypatch.setattr(kernel_sums, "_CPU_PAIRS", 1)  # several blocks, the last one padded
    x, y, values = rng.normal(size=(71, 3)), rng.normal(size=(13, 3)), rng.normal(size=(13, 2))
    assert_within_rounding(gj.gaussian_sum(x, y, values, 0.8), compute_kernel(x, y, 0.8) @ values)
    assert gj.gaussian_sum(x, y, values[:, 0], 0.8).shape == (71,)
    check_grads(jax.jit(gj.gaussian_sum), (x, y, values, 0.8), order=order, eps=1e-5)
    check_grads(lambda v: gj.gaussian_sum(x, y, v, 0.8), (values,), order=1)


def test_narrow_kernel_is_accurate_and_gradient_memory_is_linear(rng):
    x = rng.uniform(0, 100, (3000, 3)).astype("f4")
    y = x + rng.normal(0, 0.3, x.shape).astype("f4")
    expected = compute_kernel(x, y, 0.5).sum(axis=1)
    assert_allclose(gj.gaussian_sum(x, y, np.ones(3000, "f4"), 0.5), expected, atol=5e-5)
    compute_gradients = jax.jit(jax.grad(lambda *a: gj.gaussian_sum(*a, 1.0).sum(), (0, 1, 2)))
    large = [jax.ShapeDtypeStruct((50_000, 3), "f4")] * 3
    assert compute_gradients.lower(*large).compile().memory_analysis().temp_size_in_bytes < 1e8


def test_distances_of_concentric_shapes_match_closed_form(x64):
    def compute_circle_product(a, b, order):  # ∮∮ exp(−r²) cos(order · angle)
        return 4 * np.pi**2 * a * b * np.exp(-((a - b) ** 2)) * ive(order, 2 * a * b)

    def compute_squared_distance(product):
        return product(1, 1) + product(1.5, 1.5) - 2 * product(1, 1.5)

    inner, outer = build_ellipse(1, 1, 400), build_ellipse(1.5, 1.5, 300)
    current = gj.current_distance(inner, outer, 1, squared=True)
    assert_allclose(
        current, compute_squared_distance(lambda a, b: compute_circle_product(a, b, 1)), rtol=1e-3
    )
    varifold = compute_squared_distance(
        lambda a, b: (compute_circle_product(a, b, 0) + compute_circle_product(a, b, 2)) / 2
    )
    assert_allclose(gj.varifold_distance(inner, outer[::-1], 1) ** 2, varifold, rtol=1e-3)
    assert gj.current_distance(inner, outer[::-1], 1, squared=True) > 5 * current

    def compute_sphere_product(a, b, power):
        t, weights = np.polynomial.legendre.leggauss(40)
        return (
            8 * (np.pi * a * b) ** 2 * weights @ (t**power * np.exp(2 * a * b * t - a * a - b * b))
        )

    for distance, power in (gj.current_distance, 1), (gj.varifold_distance, 2):
        expected = compute_squared_distance(
            lambda a, b, power=power: compute_sphere_product(a, b, power)
        )
        assert_allclose(
            distance(build_sphere(1), build_sphere(1.5), 1, squared=True), expected, rtol=0.02
        )


@pytest.mark.parametrize("distance", [gj.varifold_distance, mark_slow(gj.current_distance)])
def test_distance_gradients_match_finite_differences(x64, rng, distance):
    a, b = build_sphere(1, 0), build_sphere(1.2, 1)
    deformed = a.vertices + 0.1 * rng.normal(size=(12, 3))
    check_grads(lambda x: distance((x, a.faces), b, 0.7), (deformed,), order=1)
    at_zero = jax.grad(lambda x: distance(a.with_vertices(x), a, 0.7, squared=True))(a.vertices)
    assert_within_rounding(at_zero, 0, 1)


def test_shooting_solves_hamiltons_equations(x64, rng):
    q, p, x = rng.normal(size=(5, 2)), 0.6 * rng.normal(size=(5, 2)), rng.normal(size=(30, 2))

    def compute_rates(_, state):
        q, p, x = np.split(state.reshape(-1, 2), [5, 10])
        k = compute_kernel(q, q, 1.2)
        force = np.einsum("ij,ijd->id", k * (p @ p.T), q[:, None] - q) * 2 / 1.2**2
        return np.vstack([k @ p, force, compute_kernel(x, q, 1.2) @ p]).ravel()

    expected = solve_ivp(
        compute_rates, (0, 1), np.vstack([q, p, x]).ravel(), rtol=1e-10, atol=1e-12
    )
    end = expected.y[20:, -1].reshape(-1, 2)
    deformation = gj.Deformation(q, p, 1.2)
    errors = [np.abs(gj.Deformation(q, p, 1.2, steps)(x) - end).max() for steps in (10, 100)]
    assert errors[1] < errors[0] / 80 < 1e-4  # second-order convergence
    assert_allclose(deformation.energy, np.sum(p * (compute_kernel(q, q, 1.2) @ p)))
    assert_allclose(deformation.inverse(deformation(x, 0.8), 0.8), x, atol=1e-6)
    assert np.isnan(gj.Deformation(q, 10 * p, 1.2, steps=1).inverse(x)).any()
    check_grads(lambda p: gj.Deformation(q, p, 1.2)(x), (p,), order=1)


@pytest.mark.parametrize("kind", ["varifold", mark_slow("current")])
def test_match_maps_circle_to_ellipse(kind):
    circle = 500 + 10 * build_ellipse(1, 1, 60)
    solution = gj.match(
        circle, 500 + 10 * build_ellipse(1.4, 0.7, 83), kind=kind, control_points=12
    )
    assert solution.converged
    deformed = (solution.value(circle) - 500) / 10
    assert_allclose(np.linalg.norm(deformed / np.array([1.4, 0.7]), axis=1), 1, atol=0.04)


def test_match_recovers_true_control_points(rng):
    x = rng.uniform(-1, 1, (200, 2))
    q = np.array([[-0.45, 0.33], [0.52, -0.27]])
    y = np.asarray(gj.Deformation(q, [[0.2, 0.1], [0, -0.25]], 0.5)(x))
    options = {
        "kind": "landmarks",
        "control_points": 20,
        "width": 0.5,
        "stiffness": 1e-4,
        "keep": 2,
    }
    fixed, optimised = (gj.match(x, y, **options, move=move) for move in (False, True))
    assert fixed.converged & optimised.converged
    assert cdist(q, optimised.value.control_points).min(axis=1).max() < 0.02
    assert np.abs(optimised.value(x) - y).max() < 0.2 * np.abs(fixed.value(x) - y).max()


@pytest.mark.slow
def test_atlas_is_unbiased_and_momenta_support_statistics(rng):
    base, t = build_ellipse(2, 1, 41)[:40], np.linspace(-1, 1, 12)
    q, direction = base[::10], np.array([[0.3, 0], [0, 0.3], [-0.3, 0], [0, 0.3]])
    shapes = [
        gj.Deformation(q, s * direction + 0.02 * rng.normal(size=(4, 2)), 1.5)(base) for s in t
    ]
    rotations = Rotation.from_rotvec(np.outer(rng.uniform(0, 6, 12), [0, 0, 1])).as_matrix()[
        :, :2, :2
    ]
    cohort = gj.Cohort(np.array(shapes) @ rotations + rng.normal(size=(12, 1, 2)))
    solution = gj.fit_deformation_atlas(cohort, control_points=10, stiffness=1e-3)
    atlas = solution.value_or_raise()
    points, manifold = atlas.points, atlas.manifold

    assert np.linalg.norm(points.mean(axis=0)) < 0.03 * np.linalg.norm(points[0])
    assert gj.procrustes_distance(atlas.template.vertices, base) < 0.01
    assert_allclose(atlas.deformation(points[0]).energy, jnp.sum(points[0] ** 2), rtol=1e-3)
    assert gj.procrustes_distance(atlas.shape(points[0]), cohort.vertices[0]) < 0.005
    pca = gj.tangent_pca(manifold, points, n_modes=2)
    assert abs(np.corrcoef(pca.scores(points)[:, 0], t)[0, 1]) > 0.99
    assert gj.geodesic_regression(manifold, points, t).value.r_squared > 0.9
    assert gj.classify(points, t > 0, repeats=5).accuracies[-1].mean() > 0.7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: gj.gaussian_sum(np.ones((2, 3)), np.ones((2, 2)), np.ones(2), 1),
            "x, y and values must have",
        ),
        (lambda: gj.varifold_distance(build_sphere(1), build_ellipse(1, 1, 9), 1), "two surfaces"),
        (lambda: gj.varifold_distance(build_sphere(1), build_sphere(1), 0), "width"),
        (lambda: gj.current_distance((np.eye(3), [[0, 3]]), np.eye(3), 1), "from 0 to 2"),
        (lambda: gj.Deformation(np.eye(3), np.eye(3), 1)(np.eye(2)), "points of shape"),
        (lambda: gj.match(np.eye(3), np.eye(3), kind="icp"), "kind must be"),
        (lambda: gj.match(np.eye(3), np.eye(3)[:2], kind="landmarks"), "landmarks of shape"),
        (lambda: gj.match(np.eye(3), np.eye(3), keep=9), "from 1 to 3"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(gj.InputError, match=message):
        call()
