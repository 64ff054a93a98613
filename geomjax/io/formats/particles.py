"""ShapeWorks' .particles files, with one row of x, y and z per point."""

from pathlib import Path

import numpy as np

from geomjax.io.formats.points import parse_shape
from geomjax.io.formats.raw_mesh import RawMesh, pad_to_3d
from geomjax.io.formats.sheets import read_text
from geomjax.io.formats.text_rows import parse_coordinates


def read(path: Path) -> RawMesh:
    lines = read_text(path).split("\n")
    try:
        return RawMesh(parse_coordinates([text for text in lines if text.strip()]))
    except ValueError:  # the slower parser accepts missing values, and reports an invalid line
        rows = [(line, text.split()) for line, text in enumerate(lines, 1) if text.strip()]
        return RawMesh(parse_shape(rows, range(3)))


def write(path: Path, shape: RawMesh) -> None:
    np.savetxt(path, pad_to_3d(shape.vertices), "%.17g")
