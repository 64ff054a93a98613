"""Reading planar outlines, from tables, archives, TPS curves and masks."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from geomjax._core.values import natural_sort_key
from geomjax.descriptors.outlines import extract_outlines
from geomjax.descriptors.outlines.validation import describe_outline_defect
from geomjax.errors import BadSubjects, InputError
from geomjax.events import ProgressEvent, emit_event
from geomjax.images import Image
from geomjax.io.atomic import PathLike
from geomjax.io.cohort.directories import list_visible_files
from geomjax.io.cohort.reader import parse_sides
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.formats import images, landmark_tables
from geomjax.io.formats.label_images import is_image
from geomjax.io.formats.landmark_tables.outlines import split_outlines
from geomjax.io.formats.raw_mesh import RawMesh
from geomjax.io.formats.registry import FormatCategory, detect_format, get_format_by_extension
from geomjax.io.images import read_image, read_label_image
from geomjax.io.meshes import read_shapes

type Labels = Collection[int | str]

_PROBED_ROW_COUNT = 5  # subjects that are tried, to find one whose file shows its kind
_MAX_LABEL_COUNT = 32  # distinct values; a mask with more is antialiased or compressed
_MAX_BLURRED_FRACTION = 0.25  # pixels of intermediate value, relative to a mask's foreground
_MAX_CURVE_GAP = 0.1  # between consecutive curves, as a fraction of their total length
_MAX_THICKNESS = 1e-6  # of planar points with three coordinates, relative to their extent


class OutlineCohort(NamedTuple):
    """Outlines with their table.

    Attributes:
        outlines: A (P, 2) float64 array for each subject. P may differ between them.
        names: The file of each subject.
        columns: The table's columns, or the labels in the file, as arrays of text.

    Examples:
        >>> np.savez("two.npz", points=np.tile(np.eye(3, 2), (2, 1)), counts=[3, 3], id=["a", "b"])
        >>> gj.io.read_outlines("two.npz").columns["id"].tolist()
        ['a', 'b']
    """

    outlines: list[np.ndarray]
    names: list[str]
    columns: dict[str, np.ndarray]


def read_outlines(
    source: PathLike, *, closed: bool = True, side: str | None = None, labels: Labels = ()
) -> OutlineCohort:
    """Read [planar outlines](../outlines.md) that need not be in correspondence.

    Args:
        source: A table with a row per point, a TPS file, or an .npz file with `points` and
            `counts`; or a directory or a table of files that each hold one outline or 2D mask.
        closed: Whether an edge joins each outline's last point to its first.
        side: The name of the column with L, R, left or right. Left outlines are mirrored in x.
        labels: The label values to select in masks. By default, all but the background are.

    Returns:
        An `OutlineCohort`.

    Raises:
        BadSubjects: With the errors of all invalid outlines.
        InputError: If `source` lists no subjects, or `side` is not one of its columns.

    Examples:
        >>> np.savez("two.npz", points=np.tile(np.eye(3, 2), (2, 1)), counts=[3, 3])
        >>> [outline.shape for outline in gj.io.read_outlines("two.npz").outlines]
        [(3, 2), (3, 2)]
    """
    subjects = OutlineSubjects.from_source(source, raw=True)
    outlines, errors = subjects.read_outlines(closed, side, labels)
    if errors:
        raise BadSubjects(errors)
    columns = {name: np.array(cells) for name, cells in subjects.columns.items()}
    return OutlineCohort([*outlines.values()], subjects.names, columns)


def holds_outlines(source: Path) -> bool:
    """Return whether the first readable subject of `source` is planar."""
    with suppress(InputError):
        subjects = OutlineSubjects.from_source(source, raw=True)
        for row in range(min(len(subjects), _PROBED_ROW_COUNT)):
            with suppress(InputError):
                return subjects.is_planar(row)
    return False


class OutlineSubjects(Subjects):
    """Subjects whose files are outlines or 2D masks."""

    def is_planar(self, row: int) -> bool:
        structure = next(iter(self.file_columns))
        if images.get_extension(path := self.get_path(structure, row)):
            return read_image(path).dimension == 2
        return _select_plane(self.read_shape(structure, row)) is not None

    def read_outlines(
        self, closed: bool, side: str | None, labels: Labels
    ) -> tuple[dict[int, np.ndarray], dict[int, str]]:
        """Return by row the valid outlines, mirrored if they are left, and the others' errors."""
        if len(self.file_columns) > 1:
            raise InputError(
                f"{self.source} must list one outline per subject, in a column 'file'."
            )
        is_left, errors = parse_sides(self, side)
        outlines, has_scale = {}, {}
        for row in range(len(self)):
            try:
                shape = self._read_outline(row, labels)
                if defect := describe_outline_defect(shape.vertices, closed):
                    raise InputError(f"{self.names[row]} {defect}")
                outlines[row] = shape.vertices * [-1 if is_left[row] else 1, 1]
                has_scale[row] = shape.has_scale
            except InputError as error:
                errors[row] = str(error)
            emit_event(ProgressEvent(1))
        for row in has_scale if any(has_scale.values()) else ():
            if has_scale[row] is False:
                errors[row] = f"{self.names[row]} has no SCALE, but other specimens do. Add it."
        valid = {row: outline for row, outline in outlines.items() if row not in errors}
        return valid, dict(sorted(errors.items()))

    def _read_outline(self, row: int, labels: Labels) -> RawMesh:
        [structure], name = self.file_columns, self.names[row]
        if images.get_extension(path := self.get_path(structure, row)):
            image = read_label_image(path, labels) if labels else read_image(path)
            try:
                return RawMesh(_trace_mask(image, detects_background=not labels))
            except InputError as error:
                raise InputError(f"{name} has no outline: {str(error).rstrip('.')}.") from error
        shape = self.read_shape(structure, row)
        if (points := _select_plane(shape)) is None:
            raise InputError(f"{name} is not a planar outline: it has faces, or points in 3D.")
        if shape.curve_sizes:
            points = _join_curves(points, shape.curve_sizes, name)
        return shape._replace(vertices=points)

    def _read_shapes(self, path: Path) -> list[RawMesh]:
        file_format = get_format_by_extension(path)
        is_table = file_format is not None and file_format.read is landmark_tables.read
        read_table = partial(landmark_tables.read, split=split_outlines)
        return read_shapes(path, read_table if is_table else None)

    def _read_table(self) -> dict[str, list[str]]:
        files = list_visible_files(self.source) if self.source.is_dir() else []
        masks = [x.name for x in files if x.suffix.lower() in images.pictures.EXTENSIONS]
        formats = (detect_format(x) for x in files if masks and x.is_file())
        categories = [entry.category for entry in formats if entry]
        # Pictures beside shape files or volumes are their photographs or previews.
        has_shapes = any(map(is_image, files)) or set(categories) - {FormatCategory.GENERIC}
        if len(masks) > len(categories) and not has_shapes:
            return {"file": sorted(masks, key=natural_sort_key)}
        return super()._read_table()


