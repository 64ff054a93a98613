"""Validation of one structure's files: each individually, and then against the others."""

import threading
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from geomjax.batching import LazyArray, distributed
from geomjax.batching.lazy_array import map_rows_lazily
from geomjax.errors import InputError
from geomjax.io.cohort.consistency import find_inconsistent_shapes
from geomjax.io.cohort.file_values import ValueSignature, describe_values, merge_signatures
from geomjax.io.cohort.landmark_checks import (
    OUTLINE_REMEDY,
    LandmarkFile,
    compare_settings,
    select_model_order,
)
from geomjax.io.cohort.layouts import Layout, TopologySignature, compute_topology_key
from geomjax.io.cohort.spool import Spool, SpoolHandle
from geomjax.io.formats.polygons import number_by_triangles
from geomjax.io.formats.raw_mesh import RawMesh
from geomjax.mesh import Mesh
from geomjax.mesh.geometry import compute_radius, measure_cells
from geomjax.mesh.landmark_labels import LandmarkLabels, match_landmarks, select_common_labels
from geomjax.mesh.validation import describe_collapse, describe_defect, describe_missing_landmarks

_MODEL_ROW = -1


class FileSummary(NamedTuple):
    """One file. `size` is its root mean square longest edge, or the radius of its landmarks."""

    name: str
    signature: TopologySignature
    size: float
    errors: list[str]
    landmarks: LandmarkFile
    values: ValueSignature


class InspectedFile(NamedTuple):
    """A file that has had its individual checks, and is ready for `add_file`."""

    summary: FileSummary
    layout: Layout
    vertices: SpoolHandle
    values: dict[str, SpoolHandle]


class ReferenceLayout(NamedTuple):
    """The layout of the model or of the majority, and the first row that has it."""

    layout: Layout
    row: int
    landmark_labels: LandmarkLabels


class SizePolicy(NamedTuple):
    """Which size checks apply.

    Attributes:
        scale_free_cells: The cell types for which size is ignored, as if "size" were allowed.
        compare_sizes: False if the caller compares sizes with a model's training range instead.
    """

    scale_free_cells: Collection[str] = ()
    compare_sizes: bool = True


