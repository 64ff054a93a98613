"""The Poisson solver, against dense least squares."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.linalg.algebra import Mat32, Vec3
from geomjax.mesh.operators.poisson import Poisson
from tests.helpers.oracle import Surface, compute_finite_difference


@jax.jit
def solve_poisson(poisson, reference, shape):
    """Solve for a non-integrable field: each triangle's gradient on `shape`, rotated about z."""
    poisson = poisson.with_centred_reference(reference)
    gradient = poisson.cells.compute_gradient(shape.T)
    angle = jnp.sin(jnp.arange(len(poisson.cells.measure)))
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    columns = (
        Vec3(cos * v.x - sin * v.y, sin * v.x + cos * v.y, v.z) for v in (gradient.a, gradient.b)
    )
    return poisson.solve(Mat32(*columns))


def solve_least_squares(reference, faces, shape):
    surface = Surface(reference, faces)
    angle = np.sin(np.arange(len(faces)))
    rotation = gj.so3_exp(angle[:, None] * [0, 0, 1])
    root = np.sqrt(surface.area)[:, None, None]
    operator = (root * surface.compute_gradients(np.eye(len(reference)))).mT.reshape(
        2 * len(faces), -1
    )
    target = (root * (rotation @ surface.compute_gradients(shape))).mT.reshape(-1, 3)
    x = np.linalg.lstsq(operator, target)[0]
    return (x - x[0]).T


def test_poisson_matches_least_squares_with_a_fresh_or_a_stale_preconditioner(dtype, femurs):
    first, second, shape = femurs.vertices[:3]
    poisson = Poisson(jnp.asarray(first), femurs.faces)
    steps = []
    for reference in first, second:
        solution = solve_poisson(poisson, reference, shape)
        assert solution.converged
        expected = solve_least_squares(reference, femurs.faces, shape)
        assert_allclose(solution.value, expected, atol=1e-3 if dtype == np.float32 else 1e-8)
        steps.append(solution.steps)
    assert steps[0] == 1 < steps[1] < 20


def test_poisson_gradient_in_the_reference_matches_finite_differences(x64, femurs):
    reference, shape = femurs.vertices[:2]
    poisson = Poisson(jnp.asarray(reference), femurs.faces)
    direction = np.random.default_rng(0).normal(size=reference.shape)

    def compute_loss(reference):
        return jnp.sum(solve_poisson(poisson, reference, shape).value ** 2)

    derivative = np.sum(jax.grad(compute_loss)(reference) * direction)
    assert_allclose(
        derivative, compute_finite_difference(compute_loss, reference, direction), rtol=1e-5
    )
