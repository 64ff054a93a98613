"""Which columns of a table hold which coordinates, from their names."""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

from geomjax.io.formats.frames import parse_unit

type _Groups = dict[str, dict[str, int]]  # by landmark, the column of each axis

_FRAMES = {"xyz": None, "lps": "LPS", "ras": "RAS", "xy": None}
_MIN_LANDMARK_COUNT = 3  # fewer names can be a position and a normal
_MAX_NAME_LENGTH = 200  # bounds the backtracking of the patterns
_DELIMITERS = " _.:-,()[]'\""

_SUFFIX = re.compile(r"(.+?)(?:\s*[(\[]([^()\[\]]*)[)\]]|[ _./]+([^\W\d_]+)\.?)")
_PIXELS = re.compile(r"(?i)px|pixels?|voxels?")
_AFTER_AXIS = re.compile(r"[ _]?(\(.*\)|\[.*\])$|[ _.-]?(coord|pos)[a-z]*$|\.\.\.\d+$")
_INNER_AXIS = re.compile(r"(?i)(.+)([xyz])(?:[ _.]?(\d+)|[ _.-]?(?:coord|pos)[a-z]*)")
_COVARIATE_PAIR = re.compile(  # image geometry, and columns that a merge suffixed with _x and _y
    r"(?i)centroid|site|gps|offset|scale|spacing|resolution|(image|img|pixel|voxel)([ _.]?size)?"
    r"|size|age|sex|gender|group|species|side|weight|mass|bmi|year|date|unnamed: 0"
)
_PARAVIEW = re.compile(r"points[:_]([012])")
_NUMBERED_COLUMN = re.compile(r"(?i)((?:raw|proc)?coord|v|x|var|column|)[ _.]?(\d{1,9})")


class Header(NamedTuple):
    """The coordinate columns of a table.

    Attributes:
        columns: For each landmark in a row, the index of each axis's column.
        labels: The labels of those landmarks, if a row has several and the header names them.
        frame: The coordinate system that the axis names state.
    """

    columns: list[list[int]]
    labels: tuple[str, ...] = ()
    frame: str | None = None


def parse_header(cells: list[str]) -> Header | None:
    """Return the columns of names such as x, x1, LM1x, 1.X, nasion_x or x_nasion, or None."""
    names = _remove_units(cells)
    axes = [*map(_parse_axis, names)]
    groupings = (names, 0), (names, -1), ([*map(_move_axis_last, names)], -1)
    groups = max((_group_by_name(*grouping) for grouping in groupings), key=_count_complete)
    complete = [name for name, columns in groups.items() if {"x", "y"} <= columns.keys()]
    numbered_count = sum(any(map(str.isdecimal, name)) for name in complete)
    if "x" in axes and "y" in axes and any(name.casefold() == "x.1" for name in names):
        # R and pandas number the repeats of a name.
        axes, complete = [re.sub(r"\.\d+$", "", axis) for axis in axes], []
    repeat_count = min(axes.count("x"), axes.count("y"))
    is_repeated = repeat_count >= _MIN_LANDMARK_COUNT
    if is_repeated and (len(complete) < repeat_count or any("..." in name for name in names)):
        return _parse_repeated_axes(axes)
    is_wide = is_repeated or min(numbered_count, len(complete)) >= _MIN_LANDMARK_COUNT
    if not is_wide and (header := _parse_single_landmark(axes, names)):
        return header
    if len(complete) >= _MIN_LANDMARK_COUNT or numbered_count > 1:
        return _parse_named_landmarks(groups, complete)
    if len(complete) == 1:
        return Header([[column for _, column in sorted(groups[complete[0]].items())]])
    return None


def find_numbered_columns(cells: list[str]) -> list[int]:
    """Return the columns of a run such as RawCoord1, RawCoord2 or V1, V2, which names no axes."""
    runs: dict[str, dict[int, int]] = {}
    for column, cell in enumerate(cells):
        if match := _NUMBERED_COLUMN.fullmatch(cell):
            runs.setdefault(match[1].casefold(), {})[int(match[2])] = column
    run = runs.get("rawcoord") or max(runs.values(), key=len, default={})
    first = min(run, default=0)  # it is 2 if the column V1 was renamed
    is_consecutive = first <= 2 and [*run] == [*range(first, first + len(run))]
    return [*run.values()] if is_consecutive and len(run) >= 2 * _MIN_LANDMARK_COUNT else []


def split_unit(cell: str) -> tuple[str, str | None]:
    """Return a column's name without its unit, and that unit if it is one of length."""
    name = unicodedata.normalize("NFKC", cell).lstrip("# ")
    if len(name) < _MAX_NAME_LENGTH and (match := _SUFFIX.fullmatch(name)):
        suffix = match[2] or match[3] or ""
        is_unit = (unit := parse_unit(suffix)) or _PIXELS.fullmatch(suffix)
        if is_unit and suffix != "M" and (match[2] or suffix != "in"):  # these end names too
            return match[1], unit
    return name, None


