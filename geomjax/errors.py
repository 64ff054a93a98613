"""The exceptions that geomjax raises."""

from collections.abc import Mapping

import numpy as np


class InputError(ValueError):
    """Invalid input. The message names the cause and the remedy.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> gj.FundamentalCoordinates(cohort[0], omega=-1)
        Traceback (most recent call last):
        geomjax.errors.InputError: omega must be one positive number, got -1.
    """


class BadSubjects(InputError):
    """Some subjects of a cohort are invalid.

    Args:
        faults: The error message of each invalid subject, by its zero-based row index.

    Examples:
        >>> error = gj.BadSubjects({3: "s03.ply is a mirror image."})
        >>> list(error.faults)
        [3]
    """

    def __init__(self, faults: Mapping[int, str]):
        super().__init__(faults)
        self.faults = dict(sorted(faults.items()))

    def remap_rows(self, rows: np.ndarray) -> BadSubjects:
        """Convert indices into the subset `rows` to indices into the whole cohort."""
        return BadSubjects({int(rows[index]): message for index, message in self.faults.items()})

    def __str__(self) -> str:
        count = "1 subject" if len(self.faults) == 1 else f"{len(self.faults)} subjects"
        return "\n  ".join([f"{count} cannot be used:", *self.faults.values()])


class ConvergenceError(RuntimeError):
    """An iteration that a result depends on did not reach its tolerance.

    Examples:
        >>> gj.Solution(1.0, converged=False, steps=50, residual=0.1).value_or_raise()
        Traceback (most recent call last):
        geomjax.errors.ConvergenceError: ...
    """


class HostError(RuntimeError):
    """Another process of a distributed job has failed.

    Examples:
        >>> issubclass(gj.HostError, RuntimeError)
        True
    """
