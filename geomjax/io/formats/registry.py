"""The table of file formats: the reader and the writer of each, and what it can store."""

import re
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple

from geomjax.io.formats import (
    abaqus,
    freesurfer,
    gifti,
    landmark_tables,
    meshio_files,
    npz,
    ntsys,
    obj,
    off,
    particles,
    picked_points,
    ply,
    pts,
    slicer_markups,
    spharm_pdm,
    stl,
    tps,
    vtk_files,
)
from geomjax.io.formats.isolation import run_in_subprocess
from geomjax.io.formats.raw_mesh import RawMesh

type _Reader = Callable[[Path], RawMesh | list[RawMesh]]
type _Writer = Callable[[Path, RawMesh], None]

_SIGNATURE_BYTES = 4096  # at the start of a file, in which its signature is searched for


class FormatCategory(IntEnum):
    """What an extension implies. In a directory, the files of the lowest category are subjects."""

    MESH = 1
    LANDMARKS = 2
    GENERIC = 3


class Format(NamedTuple):
    """A file format.

    Attributes:
        read: Returns the file's shape or shapes, and raises `ValueError` if it is invalid.
        write: Writes one shape, or is None for a read-only format.
        capabilities: Some of the words landmarks, triangles, tetrahedra, values and stacks.
        category: What the extension implies about a file.
        signature: A pattern for the start of a file, if other programs use the extension too.
    """

    read: _Reader
    write: _Writer | None = None
    capabilities: str = ""
    category: FormatCategory = FormatCategory.MESH
    signature: bytes = b""

    @property
    def is_thread_safe(self) -> bool:
        uses_subprocess = isinstance(self.read, partial) and self.read.func is run_in_subprocess
        return uses_subprocess or self.read is ply.read

    def supports(self, capability: str) -> bool:
        return capability in self.capabilities.split()

    def matches_signature(self, path: Path) -> bool:
        if not self.signature:
            return True
        try:
            with path.open("rb") as file:
                start = file.read(_SIGNATURE_BYTES).replace(b"\0", b"")  # UTF-16 has null bytes
        except OSError:
            return True  # reading the file reports the error
        return bool(re.search(self.signature, start))


def _isolate_reader(read: _Reader) -> _Reader:
    return partial(run_in_subprocess, read)


def _create_meshio_reader(module: str) -> _Reader:
    return _isolate_reader(partial(meshio_files.read, module))


def _create_landmark_format(read: _Reader, write: _Writer | None = None) -> Format:
    return Format(read, write, "landmarks" if write else "", FormatCategory.LANDMARKS)


_SURFACE = "landmarks triangles values"
_CELLS = "triangles tetrahedra"
_ANY_MESH = "landmarks triangles tetrahedra values"
_VTK_XML = _isolate_reader(vtk_files.read_xml), vtk_files.write_xml
_TABLE = Format(landmark_tables.read, None, "stacks", FormatCategory.GENERIC)
_NTSYS = Format(ntsys.read, None, "stacks", FormatCategory.LANDMARKS)
_JSON_SIGNATURE = rb"""(?s)"markups"\s*:|markups-schema|\A[^\[{]*\[.*"coordinates"\s*:"""

# The extensions of each meshio module that is used for reading only.
_MESHIO_EXTENSIONS = {
    "avsucd": ".avs",
    "cgns": ".cgns",
    "dolfin": ".xml",
    "exodus": ".e .exo .ex2",
    "flac3d": ".f3grid",
    "h5m": ".h5m",
    "hmf": ".hmf",
    "mdpa": ".mdpa",
    "med": ".med",
    "medit": ".meshb",
    "nastran": ".bdf .fem .nas",
    "netgen": ".vol .vol.gz",
    "permas": ".post .dato",
    "su2": ".su2",
    "tecplot": ".tec .dat",
    "tetgen": ".ele .node",
    "ugrid": ".ugrid",
    "wkt": ".wkt",
    "xdmf": ".xdmf .xmf",
}
_GENERIC_EXTENSIONS = ".xml", ".dat", ".node"  # a .node file accompanies an .ele file

FREESURFER = Format(_isolate_reader(freesurfer.read))
FORMATS = {
    ".vtk": Format(_isolate_reader(vtk_files.read_legacy), vtk_files.write_legacy, _ANY_MESH),
    ".vtp": Format(*_VTK_XML, _SURFACE),
    ".vtu": Format(*_VTK_XML, _ANY_MESH),
    ".ply": Format(ply.read, partial(meshio_files.write_with_columns, "ply"), _SURFACE),
    ".obj": Format(obj.read, partial(meshio_files.write, "obj"), "landmarks triangles"),
    ".off": Format(off.read, partial(meshio_files.write, "off"), "triangles"),
    ".stl": Format(stl.read, partial(meshio_files.write, "stl", binary=True), "triangles"),
    ".gii": Format(_isolate_reader(gifti.read), gifti.write, _SURFACE),
    ".npz": Format(npz.read, npz.write, f"{_ANY_MESH} stacks"),
    ".msh": Format(_create_meshio_reader("gmsh"), partial(meshio_files.write, "gmsh"), _CELLS),
    ".mesh": Format(_create_meshio_reader("medit"), partial(meshio_files.write, "medit"), _CELLS),
    ".inp": Format(_isolate_reader(abaqus.read)),
    ".coef": Format(spharm_pdm.read),
    ".particles": _create_landmark_format(particles.read, particles.write),
    ".fcsv": _create_landmark_format(slicer_markups.read_fcsv, slicer_markups.write_fcsv),
    ".mrk.json": _create_landmark_format(slicer_markups.read_json, slicer_markups.write_json),
    ".json": _create_landmark_format(slicer_markups.read_json)._replace(signature=_JSON_SIGNATURE),
    ".pts": _create_landmark_format(pts.read),
    ".pp": _create_landmark_format(picked_points.read),
    ".nts": _NTSYS,
    ".dta": _NTSYS._replace(signature=rb"(?i)dim\s*="),  # also Stata's extension
    ".tps": Format(tps.read, tps.write, "landmarks stacks", FormatCategory.LANDMARKS),
    ".csv": _TABLE._replace(write=landmark_tables.write, capabilities="landmarks stacks"),
    **dict.fromkeys([".tsv", ".txt", ".xlsx"], _TABLE),
    **{
        suffix: Format(
            _create_meshio_reader(module),
            category=FormatCategory["GENERIC" if suffix in _GENERIC_EXTENSIONS else "MESH"],
        )
        for module, suffixes in _MESHIO_EXTENSIONS.items()
        for suffix in suffixes.split()
    },
}


def get_format_by_extension(path: Path) -> Format | None:
    """Return the format of a file name's extension, ignoring case."""
    return FORMATS.get("".join(path.suffixes[-2:]).lower()) or FORMATS.get(path.suffix.lower())


def detect_format(path: Path) -> Format | None:
    """Return the format of an existing file, from its extension or else its content."""
    return get_format_by_extension(path) or (FREESURFER if freesurfer.is_freesurfer(path) else None)


def list_extensions(capability: str) -> str:
    """Return the extensions of the formats with `capability`, for a message."""
    return ", ".join(suffix for suffix, entry in FORMATS.items() if entry.supports(capability))
