"""Tables of landmarks: their separator, header and layout."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from geomjax._core.values import SPREADSHEET_ERROR, compute_label_key, is_missing, is_number
from geomjax.io.formats import morphologika
from geomjax.io.formats.columns import align_header, build_columns, is_units_row
from geomjax.io.formats.frames import convert_to_lps, convert_to_millimetres, parse_unit
from geomjax.io.formats.landmark_tables.headerless import (
    UNNAMED_COORDINATES,
    drop_identifier_columns,
    find_coordinate_columns,
)
from geomjax.io.formats.landmark_tables.headers import (
    Header,
    find_numbered_columns,
    parse_header,
    split_unit,
)
from geomjax.io.formats.landmark_tables.long import has_spacer_rows, split_specimens
from geomjax.io.formats.landmark_tables.melted import find_axis_column, pivot_axes
from geomjax.io.formats.landmark_tables.wide import infer_landmarks, list_specimens
from geomjax.io.formats.points import (
    MAX_SPECIMEN_DISPARITY,
    is_coordinate,
    measure_disparity,
    parse_points,
)
from geomjax.io.formats.raw_mesh import MAX_SUBJECTS, RawMesh, check_limits
from geomjax.io.formats.sheets import (
    HEADER_ROW_LIMIT,
    WORKBOOK_EXTENSIONS,
    Rows,
    exceeds_line_count,
    read_candidates,
    read_text,
    select_cells,
    write_csv,
)

# Groups the points of a table with a row per point into shapes, like `split_specimens`.
type _Splitter = Callable[[np.ndarray, Mapping[int, str], Mapping[str, list[str]]], list[RawMesh]]

_SEPARATORS = "\t;, "
_SUMMARIES = {"total", "sum", "mean", "average"}
_SAMPLE_WIDTH = 30  # cells at each end of a row that show whether a separator is right


def read(path: Path, split: _Splitter = split_specimens) -> list[RawMesh]:
    """Read a table with a row per landmark or per specimen, or a Morphologika file."""
    if path.suffix.lower() not in WORKBOOK_EXTENSIONS:
        text = read_text(path)
        if morphologika.SIGNATURE.search(text):
            return morphologika.parse_specimens(text)
    sheet, separator, sample = _sample_table(path)
    index = _find_header(sample)
    header = None if index is None else parse_header(sample[index][1])
    is_wide = index is not None and (not header or len(header.columns) > 1)
    if is_wide and exceeds_line_count(path, MAX_SUBJECTS + HEADER_ROW_LIMIT):
        raise ValueError(f"it has over {MAX_SUBJECTS:,} subjects, which is the limit")
    _, rows = [*read_candidates(path, separator, keep_empty=True)][0 if separator else sheet]
    if index is None and (axis := find_axis_column(rows)) is not None:
        rows, index = pivot_axes(rows, axis), 0
    start = 0 if index is None else index + 1
    body = _select_data_rows(rows[start:])
    if index is None:
        return _read_unnamed(path, separator, body, split)

    names = rows[index][1]
    filled = [row for row in body if any(row[1])]
    if not filled:
        return []
    if separator == " " and names[0] == "#" and len(filled[-1][1]) < len(names):
        names = names[1:]
    names = align_header(names, filled)
    if not (header := parse_header(names)):
        return _read_numbered(path, separator, names, filled, find_numbered_columns(names))
    above = rows[index - 1][1] if index else []
    return _read_named(path, separator, header, names, above, body, split)


def declares_landmarks(path: Path) -> bool:
    """Whether one of a table's first rows names coordinates, or is a Morphologika section."""
    rows = _sample_table(path)[2]
    is_morphologika = any(cells[0].casefold() == "[individuals]" for _, cells in rows)
    return is_morphologika or _find_header(rows) is not None


def write(path: Path, shape: RawMesh) -> None:
    write_csv(path, tabulate_landmarks(shape.vertices.astype(float), shape.landmark_labels))


def tabulate_landmarks(vertices: np.ndarray, labels: Sequence[str]) -> dict[str, Iterable[object]]:
    """Return the columns of a table with one row per landmark."""
    columns: dict[str, Iterable[object]] = dict(zip("xyz", vertices.T, strict=False))
    # Repeated labels identify nothing, and would be read as several specimens.
    return columns | ({"label": labels} if len(set(labels)) == len(vertices) else {})


