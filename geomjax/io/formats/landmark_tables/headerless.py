"""Which columns of a table hold coordinates, if no header names the axes."""

import re
from collections import Counter
from collections.abc import Iterable

from geomjax._core.values import SPREADSHEET_ERROR, compute_label_key, is_number
from geomjax.io.formats.columns import align_header
from geomjax.io.formats.landmark_tables.long import is_identifier_column
from geomjax.io.formats.points import is_coordinate
from geomjax.io.formats.sheets import Rows, select_cells

_INDEX_NAME = re.compile(r"id|no\.?|nr\.?|#|index|unnamed: 0|label|name")
_FRACTION = re.compile(r"[.,]0*[1-9]")
_MIN_WIDE_COLUMNS = 8  # without a header; six numbers can be a position and a normal
_MIN_INDEX_LENGTH = 5  # for a run of integers to be an index among integer coordinates
_MAX_AMBIGUOUS_COORDINATE = 10  # beside which the row 0,1,2 can be a point
_NO_COORDINATES = "it needs a row for each landmark, with the columns x, y and perhaps z"
UNNAMED_COORDINATES = "it does not say which columns are coordinates; name them x, y and z"


def find_coordinate_columns(rows: Rows) -> tuple[list[str], Rows, list[int]]:
    """Return the names of all columns, the rows of data, and the indices of the coordinates.

    There are more than three of those if each row is a specimen.
    """

    def list_numeric(cells: list[str]) -> list[int]:
        return [j for j, cell in enumerate(cells) if cell and is_coordinate(cell)]

    start = next((i for i, (_, cells) in enumerate(rows) if len(list_numeric(cells)) > 1), None)
    if start is None:
        raise ValueError(_NO_COORDINATES)
    if _is_size_header(rows[start][1], rows[start + 1 :]):
        rows, start = rows[start + 1 :], 0
    start += _is_default_header(rows[start], rows[start + 1 :])
    above, rows = rows[start - 1][1] if start else [], rows[start:]
    filled = [row for row in rows if any(row[1])]
    width = max(len(cells) for _, cells in rows)
    names = align_header(above, filled)
    has_header = sum(map(bool, names)) > 1 and len(names) == len(filled[0][1])
    names = select_cells(names if has_header else [], range(width))
    by_column = [[cells[j] for _, cells in filled if j < len(cells)] for j in range(width)]
    columns = [j for j, cells in enumerate(by_column) if _is_numeric_column(cells)]
    if has_header:
        columns = _select_by_name(names, by_column, columns)
    while len(columns) > 2 and (
        (has_header and not names[columns[0]]) or _is_index(by_column, columns)
    ):
        columns = columns[1:]
    if len(columns) in (3, 4) and _is_row_counter(by_column[columns[-1]]):
        if len(columns) == 4:
            columns = columns[:-1]
        elif _are_fractional(by_column[columns[0]]):  # or z counts slices
            raise ValueError(UNNAMED_COORDINATES)

    if len(columns) >= _MIN_WIDE_COLUMNS and not has_header and len(filled) > 1:
        if any(len(set(by_column[column])) == 1 for column in columns):
            raise ValueError(UNNAMED_COORDINATES)
        names[0] = "id"
    elif len(columns) not in (2, 3):
        raise ValueError(UNNAMED_COORDINATES if len(columns) > 3 else _NO_COORDINATES)
    return names, rows, columns


def drop_identifier_columns(rows: Rows, columns: list[int]) -> list[int]:
    """Return a wide table's `columns` without the leading ones that hold text or row numbers."""
    by_column = [
        [*cells] for cells in zip(*(select_cells(c, columns) for _, c in rows), strict=True)
    ]
    indices = [*range(len(columns))]
    while len(indices) > _MIN_WIDE_COLUMNS and (
        not any(map(is_number, by_column[indices[0]]))
        or (len(rows) > 2 and _is_index(by_column, indices))
    ):
        indices = indices[1:]
    return [columns[index] for index in indices]


def _select_by_name(names: list[str], by_column: list[list[str]], columns: list[int]) -> list[int]:
    """Drop the `columns` that are named as identifiers, or that accompany V1, V2 and V3."""
    keys = {column: compute_label_key(names[column]) for column in columns}
    candidates = [
        column
        for column, key in keys.items()
        if not (_INDEX_NAME.fullmatch(key) or is_identifier_column(key))
        or (column != columns[0] and _are_fractional(by_column[column]))
    ]
    numbered = [column for column in candidates if re.search(r"\d", keys[column])]
    is_series = len({re.sub(r"\d+", "", keys[column]) for column in numbered}) == 1
    if is_series and len(numbered) == 3:
        return numbered
    return candidates if len(candidates) > 1 else columns


