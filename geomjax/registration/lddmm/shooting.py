"""Diffeomorphisms of the plane or of space, as geodesics from momenta at control points."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import as_floats
from geomjax._core.module import Module
from geomjax._core.nan_masking import nan_unless
from geomjax._core.validation import validate_positive
from geomjax.errors import InputError
from geomjax.linalg.algebra import select
from geomjax.registration.lddmm.kernel_sums import (
    compute_sum_and_gradient,
    gaussian_sum,
    sum_unit_gaussians,
)

DEFAULT_TIME_STEPS = 5

_INVERSE_ITERATIONS = 12  # fixed-point iterations to invert one time step
_INVERSE_TOLERANCE = 1e-3  # in kernel widths; a point with a larger round-trip error becomes NaN

type _State = tuple[Array, Array, Array]  # control points, momenta and passive points


class Deformation(Module):
    """A diffeomorphism: the flow of v(x) = Σ exp(−|x − qᵢ|²/width²) pᵢ.

    The control points q and momenta p follow Hamilton's equations, as in Durrleman et al. (2014).
    Call it on any (..., d) points. The arguments are also its attributes.

    Args:
        control_points: (C, d) positions q at time 0.
        momenta: (C, d) vectors p at time 0.
        width: The width of the kernel.
        steps: The number of steps of the midpoint rule. Each should move points by much less than
            `width`.

    Raises:
        InputError: If the shapes differ, or `width` or `steps` is not positive.

    Examples:
        >>> deformation = gj.Deformation([[0.0, 0.0]], [[0.5, 0.0]], width=1.0)
        >>> np.allclose(deformation([[0.0, 0.0]]), [[0.5, 0.0]], atol=1e-3)
        True
    """

    control_points: Float[Array, "C d"]
    momenta: Float[Array, "C d"]
    width: Float[Array, ""]
    steps: int = eqx.field(static=True)

    def __init__(
        self,
        control_points: ArrayLike,
        momenta: ArrayLike,
        width: ArrayLike,
        steps: int = DEFAULT_TIME_STEPS,
    ):
        q, p = as_floats((jnp.asarray(control_points), jnp.asarray(momenta)))
        if q.ndim != 2 or q.shape != p.shape or not len(q):
            raise InputError(
                "control_points and momenta must have one shape (C, d), "
                f"got {q.shape} and {p.shape}."
            )
        if not isinstance(steps, int) or steps < 1:
            raise InputError(f"steps must be an integer >= 1, got {steps}.")
        self.control_points, self.momenta, self.steps = q, p, steps
        self.width = validate_positive("width", width).astype(q.dtype)

    def __call__(
        self, points: Float[ArrayLike, "*batch d"], time: ArrayLike = 1.0
    ) -> Float[Array, "*batch d"]:
        """Deform points.

        Args:
            points: (..., d) positions at time 0.
            time: The end time. A value outside [0, 1] extrapolates the geodesic.

        Returns:
            The (..., d) positions at `time`.

        Raises:
            InputError: If the last axis of `points` does not have length d.
        """
        return _apply_deformation(self, self._validate_points(points), time, False)

    def inverse(
        self, points: Float[ArrayLike, "*batch d"], time: ArrayLike = 1.0
    ) -> Float[Array, "*batch d"]:
        """Apply the inverse deformation.

        Args:
            points: (..., d) positions at `time`.
            time: The end time of the flow.

        Returns:
            The (..., d) positions at time 0. They are NaN where the steps are too long to invert.

        Raises:
            InputError: If the last axis of `points` does not have length d.
        """
        return _apply_deformation(self, self._validate_points(points), time, True)

    def velocity(self, points: Float[ArrayLike, "N d"]) -> Float[Array, "N d"]:
        """Evaluate the velocity field at time 0.

        Args:
            points: (N, d) positions.

        Returns:
            The (N, d) velocities.
        """
        return gaussian_sum(points, self.control_points, self.momenta, self.width)

    @property
    def energy(self) -> Float[Array, ""]:
        """The squared length of the geodesic, Σ pᵢ·v(qᵢ)."""
        return jnp.sum(self.momenta * self.velocity(self.control_points))

    def _validate_points(self, points: ArrayLike) -> Array:
        points, d = jnp.asarray(points, self.momenta.dtype), self.momenta.shape[1]
        if points.shape[-1:] != (d,):
            raise InputError(f"Expected points of shape (..., {d}), got {points.shape}.")
        return points


def shoot(q: Array, p: Array, x: Array, steps: int) -> tuple[Array, Array, Array]:
    """Return the control points, momenta and passive points at time 1, for a kernel of width 1."""
    return _take_midpoint_steps((q, p, x), 1 / steps, steps)


def _compute_rates(state: _State) -> _State:
    q, p, x = state
    velocity, gradient = compute_sum_and_gradient(q, q, p)
    return velocity, -jnp.sum(gradient * p[:, None], axis=2), sum_unit_gaussians(x, q, p)


def _take_midpoint_steps(state: _State, step: float, count: int = 1) -> _State:
    """One loop over all stages compiles the rates once. A nested one would store them twice."""

    def evaluate_stage(carry: tuple[_State, _State], is_full: Any) -> tuple[Any, None]:
        start, trial = carry
        step_size = jnp.where(is_full, step, step / 2).astype(state[0].dtype)
        trial = jax.tree.map(lambda x, v: x + step_size * v, start, _compute_rates(trial))
        return (select(is_full, trial, start), trial), None

    return lax.scan(evaluate_stage, (state, state), np.tile([False, True], count))[0][0]


@jax.jit(static_argnums=3)
def _apply_deformation(
    deformation: Deformation, points: Array, time: Array, backwards: bool
) -> Array:
    centre, width = lax.stop_gradient(deformation.control_points.mean(axis=0)), deformation.width
    q = (deformation.control_points - centre) / width
    p = (time * deformation.momenta / width).astype(width.dtype)
    x = (points.reshape(-1, len(centre)) - centre) / width
    steps = deformation.steps
    deformed = _invert_flow(q, p, x, steps) if backwards else shoot(q, p, x, steps)[2]
    return points + width * (deformed - x).reshape(points.shape)


def _invert_flow(q: Array, p: Array, x: Array, steps: int) -> Array:
    """Invert each step by fixed-point iteration. Backward integration would not undo its error."""

    def record_step(state: _State, _: None) -> tuple[tuple, tuple]:
        return _take_midpoint_steps(state, 1 / steps), state[:2]

    def invert_step(end: Array, controls: tuple[Array, Array]) -> tuple[Array, None]:
        def update_start(_: int, start: Array) -> Array:
            reached = _take_midpoint_steps((*controls, start), 1 / steps)[2]
            return start + end - reached

        return lax.fori_loop(0, _INVERSE_ITERATIONS, update_start, end), None

    path = lax.scan(record_step, (q, p, x[:1]), length=steps)[1]
    start = lax.scan(invert_step, x, path, reverse=True)[0]
    errors = jnp.abs(shoot(q, p, start, steps)[2] - x).max(axis=1, keepdims=True)
    return nan_unless(errors < _INVERSE_TOLERANCE, start)
