"""Thin-plate spline interpolation (Bookstein, 1989).

The spline minimises the bending energy, and reproduces affine maps. Its kernel is r² log r in the
plane and -r in space. Concrete operands are processed on the host in float64, and traced ones on
the device.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from geomjax._core.dtypes import safe_sqrt
from geomjax._core.validation import is_traced
from geomjax.batching.modes import as_array, get_array_module, multiply_matrices
from geomjax.errors import InputError
from geomjax.solvers import dense

_BLOCK_SIZE = 2**14  # points whose kernel values are held at once
_RANK_TOLERANCE = 1e-12  # relative eigenvalue; coincident or coplanar control points give zeros


class SplineBasis:
    """The splines through any values at (C, d) control points.

    A spline is constant along the normal of concrete coplanar control points.

    Args:
        control_points: The positions of the values.
        smoothing: The weight of the bending energy, for control points of unit root mean square
            radius. At 0, the spline interpolates.

    Raises:
        InputError: If concrete control points are not finite or all coincide.
    """

    def __init__(self, control_points: Any, smoothing: Any = 0.0):
        points, xp = as_array(control_points, float), get_array_module(control_points, smoothing)
        self._centroid, self._radius = points.mean(axis=0), points.var(axis=0).sum() ** 0.5
        if not is_traced(points) and not 0 < self._radius < np.inf:
            raise InputError("control_points must be finite, and must not all coincide.")
        self._points = (points - self._centroid) / self._radius
        count, dimension = points.shape
        rows = self._evaluate_terms(self._points)
        identity = np.eye(count + dimension + 1, count)
        constraints = xp.pad(rows[:, count:].T, [(0, 0), (0, dimension + 1)])
        system = xp.vstack([rows + smoothing * identity.T, constraints])
        if is_traced(system):
            self._coefficients = dense.solve(system, jnp.asarray(identity, system.dtype))
        else:
            self._coefficients = np.linalg.pinv(system, _RANK_TOLERANCE, hermitian=True)[:, :count]

    def interpolate(self, values: Any, points: Any) -> Any:
        """Return the splines through (..., C, k) `values` at (P, d) `points`, as (..., P, k)."""
        coefficients = multiply_matrices(self._coefficients, values)
        points = (as_array(points, float) - self._centroid) / self._radius
        starts = range(0, max(len(points), 1), _BLOCK_SIZE)
        blocks = (self._evaluate_terms(points[i : i + _BLOCK_SIZE]) for i in starts)
        results = [multiply_matrices(block, coefficients) for block in blocks]
        return get_array_module(results).concatenate(results, axis=-2)

    def compute_bending_matrix(self) -> Any:
        """Return Bookstein's (C, C) matrix, for his kernels r² log r² and -r."""
        count, dimension = self._points.shape
        divisor = 2 * self._radius**2 if dimension == 2 else self._radius
        block = self._coefficients[:count]
        return (block + block.T) / (2 * divisor)

    def _evaluate_terms(self, points: Any) -> Any:
        """Return the C kernels, the constant and the d coordinates at each normalised point."""
        xp = get_array_module(points, self._points)
        pairs = zip(points.T, self._points.T, strict=True)
        squares: Any = sum((x[:, None] - y) ** 2 for x, y in pairs)
        if points.shape[1] == 2:
            kernels = squares / 2 * xp.log(xp.where(squares > 0, squares, 1))
        else:
            kernels = -(safe_sqrt(squares) if is_traced(squares) else np.sqrt(squares))
        return xp.hstack([kernels, xp.ones_like(points[:, :1]), points])


def compute_spline_weights(
    control_points: Float[np.ndarray, "C d"],
    points: Float[np.ndarray, "P d"],
    smoothing: float = 0.0,
) -> Float[np.ndarray, "P C"]:
    """Return the matrix W for which `W @ values` is the spline through `values`, at `points`."""
    return SplineBasis(control_points, smoothing).interpolate(np.eye(len(control_points)), points)
