"""The cells of a table as text, from a text file or a workbook."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from geomjax._core.values import (
    PLAIN_NUMBER,
)
from geomjax.errors import InputError
from geomjax.io.formats.isolation import describe_cause
from geomjax.io.formats.raw_mesh import MAX_BYTES, MAX_VERTICES, check_limits

type Rows = list[tuple[int, list[str]]]  # the line number and the cells of each row

WORKBOOK_EXTENSIONS = ".xlsx", ".xlsm"
FORMULA = re.compile(r"'*[=+\-@\t\r]")  # with the apostrophes that make it text
HEADER_ROW_LIMIT = 200  # rows in which a header is searched for

_CHUNK_BYTES = 2**24  # read at a time to count lines
_BLANK_BYTES = b" \t,;\0"


def read_candidates(
    path: Path, separators: str = ",;\t", keep_empty: bool = False, max_rows: int | None = None
) -> Iterator[tuple[str, Rows]]:
    """Yield each separator with the rows that it gives, or "" with each sheet of a workbook.

    `keep_empty` keeps rows of several empty cells. Rows after `max_rows` are not parsed.
    """
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is an unsupported workbook format. Save it as .xlsx.")
    if path.suffix.lower() in WORKBOOK_EXTENSIONS:
        tables = (("", rows) for rows in _read_sheets(path, max_rows))
    else:
        text = read_text(path)
        tables = ((mark, _split_text(path, text, mark, max_rows)) for mark in separators)
    for separator, rows in tables:
        yield separator, [row for row in rows if any(row[1]) or (keep_empty and len(row[1]) > 1)]


def read_text(path: Path, max_lines: int | None = MAX_VERTICES + HEADER_ROW_LIMIT) -> str:
    """Return the text of a UTF-8, UTF-16 or Windows-1252 file that is within the size limits."""
    from charset_normalizer import from_bytes

    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Split it.")
    if max_lines and exceeds_line_count(path, max_lines):
        raise InputError(f"{path} has over {MAX_VERTICES:,} lines, which is the limit. Split it.")
    match = from_bytes(
        path.read_bytes(),
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
        # Tables are not prose. Scored as prose, valid UTF-8 can lose to Windows-1252.
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8: in a "
            "spreadsheet, 'CSV UTF-8' or .xlsx."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def exceeds_line_count(path: Path, limit: int) -> bool:
    """Whether a text file has more than `limit` lines with content, found in constant memory."""
    if (
        path.suffix.lower() in WORKBOOK_EXTENSIONS
        or not 2 * limit < path.stat().st_size <= MAX_BYTES
    ):
        return False
    count = 0
    with path.open("rb") as file:
        while count <= limit and (chunk := file.read(_CHUNK_BYTES)):
            count += len(chunk.translate(None, _BLANK_BYTES).split())
    return count > limit


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from running text such as +/+."""
    return cell[1:].strip() if cell.startswith("'") and FORMULA.match(cell) else cell


def select_cells(cells: list[str], columns: Collection[int]) -> list[str]:
    """Return a row's cells in `columns`, which are empty beyond its end."""
    return [cells[column] if column < len(cells) else "" for column in columns]


def _split_text(path: Path, text: str, separator: str, max_rows: int | None) -> Rows:
    lines = islice(io.StringIO(text), max_rows)
    if separator == " ":
        return [(i, _split_words(line)) for i, line in enumerate(lines, 1)]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # wide tables
    try:
        rows = [(reader.line_num, [unescape_formula(c.strip()) for c in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    if text.count('"') % 2:  # an unclosed quote merges the following rows
        for line, cells in rows:
            if any("\n" in cell for cell in cells):
                raise InputError(
                    f"{path}: a quotation mark is not closed, at or before line {line}."
                )
    return rows


def _split_words(line: str) -> list[str]:
    """Split at spaces outside quotes. A no-break space separates thousands."""
    if line.isascii() and '"' not in line:
        return line.split()
    return [quoted or word for quoted, word in re.findall(r'"([^"]*)"|(\S+)', line, re.ASCII)]


def _read_sheets(path: Path, max_rows: int | None) -> list[Rows]:
    from openpyxl import load_workbook

    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")  # about styles
    sheets = []
    try:
        check_limits(n_bytes=path.stat().st_size)
        with path.open("rb") as file:
            check_limits(n_bytes=sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
            for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs write incorrect ones
                    rows = islice(sheet.rows, max_rows or MAX_VERTICES + 1)
                    cells = [[*map(_format_cell, row)] for row in rows]
                    check_limits(vertices=len(cells))
                    _fill_merged_cells(sheet, cells)
                    sheets.append([*enumerate(cells, 1)])
    except ImportError, OSError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read: {describe_cause(error)}. Save it again."
        ) from error
    return sheets


def _fill_merged_cells(sheet: Any, rows: list[list[str]]) -> None:
    """Give every cell of a merged range its value. A title, alone on its row, stays one cell."""
    from openpyxl.utils import range_boundaries

    ranges = []
    with sheet._get_source() as source:  # openpyxl's streaming mode does not list the ranges
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}mergeCell"):
                ranges.append(range_boundaries(element.attrib["ref"]))
            element.clear()
    width = max(map(len, rows), default=0)
    filled_counts = [sum(map(bool, row)) for row in rows]
    for left, top, right, bottom in ranges:
        if top > len(rows) or left > len(rows[top - 1]):
            continue
        value, right = rows[top - 1][left - 1], min(right, width)
        if filled_counts[top - 1] == 1:
            right = left
        for index in range(top - 1, min(bottom, len(rows))):
            if filled_counts[index]:
                rows[index] += [""] * (right - len(rows[index]))
                rows[index][left - 1 : right] = [value] * (right - left + 1)


def _format_cell(cell: Any) -> str:
    value = "" if cell.value is None else cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) is int and (zeros := re.fullmatch("(0+)(;.*)?", cell.number_format)):
        return str(value).zfill(len(zeros[1]))  # 7, shown as 007
    return unescape_formula(str(value).strip())


def escape_formula(cell: str) -> str:
    """Add the apostrophe that keeps a spreadsheet from running text. The readers remove it."""
    return f"'{cell}" if FORMULA.match(cell) and not PLAIN_NUMBER.fullmatch(cell) else cell


def write_csv(path: Path, columns: Mapping[str, Iterable[object]]) -> None:
    """Write columns as UTF-8 with commas, escaping text that a spreadsheet would execute."""
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = chain([columns], zip(*columns.values(), strict=True))
        csv.writer(file).writerows(map(_escape_cell, row) for row in rows)


def _escape_cell(cell: object) -> str:
    text = str(cell)
    is_finite_float = isinstance(cell, float | np.floating) and text[-1].isdigit()
    return text if is_finite_float else escape_formula(text)
