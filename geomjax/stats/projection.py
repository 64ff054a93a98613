"""Projection of a point onto a geodesic."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from geomjax._core.dtypes import get_float_dtype
from geomjax._core.implicit import implicit_root
from geomjax.manifolds import Manifold, Point
from geomjax.solvers import Solution
from geomjax.solvers.iterate import iterate

_MIN_CURVATURE = 0.25  # relative to flat space; limits a Newton step to 4x the flat-space step


@jax.jit
def project_to_geodesic(
    manifold: Manifold, p: Point, v: Float[Array, " dim"], q: Point, *, max_steps: int = 50
) -> Solution[Array]:
    """Find the time t at which the geodesic exp(p, t v) is nearest to `q`.

    Newton's method starts at t = 0, and ends with a step below √ε (1 + |t|), which leaves an error
    of order ε. One t serves all factors of a product, and it is not confined to [0, 1]. On `GL3`,
    the condition is that the logarithm of `q` is orthogonal to the geodesic. See Ambellan's thesis,
    section 5.2.

    Args:
        manifold: The manifold of the points.
        p: The point at t = 0.
        v: The (dim,) velocity at `p`.
        q: The point to project.
        max_steps: The maximum number of iterations.

    Returns:
        A `Solution` whose value is the scalar t.

    Examples:
        >>> p, v, q = jnp.array([[0.0, 0.0], [2.0, 0.0], [3.0, 5.0]])
        >>> float(gj.project_to_geodesic(gj.Euclidean(2), p, v, q).value)
        1.5
    """
    derivatives = manifold.distance_along(p, v, q)
    constant_derivatives, squared_speed = lax.stop_gradient((derivatives, manifold.inner(p, v, v)))

    def step(t: Array) -> tuple[Array, Array]:
        slope, curvature = constant_derivatives(t)
        # Far from q the curvature vanishes. The floor keeps the step near the closest minimum.
        update = slope / jnp.maximum(curvature, _MIN_CURVATURE * squared_speed)
        return t - update, jnp.abs(update) / (1 + jnp.abs(t))

    zero = jnp.zeros((), get_float_dtype((p, v, q)))
    solution = iterate(step, zero, zero + jnp.inf, jnp.finfo(zero.dtype).eps ** 0.5, max_steps)
    t = implicit_root(
        lambda t, f: f(t)[0], lambda t, f, rhs: rhs / f(t)[1], solution.value, derivatives
    )
    return solution.with_value(t)
