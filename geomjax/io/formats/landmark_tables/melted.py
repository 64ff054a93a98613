"""Tables with a row per coordinate, as `melt` and `pivot_longer` write them."""

from itertools import zip_longest

from geomjax._core.values import compute_label_key, is_number
from geomjax.io.formats.sheets import Rows

_AXIS_SETS = {"x", "y"}, {"x", "y", "z"}


def pivot_axes(rows: Rows, axis: int) -> Rows:
    """Return the table with a row per landmark. `axis` is the column that holds x, y and z."""
    (header_line, names), *body = (row for row in rows if any(row[1]))
    for line, cells in body:
        if len(cells) > len(names):
            raise ValueError(f"line {line} has more cells than the header")
    columns = [*zip_longest(names, *(cells for _, cells in body), fillvalue="")]
    keys_by_column = [*map(compute_label_key, names)]
    value = keys_by_column.index("value") if "value" in keys_by_column else len(names) - 1
    axes = sorted(set(map(compute_label_key, columns[axis][1:])))
    # A column of row numbers would keep the coordinates of a landmark apart.
    keys = [
        j for j, c in enumerate(columns) if j not in (axis, value) and len({*c[1:]}) < len(body)
    ]
    if "value" not in keys_by_column and len(keys) < len(names) - 3 + (0 in (axis, *keys)):
        raise ValueError("it has a row per axis; give it the columns x, y and perhaps z")
    landmarks: dict[tuple[str, ...], tuple[int, dict[str, str]]] = {}
    for row, (line, _) in enumerate(body, 1):
        _, coordinates = landmarks.setdefault(tuple(columns[j][row] for j in keys), (line, {}))
        if (letter := compute_label_key(columns[axis][row])) in coordinates:
            raise ValueError(f"line {line} repeats a coordinate; name its specimen and landmark")
        coordinates[letter] = columns[value][row]
    return [(header_line, [*(names[j] for j in keys), *axes])] + [
        (line, [*key, *(coordinates.get(letter, "") for letter in axes)])
        for key, (line, coordinates) in landmarks.items()
    ]


def find_axis_column(rows: Rows) -> int | None:
    """Return the column that holds x, y and z under a header."""
    if len(rows) < 2 or not {"x", "y", "z"} & {*map(str.casefold, rows[1][1])}:
        return None
    if any(map(is_number, rows[0][1])):
        return None
    columns = enumerate(zip_longest(*(c for _, c in rows[1:] if any(c)), fillvalue=""))
    return next(
        (j for j, cells in columns if {*map(compute_label_key, {*cells})} in _AXIS_SETS), None
    )
