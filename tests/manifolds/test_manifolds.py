"""One conformance suite for every manifold, then each against its closed forms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.manifolds.kendall import Configurations
from tests.helpers.oracle import apply_symmetric_function, compile_quickly, compute_spd_distance
from tests.helpers.rounding import assert_within_rounding

MANIFOLDS = {
    "euclidean": lambda: gj.Euclidean(2, 3),
    "so3": gj.SO3,
    "spd2": lambda: gj.SPD(2),
    "spd3": lambda: gj.SPD(3),
    "affine2": lambda: gj.AffineInvariantSPD(2),
    "cholesky2": lambda: gj.LogCholeskySPD(2),
    "gl3": lambda: gj.GL3(2.0, 1.5, 3.0),
    "se3": lambda: gj.SE3(0.7),
    "sphere": lambda: gj.Sphere(4),
    "kendall2": lambda: gj.KendallManifold(6, 2),
    "kendall3": lambda: gj.KendallManifold(9, 3),
    "size and shape 2": lambda: gj.SizeAndShapeManifold(6, 2),
    "size and shape 3": lambda: gj.SizeAndShapeManifold(9, 3),
    "power": lambda: gj.Power(gj.SO3(), [0.5, 1.0, 3.0]),
    "product": lambda: gj.Product(
        [gj.SO3(), gj.Power(gj.SPD(2), [2.0, 0.7]), gj.Euclidean(2)], [2.0, 0.5, 1.0]
    ),
    "power of product": lambda: gj.Power(gj.Product([gj.SO3(), gj.Euclidean(1)]), [0.5, 2.0]),
}
# Hypothesis draws integers from the constants of the imported modules, which vary between runs.
seeds = given(seed=st.sampled_from(range(20)))


def generate_rigid_matrix(rng):
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([Rotation.random(None, rng).as_matrix(), rng.normal(size=3)])
    return matrix


def generate_point(manifold, rng):
    match manifold:
        case gj.Euclidean():
            return jnp.asarray(rng.normal(size=manifold.shape))
        case gj.Sphere():
            x = rng.normal(size=manifold.shape)
            return jnp.asarray(x / np.linalg.norm(x))
        case Configurations():
            return manifold.from_matrix(
                jnp.asarray(rng.normal(size=(manifold.n_landmarks, manifold.n_axes)))
            )
        case gj.SO3():
            return manifold.from_matrix(Rotation.random(None, rng).as_matrix())
        case gj.SE3():
            return manifold.from_matrix(generate_rigid_matrix(rng))
        case gj.SPD():
            a = rng.normal(size=(manifold.n, 2 * manifold.n))
            return manifold.from_matrix(a @ a.T)
        case gj.AffineInvariantSPD() | gj.LogCholeskySPD() | gj.GL3():
            a = expm(0.3 * rng.normal(size=(3, 3)))
            return manifold.from_matrix(
                a if isinstance(manifold, gj.GL3) else (a @ a.T)[: manifold.n, : manifold.n]
            )
        case gj.Power():
            return jax.tree.map(
                lambda *x: np.stack(x),
                *(generate_point(manifold.atom, rng) for _ in manifold.weights),
            )
        case gj.Product():
            return tuple(generate_point(factor, rng) for factor in manifold.factors)


def sample_point_and_vectors(manifold, seed):
    """A point, and three tangent vectors within the injectivity radius, some of them tiny."""
    rng = np.random.default_rng(seed)
    vectors, p = rng.normal(size=(3, manifold.dim)), generate_point(manifold, rng)
    vectors = np.array([manifold.to_tangent(p, jnp.asarray(v)) for v in vectors], float)
    # These work on the matrices themselves, whose condition grows exponentially with distance.
    radius = (
        0.6 if isinstance(manifold, gj.AffineInvariantSPD | gj.LogCholeskySPD | gj.GL3) else 2.5
    )
    radius = 0.4 if isinstance(manifold, Configurations) else radius
    vectors *= rng.choice([1e-4, 0.3, radius], (3, 1)) / np.linalg.norm(
        vectors, axis=1, keepdims=True
    )
    return p, *map(jnp.asarray, vectors)


@pytest.fixture(params=MANIFOLDS)
def manifold(request, dtype):
    return MANIFOLDS[request.param]()


@pytest.fixture
def assert_close(dtype):
    return partial(assert_allclose, rtol=0, atol=200 * np.finfo(dtype).eps)


@seeds
def test_log_inverts_exp(manifold, assert_close, dtype, seed):
    p, v, *_ = sample_point_and_vectors(manifold, seed)
    recovered = manifold.log(p, manifold.exp(p, v))
    assert (recovered.shape, recovered.dtype) == ((manifold.dim,), dtype)
    assert_close(recovered, v)


@seeds
def test_exp_inverts_log_between_any_points(manifold, assert_close, seed):
    p, q = (
        sample_point_and_vectors(manifold, seed)[0],
        sample_point_and_vectors(manifold, seed + 1)[0],
    )
    assert_close(manifold.dist(manifold.exp(p, manifold.log(p, q)), q), 0)


@seeds
def test_distance_is_a_metric_and_the_length_of_the_log(manifold, assert_close, seed):
    p, q, r = (sample_point_and_vectors(manifold, seed + i)[0] for i in range(3))
    v = manifold.log(p, q)
    assert_close(manifold.dist(p, p), 0)
    assert_close(manifold.dist(p, q), manifold.dist(q, p))
    assert_close(manifold.dist(p, q), np.sqrt(manifold.inner(p, v, v)))
    assert_close(manifold.dist(p, q), np.linalg.norm(v))
    assert (
        isinstance(manifold, gj.LieGroup)
        or manifold.dist(p, r) <= manifold.dist(p, q) + manifold.dist(q, r) + 1e-5
    )


@seeds
def test_geodesics_have_constant_speed(manifold, assert_close, seed):
    p, q = (
        sample_point_and_vectors(manifold, seed)[0],
        sample_point_and_vectors(manifold, seed + 1)[0],
    )
    for t in 0.0, 0.3, 1.0:
        assert_close(manifold.dist(p, manifold.geodesic(p, q, t)), t * manifold.dist(p, q))
        assert_close(manifold.dist(manifold.geodesic(p, q, t), q), (1 - t) * manifold.dist(p, q))


@seeds
def test_transport_is_an_isometry_that_keeps_the_velocity(manifold, assert_close, seed):
    p, a, u, v = sample_point_and_vectors(manifold, seed)
    q = manifold.exp(p, a)
    assert_close(
        manifold.inner(q, manifold.transport(p, q, u), manifold.transport(p, q, v)),
        manifold.inner(p, u, v),
    )
    assert_close(manifold.transport(p, q, a), -manifold.log(q, p))
    assert_close(manifold.transport(q, p, manifold.transport(p, q, u)), u)


@seeds
def test_transport_is_levi_civita(manifold, assert_close, seed):
    """The pole ladder uses only exp and log, and is exact on a symmetric space."""
    if isinstance(manifold, gj.LieGroup):
        pytest.skip("its transport is left translation")
    if isinstance(manifold, Configurations) and not (
        manifold.n_axes == 2 and isinstance(manifold, gj.KendallManifold)
    ):
        pytest.skip("not a symmetric space: see test_transport_is_the_limit_of_projections")
    p, a, u, _ = sample_point_and_vectors(manifold, seed)
    a, u = a / 2, u / 2
    q, middle = manifold.exp(p, a), manifold.exp(p, a / 2)
    mirrored = manifold.exp(middle, -manifold.log(middle, manifold.exp(p, u)))
    assert_close(manifold.transport(p, q, u), -manifold.log(q, mirrored))


@pytest.mark.parametrize("name", ["kendall3", "size and shape 2", "size and shape 3"])
def test_transport_is_the_limit_of_projections(x64, name):
    """Project on one tangent space after another, and extrapolate the number of steps."""
    manifold = MANIFOLDS[name]()
    p, q = sample_point_and_vectors(manifold, 0)[0], sample_point_and_vectors(manifold, 1)[0]
    a, u = manifold.log(p, q), manifold.log(p, sample_point_and_vectors(manifold, 2)[0])

    @partial(jax.jit, static_argnums=0)
    def project_stepwise(n):
        return jax.lax.fori_loop(
            1, n + 1, lambda i, u: manifold.to_tangent(manifold.exp(p, a * i / n), u), u
        )

    limit = 2 * project_stepwise(8000) - project_stepwise(4000)
    assert_allclose(manifold.transport(p, manifold.exp(p, a), u), limit, atol=1e-6)
    # At a rotated copy of q, the vector is rotated likewise.
    assert_allclose(
        manifold.dist(
            manifold.exp(q, manifold.transport(p, q, u)), manifold.exp(manifold.exp(p, a), limit)
        ),
        0,
        atol=1e-5,
    )


def test_tangent_vectors_span_the_dimension(manifold):
    p = sample_point_and_vectors(manifold, 0)[0]
    projector = jax.vmap(lambda v: manifold.to_tangent(p, v))(jnp.eye(manifold.dim))
    assert_within_rounding(np.asarray(projector) @ np.asarray(projector).T, projector)
    assert_within_rounding(np.trace(projector), manifold.intrinsic_dim)


@compile_quickly
def compute_both_derivatives(manifold, p, v, q, t):
    def compute_slope(t):
        if isinstance(manifold, gj.LieGroup):
            return -manifold.log(manifold.exp(p, t * v), q) @ v
        return jax.grad(lambda t: 0.5 * manifold.squared_dist(manifold.exp(p, t * v), q))(t)

    return manifold.distance_along(p, v, q)(t), jax.jvp(compute_slope, [t], [jnp.ones_like(t)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64], indirect=True)
@seeds
def test_newton_derivatives_match_autodiff(manifold, dtype, seed):
    p, v, u, _ = sample_point_and_vectors(manifold, seed)
    # This metric factors the matrices, whose condition number grows exponentially with t.
    multiple = 1024 if isinstance(manifold, gj.LogCholeskySPD) else 128
    for q, t in [
        (p, 0.0),
        (manifold.exp(p, u), 0.0),
        (manifold.exp(p, u), -0.7),
        (sample_point_and_vectors(manifold, seed + 1)[0], 4.0),
    ]:
        closed_form, autodiff = compute_both_derivatives(manifold, p, v, q, dtype(t))
        # The slope is a difference of terms of size |t| |v|², which cancel on a closed geodesic.
        magnitude = 1 + np.abs(autodiff).max() + abs(t) * np.vdot(v, v)
        assert_within_rounding(closed_form, autodiff, magnitude, multiple=multiple)


def test_methods_reject_batches(manifold):
    batch = jax.tree.map(lambda x: np.stack([x] * 3), sample_point_and_vectors(manifold, 0)[0])
    with pytest.raises(gj.InputError, match="vmap"):
        manifold.dist(batch, batch)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
def test_gradient_of_the_distance_is_finite_at_zero(manifold):
    p = sample_point_and_vectors(manifold, 0)[0]
    for leaf in jax.tree.leaves(compile_quickly(jax.grad(lambda q: manifold.dist(p, q) ** 2))(p)):
        assert_within_rounding(leaf, 0, 1, multiple=32)


@seeds
def test_so3_closed_forms(x64, seed):
    manifold, (p, q) = gj.SO3(), Rotation.random(2, np.random.default_rng(seed))
    a, b = manifold.from_matrix(p.as_matrix()), manifold.from_matrix(q.as_matrix())
    between = (p.inv() * q).as_rotvec()
    assert_within_rounding(manifold.log(a, b), np.sqrt(2) * between, np.pi)
    middle = p * Rotation.from_rotvec(between / 2)
    assert_within_rounding(
        manifold.to_matrix(manifold.geodesic(a, b, 0.5)), middle.as_matrix(), multiple=32
    )


@pytest.mark.parametrize("angle", [0, 1e-5, 1.9, 2.1, 3.1, 8])
def test_se3_matches_the_matrix_exponential(dtype, angle):
    manifold, rng = gj.SE3(4.0), np.random.default_rng(0)
    start, (axis, linear) = generate_rigid_matrix(rng), rng.normal(size=(2, 3))
    angular, twist = angle * axis / np.linalg.norm(axis), np.zeros((4, 4))
    twist[:3] = np.column_stack([np.cross(np.eye(3), angular), linear])
    v, p = np.hstack([np.sqrt(2) * angular, 2 * linear]), manifold.from_matrix(start)
    end = start @ np.linalg.matrix_power(expm(twist / 4), 4)  # expm loses digits at long twists
    assert_within_rounding(manifold.to_matrix(manifold.exp(p, v.astype(dtype))), end, multiple=64)
    if angle < np.pi:
        assert_within_rounding(manifold.log(p, manifold.from_matrix(end)), v, multiple=64)


def test_se3_mean_is_bi_invariant(x64):
    manifold, rng = gj.Power(gj.SE3(), [1.0, 2.0]), np.random.default_rng(0)
    convert = jax.vmap(jax.vmap(manifold.atom.from_matrix))
    matrices = np.tile(np.eye(4), (6, 2, 1, 1))
    matrices[..., :3, :3] = Rotation.from_rotvec(rng.normal(0, 0.4, (6, 2, 3))).as_matrix()
    matrices[..., :3, 3] = rng.normal(size=(6, 2, 3))
    left, right = generate_rigid_matrix(rng), generate_rigid_matrix(rng)
    mean, moved_mean = (
        jax.vmap(manifold.atom.to_matrix)(gj.frechet_mean(manifold, convert(x)).value_or_raise())
        for x in (matrices, left @ matrices @ right)
    )
    assert_allclose(moved_mean, left @ mean @ right, atol=1e-9)


@pytest.mark.parametrize("n", [2, 3])
def test_spd_closed_forms(x64, n):
    manifold, a = gj.SPD(n), np.random.default_rng(0).normal(size=(2, n, 5))
    matrices = a @ a.mT
    logs, (p, q) = apply_symmetric_function(np.log, matrices), map(manifold.from_matrix, matrices)
    assert_allclose(manifold.dist(p, q), np.linalg.norm(logs[0] - logs[1]))
    assert_allclose(
        manifold.to_matrix(manifold.geodesic(p, q, 0.5)),
        apply_symmetric_function(np.exp, logs.mean(0)),
    )


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize("name", ["affine-invariant", "log-cholesky"])
def test_other_spd_metrics(x64, name, n):
    manifold, a = gj.manifolds.SPD_METRICS[name](n), np.random.default_rng(0).normal(size=(2, n, 5))
    matrices = a @ a.mT
    p, q = map(manifold.from_matrix, matrices)
    distance = compute_spd_distance(name, *matrices)
    assert_allclose(np.linalg.norm(manifold.log(p, q)), distance)
    middle = manifold.to_matrix(manifold.exp(p, manifold.log(p, q) / 2))
    assert_allclose(compute_spd_distance(name, matrices, np.stack([middle] * 2)), distance / 2)


def test_weights_multiply_squared_distances():
    manifold = gj.Product([gj.Euclidean(), gj.Power(gj.Euclidean(), [2, 3])], [5, 7])
    p, q = (jnp.array(0.0), jnp.zeros(2)), (jnp.array(1.0), jnp.array([2.0, 3.0]))
    assert_allclose(jax.jit(manifold.dist)(p, q) ** 2, 5 + 7 * (2 * 4 + 3 * 9), rtol=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda: gj.SPD(4),
        lambda: gj.SE3(0),
        lambda: gj.SPD(2).dist(np.eye(2), np.eye(2)),
        lambda: gj.SO3().from_matrix(np.ones((3, 3, 3))),
        lambda: gj.Power(gj.SO3(), [1, 0]),
        lambda: gj.Product([gj.SO3()], [1, 2]),
    ],
)
def test_constructors_reject_invalid_arguments(build):
    with pytest.raises(gj.InputError):
        build()
