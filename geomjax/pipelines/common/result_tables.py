"""Tables of results, which keep the rows and columns of the input table."""

from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from geomjax._core.values import compute_label_key
from geomjax.errors import InputError
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.formats.sheets import WORKBOOK_EXTENSIONS

type Table = dict[str, Iterable[object]]


def check_table_path(path: Path, contents: str) -> None:
    """Raise if `path`, to which a CSV file of `contents` will be written, names a workbook."""
    if path.suffix.lower() in (*WORKBOOK_EXTENSIONS, ".xls", ".ods"):
        raise InputError(f"{contents} are written as CSV, not as a workbook. End {path} in .csv.")


def tabulate_results(
    subjects: Subjects,
    results: Mapping[str, np.ndarray],
    omitted_rows: Container[int],
    statuses: Mapping[int, str],
) -> Table:
    """Return the input's columns, then `results` and `status`, which is "ok" by default.

    `results` have no entries for `omitted_rows`. These cells are empty, as are those of NaN.
    """
    rows = range(len(subjects))

    def generate_cells(column: np.ndarray) -> Iterator[object]:
        values = ("" if value != value else value for value in column)  # NaN, in any dtype
        return ("" if row in omitted_rows else next(values) for row in rows)

    added: Table = {name: generate_cells(column) for name, column in results.items()}
    added["status"] = (statuses.get(row, "ok") for row in rows)
    table: Table = {}
    for name, column in subjects.columns.items():
        while compute_label_key(name) in added or name in table:
            name = f"input_{name}"
        table[name] = column
    return table | added
