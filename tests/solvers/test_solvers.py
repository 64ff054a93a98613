import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.solvers.nonlinear_cg import minimise


@pytest.fixture
def system(x64):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(20, 40))
    return a @ a.T, rng.normal(size=20)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_cg_solves_at_any_scale(system, scale):
    a, b = system
    solution = gj.cg(lambda x: a @ x, scale * b, lambda r: r / np.diag(a))
    assert solution.converged
    assert 1 < solution.steps < 40
    assert_allclose(solution.value / scale, np.linalg.solve(a, b), atol=1e-10)


def test_cg_reports_non_convergence(system):
    a, b = system
    for solution in gj.cg(lambda x: a @ x, b, max_steps=3), gj.cg(lambda x: -a @ x, b):
        assert not solution.converged
        assert np.isnan(solution.value).all()
        with pytest.raises(gj.ConvergenceError, match="did not converge"):
            solution.value_or_raise()
    assert np.isnan(jax.grad(lambda b: gj.cg(lambda x: a @ x, b, max_steps=3).value[0])(b)).all()


def test_cg_reports_convergence_per_batch_item(system):
    a, b = system
    solution = jax.vmap(lambda b: gj.cg(lambda x: a @ x, b))(np.stack([b, 0 * b, np.nan * b]))
    assert solution.converged.tolist() == [True, True, False]
    assert_allclose(solution.value[:2], [np.linalg.solve(a, b), 0 * b], atol=1e-10)


def test_cg_derivatives_match_a_dense_solve(system):
    a, b = system

    def compute_loss(t, solve):
        return jnp.sum(solve(a + t * jnp.eye(20), b * jnp.cos(t)) ** 2)

    for derivative in jax.grad, jax.jacfwd, jax.hessian:
        implicit = derivative(compute_loss)(0.5, lambda a, b: gj.cg(lambda x: a @ x, b).value)
        assert_allclose(implicit, derivative(compute_loss)(0.5, jnp.linalg.solve), rtol=1e-8)


def minimise_function(function, curvature_bound, start, tolerance, max_steps):
    def advance(x, step):
        return x + step, jax.grad(function)(x + step)

    origin = jnp.zeros_like(start)
    return minimise(advance, lambda g: g / curvature_bound, origin, start, tolerance, max_steps)


def test_nonlinear_cg_minimises_rosenbrock_function(x64):
    def evaluate_rosenbrock(x):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    problem = evaluate_rosenbrock, 2000, jnp.array([-1.2, 1.0]), 1e-12
    solution = minimise_function(*problem, 10_000)
    assert solution.converged
    assert_allclose(solution.value, 1, atol=1e-8)
    assert not minimise_function(*problem, 3).converged


def test_nonlinear_cg_solves_a_quadratic_in_about_as_many_steps_as_unknowns(system):
    a, b = system[0], 1e-3 * system[1]  # the minimum is within the trust radius
    problem = lambda x: x @ a @ x / 2 - b @ x, np.linalg.norm(a, 2), jnp.zeros(20)
    solution = minimise_function(*problem, 1e-14, 2 * len(b))
    assert solution.converged
    assert_allclose(solution.value, np.linalg.solve(a, b), atol=1e-13)
