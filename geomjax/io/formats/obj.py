"""Wavefront OBJ.

Libraries renumber or reject a file that has several texture coordinates or normals per vertex, so
NumPy parses it.
"""

import re
from pathlib import Path

import numpy as np

from geomjax.io.formats.polygons import split_polygons
from geomjax.io.formats.raw_mesh import MAX_VERTICES, RawMesh, check_limits
from geomjax.io.formats.text_rows import (
    apply_comments,
    convert_to_indices,
    parse_coordinates,
    parse_number_rows,
    read_without_comments,
)

_VERTEX, _FACE = (re.compile(rf"\n[ \t]*{key}[ \t]([^\n]*)") for key in "vf")
_MIN_VERTEX_CHARACTERS = len("\nv 0 0 0")


def read(path: Path) -> RawMesh:
    text = "\n" + read_without_comments(path).replace("\\\n", " ")
    if len(text) > _MIN_VERTEX_CHARACTERS * MAX_VERTICES:  # OBJ declares no counts
        check_limits(*(sum(1 for _ in key.finditer(text)) for key in (_VERTEX, _FACE)))
    return apply_comments(_parse_obj(text), path)


def _parse_obj(text: str) -> RawMesh:
    vertices = parse_coordinates(_VERTEX.findall(text))
    faces = _FACE.findall(text)
    if not faces:
        return RawMesh(vertices)
    corners, sizes = _parse_index_rows(re.sub(r"/\S*", "", "\n".join(faces)).split("\n"))
    if not corners.all():
        raise ValueError("a face refers to vertex 0, but OBJ counts from 1")
    if corners.min() < 0:  # negative indices are relative to the last vertex before the face
        vertex_offsets = [match.start() for match in _VERTEX.finditer(text)]
        face_offsets = [match.start() for match in _FACE.finditer(text)]
        preceding_counts = np.searchsorted(vertex_offsets, face_offsets)
        corners += (corners < 0) * np.repeat(preceding_counts + 1, sizes)
    return RawMesh(vertices, split_polygons(corners - 1, sizes))


def _parse_index_rows(rows: list[str]) -> tuple[np.ndarray, np.ndarray]:
    numbers, lengths = parse_number_rows(rows)
    if not lengths.all():
        raise ValueError(f"face {lengths.argmin()} has no corners")
    return convert_to_indices(numbers), lengths
