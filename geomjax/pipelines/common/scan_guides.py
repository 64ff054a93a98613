"""The cutting planes and guiding landmarks that a table gives for the scans of one structure."""

import re

import numpy as np

from geomjax._core.values import AmbiguousNumberError, compute_label_key, parse_numbers
from geomjax.errors import InputError
from geomjax.io import read_mesh
from geomjax.io.cohort.subjects import Subjects
from geomjax.mesh import Mesh
from geomjax.mesh.landmark_labels import ABSENT, match_landmarks, select_common_labels


class ScanGuides:
    """Reads the columns `planes` and `landmarks`, or those with the structure's name appended.

    Args:
        subjects: The table.
        structure: The name of the structure.
        planes: The column whose cells list a point and a normal for each plane, or None.
        landmarks: The column whose cells name landmark files, or None.
        template_landmarks: The template's landmarks, which set their order, or None.

    Attributes:
        planes: The (K, 2, 3) planes by row.
        landmarks: The (L, 3) landmarks by row, in one order.
        landmark_labels: Their labels, or none.
        landmark_files: A table of the landmark files.
        errors: The message about each row with an invalid cell or file.
    """

    def __init__(
        self,
        subjects: Subjects,
        structure: str,
        planes: str | None,
        landmarks: str | None,
        template_landmarks: Mesh | None,
    ):
        self.planes: dict[int, np.ndarray] = {}
        self.landmarks: dict[int, np.ndarray] = {}
        self.landmark_labels: tuple[str, ...] = ()
        self.errors: dict[int, str] = {}
        for row, cell in enumerate(_get_cells(subjects, planes, structure)):
            if not cell:
                continue
            if (parsed := _parse_planes(cell)) is None:
                self.errors[row] = (
                    f"{subjects.names[row]} has the planes '{cell}'. Give six numbers for each "
                    "plane, separated by spaces: a point, and a normal towards the removed side."
                )
            else:
                self.planes[row] = parsed
        cells = _get_cells(subjects, landmarks, structure)
        self.landmark_files = Subjects(subjects.source, {"file": cells})
        self._read_landmarks(cells, template_landmarks)

    def _read_landmarks(self, cells: list[str], expected: Mesh | None) -> None:
        files = {}
        for row in np.flatnonzero([*map(bool, cells)]).tolist():
            try:
                files[row] = read_mesh(self.landmark_files.get_path("", row))
            except InputError as error:
                self.errors[row] = str(error)
        if not files:
            return
        index, labels = select_common_labels([file.landmark_labels for file in files.values()])
        self.landmark_labels = expected.landmark_labels if expected else labels
        count = len((expected or [*files.values()][index]).vertices)
        for row, file in files.items():
            try:
                vertices = np.asarray(file.vertices)
                order = match_landmarks(
                    file.landmark_labels, self.landmark_labels, allow_absent=True
                )
                if order is not None:
                    vertices = np.where((order == ABSENT)[:, None], np.nan, vertices[order])
                if len(vertices) != count:
                    raise InputError(f"it has {len(vertices)} landmarks, and the others {count}")
                self.landmarks[row] = vertices
            except InputError as error:
                self.errors[row] = f"{cells[row]}: {str(error).rstrip('.')}."


def _get_cells(subjects: Subjects, column: str | None, structure: str) -> list[str]:
    """Return the cells of COLUMN_STRUCTURE or else COLUMN, or none if it is another structure's."""
    if column is None:
        return []
    keys = {*map(compute_label_key, subjects.columns)}
    specific = {x for x in subjects.file_columns if compute_label_key(f"{column}_{x}") in keys}
    if structure in specific:
        return subjects.get_column(f"{column}_{structure}")
    return [] if specific and compute_label_key(column) not in keys else subjects.get_column(column)


def _parse_planes(cell: str) -> np.ndarray | None:
    """A comma separates numbers if a space follows it, or if the cell has no other separator."""
    text = re.sub(r"[][()']", " ", cell).strip()
    tokens = re.split(r"\s*,\s+|[\s;]+", text)
    try:
        numbers = parse_numbers(tokens if len(tokens) >= 6 else re.split(r"[,;\s]+", text))
    except AmbiguousNumberError:
        return None
    is_valid = len(numbers) % 6 == 0 and np.isfinite(numbers).all()
    return numbers.reshape(-1, 2, 3) if is_valid else None
