"""Small dense solves that are safe under `vmap`.

On a CPU, JAX distributes a batch of LAPACK calls over its thread pool and blocks one thread while
waiting. Two such batches deadlock on two cores, so these functions solve one matrix at a time.
"""

import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.dtypes import matmul
from geomjax._core.fusion import serialise_on_cpu


def solve(matrix: Array, rhs: Array) -> Array:
    """`jnp.linalg.solve`."""
    lu_solve = serialise_on_cpu(jnp.linalg.solve)
    return lax.custom_linear_solve(
        lambda x: matmul(matrix, x),
        rhs,
        lambda _, b: lu_solve(matrix, b),
        lambda _, b: lu_solve(matrix.T, b),
    )


def eigh(matrix: Array) -> tuple[Array, Array]:
    """`jnp.linalg.eigh`, with no derivative."""
    return serialise_on_cpu(jnp.linalg.eigh)(lax.stop_gradient(matrix))
