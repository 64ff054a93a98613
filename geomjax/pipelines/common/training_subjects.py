"""The images and the shapes of a table for training, validated once and then read on demand."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from geomjax.batching import map_in_threads
from geomjax.errors import BadSubjects, InputError
from geomjax.events import ProgressEvent, emit_event, mute_events
from geomjax.images import Image
from geomjax.io import read_image, read_surface
from geomjax.io.cohort.image_subjects import IMAGE_COLUMN, FileColumn, list_image_subjects
from geomjax.io.cohort.reader import CohortReader, parse_sides
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.formats.images import get_extension
from geomjax.io.formats.landmark_tables.reader import declares_landmarks
from geomjax.io.images import read_label_image
from geomjax.io.meshes import split_shape_number
from geomjax.io.tables import find_file_columns
from geomjax.mesh import Mesh, join_structures
from geomjax.mesh.topology import hash_cells
from geomjax.pipelines.common.mirroring import reflect_image, reflect_vertices
from geomjax.pipelines.common.provenance import compute_digest
from geomjax.pipelines.common.raw_surfaces import Labels, assign_labels
from geomjax.pipelines.common.study import ColumnOptions


class LazyRows[Item](Sequence[Item]):
    """The items of some `rows`, which are loaded on each access."""

    def __init__(self, load: Callable[[int], Item], rows: Sequence[int]):
        self._load, self._rows = load, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows: Any = self._rows[index]
        return LazyRows(self._load, rows) if isinstance(index, slice) else self._load(rows)


class TrainingSubjects:
    """A table with the column `image`, and with files of shapes or columns of landmarks.

    Attributes:
        table: The table, whose subjects are named by their images.
        structures: The names of its columns of shapes, or [""] for one.
        errors: The message about each invalid row, after `validate_rows`.
        digests: A digest of each valid row's image and shape, likewise.
    """

    def __init__(self, source: Path, columns: ColumnOptions, labels: Labels):
        self.table, self._columns = list_image_subjects(source), columns
        if find_file_columns(self.table.columns):
            shapes = Subjects(source, self.table.columns, raw=True)
        elif source.is_file() and not get_extension(source) and _has_landmark_columns(source):
            shapes = self.table = Subjects.from_source(source)
            shapes.names = FileColumn(shapes, IMAGE_COLUMN).names
        else:
            raise InputError(
                f"{source} has no shapes. Give a table with the column 'image', and with 'file' "
                "for label images, meshes or landmarks, or with columns such as x1, y1, x2, y2."
            )
        self._shapes, self._labels = assign_labels(shapes, labels)
        self.structures = [*self._shapes.file_columns]
        self._images = FileColumn(self.table, IMAGE_COLUMN)
        self._is_left, self.errors = parse_sides(self.table, columns.side)
        self._corresponding: dict[int, Mesh] = {}
        self.digests: dict[int, str] = {}

    def list_files(self) -> list[Path]:
        return [*self._images.list_files(), *self._shapes.list_files()]

    def validate_rows(self) -> None:
        """Read every file. Shapes in correspondence get the checks of `fit`."""
        rows, layouts = [row for row in range(len(self.table)) if row not in self.errors], {}
        for row, result in zip(rows, map_in_threads(self._inspect_row, rows), strict=True):
            if isinstance(result, str):
                self.errors[row] = result
            else:
                layouts[row], self.digests[row] = result
            emit_event(ProgressEvent(1))
        if not layouts:
            raise BadSubjects(self.errors)
        [(common, count)] = Counter(layouts.values()).most_common(1)
        for row, layout in layouts.items():
            if (layout is None) != (common is None):
                kinds = "a label image", "a mesh or landmarks"
                own, others = kinds if layout is None else kinds[::-1]
                self.errors[row] = f"{self.table.names[row]} has {own}, and most others {others}."
        if common is not None and 2 * count > len(layouts):
            self._read_corresponding()

    def load_image(self, row: int) -> Image:
        image = read_image(self._images.get_path(row))
        return reflect_image(image) if self._is_left[row] else image

    def load_shape(self, row: int) -> Image | Mesh:
        """Return a label image or a mesh, mirrored if it is left."""
        if row in self._corresponding:
            return self._corresponding[row]
        paths = {name: self._shapes.get_path(name, row) for name in self.structures}
        [(name, path), *others] = paths.items()
        if get_extension(path) and not others:
            image = read_label_image(path, self._labels[name])
            return reflect_image(image) if self._is_left[row] else image
        meshes = {name: self._read_mesh(name, row, path) for name, path in paths.items()}
        mesh = join_structures(meshes) if others else meshes[name]
        return reflect_vertices(mesh) if self._is_left[row] else mesh

    def _read_mesh(self, structure: str, row: int, path: Path) -> Mesh:
        if get_extension(path):
            return read_surface(path, self._labels[structure])
        shape = self._shapes.read_shape(structure, row)
        if shape.vertices.shape[1] == 2 and split_shape_number(path)[0].suffix.lower() == ".tps":
            raise InputError(
                f"{path} cannot be placed on its image, because TPS coordinates have y up and may "
                "be scaled. Save them as a table of pixel coordinates, with y down."
            )
        return Mesh(
            shape.vertices.astype(float),
            shape.faces.astype(int),
            landmark_labels=shape.landmark_labels,
        )

    def _inspect_row(self, row: int) -> tuple[int | None, str] | str:
        """Return a hash of the shape's cells, or None for a label image, and the row's digest."""
        try:
            image, shape = self.load_image(row), self.load_shape(row)
        except InputError as error:
            return str(error)
        if isinstance(shape, Image):
            is_picture = shape.dimension == 2 and not shape.unit and (shape.spacing == 1).all()
            if is_picture and shape.grid_shape != image.grid_shape:
                return (
                    f"{self.table.names[row]} has the shape {image.grid_shape}, and its mask "
                    f"{shape.grid_shape}. Pictures have no position, so these must be equal."
                )
            return None, compute_digest(image.voxels, image.affine, shape.voxels, shape.affine)
        digest = compute_digest(image.voxels, image.affine, np.asarray(shape.vertices))
        return hash_cells(np.asarray(shape.faces)), digest

    def _read_corresponding(self) -> None:
        allow = *self._columns.allow, "size"  # pictures differ in resolution
        with mute_events():
            result = CohortReader(self._shapes, self._columns.side, allow=allow).read()
        self.errors = dict(sorted((result.errors | self.errors).items()))
        self._corresponding = dict(zip(result.rows.tolist(), result.cohort or (), strict=True))


def _has_landmark_columns(source: Path) -> bool:
    try:
        return declares_landmarks(source)
    except ValueError as error:
        raise InputError(f"{source} cannot be read: {error}.") from error
