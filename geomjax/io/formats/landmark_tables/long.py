"""Tables with a row per landmark, of one specimen or of many."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np

from geomjax._core.values import compute_label_key, is_number, normalise_identifier
from geomjax.io.formats.points import MAX_SPECIMEN_DISPARITY, create_specimen, measure_disparity
from geomjax.io.formats.raw_mesh import RawMesh

type _Groups = list[list[int]]  # the rows of each specimen

_NUMBER_SUFFIX = r"([ _.-]?(id|name|label|no|nr|num|number|index|idx|code))?\.?"
_SPECIMEN_WORDS = "specimen", "subject", "individual", "patient"
SPECIMEN_COLUMN = re.compile(
    rf"({'|'.join(_SPECIMEN_WORDS)}|spec|ind|indiv|participant|sample|case|animal|file"
    rf"|input_file|image|img|scan){_NUMBER_SUFFIX}"
)
LANDMARK_COLUMN = re.compile(
    rf"(landmark|lm|lmk|ldk|point|pt|coord|keypoint|marker){_NUMBER_SUFFIX}"
)
_LABEL = re.compile(r"label|name")
_INDEX = re.compile(r"id|no\.?|nr\.?|#|num|number|index|idx|x|column\d+|unnamed: 0")
_REPEAT = re.compile(
    r"(visit|time\w*|frame|session|rep|replicate|trial|observer|rater|side|age|day|week|month|year"
    rf"|date|stage|phase|species|population|site|group|sex|treatment){_NUMBER_SUFFIX}"
)
_WITHIN_SPECIMEN = re.compile(
    r"(side|curve|contour|outline|patch|type|class|structure|bone|region|part|segment|slice"
    rf"|defined|selected|visible|locked|description|completed|deviation){_NUMBER_SUFFIX}"
)
_MIN_LANDMARK_COUNT = 3  # in a group of rows, for it to be a specimen
_MIN_REPEAT_FACTOR = 1.5  # rows per distinct label, above which a group holds several shapes


def split_specimens(
    points: np.ndarray, errors: Mapping[int, str], table: Mapping[str, list[str]]
) -> list[RawMesh]:
    """Group (rows, dimension) `points` into specimens by the `table` of their other columns.

    `errors` are those of invalid rows, by index. Each invalidates its specimen only.
    """
    columns = {compute_label_key(name): cells for name, cells in table.items()}
    if "defined" in columns:  # Slicer puts a point that was never placed at the origin
        points[[cell == "0" for cell in columns["defined"]]] = np.nan
    groups, key = _find_groups(points, columns)
    groups.sort()  # by first row
    if len(groups) == 1 and errors:
        raise ValueError(next(iter(errors.values())))
    labels = _find_labels({name: cells for name, cells in columns.items() if name != key}, groups)
    spellings = {label: re.sub(r"^(\d+)[.,]0+$", r"\1", label) for label in set(labels)}
    group_labels = [
        tuple(spellings[labels[row]] for row in rows) if labels else () for rows in groups
    ]
    common = Counter(group_labels).most_common(1)[0][0]
    metadata, specimens = collect_specimen_labels(table, groups), []
    for rows, specimen_labels, values in zip(groups, group_labels, metadata, strict=True):
        shape = points[rows]
        # Within one table, a landmark that a specimen does not list is missing.
        if len(set(specimen_labels)) == len(specimen_labels) < len(set(common)) and set(
            specimen_labels
        ) < set(common):
            by_label, missing = dict(zip(specimen_labels, shape, strict=True)), shape[0] * np.nan
            shape, specimen_labels = (
                np.array([by_label.get(label, missing) for label in common]),
                common,
            )
        error = next((errors[row] for row in rows if row in errors), None)
        specimen = create_specimen(error or shape, values)
        specimens.append(specimen._replace(landmark_labels=() if error else specimen_labels))
    return specimens


def collect_specimen_labels(
    table: Mapping[str, list[str]], groups: _Groups
) -> list[dict[str, str]]:
    """Return each group's cell in the columns that vary within no group. One group has none."""
    labels: list[dict[str, str]] = [{} for _ in groups]
    for name, cells in table.items() if len(groups) > 1 else ():
        spellings = [
            [*dict.fromkeys(filter(None, (cells[row] for row in rows)))] for rows in groups
        ]
        if all(len({*map(compute_label_key, texts)}) <= 1 for texts in spellings):
            for group_labels, texts in zip(labels, spellings, strict=True):
                group_labels[name] = texts[0] if texts else ""
    return labels