def _sample_table(path: Path) -> tuple[int, str, Rows]:
    """Return the index, separator and first rows of the candidate with the most rows of numbers."""

    def rank_candidate(candidate: tuple[int, str, Rows]) -> tuple[bool, int, int]:
        _, separator, rows = candidate
        row_count = text_count = 0
        for cells in (cells for _, cells in rows if len(cells) > 1):
            cells = cells[:_SAMPLE_WIDTH] + cells[_SAMPLE_WIDTH:][-_SAMPLE_WIDTH:]
            is_numeric = [is_coordinate(cell) and " " not in cell for cell in cells if cell]
            if sum(is_numeric) > 1:
                row_count, text_count = row_count + 1, text_count + is_numeric.count(False)
        is_declared = not separator and _find_header(rows) is not None
        return is_declared or find_axis_column(rows) is not None, row_count, -text_count

    samples = enumerate(
        read_candidates(path, _SEPARATORS, keep_empty=True, max_rows=HEADER_ROW_LIMIT)
    )
    candidates = [(index, separator, rows) for index, (separator, rows) in samples]
    return max(candidates, key=rank_candidate, default=(0, ",", []))


def _find_header(rows: Rows) -> int | None:
    """Return the first row that names axes, or else the first that numbers its columns."""
    for index, (_, cells) in enumerate(rows):
        if sum(map(is_number, cells[-_SAMPLE_WIDTH:])) < 2 and parse_header(cells):
            return index
    return next((i for i, (_, cells) in enumerate(rows) if find_numbered_columns(cells)), None)


def _select_data_rows(rows: Rows) -> Rows:
    """Drop comments, and the empty rows at the end: elsewhere they can be missing landmarks."""
    data_rows = [row for row in rows if row[1][0][:1] != "#" or SPREADSHEET_ERROR.match(row[1][0])]
    if len(data_rows) < len(rows) and not any(is_number(cells[0]) for _, cells in data_rows):
        # Among names, #7 is a specimen. Among numbers, it is a row that was commented out.
        lines, width = (
            {line for line, _ in data_rows},
            max((len(c) for _, c in data_rows), default=0),
        )
        data_rows = [
            (line, cells)
            for line, cells in rows
            if line in lines or (len(cells) == width and re.fullmatch(r"#\d+", cells[0]))
        ]
    rows = data_rows if any(any(cells) for _, cells in data_rows) else rows
    while rows and not any(rows[-1][1]):
        rows.pop()
    for column, cell in enumerate(filter(None, rows[-1][1]) if rows else ()):
        if compute_label_key(cell).rstrip(":") in _SUMMARIES:
            is_category = column > 0 and any(cell in cells for _, cells in rows[:-1])
            if not is_category:
                raise ValueError(f"line {rows[-1][0]} is a summary of the others; remove it")
    return rows


def _read_named(
    path: Path,
    separator: str,
    header: Header,
    names: list[str],
    above: list[str],
    rows: Rows,
    split: _Splitter,
) -> list[RawMesh]:
    """Read the `rows` under a header that names axes. `above` is the row that precedes it."""
    columns = [column for landmark in header.columns for column in landmark]
    dimension, is_wide = len(header.columns[0]), len(header.columns) > 1
    units = [split_unit(names[column])[1] for column in columns]
    first_cells = select_cells(rows[0][1], columns)
    if is_units_row(rows[0][1]):
        if len(names) == dimension and all(map(is_missing, first_cells)):
            raise ValueError(
                f"line {rows[0][0]} may be a row of units or a missing landmark; remove it, or "
                "write NA"
            )
        units = [parse_unit(cell) or unit for cell, unit in zip(first_cells, units, strict=True)]
        rows = rows[1:]
    if is_wide:
        rows = [row for row in rows if any(row[1])]
        if not header.labels:
            header, names, rows = _merge_header_rows(header, names, above, rows)
    if not rows:
        return []
    table = _collect_other_columns(path, separator, names, rows, columns)
    filled = [index for index, (_, cells) in enumerate(rows) if any(cells)]
    if len(filled) < len(rows) and has_spacer_rows(table, filled):
        rows = [rows[index] for index in filled]
        table = _collect_other_columns(path, separator, names, rows, columns)

    points, errors = parse_points(rows, columns, dimension, separator)
    errors |= _find_extra_cells(names, rows) if separator else {}
    unit = units[0] if all(units) else None
    if unit:
        factors = [convert_to_millimetres(np.ones(()), unit) for unit in units]
        points *= np.reshape(factors, (-1, dimension))
    points = convert_to_lps(points, header.frame)
    if is_wide:
        specimens = list_specimens(points, errors, table, header.labels)
    else:
        specimens = split(points[:, 0], errors, table)
    return [specimen._replace(frame=header.frame, unit=unit) for specimen in specimens]


