"""3D Slicer's markups (.fcsv, .mrk.json), and Scalismo's landmarks, which share .json.

Coordinates are converted to LPS, and missing points are NaN.
"""

import csv
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from geomjax._core.values import compute_label_key
from geomjax.io.formats import landmark_tables
from geomjax.io.formats.frames import convert_to_lps, convert_to_millimetres, parse_unit
from geomjax.io.formats.points import parse_shape
from geomjax.io.formats.raw_mesh import RawMesh, pad_to_3d
from geomjax.io.formats.sheets import escape_formula, read_text, unescape_formula

_FCSV_HEADER = re.compile(r'(?im)^"?#\s*(Markups fiducial|Fiducial List|CoordinateSystem|columns)')
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"


def read_fcsv(path: Path) -> list[RawMesh]:
    """Read Slicer's fiducials. Older files state no frame, and are in RAS."""
    text = read_text(path)
    if not _FCSV_HEADER.search(text):
        return landmark_tables.read(path)
    settings = dict(re.findall(r'(?m)^"?#\s*(\w+)\s*=\s*(.*?)[\s,"]*$', text))
    frame = settings.get("CoordinateSystem", "RAS").upper()
    frame = {"0": "RAS", "1": "LPS"}.get(frame, frame)
    columns = settings.get("columns", _FCSV_COLUMNS).replace('"', "")
    names = [*map(compute_label_key, columns.split(","))]
    if not {"x", "y", "z"} <= set(names):
        raise ValueError("its columns do not include x, y and z")
    rows = [
        (line, next(csv.reader([row], skipinitialspace=True)))
        for line, row in enumerate(text.split("\n"), 1)
        if row.strip(', \t"')[:1] not in "#"
    ]
    points = parse_shape(rows, [names.index(axis) for axis in "xyz"], ",")
    if names[-1] == "associatednodeid":  # Slicer 5 appends a status, in which 2 means placed
        points[[cells[len(names) :][:1] in (["0"], ["1"], ["3"]) for _, cells in rows]] = np.nan
    records = (dict(zip(names, cells, strict=False)) for _, cells in rows)
    labels = tuple(unescape_formula(record.get("label", "").strip()) for record in records)
    return [RawMesh(convert_to_lps(points, frame), landmark_labels=labels, frame=frame)]


def read_json(path: Path) -> RawMesh:
    """Read Slicer's markups, or Scalismo's list of landmarks."""
    content = json.loads(read_text(path, max_lines=None))
    if isinstance(content, dict) and "markups" in content:
        return _parse_markups(content["markups"])
    if isinstance(content, list) and all(
        isinstance(p, dict) and "coordinates" in p for p in content
    ):
        points = np.array([point["coordinates"] for point in content], float)
        return RawMesh(points, landmark_labels=tuple(str(point.get("id", "")) for point in content))
    raise ValueError("it is neither Slicer's markups (.mrk.json) nor Scalismo's landmarks")


def _parse_markups(markups: list[dict[str, Any]]) -> RawMesh:
    """Return the control points of all markups, in millimetres."""
    blocks, labels, frame, unit = [np.empty((0, 3))], list[str](), None, None
    for markup in markups:
        control_points = markup.get("controlPoints", [])
        points = [
            point["position"] if point.get("positionStatus", "defined") == "defined" else [None] * 3
            for point in control_points
        ]
        labels += [str(point.get("label") or "").strip() for point in control_points]
        frame = markup.get("coordinateSystem", "LPS").upper()
        unit = markup.get("coordinateUnits", "mm")
        unit = unit if isinstance(unit, str) else unit[0]  # a code, its scheme and its meaning
        coordinates = convert_to_millimetres(np.array(points, float).reshape(len(points), 3), unit)
        blocks.append(convert_to_lps(coordinates, frame))
    unit = unit and parse_unit(unit)
    return RawMesh(np.concatenate(blocks), landmark_labels=tuple(labels), frame=frame, unit=unit)


def write_fcsv(path: Path, shape: RawMesh) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("# Markups fiducial file version = 4.11\n# CoordinateSystem = LPS\n")
        file.write(f"# columns = {_FCSV_COLUMNS}\n")
        csv.writer(file, lineterminator="\n").writerows(
            [i, *point, 0, 0, 0, 1, 1, 1, 0, escape_formula(" ".join(label.split())), "", ""]
            for i, (label, point) in enumerate(_list_labelled_points(shape), 1)
        )


def write_json(path: Path, shape: RawMesh) -> None:
    points = [
        {"label": label}
        | ({"position": point} if np.isfinite(point).all() else {"positionStatus": "missing"})
        for label, point in _list_labelled_points(shape)
    ]
    schema = (
        "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/"
        "Resources/Schema/markups-schema-v1.0.3.json#"
    )
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
    path.write_text(json.dumps({"@schema": schema, "markups": [markup]}, indent=1))


def _list_labelled_points(shape: RawMesh) -> list[tuple[str, Any]]:
    labels = shape.landmark_labels or map(str, range(1, len(shape.vertices) + 1))
    return list(zip(labels, pad_to_3d(shape.vertices).tolist(), strict=True))
