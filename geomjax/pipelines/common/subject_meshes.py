"""Each subject's result meshes, which wait on disk until the command commits its outputs."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from geomjax.io import write_mesh
from geomjax.io.cohort.spool import Spool, SpoolHandle
from geomjax.io.formats.registry import FORMATS
from geomjax.mesh import Mesh, split_structures
from geomjax.mesh.structures import normalise_structure_name
from geomjax.mesh.topology import extract_surface
from geomjax.pipelines.common.mirroring import reflect_vertices
from geomjax.pipelines.common.run import CommandRun

MESH_DIRECTORY = "meshes"


def format_row_number(row: int, row_count: int) -> str:
    """Return the stem of a row's files, which sort in the order of the table."""
    return f"{row + 1:0{len(str(row_count))}}"


class SubjectMeshes:
    """Meshes with the cells and structures of `reference`, by row.

    Left subjects are added in the model's side, and written mirrored back.
    """

    def __init__(
        self, run: CommandRun, reference: Mesh, is_left: list[bool], directory: str = MESH_DIRECTORY
    ):
        self._directory = directory
        self._run, self._reference, self._is_left = run, reference, is_left
        self._spool, self._value_names = Spool(), list[str]()
        self._handles: dict[int, tuple[SpoolHandle, SpoolHandle]] = {}
        run.outputs.reserve_matching(r"\d+(_.+)?\.\w+", directory)

    def add(self, row: int, vertices: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        self._value_names = list(values)
        arrays = np.array([*values.values()], np.float32)
        self._handles[row] = self._spool.add(vertices), self._spool.add(arrays)

    def load(self, row: int) -> Mesh:
        vertices, arrays = map(self._spool.get, self._handles[row])
        values = dict(zip(self._value_names, arrays, strict=True))
        reference = self._reference
        return Mesh(
            vertices, reference.faces, values, reference.structures, reference.landmark_labels
        )

    def add_files(self, structure: str, suffix: str) -> np.ndarray:
        """Add one structure's file, or that of the whole for "", and return the names."""
        names = []
        for row in self._handles:
            stem = format_row_number(row, len(self._is_left)) + (structure and f"_{structure}")
            names.append(f"{self._directory}/{stem}{suffix}")
            self._run.add_file(names[-1], partial(self._write, row, structure))
        return np.array(names)

    def _write(self, row: int, structure: str, path: Path) -> None:
        mesh = self.load(row)
        if structure and mesh.structures:
            parts = split_structures(mesh).items()
            mesh = next(part for name, part in parts if normalise_structure_name(name) == structure)
        vertices, cells = np.asarray(mesh.vertices), np.asarray(mesh.faces)
        if not FORMATS[path.suffix].supports("tetrahedra"):
            cells = extract_surface(vertices, cells)
        if self._is_left[row]:  # swapping two corners restores the orientation
            vertices = np.asarray(reflect_vertices(mesh).vertices)
            cells = cells[:, [1, 0, *range(2, cells.shape[1])]]
        write_mesh(path, Mesh(vertices, cells, mesh.values, (), mesh.landmark_labels))
