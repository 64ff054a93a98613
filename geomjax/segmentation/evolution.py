"""The evolution of a level set under a region force and its own curvature.

The field φ is negative inside, and saturates at ±1 about one kernel width from its zero level. Each
step is φ ← clip(2 G φ + f, -1, 1), for a Gaussian G and a force |f| < 1. Diffusion moves the level
by its mean curvature (Merriman, Bence and Osher, 1992), and the gain restores the profile, so no
reinitialisation is needed. Away from the level, φ cannot change. For a fixed force, each step
decreases Σ (φ²/2 - φ G φ - f φ), because G is positive semi-definite.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from geomjax._core.fusion import materialise
from geomjax.images.filters import smooth_grid
from geomjax.solvers import Solution
from geomjax.solvers.iterate import iterate

_MAX_FORCE = 0.99  # at 1, rounding could start a new component anywhere


def evolve_field(
    field: Array,
    compute_force: Callable[[Array], Array],
    variance: float,
    tolerance: float,
    max_steps: int,
) -> Solution[Array]:
    """Evolve until no value changes by more than `tolerance` in a step.

    A positive force moves a voxel outside. `variance` is that of G, in voxels², and at least 0.5.
    A field that loses its zero level has not converged.
    """

    def step(field: Array) -> tuple[Array, Array]:
        force, smoothed = jnp.clip(compute_force(field), -_MAX_FORCE, _MAX_FORCE), field
        for axis in range(field.ndim):
            smoothed = materialise(smooth_grid(smoothed, [0] * axis + [variance]))
        updated = jnp.clip(2 * smoothed + force, -1, 1)
        has_level = (updated.min() < 0) & (updated.max() > 0)
        return updated, jnp.where(has_level, jnp.abs(updated - field).max(), jnp.nan)

    start = jnp.clip(field, -1, 1)
    return iterate(step, start, jnp.full((), jnp.inf, start.dtype), tolerance, max_steps)
