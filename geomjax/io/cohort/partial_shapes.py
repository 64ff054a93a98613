"""Subjects that lack some landmarks, a region or a structure of a model."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from geomjax._core.values import compute_label_key
from geomjax.errors import InputError
from geomjax.io.cohort.file_values import ValueSelection
from geomjax.io.cohort.inspection import SizePolicy, StructureInspector
from geomjax.io.cohort.reader import match_structures, parse_sides
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.formats.raw_mesh import NO_FACES, RawMesh
from geomjax.mesh import Mesh, split_structures
from geomjax.mesh.landmark_labels import ABSENT, match_landmarks
from geomjax.mesh.structures import normalise_structure_name
from geomjax.mesh.topology import describe_size, find_used_vertices


class PartialShapes:
    """The shapes of a table's rows, with the left ones mirrored.

    Attributes:
        structures: The model's structures by name, or the entire model as "".
        vertices: (N, V, d), with NaN where a vertex is missing.
        values: The per-vertex values of each structure and row, as the file has them.
        is_left: Whether each row is left.
        errors: The message about each invalid row.
    """

    def __init__(self, subjects: Subjects, like: Mesh, side: str | None):
        self._names, self.structures = subjects.names, {"": like}
        if like.structures and list(subjects.file_columns) != [""]:
            meshes = split_structures(like)
            self.structures = {normalise_structure_name(name): meshes[name] for name in meshes}
        if not subjects.file_columns.keys() <= self.structures.keys():
            matches = match_structures(subjects, like)
            self.structures = {name: mesh for name, mesh in matches.items() if mesh}
        self.is_left, self.errors = parse_sides(subjects, side)
        self.vertices = np.full((len(subjects), *like.vertices.shape), np.nan)
        self.values: dict[tuple[str, int], dict[str, np.ndarray]] = {}
        self._metadata: dict[tuple[str, int], RawMesh] = {}  # by structure and row, without arrays

        for structure, vertices in self.split_by_structure(self.vertices):
            if not (column := subjects.file_columns.get(structure)):
                continue
            rows = [row for row, cell in enumerate(subjects.columns[column]) if cell]
            store_shape = partial(self._store_shape, structure, vertices)
            for row, error in subjects.map_shapes(structure, rows, store_shape):
                if error:
                    self.errors.setdefault(row, str(error))
        self.vertices[self.is_left, :, 0] *= -1

    def _store_shape(self, structure: str, vertices: np.ndarray, row: int, shape: RawMesh) -> None:
        model, name = self.structures[structure], self._names[row]
        shape = _order_by_label(shape, model, name)
        vertices[row] = _mask_missing_vertices(shape, model, name)
        self.values[structure, row] = {
            key: np.array(array, array.dtype.name)
            for key, array in ValueSelection().select(shape.values).items()
            if compute_label_key(key) != "missing"
        }
        self._metadata[structure, row] = RawMesh(
            NO_FACES, curve_sizes=shape.curve_sizes, has_scale=shape.has_scale
        )

    def split_by_structure(self, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each structure's name with its view of an (N, V, ...) array."""
        ends = np.cumsum([len(mesh.vertices) for mesh in self.structures.values()])
        return zip(self.structures, np.split(array, ends[:-1], axis=1), strict=True)

    def validate_completed(
        self, completed: np.ndarray, rows: list[int], allow: Collection[str]
    ) -> dict[int, str]:
        """Return the errors of the checks that need complete shapes: handedness and order."""
        errors: dict[int, str] = {}
        for structure, vertices in self.split_by_structure(completed):
            model = self.structures[structure]
            inspector = StructureInspector(model, None)
            for row in rows:
                shape = self._metadata.get((structure, row), RawMesh(NO_FACES))
                shape = shape._replace(vertices=vertices[row], faces=np.asarray(model.faces))
                inspector.add_file(row, inspector.inspect_file(self._names[row], shape))
            _, messages = inspector.compare_files(allow, (), SizePolicy(compare_sizes=False))
            errors = dict(messages) | errors
        return errors


def _order_by_label(shape: RawMesh, model: Mesh, name: str) -> RawMesh:
    """Put labelled landmarks in the model's order, with NaN for those that the file omits."""
    labels, reference = (shape.landmark_labels, model.landmark_labels), np.asarray(model.vertices)
    try:
        order = match_landmarks(*labels, shape.vertices, reference, allow_absent=True)
    except InputError as error:
        raise InputError(f"{name} is not in correspondence with the model: {error}.") from error
    if order is None or len(shape.faces):
        return shape
    vertices = np.where(order[:, None] == ABSENT, np.nan, shape.vertices[order])
    return shape._replace(vertices=vertices, values={k: v[order] for k, v in shape.values.items()})


def _mask_missing_vertices(shape: RawMesh, model: Mesh, name: str) -> np.ndarray:
    """Return the vertices, with NaN where 'missing' is non-zero or no cell remains."""
    count, faces = len(model.vertices), np.asarray(model.faces)
    cells_in_file, cells_in_model = (
        {*map(tuple, np.sort(cells).tolist())} for cells in (shape.faces, faces)
    )
    if shape.vertices.shape != model.vertices.shape or (
        cells_in_model and not cells_in_file <= cells_in_model
    ):
        size = describe_size(len(shape.vertices), shape.faces)
        raise InputError(
            f"{name} is not in correspondence with the model: it has {size} in "
            f"{shape.vertices.shape[1]}D, and the model {describe_size(count, faces)} in "
            f"{model.vertices.shape[1]}D. Keep the model's numbering, and mark missing vertices."
        )
    missing = (
        find_used_vertices(count, faces)
        & ~find_used_vertices(count, shape.faces)
        & bool(cells_in_model)
    )
    for key, values in shape.values.items():
        if compute_label_key(key) == "missing":
            missing |= np.reshape(values != 0, (count, -1)).any(axis=1)
    return np.where(missing[:, None], np.nan, shape.vertices)
