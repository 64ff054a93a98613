"""Tables with a row per point of outlines, whose lengths differ and whose points do not match."""

import re
from collections.abc import Mapping
from itertools import groupby
from statistics import median

import numpy as np

from geomjax._core.values import compute_label_key, is_number, normalise_identifier, parse_numbers
from geomjax.io.formats.landmark_tables.long import (
    LANDMARK_COLUMN,
    SPECIMEN_COLUMN,
    collect_specimen_labels,
    fill_down,
    group_rows,
)
from geomjax.io.formats.points import create_specimen
from geomjax.io.formats.raw_mesh import RawMesh

_POINT_INDEX = re.compile(r"(vertex|node|order|seq|sequence)([ _.-]?(id|no|nr|number|index))?")
_PART = re.compile(r"(segment|part|type|region|patch)([ _.-]?\w+)?")  # of one outline
_MIN_RUN_LENGTH = 3  # rows of equal cells, in a column that describes whole outlines


def split_outlines(
    points: np.ndarray, errors: Mapping[int, str], table: Mapping[str, list[str]]
) -> list[RawMesh]:
    """Group (rows, dimension) `points` into outlines, with the arguments of `split_specimens`.

    An outline ends where a column of repeated cells changes, or where its point numbers restart.
    """
    columns = {compute_label_key(name): cells for name, cells in table.items()}
    is_blank = np.isnan(points).all(axis=1) & bool(columns)
    rows = [
        row
        for row in range(len(points))
        if not is_blank[row] or row in errors or any(cells[row] for cells in columns.values())
    ]
    numbers = _pop_point_numbers(columns, rows)
    groups = _split_by_columns(columns, rows)
    if numbers is not None:
        groups = [outline for group in groups for outline in _order_points(group, numbers)]
    if len(groups) == 1 and errors:
        raise ValueError(next(iter(errors.values())))
    labels = collect_specimen_labels(table, groups)
    outlines = []
    for group, outline_labels in zip(groups, labels, strict=True):
        error = next((errors[row] for row in group if row in errors), None)
        if len(group) < _MIN_RUN_LENGTH and len(groups) > 1:
            cells = ", ".join(f"{name} '{column[group[0]][:50]}'" for name, column in table.items())
            error = error or f"its labels are on fewer than {_MIN_RUN_LENGTH} rows: {cells}"
        outlines.append(create_specimen(error or points[group], outline_labels))
    return outlines


def _pop_point_numbers(columns: dict[str, list[str]], rows: list[int]) -> np.ndarray | None:
    """Remove the columns that name points, and return the first that numbers them."""
    names = [x for x in columns if LANDMARK_COLUMN.fullmatch(x) or _POINT_INDEX.fullmatch(x)]
    for cells in [*map(columns.pop, names)]:
        if all(is_number(cells[row]) for row in rows):
            return parse_numbers(cells)
    return None


def _split_by_columns(columns: Mapping[str, list[str]], rows: list[int]) -> list[list[int]]:
    keys = []
    for name, cells in columns.items():
        spellings = {cell: normalise_identifier(cell) for cell in {*cells}}
        column = [spellings[cell] for cell in fill_down(cells)]
        run_lengths = [len([*run]) for _, run in groupby(rows, column.__getitem__)]
        is_identifier = SPECIMEN_COLUMN.fullmatch(name) or name in ("id", "name")
        if median(run_lengths or [0]) >= _MIN_RUN_LENGTH and not _PART.fullmatch(name):
            keys.append(column)
        elif is_identifier and _MIN_RUN_LENGTH * len(spellings) <= len(rows):
            return group_rows(rows, column)  # the table is sorted by point
    return [[*run] for _, run in groupby(rows, lambda row: [column[row] for column in keys])]


def _order_points(rows: list[int], numbers: np.ndarray) -> list[list[int]]:
    """Sort `rows` by their `numbers`, or split them where these restart."""
    group_numbers = numbers[rows]
    if len(set(group_numbers)) == len(rows):
        return [sorted(rows, key=numbers.__getitem__)]
    starts = np.flatnonzero(group_numbers == group_numbers[0])[1:]
    starts = starts[starts < len(rows) - 1]  # the last row may close the outline
    return [part.tolist() for part in np.split(np.array(rows), starts)]
