"""The landmarks that a table gives for its images, as known vertices of a template."""

from pathlib import Path

import numpy as np

from geomjax.errors import InputError
from geomjax.io.cohort.image_subjects import FileColumn
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.meshes import read_shape, read_shapes, select_shape
from geomjax.mesh import Mesh
from geomjax.mesh.landmark_labels import ABSENT, match_landmarks
from geomjax.models.fitting.reconstruction.landmarks import parse_vertex_indices


class GivenLandmarks:
    """Reads the files in `column`, or the table's columns of coordinates if that is ""."""

    def __init__(self, subjects: Subjects, column: str, template: Mesh):
        self._subjects, self._template = subjects, template
        self._files = FileColumn(subjects, column) if column else None
        self._shapes = [] if column else read_shapes(subjects.source)
        if not column and len(self._shapes) != len(subjects):
            raise InputError(
                f"--landmarks needs a column of files, or columns such as x1, y1, x2, y2 in "
                f"{subjects.source}."
            )

    def list_files(self, row: int) -> list[Path]:
        return [self._files.get_path(row)] if self._files and self._files.cells[row] else []

    def load_row(self, row: int) -> np.ndarray:
        """Return (V, d) coordinates, with NaN for the unknown vertices."""
        result = np.full(self._template.vertices.shape, np.nan)
        if not self._files:
            shape = select_shape(self._subjects.source, self._shapes, row + 1)
        elif paths := self.list_files(row):
            shape = read_shape(paths[0])
        else:
            return result
        points, labels = shape.vertices, shape.landmark_labels
        try:
            if points.shape[1] != result.shape[1]:
                raise InputError(f"they must be {result.shape[1]}D, but are {points.shape[1]}D")
            indices, rows = self._match_vertices(labels, len(points))
        except InputError as error:
            name, cause = self._subjects.names[row], str(error).rstrip(".")
            raise InputError(f"The landmarks of {name} cannot be used: {cause}.") from error
        result[indices] = points[rows]
        return result

    def _match_vertices(self, labels: tuple[str, ...], count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return vertex indices, and the landmark at each."""
        expected, vertex_count = self._template.landmark_labels, len(self._template.vertices)
        if labels and not expected and count != vertex_count:
            return parse_vertex_indices([*labels], vertex_count), np.arange(count)
        if (order := match_landmarks(labels, expected, allow_absent=True)) is not None:
            return np.flatnonzero(order != ABSENT), order[order != ABSENT]
        if count != vertex_count:
            raise InputError(f"without labels there must be {vertex_count}, but there are {count}")
        return np.arange(count), np.arange(count)
