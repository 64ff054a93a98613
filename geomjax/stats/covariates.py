"""Covariates of regressions and tests: numbers, and labels encoded as indicators."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.validation import host_only, is_traced
from geomjax._core.values import (
    AmbiguousNumberError,
    is_number,
    natural_sort_key,
    normalise_labels,
    parse_numbers,
)
from geomjax.batching.modes import as_array
from geomjax.errors import InputError

_MIN_EIGENVALUE = 1e-8  # of the correlation matrix; below it, covariates are collinear


class DesignMatrix(NamedTuple):
    """Numeric covariates with their names.

    Attributes:
        values: (N, C) covariates.
        names: The name of each column.

    Examples:
        >>> gj.design_matrix({"age": [61, 70, 55]}).values.shape
        (3, 1)
    """

    values: Float[np.ndarray, "N C"]
    names: tuple[str, ...]


@host_only()
def design_matrix(columns: Mapping[str, ArrayLike]) -> DesignMatrix:
    """Encode named columns as numeric covariates.

    A numeric column stays one column. A text column gives an indicator for each label but the
    first.

    Args:
        columns: (N,) numbers or labels, by column name.

    Returns:
        A `DesignMatrix`, which regressions and tests accept as covariates.

    Raises:
        InputError: If the lengths differ, or a text column has a missing label, only one label,
            dates, or a mixture of numbers and text.

    Examples:
        >>> gj.design_matrix({"age": [61, 70, 55], "sex": ["F", "M", "F"]}).names
        ('age', 'sex=M')
    """
    encoded: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        try:
            encoded[name] = np.asarray(column, float)
        except ValueError:
            labels, index = factorise_labels(column, name)
            if all(is_number(str(label)) for label in labels):  # such as 56% or 1,042
                encoded[name] = _parse_column(column, name)
                continue
            _check_labels(labels, name)
            if len(labels) < 2:
                raise InputError(
                    f"All subjects have the same {name}. Remove that column."
                ) from None
            encoded |= {
                f"{name}={label}": 1.0 * (index == i) for i, label in enumerate(labels) if i
            }
    if len({column.shape for column in encoded.values()}) != 1:
        raise InputError("Expected at least one column, and the same number of values in each.")
    return DesignMatrix(np.column_stack([*encoded.values()]), tuple(encoded))


def _parse_column(column: ArrayLike, name: str) -> np.ndarray:
    try:
        return parse_numbers(np.asarray(column, str).tolist())
    except AmbiguousNumberError as error:
        raise InputError(f"In row {error.index} of {name}, {error}.") from error


def _check_labels(labels: list[Any], name: str) -> None:
    texts = [str(label) for label in labels if not re.fullmatch(r"[-+.,\deE ]*\d", str(label))]
    if 0 < len(texts) < len(labels) / 2:
        raise InputError(
            f"The numeric column {name} contains the text '{texts[0]}'. Correct it, or exclude the "
            "subject."
        )
    if len(labels) > 2 and all(re.match(r"\d+([-/.])\d+\1\d+", str(label)) for label in labels):
        raise InputError(f"{name} holds dates. Convert them to numbers, such as days.")


def factorise_labels(labels: ArrayLike, name: str) -> tuple[list[Any], np.ndarray]:
    """Return the sorted distinct labels, and each row's index into them."""
    values = np.asarray(labels, object).tolist()
    if np.ndim(labels) != 1:
        raise InputError(f"Expected one {name} for each subject, got shape {np.shape(labels)}.")
    values = normalise_labels(values)
    for i, value in enumerate(values):
        if value is None:
            raise InputError(f"Subject {i} has no {name}. Add one, or exclude the subject.")
    texts = any(isinstance(value, str) for value in values)
    distinct = sorted(set(values), key=lambda x: natural_sort_key(str(x)) if texts else x)
    index_by_label = {label: i for i, label in enumerate(distinct)}
    return distinct, np.array([index_by_label[value] for value in values], int)


def as_numbers(covariates: Any) -> Any:
    """Return covariates as floats: NumPy's float64, unless they are traced."""
    covariates = covariates.values if isinstance(covariates, DesignMatrix) else covariates
    try:
        return as_array(covariates, float) * 1.0
    except (TypeError, ValueError) as error:
        raise InputError(
            f"covariates must be numbers ({error}). Use `design_matrix` to encode labels."
        ) from error


def validate_covariates(covariates: Any, row_count: int, weights: Any = None) -> Any:
    """Return (N, C) finite covariates, after checking that they are not collinear."""
    x = as_numbers(covariates)
    if x.ndim not in (1, 2) or len(x) != row_count or not x.size:
        raise InputError(
            f"Expected covariates of shape ({row_count},) or ({row_count}, C), got {x.shape}."
        )
    x = x.reshape(row_count, -1)
    if is_traced((x, weights)):
        return x
    if not (is_finite := np.isfinite(x).all(axis=1)).all():
        raise InputError(f"Subject {is_finite.argmin()} lacks a covariate. Exclude the subject.")
    used = x if weights is None else x[np.asarray(weights) > 0]
    if not (is_varying := np.ptp(used, axis=0) > 0).all():
        raise InputError(
            f"Covariate {is_varying.argmin()} is the same for all subjects. Remove it."
        )
    if np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(used.T)))[0] < _MIN_EIGENVALUE:
        raise InputError(
            "The covariates are collinear, so their effects cannot be separated. "
            "Remove one, or add subjects."
        )
    return x
