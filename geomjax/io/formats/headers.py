"""What a mesh file declares outside its data: counts, and Slicer's coordinate system tag."""

import mmap
import re
from collections.abc import Collection, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from geomjax.io.formats.frames import convert_to_lps
from geomjax.io.formats.raw_mesh import RawMesh, check_limits

LPS_TAG = "SPACE=LPS"
VECTOR_TAG = "geomjax vector"  # starts a PLY comment with a name and the properties that form it

# Slicer's export of segments appends the factor by which it multiplied millimetres.
_SPACE_TAG = re.compile(rb"(?i)\bSPACE *= *(RAS|LPS)(?:;SCALE=([\d.]+(?:e[+-]?\d+)?))?")


@contextmanager
def map_file(path: Path) -> Generator[Any]:
    """Yield the bytes of a non-empty file, to be searched without a copy in memory."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def check_declared_counts(content: bytes, vertex_pattern: bytes, cell_pattern: bytes) -> None:
    """Apply the size limits to the sums of the counts that each pattern captures."""
    vertex_count, cell_count = (
        sum(map(int, re.findall(pattern, content))) for pattern in (vertex_pattern, cell_pattern)
    )
    check_limits(vertex_count, cell_count)


def apply_space_tag(shape: RawMesh, header: bytes, vector_names: Collection[str] = ()) -> RawMesh:
    """Convert `shape` to LPS millimetres, if `header` has a tag such as SPACE=RAS.

    The values in `vector_names`, and PLY's normals, are rotated with the vertices.
    """
    if not (tag := _SPACE_TAG.search(header)):
        return shape
    shape = shape._replace(frame=tag[1].decode().upper())
    if tag[2] and (scale := float(tag[2])) not in (0, 1):
        shape = shape._replace(vertices=shape.vertices.astype(float) / scale)
        shape = shape._replace(unit=f"{1 / scale:g} mm")
    if shape.frame == "LPS":
        return shape
    values = dict(shape.values)
    for name, array in shape.values.items():
        if name in vector_names and array.shape[1:] == (3,):
            values[name] = convert_to_lps(array, shape.frame).astype(array.dtype)
        elif name in ("nx", "ny"):
            values[name] = -array
    return shape._replace(vertices=convert_to_lps(shape.vertices, shape.frame), values=values)
