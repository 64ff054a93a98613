"""The Object File Format. Libraries reject a file without the OFF keyword, so NumPy parses it."""

import re
from pathlib import Path

import numpy as np

from geomjax.io.formats.polygons import split_polygons
from geomjax.io.formats.raw_mesh import NO_FACES, TRUNCATED, RawMesh, check_limits
from geomjax.io.formats.text_rows import (
    apply_comments,
    convert_to_indices,
    parse_coordinates,
    parse_number_rows,
    read_without_comments,
)


def read(path: Path) -> RawMesh:
    return apply_comments(_parse_off(read_without_comments(path)), path)


def _parse_off(text: str) -> RawMesh:
    header, _, body = re.sub(r"\A\s*(ST)?C?N?OFF", "", text).lstrip().partition("\n")
    if not (counts := re.fullmatch(r"\s*(\d+)\s+(\d+)(\s+\d+)?\s*", header)):
        raise ValueError("it does not begin with the numbers of vertices and faces, as text")
    vertex_count, face_count = int(counts[1]), int(counts[2])
    check_limits(vertex_count, face_count)
    rows = [line for line in body.split("\n") if line.strip()]
    if len(rows) < vertex_count + face_count:
        raise ValueError(TRUNCATED)
    if len(rows) > vertex_count + face_count:
        raise ValueError("it has more rows than its header declares")
    vertices = parse_coordinates(rows[:vertex_count])
    if not face_count:
        return RawMesh(vertices, NO_FACES)

    # A row is the number of corners, the corners, and an optional colour.
    numbers, lengths = parse_number_rows(rows[vertex_count:])
    starts = lengths.cumsum() - lengths
    sizes = convert_to_indices(numbers[starts])
    if (sizes >= lengths).any():
        raise ValueError(f"face {np.argmax(sizes >= lengths)} lacks some of its corners")
    columns = np.arange(len(numbers)) - np.repeat(starts, lengths)
    corners = numbers[(columns > 0) & (columns <= np.repeat(sizes, lengths))]
    return RawMesh(vertices, split_polygons(convert_to_indices(corners), sizes))
