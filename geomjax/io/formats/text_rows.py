"""Parsing of the rows of numbers in OBJ, OFF and particle files."""

import re
from pathlib import Path

import numpy as np

from geomjax.io.formats.headers import apply_space_tag
from geomjax.io.formats.raw_mesh import RawMesh

_COMMENT = r"#[^\n]*"
_HEAD_BYTES = 4096  # at the start of a file, in which the tag is searched for


def apply_comments(shape: RawMesh, path: Path) -> RawMesh:
    """Apply the coordinate system tag in the file's first comments, if there is one."""
    with path.open("rb") as file:
        comments = re.findall(_COMMENT.encode(), file.read(_HEAD_BYTES))
    return apply_space_tag(shape, b"\n".join(comments))


def read_without_comments(path: Path) -> str:
    return re.sub(_COMMENT, "", path.read_text(encoding="utf-8-sig", errors="replace"))


def parse_coordinates(rows: list[str]) -> np.ndarray:
    """Return the first three numbers of each row. A colour or a normal may follow them."""
    if not rows:
        raise ValueError("it has no vertices")
    numbers, lengths = parse_number_rows(rows)
    if lengths.min() < 3:
        raise ValueError(f"vertex {lengths.argmin()} has fewer than three coordinates")
    return numbers[(lengths.cumsum() - lengths)[:, None] + np.arange(3)]


def parse_number_rows(rows: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated numbers of all rows, and the length of each row."""
    if all(map(str.strip, rows)):
        try:
            table = np.loadtxt(rows, ndmin=2, comments=None)
            return table.ravel(), np.full(len(table), table.shape[1])
        except ValueError:
            pass  # the slower parser below accepts ragged rows, and reports an invalid token
    words = [row.split() for row in rows]
    return np.array([_parse_number(word) for row in words for word in row]), np.array(
        [*map(len, words)]
    )


def _parse_number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise ValueError(f"it has {word[:30]!r} where a number should be") from None


def convert_to_indices(numbers: np.ndarray) -> np.ndarray:
    is_integer = (np.abs(numbers) < 2**31) & (numbers == np.round(numbers))
    if not is_integer.all():
        raise ValueError(
            f"a face holds {numbers[is_integer.argmin()]}, which is not a vertex index"
        )
    return numbers.astype(int)
