"""The shape files of a directory: all of them, or those that a table names by their stems."""

import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from geomjax._core.values import is_number, natural_sort_key
from geomjax.errors import InputError
from geomjax.io.formats.columns import (
    Columns,
    align_header,
    build_columns,
    is_units_row,
    rename_file_column,
)
from geomjax.io.formats.label_images import is_image
from geomjax.io.formats.registry import (
    FormatCategory,
    detect_format,
    get_format_by_extension,
    list_extensions,
)
from geomjax.io.formats.sheets import HEADER_ROW_LIMIT, Rows, read_candidates

type _StemIndex = dict[str, list[Path]]

_EXTENSION = re.compile(r"(?i)(\.mrk\.json|\.[^.]+\.gz|\.seg\.nrrd|\.[^.]*)$")
_MAX_FILES_PER_LANDMARK_FILE = 3  # in a directory; with more, its tables may be the subjects


def list_shape_files(directory: Path, raw: bool) -> list[Path]:
    """Return a directory's meshes or images, or else its landmark files, or else its tables."""
    visible = list_visible_files(directory)
    categories = _classify_files(visible)
    images = [file for file in visible if is_image(file)]
    if images and raw and FormatCategory.MESH in categories.values():
        raise InputError(
            f"{directory} holds both meshes and images. List the files to use in a table with a "
            "column 'file'."
        )
    if images and (raw or not categories):
        categories = dict.fromkeys(images, FormatCategory.MESH)
    if not categories:
        extensions = list_extensions("triangles")
        raise InputError(
            f"{directory} holds no files of meshes ({extensions}, ...) or of landmarks."
        )
    first = min(categories.values())
    files = sorted(
        (file for file in categories if categories[file] == first),
        key=lambda file: natural_sort_key(file.name),
    )
    seen: dict[str, Path] = {}
    for file in filter(get_format_by_extension, files):
        if (duplicate := seen.setdefault(_get_stem(file), file)) != file:
            raise InputError(
                f"In {directory}, {duplicate.name} and {file.name} seem to be one subject twice. "
                "List the files to use in a table with a column 'file'."
            )
    if first == FormatCategory.LANDMARKS and len(categories) > _MAX_FILES_PER_LANDMARK_FILE * len(
        files
    ):
        raise InputError(
            f"{directory} holds many more tables than landmark files such as {files[0].name}, so "
            "it is unclear which are the subjects. List them in a table with a column 'file'."
        )
    return files


def read_keyed_table(path: Path, raw: bool, keys: Collection[str] | None = None) -> Columns | None:
    """Read a table in which a column holds the stems of shape files, or return None.

    The files are beside the table, or else in one of the directories beside it. If `keys` are
    given, no other cell is looked up.
    """
    subdirectories = sorted(path.parent.glob("[!.]*/"))
    tables, allowed = [*read_candidates(path)], {*map(normalise_file_name, keys or ())}
    for directories in [path.parent], subdirectories:
        candidates = []
        for directory in directories:
            with suppress(OSError):
                stems = _index_stems(directory, path, raw)
                stems = stems if keys is None else {k: stems[k] for k in allowed & stems.keys()}
                candidates += [
                    (rank, (separator, rows, column, stems))
                    for separator, rows in tables
                    for column, rank in _rank_key_columns(rows, stems).items()
                ]
        if candidates:
            best = max(rank for rank, _ in candidates)
            results = [_attach_files(path, *rest) for rank, rest in candidates if rank == best]
            for other in results[1:]:
                if other["file"] != results[0]["file"]:
                    first, second = results[0]["file"][0], other["file"][0]
                    raise InputError(
                        f"The rows of {path} match several sets of files, such as {first} and "
                        f"{second}. List the files to use in a column 'file'."
                    )
            return results[0]
    return None


def normalise_file_name(name: str) -> str:
    """Windows and macOS ignore the case of a name, and macOS how its accents are encoded."""
    return unicodedata.normalize("NFC", name).casefold()


def list_visible_files(directory: Path) -> list[Path]:
    return [file for file in directory.iterdir() if not file.name.startswith((".", "~$"))]


