"""Implicit differentiation, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax._core.implicit import implicit_root


def test_solves_keep_their_derivatives_inside_a_users_scan(x64):
    def compute_cube_root(x):
        return implicit_root(lambda y, x: y**3 - x, lambda y, _, r: r / (3 * y * y), jnp.cbrt(x), x)

    def compute_outputs(x):
        return jnp.sum(jax.lax.map(compute_cube_root, x) ** 2) + jnp.sum(
            jax.vmap(compute_cube_root)(x) ** 2
        )

    x = np.array([1.0, 8.0])
    for outer in jax.jacfwd, jax.jacrev:
        assert_allclose(outer(jax.grad(compute_outputs))(x), np.diag(-4 / 9 * x ** (-4 / 3)))


def test_gradient_memory_is_independent_of_iteration_count(x64):
    def measure_residuals(condition):
        diagonal = jnp.linspace(1, condition, 200)
        _, backward, steps = jax.vjp(solve, diagonal, has_aux=True)
        return steps, sum(leaf.size for leaf in jax.tree.leaves(backward))

    def solve(diagonal):
        solution = gj.cg(lambda x: diagonal * x, jnp.ones(200))
        return solution.value, solution.steps

    (min_steps, size), (max_steps, same_size) = measure_residuals(1.1), measure_residuals(1e4)
    assert max_steps > 10 * min_steps
    assert size == same_size < 10 * 200
