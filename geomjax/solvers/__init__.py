"""Iterations that report their convergence and are differentiated implicitly."""

from geomjax.solvers.conjugate_gradients import cg
from geomjax.solvers.solution import Solution

__all__ = ["Solution", "cg"]