def _merge_header_rows(
    header: Header, names: list[str], above: list[str], rows: Rows
) -> tuple[Header, list[str], Rows]:
    """Take the labels of repeated x and y columns from the row above or below them."""
    first_columns = [landmark[0] for landmark in header.columns]
    columns = [column for landmark in header.columns for column in landmark]
    labels = select_cells(above, first_columns)
    below = [{*select_cells(rows[0][1], landmark)} for landmark in header.columns] if rows else []
    if below and all(len(cells) == 1 for cells in below) and len(set().union(*below)) == len(below):
        labels, rows = select_cells(rows[0][1], first_columns), rows[1:]
    names = [a or b for a, b in zip(names, select_cells(above, range(len(names))), strict=True)]
    if rows and not any(select_cells(rows[0][1], columns)):  # pandas names its index in this row
        index_names = select_cells(rows[0][1], range(len(names)))
        names, rows = [a or b for a, b in zip(index_names, names, strict=True)], rows[1:]
    return header._replace(labels=tuple(labels) if all(labels) else ()), names, rows


def _read_numbered(
    path: Path, separator: str, names: list[str], rows: Rows, columns: list[int]
) -> list[RawMesh]:
    """Read a row per specimen from `columns` that do not name their axes."""
    is_declared = "coord" in names[columns[0]].casefold()
    columns = columns if is_declared else drop_identifier_columns(rows, columns)
    values, errors = parse_points(rows, columns, 1, separator)
    errors |= _find_extra_cells(names, rows) if separator else {}
    points = infer_landmarks(values[..., 0])
    if not is_declared and len(points) > 1 and measure_disparity(points) > MAX_SPECIMEN_DISPARITY:
        raise ValueError(UNNAMED_COORDINATES)
    table = _collect_other_columns(path, separator, names, rows, columns)
    return list_specimens(points, errors, table, ())


def _read_unnamed(path: Path, separator: str, rows: Rows, split: _Splitter) -> list[RawMesh]:
    """Read a table whose header, if any, does not name the axes."""
    names, rows, columns = find_coordinate_columns(rows)
    if len(columns) > 3:
        check_limits(subjects=len(rows := [row for row in rows if any(row[1])]))
        return _read_numbered(path, separator, names, rows, columns)
    specimens = _read_named(path, separator, Header([columns]), names, [], rows, split)
    shapes = [specimen.vertices for specimen in specimens if not specimen.error]
    if len(shapes) > 1 and measure_disparity(shapes) > MAX_SPECIMEN_DISPARITY:
        raise ValueError(UNNAMED_COORDINATES)
    return specimens


def _find_extra_cells(names: list[str], rows: Rows) -> dict[int, str]:
    """Return the errors of rows with numbers beyond the header, whose cells may have shifted."""
    return {
        index: f"line {line} has more cells than the header"
        for index, (line, cells) in enumerate(rows)
        if any(map(is_number, cells[len(names) :]))
    }


def _collect_other_columns(
    path: Path, separator: str, names: list[str], rows: Rows, coordinates: Collection[int]
) -> dict[str, list[str]]:
    """Return the columns that are not `coordinates`, by name."""
    others = sorted(set(range(len(names))) - set(coordinates))
    other_rows = [(line, select_cells(cells, others)) for line, cells in rows]
    return build_columns(path, separator, select_cells(names, others), other_rows)
