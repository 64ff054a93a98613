"""The vertex numbering and the cells of a file."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError
from geomjax.mesh.topology import (
    describe_size,
    find_used_vertices,
    get_cell_name,
    hash_cells,
    orient_faces,
)


class TopologySignature(NamedTuple):
    """Identifies and describes a `Layout`, and is small enough to keep for every file."""

    key: str  # equal for layouts that are in correspondence
    vertex_count: int
    dimension: int
    is_indexed: bool
    used_checksum: int  # of the indices of the vertices that belong to a cell
    cell_name: str
    description: str


@dataclass(eq=False)
class Layout:
    """The topology of a file, with cached derived values. Most cohorts have only one."""

    vertices_shape: tuple[int, ...]
    faces: np.ndarray
    is_indexed: bool

    @cached_property
    def used_vertices(self) -> np.ndarray | slice:
        mask = find_used_vertices(self.vertices_shape[0], self.faces)
        return slice(None) if mask.all() else np.flatnonzero(mask)

    @cached_property
    def cells(self) -> np.ndarray:
        """The faces as indices into `used_vertices`, in the memory order of `measure_cells`."""
        used = self.used_vertices
        cells = self.faces if isinstance(used, slice) else np.searchsorted(used, self.faces)
        return np.asfortranarray(cells, np.intp)

    @cached_property
    def signature(self) -> TopologySignature:
        (count, dimension), used = self.vertices_shape, self.used_vertices
        has_cells = len(self.faces) > 0
        return TopologySignature(
            compute_topology_key(self.cells) if has_cells else f"{count} landmarks in {dimension}D",
            count,
            dimension,
            self.is_indexed,
            0 if isinstance(used, slice) else zlib.crc32(used.tobytes()),
            get_cell_name(self.faces),
            describe_size(count, self.faces) + (" in a plane" if dimension == 2 else ""),
        )

    @cached_property
    def oriented_faces(self) -> np.ndarray:
        """The faces with consistent winding. Raises unless triangles are an orientable manifold."""
        is_surface = len(self.faces) and self.faces.shape[1] == 3
        return orient_faces(self.faces) if is_surface else self.faces

    @cached_property
    def topology_error(self) -> str | None:
        try:
            _ = self.oriented_faces
        except InputError as error:
            return str(error)
        return None


def compute_topology_key(cells: np.ndarray) -> str:
    return f"{len(cells)} {hash_cells(cells)}"
