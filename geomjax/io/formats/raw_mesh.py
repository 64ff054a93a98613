"""The result of a format's reader, and the size limits of files."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

# Per file. They bound the memory that a corrupt header can make a reader allocate.
MAX_VERTICES = 10_000_000
MAX_CELLS = 50_000_000
MAX_BYTES = 4 * 10**9
MAX_SUBJECTS = 1_000_000

NO_FACES = np.empty((0, 3), np.int32)
TRUNCATED = "it has less data than its header declares, so it is truncated"


class RawMesh(NamedTuple):
    """One shape, in the precision of its file.

    Attributes:
        vertices: (V, 3), or (V, 2) for planar landmarks.
        faces: Triangles or tetrahedra. Landmarks have none.
        values: Arrays with one row per vertex.
        labels: The file's metadata about the specimen, such as its ID.
        is_indexed: Whether the file's faces refer to vertices by index. In STL they do not.
        landmark_labels: The label of each landmark, as the file spells it, or none.
        frame: The coordinate system that the file states, "LPS" or "RAS". `vertices` are in LPS.
        unit: The unit of length that the file states. `vertices` are then in millimetres.
        curve_sizes: The number of points on each curve, which follow the other landmarks.
        has_scale: In a format whose scale is optional, whether the specimen has one.
        is_outline: Whether the file states that its shapes are not in correspondence.
        error: Why this specimen of a stack is invalid. It then has no vertices.
    """

    vertices: np.ndarray
    faces: np.ndarray = NO_FACES
    values: Mapping[str, np.ndarray] = {}
    labels: Mapping[str, str] = {}
    is_indexed: bool = True
    landmark_labels: tuple[str, ...] = ()
    frame: str | None = None
    unit: str | None = None
    curve_sizes: tuple[int, ...] = ()
    has_scale: bool | None = None
    error: str | None = None
    is_outline: bool = False


def check_limits(vertices: int = 0, cells: int = 0, *, subjects: int = 0, n_bytes: int = 0) -> None:
    """Raise `ValueError` if a declared or actual count exceeds its limit."""
    for count, limit, noun in [
        (vertices, MAX_VERTICES, "vertices"),
        (cells, MAX_CELLS, "cells"),
        (subjects, MAX_SUBJECTS, "subjects"),
        (n_bytes, MAX_BYTES, "bytes"),
    ]:
        if not 0 <= count <= limit:
            raise ValueError(f"it declares {count:,} {noun}, and the limit is {limit:,}")


def pad_to_3d(vertices: np.ndarray) -> np.ndarray:
    """Embed planar points in z = 0, for the formats that need three coordinates."""
    return np.pad(vertices, [(0, 0), (0, 3 - vertices.shape[1])])
