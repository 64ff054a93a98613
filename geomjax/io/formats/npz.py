"""NumPy's .npz archives: one shape, or a stack of shapes or of outlines with columns of labels."""

from collections.abc import Generator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from geomjax.io.formats.headers import apply_space_tag
from geomjax.io.formats.raw_mesh import NO_FACES, TRUNCATED, RawMesh, check_limits

_VERTICES, _FACES = ("vertices", "landmarks", "points"), ("faces", "triangles", "cells")
_LANDMARK_LABELS, _SPACE, _COUNTS = "landmark_labels", "SPACE", "counts"
_RESERVED_NAMES = {*_VERTICES, *_FACES, _LANDMARK_LABELS, "file", "allow_pickle"}
_MAX_COMPRESSION_RATIO = 1032  # of deflate


@contextmanager
def open_archive(path: Path) -> Generator[Any]:
    """Open an archive without pickle, after checking that no array is truncated."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip
        for entry in archive.zip.infolist():
            shape, dtype = _read_array_header(archive, entry.filename)
            available = min(entry.file_size, _MAX_COMPRESSION_RATIO * path.stat().st_size)
            if not dtype.hasobject and prod(shape) * dtype.itemsize > available:
                raise ValueError(TRUNCATED)
        yield archive


def _read_array_header(archive: Any, filename: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.zip.open(filename) as member:
        is_version_1 = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
    return shape, dtype


def _check_sizes(archive: Any) -> None:
    check_limits(n_bytes=sum(entry.file_size for entry in archive.zip.infolist()))
    for filename in archive.zip.namelist():
        name, (shape, _) = filename.removesuffix(".npy"), _read_array_header(archive, filename)
        if name in _VERTICES and len(shape) > 1:
            check_limits(vertices=shape[-2], subjects=prod(shape[:-2]))
        elif name in _FACES and shape:
            check_limits(cells=shape[0])


def read(path: Path) -> list[RawMesh]:
    with open_archive(path) as archive:
        _check_sizes(archive)
        arrays = {name: _read_array(archive, name) for name in archive}
    space = arrays.get(_SPACE, np.empty(0))
    tag = b"" if space.ndim else f"SPACE={space.astype(str)}".encode()
    return [apply_space_tag(shape, tag) for shape in _split_shapes(arrays)]


def _split_shapes(arrays: dict[str, np.ndarray]) -> list[RawMesh]:
    vertices, faces = (
        next((arrays.pop(name) for name in names if name in arrays), None)
        for names in (_VERTICES, _FACES)
    )
    if vertices is None or vertices.ndim not in (2, 3):
        raise ValueError(
            "it needs an array 'vertices' of shape (V, 3) or (N, V, 3), and for meshes 'faces'"
        )
    faces = NO_FACES if faces is None else faces
    has_counts = _COUNTS in arrays and arrays[_COUNTS].shape[:1] != vertices.shape[:1]
    if has_counts and vertices.ndim == 2 and not len(faces):
        return _split_outlines(vertices, arrays.pop(_COUNTS), arrays)
    labels = tuple(map(str, arrays.pop(_LANDMARK_LABELS, np.empty(0)).ravel().tolist()))
    if labels and len(labels) != vertices.shape[-2]:
        raise ValueError(f"its '{_LANDMARK_LABELS}' need one entry for each landmark")
    rows = {name: array for name, array in arrays.items() if array.shape[:1] == vertices.shape[:1]}
    if vertices.ndim == 2:
        values = {name: v for name, v in rows.items() if v.dtype.kind in "fiub" and v.ndim < 3}
        return [RawMesh(vertices, faces, values, landmark_labels=labels)]
    return [
        RawMesh(shape, faces, labels=row, landmark_labels=labels)
        for shape, row in zip(vertices, _tabulate_labels(arrays, len(vertices)), strict=True)
    ]


def _split_outlines(
    points: np.ndarray, counts: np.ndarray, arrays: dict[str, np.ndarray]
) -> list[RawMesh]:
    is_valid = counts.ndim == 1 and counts.dtype.kind in "iu" and (counts > 0).all()
    if not is_valid or counts.sum() != len(points):
        raise ValueError(
            f"its '{_COUNTS}' must be positive integers that add up to its {len(points):,} points"
        )
    outlines = np.split(points, counts.cumsum()[:-1].tolist())
    return [
        RawMesh(outline, labels=row, is_outline=True)
        for outline, row in zip(outlines, _tabulate_labels(arrays, len(counts)), strict=True)
    ]


def _tabulate_labels(arrays: dict[str, np.ndarray], count: int) -> list[dict[str, str]]:
    """Return each shape's entry in the arrays that have one per shape."""
    columns = {name: x.astype(str).tolist() for name, x in arrays.items() if x.shape == (count,)}
    return [{name: column[i] for name, column in columns.items()} for i in range(count)]


def write(path: Path, shape: RawMesh) -> None:
    if reserved := shape.values.keys() & _RESERVED_NAMES:
        raise ValueError(f"it cannot hold values named '{min(reserved)}'")
    arrays: dict[str, Any] = {"vertices": shape.vertices, "faces": shape.faces, **shape.values}
    if shape.vertices.shape[1] == 3:
        arrays.setdefault(_SPACE, "LPS")
    if shape.landmark_labels:
        arrays[_LANDMARK_LABELS] = np.array(shape.landmark_labels)
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _read_array(archive: Any, name: str) -> np.ndarray:
    try:
        return archive[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(
            f"its array '{name}' holds Python objects, which are not safe to open; save it as "
            "numbers, or with .astype(str)"
        ) from error
