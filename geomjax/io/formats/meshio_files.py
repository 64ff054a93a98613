"""The formats that meshio reads or writes: mainly those of finite element programs."""

import re
from collections.abc import Container
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from geomjax.io.formats.headers import (
    LPS_TAG,
    VECTOR_TAG,
    apply_space_tag,
    check_declared_counts,
    map_file,
)
from geomjax.io.formats.polygons import NOT_SIMPLICES, split_equal_polygons
from geomjax.io.formats.raw_mesh import RawMesh, pad_to_3d

# Patterns for the vertex counts, the cell counts and the comments. Gmsh 4 lists the number of
# blocks before each count.
_HEADER_PATTERNS = {
    "gmsh": (
        rb"\$Nodes\r?\n(?:\d+ )?(\d+)[ \d]*\r?\n",
        rb"\$Elements\r?\n(?:\d+ )?(\d+)[ \d]*\r?\n",
        rb"\$Comments([^$]*)",
    ),
    "medit": (
        rb"\n *Vertices\s+(\d+)",
        rb"\n *(?:Triangles|Quadrilaterals|Tetrahedra)\s+(\d+)",
        rb"#([^\n]*)",
    ),
}
# meshio's writers take no comment, so this is substituted for the first match of the pattern.
_TAG_POSITIONS = {
    "ply": (rb"(comment .*\n)?(?=element )", f"comment {LPS_TAG}\n"),
    "obj": (rb"\A(#.*\n)?", f"# {LPS_TAG}\n"),
    "off": (rb"(?<=\n)(#.*\n)?", f"# {LPS_TAG}\n"),
    "stl": (rb"(?s)\A.{80}", f"geomjax output. {LPS_TAG}".ljust(80)),
    "medit": (rb"(?<=\n)", f"# {LPS_TAG}\n"),
    "gmsh": (rb"(?<=\$EndMeshFormat\n)", f"$Comments\n{LPS_TAG}\n$EndComments\n"),
}


def read(module: str, path: Path) -> RawMesh:
    """Read the cells of the highest dimension: a file of tetrahedra often lists its surface too."""
    if module == "gmsh":
        with path.open("rb") as file:
            module = "ansys" if file.read(1) == b"(" else module  # they share an extension
    comments = b""
    if module in _HEADER_PATTERNS:
        vertex_pattern, cell_pattern, comment_pattern = _HEADER_PATTERNS[module]
        with map_file(path) as content:
            check_declared_counts(content, vertex_pattern, cell_pattern)
            comments = b"\n".join(re.findall(comment_pattern, content[:4096]))
    # The format's module raises with the cause, where `meshio.read` prints it and exits.
    try:
        mesh = import_module(f"meshio.{module}").read(str(path))
    except ModuleNotFoundError as error:
        if error.name != "h5py":
            raise
        raise ImportError(
            f"{path} is stored as HDF5 and needs h5py, which is not installed: it has no wheel "
            "for Python 3.15. Install h5py, use Python 3.14, or convert the file to .vtu."
        ) from error
    dimension = max([2, *(block.dim for block in mesh.cells)])
    blocks = [
        _extract_simplices(block) for block in mesh.cells if block.dim == dimension and len(block)
    ]
    if not blocks:
        raise ValueError("it has no triangles or tetrahedra")
    values = {
        name: array.reshape(len(array), -1) if array[0].size > 1 else array.ravel()
        for name, array in mesh.point_data.items()
        if ":" not in name and array.dtype.kind in "fiub"  # meshio adds gmsh:dim_tags
    }
    shape = RawMesh(pad_to_3d(mesh.points[:, :3]), np.concatenate(blocks), values)
    return apply_space_tag(shape, comments)


def _extract_simplices(block: Any) -> np.ndarray:
    """Return the triangles or tetrahedra of a cell block. Higher-order cells list corners first."""
    corners = {"triangle": 3, "quad": 4, "tetra": 4, "polygon": block.data.shape[1]}
    if (cell_type := block.type.rstrip("0123456789")) not in corners:
        raise ValueError(NOT_SIMPLICES)
    cells = block.data[:, : corners[cell_type]].astype(int)
    return cells if cell_type == "tetra" else split_equal_polygons(cells)


def write(module: str, path: Path, shape: RawMesh, comments: str = "", **options: Any) -> None:
    import meshio

    cell_type = "tetra" if shape.faces.shape[1] == 4 else "triangle"
    cells = [(cell_type, shape.faces)] if len(shape.faces) else []
    vertices = shape.vertices.astype(float) if module == "gmsh" else shape.vertices
    mesh = meshio.Mesh(pad_to_3d(vertices), cells, dict(shape.values))
    getattr(meshio, module).write(str(path), mesh, **options)
    pattern, tag = _TAG_POSITIONS[module]
    path.write_bytes(re.sub(pattern, (tag + comments).encode(), path.read_bytes(), count=1))


def write_with_columns(module: str, path: Path, shape: RawMesh) -> None:
    """Write for a format with scalar values only, whose names cannot contain spaces."""
    columns: dict[str, np.ndarray] = {}
    comments = ""
    for name, values in shape.values.items():
        name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
        if (
            values.dtype.kind in "iu"
            and values.dtype != "u1"
            and np.all(values.astype("i4") == values)
        ):
            values = values.astype("i4")
        taken_names = ["x", "y", "z", *(shape.values if values.ndim == 2 else ())]
        keeps_dtype = module == "ply" and values.dtype in ("u1", "i4", "f4")
        for i, column in enumerate(values.reshape(len(values), -1).T):
            key = _make_unique_name(
                name if values.ndim == 1 else f"{name}_{i}", [*columns, *taken_names]
            )
            columns[key] = column if keeps_dtype else column.astype(float)
        if module == "ply" and values.ndim == 2:
            comments += f"comment {VECTOR_TAG} {name} {' '.join([*columns][-values.shape[1] :])}\n"
    write(module, path, shape._replace(values=columns), comments)


def _make_unique_name(name: str, existing_names: Container[str]) -> str:
    return _make_unique_name(f"{name}_", existing_names) if name in existing_names else name
