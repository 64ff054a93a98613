"""PLY, with float64 and every per-vertex value: text through trimesh, binary as NumPy records.

Records cannot hold lists that vary in length, as with quads among triangles, and trimesh is slow.
VTK, which keeps neither float64 nor values, is used where that loses nothing.
"""

import io
import re
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from geomjax.io.formats import vtk_files
from geomjax.io.formats.headers import VECTOR_TAG, apply_space_tag
from geomjax.io.formats.isolation import run_in_subprocess
from geomjax.io.formats.polygons import split_equal_polygons, split_polygons
from geomjax.io.formats.raw_mesh import NO_FACES, TRUNCATED, RawMesh, check_limits

_DTYPES = {
    **{"char": "i1", "short": "i2", "int": "i4", "long": "i8", "float": "f4", "double": "f8"},
    **{"uchar": "u1", "ushort": "u2", "uint": "u4", "ulong": "u8"},
    **{f"{kind}{8 * n}": f"{kind[0]}{n}" for kind in ("int", "uint") for n in (1, 2, 4, 8)},
    **{f"float{8 * n}": f"f{n}" for n in (2, 4, 8)},
}
_CORNER_PROPERTIES = "vertex_indices", "vertex_index"
_NO_HEADER = "it has no complete PLY header, so it is truncated or of another format"


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[list[str]]  # [type, name], or ["list", type of length, type, name]

    @property
    def min_bytes(self) -> int:
        lists = [words for words in self.properties if words[0] == "list"]
        types = [words[words[0] == "list"] for words in self.properties]
        types += 3 * [words[2] for words in lists if words[3] in _CORNER_PROPERTIES]
        return self.rows * sum(map(_get_type_size, types))


def read(path: Path) -> RawMesh:
    with path.open("rb", buffering=0) as file:  # a buffered read would copy the body
        header = _read_header(file)
        shape = apply_space_tag(_read_body(path, file, *_parse_header(header)), header)
    return _join_vectors(shape, header) if shape.values else shape


def _join_vectors(shape: RawMesh, header: bytes) -> RawMesh:
    """Join the scalar properties that `write_mesh` has split a value of several components into."""
    values = dict(shape.values)
    for line in re.findall(
        rf"(?m)^comment {VECTOR_TAG} (\S+ .*\S)", header.decode(errors="replace")
    ):
        name, *keys = line.split()
        if name not in values and len(values.keys() & keys) == len(keys):
            values[name] = np.column_stack([values.pop(key) for key in keys])
    return shape._replace(values=values)


def _read_header(file: BinaryIO) -> bytes:
    """Return the header, and leave `file` at the start of the body."""
    head = b""
    while chunk := file.read(max(1024, len(head))):
        if end := re.search(rb"end_header[ \t]*\r?\n", head := head + chunk):
            return head[: file.seek(end.end())]
    raise ValueError(_NO_HEADER)


def _read_body(path: Path, file: BinaryIO, encoding: str, elements: list[_Element]) -> RawMesh:
    vertex = next((element for element in elements if element.name == "vertex"), None)
    face_count = sum(element.rows for element in elements if element.name == "face")
    if not vertex or not vertex.rows:
        raise ValueError("it has no vertices")
    check_limits(vertex.rows, face_count)
    if not face_count and any(element.name == "tristrips" for element in elements):
        raise ValueError("it holds strips, and only faces are read from PLY")

    body = file.read()
    if encoding == "ascii":
        if sum(e.rows for e in elements) > body.count(b"\n") + 1:
            raise ValueError(TRUNCATED)
        count, *corners = body[-1000:].split(b"\n")[-1].split() or [b"0"]
        ends_with_face = face_count and elements[-1].name == "face" and count.isdigit()
        if ends_with_face and len(corners) < int(count):
            raise ValueError(TRUNCATED)
        vertex_layout = [
            (_get_type_size(type_name), name) for *_, type_name, name in vertex.properties
        ]
        is_numeric = not body.translate(None, b"0123456789+-.eE \t\r\n")  # VTK reads words as 0
        if vertex_layout == [(4, "x"), (4, "y"), (4, "z")] and is_numeric and face_count:
            return run_in_subprocess(vtk_files.read_ply, path)
        return _parse_elements(encoding, elements, re.sub(rb"\n\s*\n", b"\n", body.strip()))

    if sum(element.min_bytes for element in elements) > len(body):
        raise ValueError(TRUNCATED)
    try:
        return _parse_elements(encoding, elements, body)
    except ValueError:
        if elements[0] is not vertex:
            raise
    shape = _parse_elements(encoding, [vertex], body[: vertex.min_bytes])
    return (
        shape._replace(faces=run_in_subprocess(vtk_files.read_ply, path).faces)
        if face_count
        else shape
    )


