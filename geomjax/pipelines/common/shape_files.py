"""The names and formats of the shapes that commands write."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from geomjax.io import write_mesh
from geomjax.io.atomic import Writer
from geomjax.io.formats.landmark_tables import tabulate_landmarks
from geomjax.io.tables import write_table
from geomjax.mesh import Mesh, split_structures
from geomjax.mesh.topology import extract_surface

_MAX_STEM_LENGTH = 100  # characters; file systems limit the length of a name


def create_file_stems(cells: Sequence[str], rows: Sequence[int]) -> dict[int, str]:
    """Return the stems of the files `cells` in `rows`, prefixed by the row unless unique."""
    names = (re.sub(r".*[/\\]|\.\w+(\.gz)?$", "", cells[row], flags=re.I) for row in rows)
    stems = [re.sub(r"[^\w.-]+|^[.-]", "_", name)[:_MAX_STEM_LENGTH] for name in names]
    is_unique = max(Counter(map(str.casefold, stems)).values()) == 1 and all(stems)
    return {row: x if is_unique else f"{row + 1}_{x}" for row, x in zip(rows, stems, strict=True)}


def list_mean_files(mean: Mesh) -> dict[str, Mesh]:
    """Return the mean, and each of several structures, by file name.

    Each gets a PLY file. Landmarks also get a table, and tetrahedra a VTU file.
    """
    meshes = {"mean": mean}
    if len(mean.structures) > 1:
        meshes |= {f"mean_{name}": mesh for name, mesh in split_structures(mean).items()}
    files = {}
    for stem, mesh in meshes.items():
        if not len(mesh.faces):
            files[f"{stem}.csv"] = mesh
        triangles = extract_surface(np.asarray(mesh.vertices), mesh.faces)
        files[f"{stem}.ply"] = Mesh(mesh.vertices, triangles, mesh.values)
        if mesh.faces.shape[1] == 4:
            files[f"{stem}.vtu"] = mesh
    return files


def create_shape_writer(stem: str, mesh: Mesh) -> tuple[str, Writer]:
    """Return a file name and a writer for `mesh` and its values: VTK, or CSV for landmarks."""
    if len(mesh.faces):
        return f"{stem}.vtk", partial(write_mesh, mesh=mesh)
    columns = tabulate_landmarks(np.asarray(mesh.vertices), mesh.landmark_labels)
    columns |= {name: values for name, values in mesh.values.items() if values.ndim == 1}
    return f"{stem}.csv", partial(write_table, columns=columns)