def _is_numeric_column(cells: list[str]) -> bool:
    """Whether a column has coordinates. A label such as N/A or 7 among names does not count."""
    text_count = sum(not is_coordinate(c) and not SPREADSHEET_ERROR.match(c) for c in cells)
    return any(map(is_number, cells)) and 2 * text_count <= len(cells)


def _is_row_counter(cells: list[str]) -> bool:
    if len(cells) < _MIN_INDEX_LENGTH or cells[0] not in ("0", "1"):
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))


def _is_size_header(cells: list[str], rows: Rows) -> bool:
    """Whether a row holds the numbers of the rows and columns under it, and not a point."""
    if len(rows) < _MIN_INDEX_LENGTH or cells != [str(len(rows)), str(len(rows[0][1]))]:
        return False
    return len(rows[0][1]) > 2 or _are_fractional(cell for _, others in rows for cell in others)


def _are_fractional(cells: Iterable[str]) -> bool:
    """Whether most `cells` have a non-zero digit after a decimal mark."""
    flags = [bool(_FRACTION.search(cell)) for cell in cells]
    return 2 * sum(flags) > len(flags)


def _is_default_header(row: tuple[int, list[str]], rows: Rows) -> bool:
    """Whether a row holds the column numbers that pandas writes, and not a point."""
    line, cells = row[0], [cell for cell in row[1] if is_number(cell)]
    has_index = not row[1][0]
    if [others[0] for _, others in [row, *rows[:2]]] == ["0", "1", "2"]:
        return False  # its 0 is a row number
    if not rows or not any(cells == [*map(str, range(i, i + len(cells)))] for i in (0, 1)):
        return False
    if has_index:
        return True
    others = [cell for _, others in rows for cell in others if is_number(cell)]
    is_small = [
        bool(re.fullmatch(r"-?\d+", c)) and abs(int(c)) <= _MAX_AMBIGUOUS_COORDINATE for c in others
    ]
    if is_header := cells[0] == "0":
        is_ambiguous = all(is_small)
    else:  # 1,2,3 is a point, unless the others are fractional or include no small integer
        is_unlike_others = _are_fractional(others) or not any(is_small)
        is_ambiguous = len(rows) >= _MIN_INDEX_LENGTH and is_unlike_others
    if is_ambiguous:
        raise ValueError(f"line {line} may be a header or a point; name the columns x, y and z")
    return is_header


def _is_index(by_column: list[list[str]], columns: list[int]) -> bool:
    """Whether the first of the numeric `columns` numbers the landmarks or the specimens."""
    cells, *others = (by_column[column] for column in columns)
    if not all(re.fullmatch(r"\d{1,15}(\.0+(e\+00)?)?", cell) for cell in cells):
        return False
    is_fractional = any(_FRACTION.search(cell) for column in others for cell in column)
    if len(columns) > _MIN_WIDE_COLUMNS and is_fractional:
        return len(set(cells)) > 1  # a constant can be a coordinate of a baseline
    numbers = [int(float(cell)) for cell in cells]
    counts = Counter(numbers)
    is_ascending = len(cells) >= _MIN_INDEX_LENGTH and numbers == sorted(counts)
    is_dense = is_ascending and numbers[-1] - numbers[0] < 2 * len(cells)
    if is_dense and (numbers[0] > 1 or numbers[-1] - numbers[0] >= len(cells)):
        # The row numbers of a subset of a table start late, or have gaps.
        if len(columns) == 3:
            raise ValueError(UNNAMED_COORDINATES)
        return True
    if len(cells) < 3 or min(counts) > 1 or not 1 < len(counts) == max(counts) - min(counts) + 1:
        return False
    if len(columns) > 3:
        return True
    is_distinct = is_fractional and all(map(str.isdecimal, cells))
    if len(counts) < len(cells):  # the numbers of each specimen's landmarks
        return is_distinct and columns[0] > 0 and len(set(counts.values())) == 1
    if not is_distinct and len(cells) < _MIN_INDEX_LENGTH:
        raise ValueError(UNNAMED_COORDINATES)
    return True