def _get_type_size(type_name: str) -> int:
    return int(_DTYPES[type_name][1])


def _parse_header(header: bytes) -> tuple[str, list[_Element]]:
    encoding = re.search(rb"\nformat\s+(ascii|binary_little_endian|binary_big_endian)", header)
    if not encoding:
        raise ValueError(_NO_HEADER)
    elements: list[_Element] = []
    for line in header.decode(errors="replace").splitlines():
        match line.split():
            case ["element", name, rows]:
                elements.append(_Element(name, int(rows), []))
            case ["property", *words]:
                elements[-1].properties.append(words)
    return encoding[1].decode(), elements


def _parse_text(elements: list[_Element], body: bytes) -> dict[str, Any]:
    """Return each element's columns. The header is minimal: trimesh fails on some comments."""
    import trimesh

    lines = ["ply", "format ascii 1.0"]
    for name, rows, properties in elements:
        # Under other names, trimesh returns the elements as they are and builds no scene of them.
        lines += [f"element raw_{name} {rows}", *(" ".join(["property", *p]) for p in properties)]
    file = io.BytesIO("\n".join([*lines, "end_header\n"]).encode() + body)
    with np.errstate(invalid="raise", over="ignore"):  # as for a non-integer index
        raw = trimesh.exchange.ply.load_ply(file, skip_materials=True)["metadata"]["_ply_raw"]
    return {name: raw[f"raw_{name}"].get("data") for name, rows, _ in elements if rows}


def _parse_binary(byte_order: str, elements: list[_Element], body: bytes) -> dict[str, Any]:
    """Return each element's records, assuming that every list is as long as the first."""
    records, offset = {}, 0
    for name, rows, properties in (element for element in elements if element.rows):
        fields: list[tuple[str, Any]] = []
        for *types, key in properties:
            dtype: Any = byte_order + _DTYPES[types[-1]]
            if types[0] == "list":
                size_dtype, start = byte_order + _DTYPES[types[1]], np.dtype(fields).itemsize
                [size] = np.frombuffer(body, size_dtype, 1, offset + start).tolist()
                dtype = [("size", size_dtype), ("items", dtype, (size,))]
            fields.append((key, dtype))
        if fields:
            records[name] = np.frombuffer(body, fields, rows, offset)
            offset += records[name].nbytes
    if offset != len(body):
        raise ValueError("its length differs from what its header declares")
    return records


def _parse_elements(encoding: str, elements: list[_Element], body: bytes) -> RawMesh:
    if encoding == "ascii":
        tables = _parse_text(elements, body)
    else:
        tables = _parse_binary(">" if "big" in encoding else "<", elements, body)
    parsed: dict[str, Any] = {}
    for name, rows, properties in elements:
        if rows and name in ("vertex", "face"):
            data = tables[name]
            parsed[name] = {words[-1]: np.atleast_1d(data[words[-1]]) for words in properties}
            if name == "vertex":
                scalar_names = [words[1] for words in properties if len(words) == 2]
                parsed[name] = {key: parsed[name][key].reshape(rows) for key in scalar_names}
            else:
                corners = next(
                    parsed[name][key] for key in parsed[name] if key in _CORNER_PROPERTIES
                )
                parsed[name] = _triangulate_faces(corners, rows)
    values = parsed["vertex"]
    vertices = np.column_stack([values.pop(axis) for axis in "xyz"])
    return RawMesh(vertices, parsed.get("face", NO_FACES), values)


def _triangulate_faces(polygons: np.ndarray, rows: int) -> np.ndarray:
    if polygons.dtype.names:  # binary
        sizes, polygons = polygons["size"], polygons["items"]
        if (sizes != sizes[0]).any():
            raise ValueError("its faces differ in length")
    if rows > 1 and len(polygons) != rows:
        raise ValueError(TRUNCATED)
    if polygons.dtype == object:
        return split_polygons(np.concatenate(polygons), np.array([*map(len, polygons)]))
    return split_equal_polygons(np.asfortranarray(polygons.reshape(rows, -1)))
