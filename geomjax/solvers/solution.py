"""The result of every iteration in the library."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.module import Module
from geomjax._core.nan_masking import nan_unless
from geomjax._core.validation import is_known_true, is_traced
from geomjax.errors import ConvergenceError
from geomjax.events import ConvergenceEvent, emit_event


class Solution[Value](Module):
    """The result of an iteration, with its convergence report. A batch adds a leading axis.

    Attributes:
        value: The last iterate.
        converged: Whether `residual` reached the tolerance.
        steps: The number of iterations.
        residual: The dimensionless error estimate that was compared with the tolerance.

    Examples:
        >>> solution = gj.cg(lambda x: 2 * x, jnp.array([1.0]))
        >>> bool(solution.converged), solution.value_or_raise().tolist()
        (True, [0.5])
    """

    value: Value
    converged: Array
    steps: Array
    residual: Array

    @staticmethod
    def exact(value: Array) -> Solution[Array]:
        """Wrap a closed-form `value` as a converged solution."""
        return Solution(value, jnp.asarray(True), jnp.int32(0), jnp.zeros((), value.dtype))

    def with_value[Other](self, value: Other) -> Solution[Other]:
        """Return the same convergence report with another `value`."""
        return Solution(value, self.converged, self.steps, self.residual)

    def value_or_nan(self) -> Value:
        """Return the value, with NaN for the items that did not converge."""
        if is_known_true(self.converged):
            return self.value  # avoids a copy of the whole batch

        def mask(x: Array) -> Array:
            is_converged = jnp.expand_dims(self.converged, range(jnp.ndim(self.converged), x.ndim))
            return nan_unless(is_converged, x)

        return jax.tree.map(mask, self.value)

    def value_or_raise(self, what: str = "The iteration", remedy: str = "") -> Value:
        """Return the value if every item converged. Under tracing, failure gives NaN instead.

        Args:
            what: The name of the iteration in the error message.
            remedy: A sentence to append to the error message.

        Raises:
            ConvergenceError: If any item did not converge.
        """
        if is_traced(self):
            return self.value_or_nan()
        steps, residual = int(np.asarray(self.steps).max()), float(np.asarray(self.residual).max())
        if not np.asarray(self.converged).all():
            message = f"{what} did not converge (residual {residual:.2g} after {steps} steps)."
            raise ConvergenceError(f"{message} {remedy}".rstrip())
        emit_event(ConvergenceEvent(what, steps, residual))
        return self.value


def report_on_host[Value](
    value: Value, converged: Any, steps: Any, residual: Any
) -> Solution[Value]:
    """Return the `Solution` of an iteration in NumPy, without using the device."""
    report: list[Any] = [np.asarray(x) for x in (converged, steps, residual)]
    return Solution(value, *report)