class StructureInspector:
    """Validates one structure's files, and stores their vertices and values.

    Whatever depends only on the cells is computed once per layout.

    Args:
        model: The mesh that all files must match, or None to use the majority.
        local_mask: The rows that this process adds, or None if it is the only one. All processes
            must then call `compare_files`.
    """

    def __init__(self, model: Mesh | None, local_mask: np.ndarray | None):
        self._local_mask, self._spool = local_mask, Spool()
        self._files: dict[int, FileSummary] = {}
        self._all_files: dict[int, FileSummary] = {}  # of all processes, after `compare_files`
        self._vertices: dict[int, SpoolHandle] = {}
        self._values: dict[int, dict[str, SpoolHandle]] = {}
        self._faces: dict[TopologySignature, SpoolHandle] = {}
        self._used_vertices: dict[TopologySignature, SpoolHandle] = {}
        self._topology_errors: dict[str, str | None] = {}
        self._topology_lock = threading.Lock()
        self._last_layout: Layout | None = None
        # By key, for STL files that adopt another file's numbering: its signature and the indices.
        self._renumberings: dict[str, tuple[TopologySignature, np.ndarray]] = {}
        self._model: FileSummary | None = None
        if model:
            shape = RawMesh(np.asarray(model.vertices, float), np.asarray(model.faces))
            shape = shape._replace(landmark_labels=model.landmark_labels)
            self.add_file(_MODEL_ROW, self.inspect_file("the model", shape))
            self._model = self._files.pop(_MODEL_ROW)

    def inspect_file(self, name: str, shape: RawMesh) -> InspectedFile:
        """Store a shape, and run the checks that need no other file. Any thread may call this."""
        layout = self._get_layout(shape)
        has_cells, size = len(layout.faces) > 0, np.nan
        defect = describe_defect(shape.vertices, None if has_cells else layout.faces)
        if not defect and has_cells:
            used = shape.vertices[layout.used_vertices]
            measures, squared_lengths = measure_cells(used, layout.cells)
            size = np.sqrt(squared_lengths.mean())
            defect = describe_collapse(measures, squared_lengths, layout.faces)
        elif not defect and not (size := compute_radius(shape.vertices)):
            defect = "all its landmarks lie at one point"
        errors = _list_errors(name, defect)
        if topology_error := self._get_topology_error(layout):
            errors.append(f"{name} cannot be used. {topology_error}")
        labels = () if has_cells else shape.landmark_labels
        landmarks = LandmarkFile(name, labels, shape.curve_sizes, shape.has_scale)
        signature = describe_values(shape.values)
        summary = FileSummary(name, layout.signature, float(size), errors, landmarks, signature)
        values = {key: self._spool.add(array) for key, array in shape.values.items()}
        return InspectedFile(summary, layout, self._spool.add(shape.vertices), values)

    def add_file(self, row: int, file: InspectedFile) -> None:
        """Add the files in the order of their rows: the first of a signature defines its faces."""
        self._files[row], self._vertices[row] = file.summary, file.vertices
        self._values[row] = file.values
        self._register_layout(file.layout)

    def compare_files(
        self, allow: Collection[str], skip: Collection[int], size_policy: SizePolicy
    ) -> tuple[ReferenceLayout | None, list[tuple[int, str]]]:
        """Return the reference layout, and each error with its row.

        The rows in `skip` are compared by their layout only.
        """
        if not (files := self._gather_files()):
            return None, []
        self._all_files = files = self._renumber_stl_files(files)
        reference_row, reference = self._select_reference(files.items())
        signature = reference.signature
        layout = self._load_layout(reference_row, signature)
        labels, label_errors = self._match_labels(files, reference)
        if signature.cell_name in size_policy.scale_free_cells:
            allow = {*allow, "size"}
        errors = [*compare_settings({row: file.landmarks for row, file in files.items()}, allow)]
        skip, matching_rows = {*skip, *dict(errors), *label_errors}, []
        for row, file in files.items():
            errors += [(row, error) for error in label_errors.get(row, file.errors)]
            if file.signature.key != signature.key and row not in label_errors:
                errors.append((row, _describe_topology_mismatch(file, reference)))
            elif 0 < file.size < np.inf and row not in skip:
                matching_rows.append(row)
        if matching_rows and not self._get_topology_error(layout):
            used, model = layout.used_vertices, None
            vertices = self.get_vertices(matching_rows, layout)
            shapes = map_rows_lazily(lambda batch: batch[:, used], [vertices])
            sizes = np.array([files[row].size for row in matching_rows])
            if self._model:
                model = self._spool.get(self._vertices[_MODEL_ROW])[used], self._model.size
            allow = allow if size_policy.compare_sizes else {*allow, "size"}
            for index, cause in find_inconsistent_shapes(shapes, sizes, layout.cells, model, allow):
                row = matching_rows[index]
                errors.append((row, f"{files[row].name} {cause}"))
        equal_rows = (row for row, file in files.items() if file.signature == signature)
        return ReferenceLayout(layout, next(equal_rows, reference_row), labels), errors

    def get_vertices(self, rows: Iterable[int], layout: Layout) -> LazyArray:
        """Return the vertices of `rows` in the numbering of `layout`."""
        selected_rows = np.fromiter(rows, int)

        def load_rows(indices: np.ndarray) -> np.ndarray:
            shapes = [self._load_renumbered(layout, row) for row in selected_rows[indices].tolist()]
            return shapes[0][None] if len(shapes) == 1 else np.stack(shapes)

        local_mask = None if self._local_mask is None else self._local_mask[selected_rows]
        shape = len(selected_rows), *layout.vertices_shape
        return LazyArray(load_rows, shape, np.dtype(float), local_mask)

    def get_values(self, rows: np.ndarray, layout: Layout) -> dict[str, LazyArray]:
        """Return the values that any of `rows` has, with NaN where a file lacks them."""
        files = [self._all_files[row] for row in rows.tolist()]
        has_gaps = any(file.values and file.signature != layout.signature for file in files)
        local_mask = None if self._local_mask is None else self._local_mask[rows]

        def load_rows(name: str, shape: tuple[int, ...], dtype: Any, indices: np.ndarray) -> Any:
            result = np.empty((len(indices), layout.vertices_shape[0], *shape), dtype)
            for output, row in zip(result, rows[indices].tolist(), strict=True):
                handle, signature = self._values[row].get(name), self._files[row].signature
                if handle is None or handle.shape[1:] != shape:
                    output[:] = np.nan
                elif signature == layout.signature:
                    output[:] = self._spool.get(handle)
                else:
                    output[:] = np.nan
                    output[layout.used_vertices] = self._select_used(
                        self._spool.get(handle), signature
                    )
            return result

        return {
            name: LazyArray(
                partial(load_rows, name, shape, dtype),
                (len(rows), layout.vertices_shape[0], *shape),
                dtype,
                local_mask,
            )
            for name, (shape, dtype) in merge_signatures(
                (f.values for f in files), has_gaps
            ).items()
        }

    def _select_used(self, array: np.ndarray, signature: TopologySignature) -> np.ndarray:
        handle = self._used_vertices.get(signature)
        return array if handle is None else array[self._spool.get(handle)]

    def _match_labels(
        self, files: dict[int, FileSummary], reference: FileSummary
    ) -> tuple[LandmarkLabels, dict[int, list[str]]]:
        """Reorder labelled landmarks. Return the labels, and errors that replace a row's others."""
        expected, reference_shape, source = self._select_labels(files, reference)
        errors = {}
        for row, file in self._files.items():
            if not file.landmarks.labels:
                continue
            vertices = self._spool.get(self._vertices[row])
            try:
                order = match_landmarks(file.landmarks.labels, expected, vertices, reference_shape)
            except InputError as error:
                errors[row] = [f"{file.name} is not in correspondence with {source}: {error}."]
                continue
            if order is not None:
                vertices = vertices[order]
                self._vertices[row] = self._spool.add(vertices)
                for key, handle in self._values[row].items():
                    self._values[row][key] = self._spool.add(self._spool.get(handle)[order])
            if len(vertices) == len(expected) and file.signature.key == reference.signature.key:
                missing = describe_missing_landmarks(vertices, expected)
                errors |= {row: _list_errors(file.name, missing)} if missing else {}
        if self._local_mask is not None and expected:
            shards = distributed.all_gather([*errors.items()])
            errors = {row: messages for shard in shards for row, messages in shard}
        return expected, errors

    def _select_labels(
        self, files: dict[int, FileSummary], reference: FileSummary
    ) -> tuple[LandmarkLabels, np.ndarray | None, str]:
        """Return the reference labels, a shape in their order, and that shape's name."""

        def load_vertices(row: int) -> np.ndarray | None:
            return self._spool.get(self._vertices[row]) if row in self._vertices else None

        labels = {
            row: file.landmarks.labels
            for row, file in sorted(files.items(), key=lambda item: bool(item[1].errors))
            if file.landmarks.labels and file.signature.key == reference.signature.key
        }
        is_distributed = self._local_mask is not None
        if self._model:
            model = self._spool.get(self._vertices[_MODEL_ROW])
            if reference.landmarks.labels or not labels:
                return reference.landmarks.labels, model, reference.name
            expected = select_model_order(labels, load_vertices, model, is_distributed)
            return expected, model, "the others"
        if not labels:
            return (), None, reference.name
        index, expected = select_common_labels([*labels.values()])
        row = [*labels][index]
        shape = load_vertices(row)
        if is_distributed:
            shape = distributed.broadcast_first_available(shape)
        return expected, shape, files[row].name

    def _load_renumbered(self, layout: Layout, row: int) -> np.ndarray:
        vertices, signature = self._spool.get(self._vertices[row]), self._files[row].signature
        if vertices.dtype != np.float32:
            vertices = np.asarray(vertices, float)
        if not signature.is_indexed and signature.key in self._renumberings:
            stl_vertices, (signature, indices) = vertices, self._renumberings[signature.key]
            vertices = np.repeat(stl_vertices[:1], signature.vertex_count, axis=0)
            vertices[indices] = stl_vertices
        if signature == layout.signature:
            return vertices
        # The layouts differ only in unreferenced vertices, which are put at the centroid.
        vertices = self._select_used(vertices, signature)
        result = np.full(layout.vertices_shape, vertices.mean(axis=0, dtype=float))
        result[layout.used_vertices] = vertices
        return result

    def _get_layout(self, shape: RawMesh) -> Layout:
        layout = self._last_layout
        if not (
            layout
            and layout.vertices_shape == shape.vertices.shape
            and layout.is_indexed == shape.is_indexed
            and np.array_equal(layout.faces, shape.faces)
        ):
            layout = Layout(shape.vertices.shape, np.copy(shape.faces), shape.is_indexed)
            self._last_layout = layout
        return layout

    def _register_layout(self, layout: Layout) -> Layout:
        if layout.signature not in self._faces:
            self._faces[layout.signature] = self._spool.add(layout.faces)
            if not isinstance(layout.used_vertices, slice):
                self._used_vertices[layout.signature] = self._spool.add(layout.used_vertices)
        return layout

    def _get_topology_error(self, layout: Layout) -> str | None:
        with self._topology_lock:
            if (key := layout.signature.key) not in self._topology_errors:
                self._topology_errors[key] = layout.topology_error
        return self._topology_errors[key]

    def _gather_files(self) -> dict[int, FileSummary]:
        """Return the files of all processes, by row."""
        if self._local_mask is None:
            return self._files
        shards = distributed.all_gather([*self._files.items()])
        entries = sorted(entry for shard in shards for entry in shard)
        return {
            row: FileSummary(
                name,
                TopologySignature(*signature),
                size,
                errors,
                LandmarkFile.from_json(landmarks),
                values,
            )
            for row, (name, signature, size, errors, landmarks, values) in entries
        }

    def _select_reference(
        self, files: Collection[tuple[int, FileSummary]]
    ) -> tuple[int, FileSummary]:
        """Return the model, or else the first file with the most common cells, preferably valid."""
        if self._model:
            return _MODEL_ROW, self._model
        key_counts = Counter(file.signature.key for _, file in files)
        signature_counts = Counter(file.signature for _, file in files)

        def rank_file(entry: tuple[int, FileSummary]) -> tuple[int, bool, int]:
            _, file = entry
            return key_counts[file.signature.key], not file.errors, signature_counts[file.signature]

        return max(files, key=rank_file)

    def _load_layout(self, row: int, signature: TopologySignature) -> Layout:
        """Return the layout of the first file with `signature`, from the process that read it."""
        faces = self._spool.get(self._faces[signature]) if signature in self._faces else None
        if self._local_mask is not None and row != _MODEL_ROW:
            local_rows = (i for i, file in self._files.items() if file.signature == signature)
            first_row = next(local_rows, len(self._local_mask))
            has_first_file = first_row == min(distributed.all_gather(first_row))
            faces = distributed.broadcast_first_available(faces if has_first_file else None)
        assert faces is not None
        vertices_shape = signature.vertex_count, signature.dimension
        return self._register_layout(Layout(vertices_shape, faces, signature.is_indexed))

    def _renumber_stl_files(self, files: dict[int, FileSummary]) -> dict[int, FileSummary]:
        """Give STL files the reference's numbering, if they list its triangles in its order."""
        indexed_files = [(row, file) for row, file in files.items() if file.signature.is_indexed]
        if len(indexed_files) == len(files) or not (indexed_files or self._model):
            return files
        row, reference = self._select_reference(indexed_files)
        if reference.signature.cell_name != "triangles":
            return files
        indices, faces = number_by_triangles(self._load_layout(row, reference.signature).faces)
        self._renumberings[compute_topology_key(faces)] = reference.signature, indices
        return files | {
            row: file._replace(signature=reference.signature)
            for row, file in files.items()
            if not file.signature.is_indexed and file.signature.key in self._renumberings
        }


def _list_errors(name: str, defect: str | None) -> list[str]:
    return [f"{name} cannot be used: {defect}. Repair it."] if defect else []


def _describe_topology_mismatch(file: FileSummary, reference: FileSummary) -> str:
    actual, expected = file.signature, reference.signature
    difference = f"it has {actual.description}, not {expected.description}"
    if actual.description == expected.description:
        difference = f"it has other {actual.cell_name}"
    remedy = "If it is complete, register it to the same template."
    if not (actual.is_indexed and expected.is_indexed):
        remedy = "STL files must list the same triangles in the same order."
    elif expected.cell_name == "landmarks":
        remedy = "Every subject needs the same landmarks."
        remedy += f" {OUTLINE_REMEDY}" * (expected.dimension == 2)
    return f"{file.name} is not in correspondence with {reference.name}: {difference}. {remedy}"
