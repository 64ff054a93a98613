"""Landmark coordinates from rows of text, for all text formats."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from geomjax._core.values import (
    MISSING_CODES,
    AmbiguousNumberError,
    NumberContext,
    find_missing_codes,
    is_missing,
    is_number,
    parse_numbers,
)
from geomjax.io.formats.raw_mesh import RawMesh
from geomjax.io.formats.sheets import Rows

MAX_SPECIMEN_DISPARITY = 0.1  # squared Procrustes distance, between specimens of one study

_DISPARITY_SAMPLE_SIZE = 20  # shapes that are compared


def is_coordinate(cell: str) -> bool:
    """Whether a cell is a number or a missing value."""
    return is_number(cell) or is_missing(cell)


def parse_points(
    rows: Rows, columns: Sequence[int], dimension: int, separator: str = " "
) -> tuple[np.ndarray, dict[int, str]]:
    """Return the coordinates in `columns` as (rows, landmarks per row, dimension).

    A missing landmark is NaN. The second result has the error of each invalid row, by its index.
    """
    width, last_column, errors = len(columns), max(columns), {}
    cells: list[str] = []
    for index, (line, row) in enumerate(rows):
        if len(row) <= last_column:
            if separator:  # a workbook omits the empty cells at the end of a row
                errors[index] = f"line {line} lacks a coordinate"
            row = row + [""] * (last_column + 1 - len(row))
        cells += [row[column] for column in columns]
    try:
        numbers = parse_numbers(cells, NumberContext(separator))
    except AmbiguousNumberError as error:
        raise ValueError(f"on line {rows[error.index // width][0]}, {error}") from error
    for index in np.flatnonzero(np.isnan(numbers)).tolist():
        if not is_missing(cell := cells[index]):
            line = rows[index // width][0]
            errors.setdefault(index // width, f"on line {line}, '{cell[:50]}' is not a number")
    points = numbers.reshape(len(rows), width // dimension, dimension)
    is_code = (points == points[..., :1]).all(axis=-1) & np.isin(points[..., 0], MISSING_CODES)
    points[is_code] = np.nan
    points[find_missing_codes(points)] = np.nan
    return points, dict(sorted(errors.items()))


def parse_shape(rows: Rows, columns: Sequence[int], separator: str = " ") -> np.ndarray:
    """Return the coordinates of one shape with a row per landmark, or raise its first error."""
    points, errors = parse_points(rows, columns, len(columns), separator)
    if errors:
        raise ValueError(next(iter(errors.values())))
    return points[:, 0]


def parse_blocks(blocks: Sequence[Rows], dimension: int) -> list[np.ndarray | str]:
    """Return the coordinates of each block of rows, or its error. All share one decimal mark."""
    rows = [row for block in blocks for row in block]
    points, errors = parse_points(rows, range(dimension), dimension)
    for index, (line, words) in enumerate(rows):
        if len(words) != dimension:
            text = " ".join(words)[:50]
            errors[index] = f"line {line} should hold {dimension} numbers, but is '{text}'"
    shapes: list[np.ndarray | str] = []
    start = 0
    for block in blocks:
        indices = range(start, start + len(block))
        error = next((errors[index] for index in indices if index in errors), None)
        shapes.append(error or points[indices.start : indices.stop, 0])
        start = indices.stop
    return shapes


def create_specimen(shape: np.ndarray | str, labels: Mapping[str, str]) -> RawMesh:
    """Return a specimen of a stack from its coordinates or its error."""
    if isinstance(shape, str):
        return RawMesh(np.empty((0, 3)), labels=labels, error=shape)
    return RawMesh(shape, labels=labels)


def measure_disparity(shapes: Sequence[np.ndarray] | np.ndarray) -> float:
    """Return the median squared Procrustes distance between consecutive shapes, from 0 to 1."""
    from scipy.spatial import procrustes

    disparities = []
    for first, second in pairwise(shapes[:_DISPARITY_SAMPLE_SIZE]):
        if first.shape == second.shape:
            present = np.isfinite(first + second).all(axis=1)
            pair = first[present], second[present]
            if present.sum() > 2 and all(np.ptp(points, axis=0).any() for points in pair):
                disparities.append(procrustes(*pair)[2])
    return float(np.median(disparities)) if disparities else 1.0
