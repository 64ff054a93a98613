"""Reading and writing tables of subjects and tables of per-vertex numbers."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np

from geomjax._core.values import (
    AmbiguousNumberError,
    compute_label_key,
    is_missing,
    is_number,
    parse_numbers,
)
from geomjax.errors import InputError
from geomjax.io.atomic import PathLike, atomic_write
from geomjax.io.formats.columns import (
    FILE_EXTENSION,
    Columns,
    build_columns,
    describe_ambiguity,
    is_units_row,
)
from geomjax.io.formats.sheets import HEADER_ROW_LIMIT, read_candidates, write_csv
from geomjax.mesh.structures import normalise_structure_name

_FILE = re.compile(r"file(?:[_ -](.+))?")
_PROBED_ROWS = 8  # under a candidate header in a workbook, which are searched for file names


class NoFileColumn(InputError):
    """The table has no column that lists files. It may hold landmarks or file stems instead."""


def resolve_column_name(names: Iterable[str], requested: str) -> str:
    """Return the spelling of `requested` among a table's column `names`."""
    names = list(names)
    for name in names:
        if compute_label_key(name) == compute_label_key(requested):
            return name
    raise InputError(f"There is no column '{requested}'. The columns are: {', '.join(names)}.")


def find_file_columns(columns: Mapping[str, list[str]]) -> dict[str, str]:
    """Return the columns that list files, by structure: "" for `file`, NAME for `file_NAME`."""
    return {
        structure: name
        for structure, name in _match_file_columns(columns).items()
        if not structure or any(map(FILE_EXTENSION.search, columns[name]))
    }


def _match_file_columns(names: Iterable[str]) -> dict[str, str]:
    matches = {name: _FILE.fullmatch(compute_label_key(name)) for name in names}
    return {normalise_structure_name(m[1] or ""): name for name, m in matches.items() if m}


def read_table(path: PathLike) -> Columns:
    """Read a table of subjects. Its header is the first row with a cell `file`, or `file_NAME`."""
    path = Path(path)
    if not (columns := _read_under_header(path, _match_file_columns)):
        raise NoFileColumn(
            f"{path} needs a header with a column 'file' that lists the meshes, or with one for "
            "each structure, such as 'file_femur' and 'file_tibia'. A column of the stems of "
            "the files beside the table also serves."
        )
    if not find_file_columns(columns):
        raise NoFileColumn(f"{path}: no column lists files with an extension, such as .ply.")
    for name in columns.keys() - _match_file_columns(columns).values():
        if _match_file_columns([name]):
            raise InputError(f"{path}: '{name}' names the same structure as another column.")
    return columns


def read_named_table(path: Path, column: str) -> Columns:
    """Read a table whose header is the first row with the cell `column`."""

    def match_columns(names: Iterable[str]) -> dict[str, str]:
        return {"": column} if column in map(compute_label_key, names) else {}

    if not (columns := _read_under_header(path, match_columns)):
        raise InputError(f"{path} needs a header with a column '{column}'.")
    return columns


def _read_under_header(
    path: Path, match_columns: Callable[[Iterable[str]], dict[str, str]]
) -> Columns | None:
    """Return the table under the header in which `match_columns` finds the columns of files."""
    candidates = []
    for k, (separator, rows) in enumerate(read_candidates(path, max_rows=HEADER_ROW_LIMIT)):
        # A title or a subject's row can contain `file_NAME`, so a row with `file` ranks first.
        sheet = 0 if separator else k
        for i, (_, cells) in enumerate(rows):
            next_cells = rows[i + 1][1] if i + 1 < len(rows) else []
            # A header that is merged over two rows has its column names in the second.
            if (files := match_columns(cells)) and (
                separator or files != match_columns(next_cells)
            ):
                below = (cell for _, row in rows[i + 1 :][:_PROBED_ROWS] for cell in row)
                lists_files = bool(separator) or any(map(FILE_EXTENSION.search, below))
                rank = lists_files, -sheet, "" in files, len(files), len(cells), -i
                candidates.append((rank, separator, sheet, i))
    if not candidates:
        return None
    _, separator, sheet, i = max(candidates, key=itemgetter(0))
    (_, header), *rows = [*read_candidates(path, separator)][sheet][1][i:]
    rows = rows[1:] if rows and is_units_row(rows[0][1]) else rows
    if not rows:
        raise InputError(f"{path} lists no subjects under its header.")
    return build_columns(path, separator, header, rows)


def read_numbers(path: PathLike) -> dict[str, np.ndarray]:
    """Read columns of numbers under a header, or one column alone, which takes the file's name."""
    path, candidates = Path(path), []
    for separator, rows in read_candidates(path):
        # A title may hold a number too, but then the header under it holds none.
        numeric = [any(map(_is_number, cells)) for _, cells in rows]
        starts = [a and b for a, b in pairwise([*numeric, True])]
        if any(starts):
            first = starts.index(True)
            above = first - 1 - (first > 1 and is_units_row(rows[first - 1][1]))
            header = rows[above][1] if first else [path.stem]
            within_header = (cells for _, cells in rows[first:] if not any(cells[len(header) :]))
            count = sum(any(map(_is_number, cells)) for cells in within_header)
            candidates.append((count, separator, header, rows[first:]))
    if not candidates:
        raise InputError(f"{path} needs one row of numbers per vertex, under a row of names.")
    _, separator, header, rows = max(candidates, key=itemgetter(0))
    columns, table = {}, build_columns(path, separator, header, rows)
    for name, cells in table.items():
        if any(map(_is_number, cells)):  # a column of text is a label or a remark
            if name in table.number_errors:
                raise InputError(table.number_errors[name])
            try:
                columns[name] = parse_numbers(cells)
            except AmbiguousNumberError as error:
                raise InputError(describe_ambiguity(path, rows, error)) from error
            for index in np.flatnonzero(np.isnan(columns[name])):
                if not is_missing(cell := cells[index]):
                    raise InputError(f"{path}, line {rows[index][0]}: '{cell}' is not a number.")
    return columns


def _is_number(cell: str) -> bool:
    return is_number(cell) or compute_label_key(cell) == "nan"


def write_table(path: PathLike, columns: Mapping[str, Iterable[object]]) -> None:
    """Write columns as CSV, atomically."""
    with atomic_write(path) as temporary_path:
        write_csv(temporary_path, columns)