def _remove_units(cells: list[str]) -> list[str]:
    """Return the column names. Among x_Go, x_Me and x_Pg, x_Cm names a landmark and no unit."""
    splits = [*map(split_unit, cells)]
    names = [name for name, _ in splits]
    is_unit_only = [
        bool(unit) and len(name) == 1 and cell[-1:].isalpha()
        for cell, (name, unit) in zip(cells, splits, strict=True)
    ]
    if any(is_unit_only) and _count_complete(_group_by_name(names, 0)) >= _MIN_LANDMARK_COUNT:
        return [cells[j] if flag else names[j] for j, flag in enumerate(is_unit_only)]
    return names


def _move_axis_last(name: str) -> str:
    """Rewrite lm_x_1 as lm_1x, and nasion_x_coord as nasion_x."""
    match = _INNER_AXIS.fullmatch(name) if len(name) < _MAX_NAME_LENGTH else None
    return f"{match[1]}{match[3] or ''}{match[2]}" if match else name


def _parse_axis(name: str) -> str:
    axis = _AFTER_AXIS.sub("", name.casefold())
    return "xyz"[int(match[1])] if (match := _PARAVIEW.fullmatch(axis)) else axis


def _parse_single_landmark(axes: list[str], names: list[str]) -> Header | None:
    if "z" not in axes:  # never drop it for its spelling
        axes = [re.sub(r"^z[ _.].*", "z", axis) for axis in axes]
    if "y" in axes and axes.count("x") > 1:  # R calls a column of row names X
        y = axes.index("y")
        candidates = [column for column, axis in enumerate(axes) if axis == "x"]
        x = min(candidates, key=lambda j: (names[j][0].isupper() != names[y][0].isupper(), j > y))
        axes = ["" if axis == "x" and j != x else axis for j, axis in enumerate(axes)]
    for letters, frame in _FRAMES.items():
        if set(letters) <= set(axes):
            return Header([[axes.index(letter) for letter in letters]], frame=frame)
    return None


def _parse_repeated_axes(axes: list[str]) -> Header:
    letters = "xyz" if "z" in axes else "xy"
    columns = [[column for column, axis in enumerate(axes) if axis == letter] for letter in letters]
    if len({*map(len, columns)}) > 1:
        counts = ", ".join(f"{axes.count(letter)} {letter}" for letter in letters)
        raise ValueError(f"its header lacks a coordinate of a landmark: it has {counts} columns")
    return Header([[*landmark] for landmark in zip(*columns, strict=True)])


def _group_by_name(names: list[str], position: int) -> _Groups:
    """Group the names whose first (`position` 0) or last (-1) letter is an axis by the rest."""
    groups: _Groups = {}
    spellings: dict[str, str] = {}
    for column, name in enumerate(name.strip(_DELIMITERS) for name in names):
        if len(name) > 1 and (axis := name[position].casefold()) in "xyz":
            label = (name[:-1] if position else name[1:]).strip(_DELIMITERS)
            spelling = spellings.setdefault(label.casefold(), label)
            if axis in groups.get(spelling, ()):  # labels such as Pg and pg differ only in case
                spelling = label
            if axis in groups.setdefault(spelling, {}):
                spelling = f"{label} {column}"
            groups.setdefault(spelling, {})[axis] = column
    return groups


def _count_complete(groups: _Groups) -> int:
    return sum({"x", "y"} <= columns.keys() for columns in groups.values())


def _parse_named_landmarks(groups: _Groups, complete: list[str]) -> Header:
    def mask_numbers(label: str) -> str:
        return re.sub(r"\d+", "#", label.casefold())

    covariates = set(filter(_COVARIATE_PAIR.fullmatch, complete))
    if len(complete) - len(covariates) > 1:
        groups = {label: axes for label, axes in groups.items() if label not in covariates}
        complete = [label for label in complete if label not in covariates]
    letters = (
        "xyz" if 2 * sum("z" in groups[label] for label in complete) >= len(complete) else "xy"
    )
    patterns = Counter(map(mask_numbers, complete))
    is_numbered = all("#" in pattern for pattern in patterns)
    labels: list[str] = []
    for label, columns in groups.items():
        pattern = mask_numbers(label)
        is_sibling = "#" in pattern and pattern in patterns
        if columns.keys() == set(letters):
            labels.append(label)
        elif is_sibling or (len(columns) > 1 and not is_numbered):
            raise ValueError(f"its header lacks a coordinate of some landmarks; see '{label}'")
    named = [label for label in labels if "#" not in mask_numbers(label)]
    is_one_series = len({*map(mask_numbers, labels)}) == 2 and len(labels) > _MIN_LANDMARK_COUNT
    if is_one_series and named in (labels[:1], labels[-1:]):
        raise ValueError(
            f"its columns for '{named[0]}' may be a landmark or covariates; number that landmark "
            "like the others, or give the covariates names without x and y"
        )
    if all(map(str.isdecimal, labels)):
        labels.sort(key=int)
    return Header([[groups[label][axis] for axis in letters] for label in labels], tuple(labels))