def is_identifier_column(name: str) -> bool:
    """Whether a column's normalised `name` says that it identifies specimens or landmarks."""
    return bool(SPECIMEN_COLUMN.fullmatch(name) or LANDMARK_COLUMN.fullmatch(name))


def has_spacer_rows(table: Mapping[str, list[str]], filled: list[int]) -> bool:
    """Whether the other columns show that the rows outside `filled` are not missing landmarks."""
    columns = {compute_label_key(name): cells for name, cells in table.items()}
    all_labels = _find_labels(columns, [filled])
    labels = [all_labels[index] for index in filled] if all_labels else []
    if labels and all(map(str.isdecimal, labels)):
        return max(map(int, labels)) - min(map(int, labels)) < len(labels)
    return bool(labels) or any(map(SPECIMEN_COLUMN.fullmatch, columns))


def _find_labels(columns: Mapping[str, list[str]], groups: _Groups) -> list[str]:
    """Return the column that labels the landmarks within each group of rows, or an empty list."""
    rows = max(groups, key=len) if len(groups) < 3 else sorted(groups, key=len)[len(groups) // 2]
    candidates = []
    for name, cells in columns.items():
        sample = [cells[row] for row in rows]
        is_named = bool(LANDMARK_COLUMN.fullmatch(name) or _LABEL.fullmatch(name))
        is_unique = len(set(sample)) == len(sample)
        is_text = not any(map(is_number, sample))
        is_counter = any(
            set(sample) == {*map(str, range(start, start + len(rows)))} for start in (0, 1)
        )
        is_shared = len(groups) > 1 and 2 * len(set(cells)) <= len(cells)
        is_index = _INDEX.fullmatch(name) and (is_text or is_counter) and len(groups) == 1
        is_informative = len(set(sample)) > 1 or (is_named and len(cells) == 1)
        if is_informative and (is_named or (is_unique and (is_index or is_shared))):
            is_identifier = is_named or is_text or is_counter
            candidates += [((is_unique, is_named, is_text), cells)] * is_identifier
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else []


def _find_groups(
    points: np.ndarray, columns: Mapping[str, list[str]]
) -> tuple[_Groups, str | None]:
    """Return the rows of each specimen, and the name of the column that identifies it."""
    all_rows = [*range(len(points))]
    landmarks = next(
        (cells for name, cells in columns.items() if LANDMARK_COLUMN.fullmatch(name)), []
    )
    has_repeats = len(set(landmarks)) < len(landmarks)
    has_unique_labels = any(
        (LANDMARK_COLUMN.fullmatch(name) or _LABEL.fullmatch(name)) and _is_unique(cells, all_rows)
        for name, cells in columns.items()
    )
    candidates = []
    for name, cells in columns.items():
        count = len(set(cells) - {""})
        if count < 2 or LANDMARK_COLUMN.fullmatch(name):
            continue
        if 2 * count >= len(points) and not SPECIMEN_COLUMN.fullmatch(name):
            continue
        groups = group_rows(all_rows, fill_down(cells))
        if SPECIMEN_COLUMN.fullmatch(name):
            if len(groups) == len(points) and name.startswith(_SPECIMEN_WORDS):
                raise ValueError(
                    f"its column '{name}' names several specimens with one landmark each; rename "
                    "it to 'label' if it names landmarks"
                )
            # A column such as `image` can also say where each landmark of one specimen was placed.
            is_one_shape = (
                not name.startswith(_SPECIMEN_WORDS)
                and (has_unique_labels or max(map(len, groups)) < _MIN_LANDMARK_COUNT)
                and not _are_alike(points, groups)
            )
            if len(groups) < len(points) and not is_one_shape:
                candidates.append((-len(groups), groups, name))
        elif not _WITHIN_SPECIMEN.fullmatch(name):
            is_identifier = _INDEX.fullmatch(name) or _LABEL.fullmatch(name)
            is_grid = has_repeats and 2 * sum(_is_unique(landmarks, g) for g in groups) > len(
                groups
            )
            if is_grid or (len(groups) > 2 - bool(is_identifier) and _are_alike(points, groups)):
                candidates.append((0 if is_grid else 1, groups, name))
    _, groups, key = min(candidates, key=itemgetter(0), default=(0, [all_rows], None))

    if key is None and any(
        _WITHIN_SPECIMEN.fullmatch(name) and len(set(cells)) > 1 for name, cells in columns.items()
    ):
        return groups, None
    others = {name: cells for name, cells in columns.items() if name != key}
    labels = landmarks or _find_labels(others, groups)
    if not labels:
        return (_split_by_columns(points, groups, others) if key else groups), key
    subgroups = [subgroup for rows in groups for subgroup in _split_repeats(rows, labels, others)]
    return (
        subgroups if len(subgroups) > len(groups) and _are_alike(points, subgroups) else groups
    ), key


def _split_by_columns(
    points: np.ndarray, groups: _Groups, columns: Mapping[str, list[str]]
) -> _Groups:
    """Split each specimen's unlabelled rows into its visits or sides, which a column names."""
    for name in sorted(columns, key=lambda name: not _REPEAT.fullmatch(name)):
        if _WITHIN_SPECIMEN.fullmatch(name) and not _REPEAT.fullmatch(name):
            continue
        cells = fill_down(columns[name])
        subgroups = [subgroup for rows in groups for subgroup in group_rows(rows, cells)]
        if len(subgroups) > len(groups) and _are_alike(points, subgroups):
            if not _REPEAT.fullmatch(name):
                raise ValueError(
                    f"its column '{name}' may separate several shapes of a specimen, or parts of "
                    "one shape; add a column 'landmark', or rename it to 'visit' or 'part'"
                )
            groups = subgroups
    return groups


def _split_repeats(rows: list[int], labels: list[str], columns: Mapping[str, list[str]]) -> _Groups:
    """Split rows that list every label several times, as at several visits."""
    counts = Counter(labels[row] for row in rows)
    if len(counts) < _MIN_LANDMARK_COUNT or len(rows) < _MIN_REPEAT_FACTOR * len(counts):
        return [rows]
    for cells in columns.values():
        subgroups = group_rows(rows, cells)
        if len(subgroups) == max(counts.values()) and all(
            _is_unique(labels, subgroup) for subgroup in subgroups
        ):
            return subgroups
    subgroups, seen = [[]], set[str]()
    for row in rows:
        if labels[row] in seen:
            subgroups, seen = [*subgroups, []], set()
        subgroups[-1].append(row)
        seen.add(labels[row])
    return subgroups


def fill_down(cells: list[str]) -> list[str]:
    """Fill empty cells from above: a specimen's name is often on its first row only."""
    above = ""
    return [above := cell or above for cell in cells]


def group_rows(rows: list[int], cells: Sequence[str]) -> _Groups:
    keys = {cell: normalise_identifier(cell) for cell in {cells[row] for row in rows}}
    groups: dict[str, list[int]] = {}
    for row in rows:
        groups.setdefault(keys[cells[row]], []).append(row)
    return [*groups.values()]


def _is_unique(labels: list[str], rows: list[int]) -> bool:
    return len({labels[row] for row in rows}) == len(rows) >= _MIN_LANDMARK_COUNT


def _are_alike(points: np.ndarray, groups: _Groups) -> bool:
    """Whether most groups of rows have one size and a similar shape."""
    size, count = Counter(map(len, groups)).most_common(1)[0]
    shapes = [points[rows] for rows in groups if len(rows) == size]
    return 2 * count > len(groups) and measure_disparity(shapes) < MAX_SPECIMEN_DISPARITY
