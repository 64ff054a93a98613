"""The partial scans that a table lists for a model, which are read on demand."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from geomjax.errors import InputError
from geomjax.io import read_mesh, read_surface
from geomjax.io.cohort.reader import parse_sides
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.formats.label_images import is_image
from geomjax.io.formats.registry import get_format_by_extension
from geomjax.mesh.structures import normalise_structure_name
from geomjax.models.fitting.reconstruction.landmarks import (
    locate_model_landmarks,
    resolve_landmarks,
)
from geomjax.models.fitting.reconstruction.prior import ANY_STRUCTURE
from geomjax.models.fitting.reconstruction.scans import ScanSamples
from geomjax.models.fitting.reconstruction.stages import ScanFit
from geomjax.pipelines.common.mirroring import reflect_vertices
from geomjax.pipelines.common.raw_surfaces import Labels
from geomjax.pipelines.common.saved_fit import SavedFit
from geomjax.registration.icp import IcpLandmarks

_MODEL_LANDMARKS_STEM = "landmarks"


class PartialScans:
    """Matches the table's columns to the model's structures.

    Attributes:
        is_left: Whether each row is mirrored to match the model.
        output_structures: The structures that get a column of results. It is [""] for one `file`.
        landmark_paths: The landmark files that the run reads.
    """

    def __init__(
        self,
        subjects: Subjects,
        saved: SavedFit,
        side: str | None,
        labels: Mapping[str, Labels],
        landmarks: str | None,
    ):
        self._subjects, self._labels = subjects, labels
        self.is_left, self._side_errors = parse_sides(subjects, side)
        given = list(subjects.file_columns)
        names = [normalise_structure_name(name) for name, _ in saved.model.shape_space.structures]
        if given == [""] or (len(given) == 1 and not names):
            self._indices, self.output_structures = {given[0]: ANY_STRUCTURE}, given
        elif set(given) <= set(names):
            self._indices = {name: index for index, name in enumerate(names) if name in given}
            self.output_structures = names
        else:
            expected = ", ".join(f"file_{name}" for name in names)
            raise InputError(
                f"The model needs the column file{expected and f', or some of {expected}'}, but "
                f"{subjects.source} has {', '.join(subjects.file_columns.values())}."
            )

        cells = subjects.get_column(landmarks) if landmarks else [""] * len(subjects)
        self._landmark_files = Subjects(subjects.source, {"file": cells})
        self.landmark_paths = [*self._landmark_files.list_files()]
        self._mean_shape, self._model_landmarks = np.asarray(saved.model.mean_shape), None
        if landmarks and (path := _find_model_landmarks(saved.directory)):
            self._model_landmarks = read_mesh(path)
            self.landmark_paths.append(path)
            try:
                locate_model_landmarks(self._model_landmarks, self._mean_shape)
            except InputError as error:
                raise InputError(f"{path}: {error}") from error

    def load_row(self, row: int) -> ScanFit | str:
        """Return the samples of a row's scans, or the message about its error."""
        try:
            parts = [
                self._sample_file(name, row) for name in self._indices if self._get_cell(name, row)
            ]
            if not parts:
                raise InputError(f"{self._subjects.names[row]} names no scan. Fill it in.")
            return self._side_errors.get(row) or ScanFit(parts, self._read_landmarks(row))
        except InputError as error:
            return str(error)

    def _get_cell(self, structure: str, row: int) -> str:
        return self._subjects.columns[self._subjects.file_columns[structure]][row]

    def _sample_file(self, structure: str, row: int) -> ScanSamples:
        path = self._subjects.get_path(structure, row)
        mesh = read_surface(path, self._labels[structure]) if is_image(path) else read_mesh(path)
        if self.is_left[row]:
            mesh = reflect_vertices(mesh)
        return ScanSamples(mesh, self._indices[structure], self._get_cell(structure, row))

    def _read_landmarks(self, row: int) -> IcpLandmarks:
        if not (cell := self._landmark_files.columns["file"][row]):
            return resolve_landmarks(None, None, self._mean_shape)
        mesh = read_mesh(self._landmark_files.get_path("", row))
        try:
            landmarks = reflect_vertices(mesh) if self.is_left[row] else mesh
            return resolve_landmarks(landmarks, self._model_landmarks, self._mean_shape)
        except InputError as error:
            remedy = (
                f" Or save the model's landmarks in its directory, as {_MODEL_LANDMARKS_STEM}.fcsv."
            )
            raise InputError(f"{cell}: {error}{'' if self._model_landmarks else remedy}") from error


def _find_model_landmarks(directory: Path) -> Path | None:
    paths = sorted(filter(get_format_by_extension, directory.glob(f"{_MODEL_LANDMARKS_STEM}.*")))
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} both hold the model's landmarks. Remove one.")
    return paths[0] if paths else None
