"""Subjects that have an image each, from a table or a directory."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from geomjax._core.values import natural_sort_key
from geomjax.errors import InputError
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.formats import images
from geomjax.io.formats.columns import FILE_EXTENSION, rename_file_column
from geomjax.io.formats.images.dicom import is_dicom_image
from geomjax.io.tables import read_named_table, resolve_column_name

IMAGE_COLUMN = "image"


def list_image_subjects(source: Path, dimension: int | None = None) -> Subjects:
    """Read a table with a column `image`, or list a directory of images with that `dimension`.

    The subjects are named by their images.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a table of images or a directory.")
    if source.is_dir():
        columns = {IMAGE_COLUMN: _list_images(source, dimension)}
    elif images.get_extension(source) or is_dicom_image(source):
        columns = {IMAGE_COLUMN: [source.name]}
    else:
        columns = read_named_table(source, IMAGE_COLUMN)
    subjects = Subjects(source, columns, raw=True)
    subjects.names = FileColumn(subjects, IMAGE_COLUMN).names
    return subjects


class FileColumn:
    """The paths in one column of a table."""

    def __init__(self, subjects: Subjects, name: str):
        self.cells, self._name = subjects.get_column(name), name
        self._table = Subjects(subjects.source, {"file": self.cells})
        self.names = self._table.names

    def get_path(self, row: int) -> Path:
        if not self.cells[row]:
            raise InputError(f"Subject {row + 1} has nothing in the column '{self._name}'.")
        return self._table.get_path("", row)

    def list_files(self) -> Iterator[Path]:
        return self._table.list_files()


def relocate_columns(subjects: Subjects, directory: Path) -> dict[str, list[str]]:
    """Return the columns for a table in `directory`, in which relative paths remain valid.

    Columns of shape files are renamed, so that they are not taken for that table's own.
    """
    columns, directory = dict[str, list[str]](), directory.resolve()
    image_column = resolve_column_name(subjects.columns, IMAGE_COLUMN)
    for name, cells in subjects.columns.items():
        files, cells = FileColumn(subjects, name), list(cells)
        for row, cell in enumerate(cells):
            is_image = name == image_column
            if not Path(cell).is_absolute() and (is_image or FILE_EXTENSION.search(cell)):
                with suppress(ValueError, OSError):  # an empty cell, or text that is no path
                    path = files.get_path(row)
                    if is_image or os.path.exists(str(path).partition("#")[0]) or path.exists():
                        cells[row] = _get_relative_path(path, directory)
        name = rename_file_column(name)
        while name in columns:
            name = f"input_{name}"
        columns[name] = cells
    return columns


def _get_relative_path(path: Path, directory: Path) -> str:
    path = path.parent.resolve() / path.name
    with suppress(ValueError):  # another drive on Windows has no relative path
        path = path.relative_to(directory, walk_up=True)
    return path.as_posix()


def _list_images(directory: Path, dimension: int | None) -> list[str]:
    """DICOM files are separate pictures in 2D. In 3D, each directory of them is one series."""
    entries = sorted(directory.glob("[!.]*"), key=lambda path: natural_sort_key(path.name))
    slices = {*filter(is_dicom_image, entries)}
    if slices and dimension == 3:
        return ["."] + [x.name for x in entries if x not in slices and _is_image(x, dimension)]
    if not (names := [x.name for x in entries if x in slices or _is_image(x, dimension)]):
        raise InputError(
            f"{directory} holds no images ({', '.join(images.EXTENSIONS)}) and no DICOM series."
        )
    return names


def _is_image(path: Path, dimension: int | None) -> bool:
    if path.is_dir():
        return dimension != 2 and any(map(is_dicom_image, path.iterdir()))
    return images.get_extension(path) not in (None, *images.dicom.EXTENSIONS)
