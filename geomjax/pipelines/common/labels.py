"""Each subject's group, stratum and person, from the table's columns."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from geomjax._core.values import (
    compute_label_key,
    find_missing,
    normalise_category,
    normalise_identifier,
)
from geomjax.errors import InputError
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.formats.sheets import unescape_formula

_ROUNDED_IDENTIFIER = re.compile(r"\d[.,]\d{1,5}E\+(1[1-9]|[2-9]\d)")  # as Excel saves a long one
MAX_LISTED_CHOICES = 20  # labels in an error message


class Groups(NamedTuple):
    """The masks of the healthy and the diseased rows, and each row's label in one spelling."""

    healthy: np.ndarray
    diseased: np.ndarray
    labels: np.ndarray

    @property
    def is_labelled(self) -> np.ndarray:
        return self.healthy | self.diseased

    def select_rows(self, rows: np.ndarray) -> Groups:
        return Groups(*(column[rows] for column in self))


def parse_groups(
    subjects: Subjects, column: str, healthy: Sequence[str], diseased: Sequence[str]
) -> Groups:
    cells = subjects.get_column(column)
    keys = np.array([*map(normalise_category, cells)])
    requested = (*healthy, *diseased)
    if unknown := [f"'{label}'" for label in requested if normalise_category(label) not in keys]:
        present = ", ".join(sorted(set(cells) - {""})[:MAX_LISTED_CHOICES])
        raise InputError(
            f"No subject has {' or '.join(unknown)} in the column '{column}': it holds {present}."
        )
    masks = [np.isin(keys, [*map(normalise_category, chosen)]) for chosen in (healthy, diseased)]
    if (both := masks[0] & masks[1]).any():
        raise InputError(f"'{cells[both.argmax()]}' cannot be in both groups.")
    return Groups(masks[0], masks[1], unify_spelling(cells))


def unify_spelling(cells: Sequence[str]) -> np.ndarray:
    """Return each label in the spelling of its first occurrence."""
    keys = [*map(normalise_category, cells)]
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.array(cells)[first_rows[inverse]]


def find_unknown(cells: Iterable[str]) -> np.ndarray:
    """Return the mask of the missing values among all cells of one column."""
    return find_missing(cells)


def parse_times(subjects: Subjects, column: str) -> np.ndarray:
    """Return each visit's time, or NaN if it is unknown."""
    cells, times = subjects.get_column(column), subjects.parse_column(column)
    unknown = find_unknown(cells)
    if (invalid := ~unknown & ~np.isfinite(times)).any():
        row = invalid.argmax()
        raise InputError(
            f"{subjects.names[row]} has '{cells[row]}' as its {column}. Give the visit's time "
            "as a number, such as months from the first."
        )
    return np.where(unknown, np.nan, times)


def parse_persons(subjects: Subjects, column: str) -> tuple[np.ndarray, dict[int, str]]:
    """Return each row's normalised person, and the error of each row without one."""
    cells, errors = subjects.get_column(column), {}
    unknown = find_missing(cells, numeric_codes=False)
    for row, (name, cell) in enumerate(zip(subjects.names, cells, strict=True)):
        if unknown[row]:
            errors[row] = f"{_describe_missing(name, column, cell)} Name its person there."
        elif _ROUNDED_IDENTIFIER.fullmatch(cell):
            errors[row] = (
                f"{name} has {column} '{cell}', a long identifier that a spreadsheet has rounded. "
                "Restore its digits, and format the column as text."
            )
    return np.array([*map(normalise_identifier, cells)]), errors


def parse_strata(
    subjects: Subjects, column: str, known: Iterable[object] | None = None
) -> tuple[np.ndarray, dict[int, str]]:
    """Return each row's stratum, and the error of each row without one.

    A stratum has its spelling in `known`, or else that of its first occurrence.
    """
    try:
        cells = subjects.get_column(column)
    except InputError as error:
        raise InputError(f"The B-score needs each subject's '{column}'. {error}") from error
    unknown = find_unknown(cells)
    labels = [*(np.array(cells)[~unknown].tolist() if known is None else known)]
    # A saved model's strata are labels even if they look missing, or are equal as numbers.
    exact = (
        {} if known is None else {compute_label_key(str(label)): label for label in labels[::-1]}
    )
    spelling: dict[str, object] = {}
    for label in labels:
        spelling.setdefault(normalise_category(unescape_formula(str(label))), label)
    strata, errors = np.full(len(cells), None, object), {}
    for row, (name, cell) in enumerate(zip(subjects.names, cells, strict=True)):
        stratum = exact.get(compute_label_key(cell), spelling.get(normalise_category(cell)))
        if cell and stratum is not None:
            strata[row] = stratum
        elif unknown[row]:
            errors[row] = f"{_describe_missing(name, column, cell)} Give its stratum there."
        else:
            choices = ", ".join(map(str, labels))
            errors[row] = f"{name} has {column} '{cell}', an unknown stratum. Use one of {choices}."
    return strata, errors


def _describe_missing(name: str, column: str, cell: str) -> str:
    reason = f": '{cell}' means missing" if cell else ""
    return f"{name} has no value in the column '{column}'{reason}."
