"""The unregistered surfaces of a table, which are validated once and then read on demand."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from geomjax.batching import distributed, map_in_threads
from geomjax.errors import InputError
from geomjax.events import ProgressEvent, emit_event
from geomjax.images import sample_intensities
from geomjax.io import read_image
from geomjax.io.cohort.image_subjects import FileColumn
from geomjax.io.cohort.reader import parse_sides
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.formats.frames import summarise_frames
from geomjax.io.surfaces import SurfaceFile, read_surface_file
from geomjax.mesh import Mesh
from geomjax.mesh.processing.value_transfer import Values, interpolate_values
from geomjax.mesh.structures import normalise_structure_name
from geomjax.mesh.values import MAX_MISSING_FRACTION
from geomjax.pipelines.common.provenance import compute_digest
from geomjax.pipelines.common.scan_guides import ScanGuides
from geomjax.registration.template.method import RegistrationMethod
from geomjax.registration.template.scans import Scan, prepare_scan

type Labels = Sequence[int | str]


class _RowCheck(NamedTuple):
    """The lists have an entry for each structure, or none if there is an `error`."""

    row: int
    error: str
    digest: str = ""
    frames: Sequence[str | None] = ()
    frame_descriptions: Sequence[str] = ()
    segments: Sequence[dict[str, bool]] = ()
    has_values: bool = False


def assign_labels(subjects: Subjects, entries: Labels) -> tuple[Subjects, dict[str, Labels]]:
    """Return the table with a column for each structure, and each structure's labels.

    An entry NAME=LABEL starts the labels of the structure NAME. If the table has only `file`, all
    these structures are read from it.
    """
    labels: dict[str, list[int | str]] = {}
    structure = None
    for entry in entries:
        if isinstance(entry, str) and "=" in entry:
            name, _, label = (part.strip() for part in entry.partition("="))
            structure = normalise_structure_name(name)
            labels.setdefault(structure, []).append(int(label) if label.isdecimal() else label)
        elif structure:
            labels[structure].append(entry)
    if not labels:
        return subjects, dict.fromkeys(subjects.file_columns, entries)
    if "=" not in str(entries[0]):
        raise InputError(
            "--labels must name the structure of every label, as in tibia=1,talus=2,3."
        )
    if column := subjects.file_columns.get(""):
        columns = {name: cells for name, cells in subjects.columns.items() if name != column}
        columns = {f"file_{name}": subjects.columns[column] for name in labels} | columns
        names, subjects = subjects.names, Subjects(subjects.source, columns, raw=True)
        subjects.names = names
    if unknown := labels.keys() - subjects.file_columns.keys():
        raise InputError(
            f"--labels names '{min(unknown)}', but there is no column file_{min(unknown)}."
        )
    return subjects, {name: labels.get(name, []) for name in subjects.file_columns}


class RawSurfaces:
    """Validates every file of `subjects`, with each structure's `labels` and `guides`.

    The column `images` gives the per-vertex values `intensity`. A surface that `method` cannot
    fit is an error.

    Attributes:
        rows: The rows without an error.
        errors: The message about each other row.
        digests: A digest of the scans in each of `rows`.
        ras_rows: Those of `rows` that have a file in RAS.
        frame_summary: The frames and units that the files state.
    """

    def __init__(
        self,
        subjects: Subjects,
        side: str | None,
        labels: Mapping[str, Labels],
        guides: Mapping[str, ScanGuides],
        images: FileColumn | None = None,
        method: RegistrationMethod | None = None,
    ):
        self._images, self._method = images, method
        self.subjects, self._labels, self.guides = subjects, labels, guides
        self.is_left, side_errors = parse_sides(subjects, side)
        distributed.require_equal(subjects.columns, "tables of subjects")
        local_rows = range(len(subjects))[jax.process_index() :: jax.process_count()]
        checks = []
        for check in map_in_threads(self._check_row, local_rows):
            checks.append(check)
            emit_event(ProgressEvent(len(subjects) / len(local_rows)))
        checks = sorted(
            _RowCheck(*check) for shard in distributed.all_gather(checks) for check in shard
        )
        errors = side_errors | {check.row: check.error for check in checks if check.error}
        errors |= dict(self._find_renumbered_segments([c for c in checks if not c.error]))
        self.errors = dict(sorted(errors.items()))
        valid = [check for check in checks if check.row not in errors]
        self.rows = np.array([check.row for check in valid], int)
        self.digests = np.array([check.digest for check in valid])
        self._rows_with_values = {check.row for check in valid if check.has_values}
        self.ras_rows = [check.row for check in valid if "RAS" in check.frames]
        self.frame_summary = summarise_frames(
            Counter(d for c in valid for d in c.frame_descriptions)
        )

    def load_scan(self, structure: str, row: int) -> Scan:
        """Read a surface, apply its planes, and mirror it if it is left."""
        return self._prepare_scan(structure, row, self._read_file(structure, row))

    def load_values(self, structure: str, row: int, points: np.ndarray) -> Values:
        """Return the file's per-vertex values at (P, 3) `points` in its coordinates."""
        values = {}
        if row in self._rows_with_values:
            file = self._read_file(structure, row)
            values = interpolate_values(file.values, file.surface, points)
        return values | self._sample_image(row, points)

    def _sample_image(self, row: int, points: np.ndarray) -> Values:
        if not self._images:
            return {}
        image = read_image(path := self._images.get_path(row))
        if image.dimension != 3:
            raise InputError(f"{path} is a 2D image, which has no intensities on a surface.")
        return sample_intensities(image, Mesh(points)).values

    def _read_file(self, structure: str, row: int) -> SurfaceFile:
        return read_surface_file(self.subjects.get_path(structure, row), self._labels[structure])

    def _prepare_scan(self, structure: str, row: int, file: SurfaceFile) -> Scan:
        guides, name = self.guides[structure], self.subjects.names[row]
        if row in guides.errors:
            raise InputError(guides.errors[row])
        planes, landmarks = guides.planes.get(row), guides.landmarks.get(row)
        return prepare_scan(file.surface, name, self.is_left[row], planes, landmarks)

    def _check_row(self, row: int) -> _RowCheck:
        try:
            files = {name: self._read_file(name, row) for name in self.subjects.file_columns}
            scans = [self._prepare_scan(name, row, file) for name, file in files.items()]
            for name, scan in zip(files, scans, strict=True):
                if self._method:
                    path = self.subjects.columns[self.subjects.file_columns[name]][row]
                    self._method.validate_surface(scan.surface, path)
            self._check_image(row, [file.surface.vertices for file in files.values()])
        except InputError as error:
            return _RowCheck(row, str(error))
        arrays = (
            x for scan in scans for x in (scan.surface.vertices, scan.surface.faces, scan.landmarks)
        )
        _, frames, descriptions, segments, values = zip(*files.values(), strict=True)
        return _RowCheck(
            row, "", compute_digest(*arrays), frames, descriptions, segments, any(values)
        )

    def _check_image(self, row: int, vertices: list[np.ndarray]) -> None:
        for values in self._sample_image(row, np.vstack(vertices)).values():
            if (fraction := np.isnan(values).mean()) > MAX_MISSING_FRACTION:
                raise InputError(
                    f"{self.subjects.names[row]} has {fraction:.0%} of its vertices outside its "
                    "image. Both must be in LPS millimetres."
                )

    def _find_renumbered_segments(self, checks: list[_RowCheck]) -> Iterator[tuple[int, str]]:
        """Slicer numbers segments per file, so one label value can select different structures."""
        for index, (structure, column) in enumerate(self.subjects.file_columns.items()):
            if not any(isinstance(label, int) for label in self._labels[structure]):
                continue
            segments = {check.row: check.segments[index] for check in checks}
            selected = {row: frozenset(filter(s.get, s)) for row, s in segments.items() if s}
            for expected, _ in Counter(selected.values()).most_common(1):
                for row, names in selected.items():
                    if names != expected and expected <= segments[row].keys():
                        yield row, (
                            f"{self.subjects.columns[column][row]} numbers its segments "
                            f"differently: --labels selects {sorted(names)} in it and "
                            f"{sorted(expected)} in other files. Give --labels segment names."
                        )  # fmt: skip
