"""NTSYS matrices of landmarks, which Landmark Editor also writes as .dta."""

import re
from pathlib import Path

import numpy as np

from geomjax._core.values import NumberContext, parse_numbers
from geomjax.io.formats.points import create_specimen, parse_blocks
from geomjax.io.formats.raw_mesh import TRUNCATED, RawMesh, check_limits
from geomjax.io.formats.sheets import read_text

type _Words = list[tuple[int, str]]  # each with its line

_HEADER = re.compile(
    r"(?i)1\s+(?P<rows>\d+)(?P<row_labels>[LBE]?)\s+(?P<columns>\d+)(?P<column_labels>L?)"
    r"\s+(?P<has_code>[01])(\s+(?P<code>[-+.,\dE]+))?(\s+DIM\s*=\s*(?P<dimension>[23]))?"
)


def read(path: Path) -> list[RawMesh]:
    """Read a matrix with a row per specimen, or one specimen with a row per landmark."""
    numbered_lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    lines = [(line, text) for line, text in numbered_lines if text[:1] not in "\"'"]
    if not lines or not (header := _HEADER.fullmatch(lines[0][1])):
        raise ValueError("it needs the header of a rectangular matrix, such as '1 20 16 0 DIM=2'")
    row_count, column_count = int(header["rows"]), int(header["columns"])
    is_one_specimen = column_count in (2, 3)
    if not is_one_specimen and not header["dimension"] and column_count % 6 == 0:
        raise ValueError("its header does not give the dimension; add DIM=2 or DIM=3 to it")
    dimension = int(header["dimension"] or 2 + column_count % 2)
    dimension = column_count if is_one_specimen else dimension
    if column_count % dimension or not row_count or not column_count:
        raise ValueError(f"its {column_count} columns are not {dimension} for each landmark")
    if is_one_specimen:
        check_limits(row_count)
    else:
        check_limits(column_count // dimension, subjects=row_count)

    position, body = header["row_labels"].upper(), lines[1:]
    names: list[str] = []
    if position == "L":
        names, body = _take_labels(body, row_count)
    if header["column_labels"]:
        _, body = _take_labels(body, column_count)
    records = _split_records(body, row_count, column_count + (position in ("B", "E")))
    if position in ("B", "E"):
        names = [record.pop(0 if position == "B" else -1)[1] for record in records]
    blocks = [
        [
            (record[start][0], [word for _, word in record[start : start + dimension]])
            for start in range(0, len(record), dimension)
        ]
        for record in records
    ]
    code = parse_numbers([header["code"] or ""], NumberContext(" "))[0]
    shapes = parse_blocks(blocks, dimension)
    for index, (shape, record) in enumerate(zip(shapes, records, strict=True)):
        if len(record) != column_count:
            shapes[index] = f"row {index + 1} has {len(record)} of {column_count} coordinates"
        elif not isinstance(shape, str) and header["has_code"] == "1":
            shape[(shape == code).any(axis=1)] = np.nan
    if is_one_specimen:
        if error := next((shape for shape in shapes if isinstance(shape, str)), None):
            raise ValueError(error)
        return [RawMesh(np.concatenate(shapes), landmark_labels=tuple(names))]
    return [create_specimen(s, {"id": names[i]} if names else {}) for i, s in enumerate(shapes)]


def _take_labels(
    lines: list[tuple[int, str]], count: int
) -> tuple[list[str], list[tuple[int, str]]]:
    """Return `count` labels and the lines after them. A label on its own line can hold spaces."""
    labels: list[str] = []
    for index, (_, text) in enumerate(lines):
        labels += text.split()
        if len(labels) >= count:
            rest = lines[index + 1 :]
            ends_labels = not rest or re.match(r"[-+.\d]|NA\b", rest[0][1]) or index == 0
            if len(labels) == count and ends_labels:
                return labels, rest
            break
    if len(lines) < count:
        raise ValueError(TRUNCATED)
    return [text for _, text in lines[:count]], lines[count:]


def _split_records(lines: list[tuple[int, str]], count: int, length: int) -> list[_Words]:
    """Split into `count` rows. If one has the wrong `length`, line breaks must delimit them."""
    by_line = [[(line, word) for word in text.split()] for line, text in lines]
    if len(by_line) == count:
        return by_line
    paragraphs: list[_Words] = []
    for words in by_line:
        if not paragraphs or words[0][0] > paragraphs[-1][-1][0] + 1:
            paragraphs.append([])
        paragraphs[-1] += words
    if len(paragraphs) == count:
        return paragraphs
    words = [word for paragraph in paragraphs for word in paragraph]
    if len(words) != count * length:
        raise ValueError(
            f"it has {len(words):,} values, but its header declares {count * length:,}"
        )
    return [words[start : start + length] for start in range(0, len(words), length)]