def _select_plane(shape: RawMesh) -> np.ndarray | None:
    """Return the two coordinates that vary, or None if the shape is not a planar set of points."""
    points = shape.vertices.astype(float)
    if len(shape.faces) or points.shape[1] == 2:
        return None if len(shape.faces) else points
    extents = np.ptp(np.nan_to_num(points, nan=points[0]), axis=0)
    constant_axes = np.flatnonzero(extents <= _MAX_THICKNESS * extents.max())
    return np.delete(points, constant_axes[-1], axis=1) if len(constant_axes) else None


def _join_curves(points: np.ndarray, sizes: tuple[int, ...], name: str) -> np.ndarray:
    """Return the curves that follow a specimen's landmarks, which must continue each other."""
    points = points[len(points) - sum(sizes) :]
    curves = [x for x in np.split(points, np.cumsum(sizes)[:-1]) if len(x)]
    length = sum(np.linalg.norm(np.diff(x, axis=0), axis=1).sum() for x in curves)
    for number, (first, second) in enumerate(pairwise(curves), 1):
        if np.linalg.norm(second[0] - first[-1]) > _MAX_CURVE_GAP * length:
            raise InputError(
                f"{name} is not one outline: its curve {number + 1} does not start where curve "
                f"{number} ends. Order the curves along the outline, or keep only one."
            )
    return points


def _trace_mask(image: Image, detects_background: bool) -> np.ndarray:
    if image.dimension != 2:
        raise InputError("it is a 3D image")
    values = np.atleast_3d(np.asarray(image.voxels, float))
    border = np.vstack([values[0], values[-1], values[:, 0], values[:, -1]])
    # Silhouettes are often black on white. A label image's object may fill most of its border.
    is_bright = detects_background and np.mean(border.any(axis=1)) > 0.9
    contrast = abs(values - is_bright * np.median(border, axis=0)).max(axis=2)
    if len(np.unique(contrast)) > _MAX_LABEL_COUNT:
        levels = contrast / np.quantile(contrast[contrast > contrast.max() / 2], 0.5)
        if np.sum(abs(levels - 0.5) < 0.25) > _MAX_BLURRED_FRACTION * np.sum(levels > 0.75):
            raise InputError("it has many grey levels, so it is not a mask. Segment it first")
        contrast = levels > 0.5
    polygons = extract_outlines(Image(contrast > 0, image.affine))
    if len(polygons) > 1:
        raise InputError(f"it has {len(polygons)} separate regions. Keep one, or select a label")
    return polygons[0][:-1]
