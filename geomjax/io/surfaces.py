"""Reading unregistered surfaces, from meshes or label images."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError
from geomjax.io.atomic import PathLike
from geomjax.io.formats import label_images
from geomjax.io.formats.frames import describe_frame
from geomjax.io.formats.isolation import IMAGE_LIMIT_FACTOR, run_in_subprocess
from geomjax.io.meshes import read_shape
from geomjax.mesh import Mesh
from geomjax.mesh.processing.repair import repair_surface
from geomjax.mesh.processing.surface import Surface
from geomjax.mesh.processing.value_transfer import Values, copy_values

type Labels = Collection[int | str] | int | str | None


class SurfaceFile(NamedTuple):
    """A cleaned surface, and what its file states.

    Attributes:
        surface: The surface, in LPS millimetres if the file states a frame and a unit.
        frame: The coordinate system that the file states.
        frame_description: That frame, the unit and their conversion, for a report.
        segments: For each segment name in a Slicer segmentation, whether it was selected.
        values: The file's per-vertex values, on the vertices of `surface`.
    """

    surface: Surface
    frame: str | None
    frame_description: str
    segments: dict[str, bool]
    values: Values


def read_surface(path: PathLike, labels: Labels = None) -> Mesh:
    """Read a mesh or a label image as a repaired surface, for `register`.

    Unlike `read_mesh`, this does not keep the vertex order. An image gives the smoothed boundary
    of its `labels`.

    Args:
        path: A mesh, or a NIfTI, NRRD or MetaImage file.
        labels: Label values, or names of segments in a `.seg.nrrd` file. None selects all but 0.

    Returns:
        A triangle mesh with (V, 3) vertices, in LPS millimetres if the file states a frame and a
        unit, and with the file's per-vertex values.

    Raises:
        InputError: If the file is unreadable, lacks one of `labels`, or has no valid surface.

    Examples:
        >>> gj.write_mesh("femur.stl", gj.datasets.femur_cohort(12, 150)[0])
        >>> gj.read_surface("femur.stl").vertices.shape
        (150, 3)
    """
    file = read_surface_file(Path(path), labels)
    return Mesh(file.surface.vertices, file.surface.faces, file.values)


def read_surface_file(path: Path, labels: Labels) -> SurfaceFile:
    segments: dict[str, bool] = {}
    if not label_images.is_image(path):
        shape = read_shape(path)
    elif not path.is_file():
        raise InputError(f"{path} does not exist. Correct the path.")
    else:
        read = partial(label_images.read_surface, _list_labels(labels))
        try:
            shape, segments = run_in_subprocess(read, path, IMAGE_LIMIT_FACTOR)
        except ValueError as error:
            raise InputError(f"{path} has no surface: {error}.") from error
    surface = repair_surface(Mesh(shape.vertices.astype(float), shape.faces.astype(int)), str(path))
    values = copy_values(shape.values, shape.vertices, surface)
    return SurfaceFile(surface, shape.frame, describe_frame(shape), segments, values)


def _list_labels(labels: Labels) -> list[int | str]:
    if isinstance(labels, str) or not isinstance(labels, Collection):
        labels = [labels] if labels else []
    items = [item for label in labels for item in np.ravel(label).tolist()]
    if not all(isinstance(item, str) or (isinstance(item, int) and item > 0) for item in items):
        raise InputError(f"labels must be integers >= 1 or segment names, got {items!r}.")
    return items