def _classify_files(files: list[Path]) -> dict[Path, FormatCategory]:
    formats = ((file, detect_format(file)) for file in files if not file.is_dir())
    return {
        file: entry.category for file, entry in formats if entry and entry.matches_signature(file)
    }


def _get_stem(file: Path) -> str:
    return _EXTENSION.sub("", re.sub(r"_(local|world)(?=\.particles$)", "", file.name))


def _index_stems(directory: Path, table: Path, raw: bool) -> _StemIndex:
    """Return the files by stem and by name. Of several with one stem, meshes come first."""
    visible = [file for file in list_visible_files(directory) if file != table]
    categories = _classify_files(visible) | {
        file: FormatCategory.MESH for file in visible if raw and is_image(file)
    }
    index: _StemIndex = {}
    for file in sorted(categories, key=lambda file: (categories[file], file.name)):
        relative = file.relative_to(table.parent).as_posix()
        for name in {_get_stem(file), file.stem, file.name, relative}:
            files = index.setdefault(normalise_file_name(name), [])
            files += [file] * (not files or categories[files[0]] == categories[file])
    unpadded: _StemIndex = {}  # spreadsheets and pandas read 007 as 7
    for name in filter(str.isdecimal, index):
        unpadded.setdefault(name.lstrip("0") or "0", []).extend(index[name])
    return unpadded | index


def _look_up(stems: _StemIndex, cell: str) -> list[Path]:
    return stems.get(normalise_file_name(cell.replace("\\", "/")), [])


def _rank_key_columns(rows: Rows, stems: _StemIndex) -> dict[int, tuple[int, bool, int]]:
    """Rank the columns in which at least half of the rows name different files."""
    matches: dict[int, list[str]] = {}
    for _, cells in rows if stems else ():
        for column, cell in enumerate(cells):
            if _look_up(stems, cell):
                matches.setdefault(column, []).append(cell)
    # Row numbers also match files that are named by numbers, so a tie prefers another column.
    row_numbers = [*map(str, range(1, len(rows)))], [*map(str, range(len(rows) - 1))]
    if 0 in matches and not rows[0][1][0] and [cells[0] for _, cells in rows[1:]] in row_numbers:
        del matches[0]  # the unnamed index that R and pandas write
    return {
        column: (len(set(cells)), cells not in row_numbers, len(rows[-1][1]))
        for column, cells in matches.items()
        if 2 * len(set(cells)) >= len(rows) - 1
    }


def _attach_files(
    path: Path, separator: str, rows: Rows, column: int, stems: _StemIndex
) -> Columns:
    keys = ["".join(cells[column : column + 1]) for _, cells in rows]
    start = next(index for index, key in enumerate(keys) if _look_up(stems, key))
    below = {cell for _, cells in rows[start : start + HEADER_ROW_LIMIT] for cell in cells} - {""}
    patterns = {re.sub(r"\d+", "0", key) for key in keys[start:]} - {""}

    def is_subject(index: int) -> bool:
        """Whether a row before the first match is a subject without a file, and not the header."""
        is_like_data = any(cell in below or is_number(cell) for cell in rows[index][1])
        return (
            is_like_data
            or is_units_row(rows[index][1])
            or re.sub(r"\d+", "0", keys[index]) in patterns
        )

    if not start:
        raise InputError(f"{path} needs a header above its first subject.")
    header = next((index for index in range(start - 1, 0, -1) if not is_subject(index)), 0)
    start = header + 1 + is_units_row(rows[header + 1][1])
    body, files = rows[start:], []
    for (line, _), key in zip(body, keys[start:], strict=True):
        if len(matches := _look_up(stems, key)) > 1:
            raise InputError(
                f"{path}, line {line}: '{key}' matches both {matches[0].name} and "
                f"{matches[1].name}. List the files to use in a column 'file'."
            )
        files.append(matches[0].relative_to(path.parent).as_posix() if matches else key)
    table = build_columns(path, separator, align_header(rows[header][1], body), body)
    others = {rename_file_column(name): cells for name, cells in table.items()}
    return Columns({"file": files} | others, table.number_errors)
