"""Named columns from the rows of a table. Cells stay text, so that 007 keeps its zeros."""

import re
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path

from geomjax._core.values import (
    AmbiguousNumberError,
    NumberContext,
    compute_label_key,
    find_decimal_marks,
    has_plain_notation,
    is_missing,
    is_number,
    standardise_numbers,
)
from geomjax.errors import InputError
from geomjax.io.formats.frames import parse_unit
from geomjax.io.formats.sheets import Rows

_UNIT = re.compile(r"[-–—]?|[(\[][^.]*[)\]]|%|°|deg|px|pixels?|[mk]?g|[kMG]Pa|(year|month|day)s")
FILE_EXTENSION = re.compile(r"\.[a-zA-Z]\w*(#\d+)?$")


class Columns(dict[str, list[str]]):
    """A table's cells by column name.

    Attributes:
        number_errors: By column name, the message about a number that has two interpretations. It
            is raised only if that column is used as numbers.
    """

    def __init__(self, columns: Mapping[str, list[str]], number_errors: Mapping[str, str]):
        super().__init__(columns)
        self.number_errors = dict(number_errors)


def rename_file_column(name: str) -> str:
    """Return a name for a column of data that is not taken for a list of shape files."""
    return f"input_{name}" if compute_label_key(name).startswith("file") else name


def build_columns(path: Path, separator: str, header: list[str], rows: Rows) -> Columns:
    """Return the cells by column. Numbers get a decimal point and lose thousands separators."""
    header = align_header(header, rows) if separator else header
    table, keys = Columns({}, {}), dict[str, str]()
    all_cells = (cell for _, cells in rows for cell in cells)
    context = NumberContext(separator, find_decimal_marks(all_cells))
    for j, (name, *cells) in enumerate(zip_longest(header, *(r for _, r in rows), fillvalue="")):
        if separator and j >= len(header) and any(cells):
            line = next(line for (line, _), cell in zip(rows, cells, strict=True) if cell)
            raise InputError(f"{path}, line {line}: there are more cells than the header has.")
        if not name and not any(cells):
            continue
        name = name or f"column{j + 1}"
        try:
            cells = _standardise_column(cells, context)
        except AmbiguousNumberError as error:
            table.number_errors[name] = describe_ambiguity(path, rows, error)
        if (first := keys.get(compute_label_key(name))) is None:
            keys[compute_label_key(name)], table[name] = name, cells
        elif separator or table[first] != cells:  # a workbook can merge two columns into one
            raise InputError(f"{path} has two columns named '{name}'. Rename one.")
    return table


def is_units_row(cells: list[str]) -> bool:
    """Whether a row under a header holds only units, and dashes for the columns without one."""
    return any(cells) and all(_UNIT.fullmatch(cell) or parse_unit(cell) for cell in cells)


def align_header(header: list[str], rows: Rows) -> list[str]:
    """Add the header cell that R's `write.table` omits above its row names."""
    if not rows or any(len(cells) != len(header) + 1 or not cells[-1] for _, cells in rows):
        return header
    row_names = [cells[0] for _, cells in rows]
    numbers = [int(name) for name in row_names if re.fullmatch("[0-9]{1,9}", name)]
    is_counter = len(numbers) == len(rows) and (
        numbers == sorted(numbers) or max(numbers) <= len(rows)
    )
    is_name = not any(is_number(name) or FILE_EXTENSION.search(name) for name in row_names)
    has_row_names = len(set(row_names)) == len(rows) > 1 and (is_counter or is_name)
    return ["", *header] if has_row_names else header


def _standardise_column(cells: list[str], context: NumberContext) -> list[str]:
    """Rewrite the numbers of a column, so that they are read alike without their table."""
    if has_plain_notation(cells, context):
        return cells
    distinct = set(cells)
    if not any(("." in cell or "," in cell) and is_number(cell) for cell in distinct):
        return cells
    if 2 * sum(not is_number(cell) and not is_missing(cell) for cell in distinct) > len(distinct):
        return cells
    numbers = standardise_numbers(cells, context)
    rewritten = [
        number + "%" * cell.endswith("%") if number and re.search("[.,]", cell) else cell
        for cell, number in zip(cells, numbers, strict=True)
    ]
    # Between commas, a quoted "1,2" may be a list. It stays as it is, and still parses as 1.2.
    is_list = context.separator == "," and not any(re.search(r"[.,]\d{3}", c) for c in distinct)
    return cells if is_list else rewritten


def describe_ambiguity(path: Path, rows: Rows, error: AmbiguousNumberError) -> str:
    """Return the message about a number that has two interpretations."""
    return f"{path}, line {rows[error.index][0]}: {error}."
