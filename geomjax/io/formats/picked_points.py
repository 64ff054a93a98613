"""MeshLab's PickedPoints (.pp) files."""

from pathlib import Path
from xml.etree import ElementTree

from geomjax.io.formats.points import parse_shape
from geomjax.io.formats.raw_mesh import RawMesh
from geomjax.io.formats.sheets import read_text


def read(path: Path) -> RawMesh:
    """Read the labelled points. An inactive point is missing."""
    root = ElementTree.fromstring(read_text(path).lstrip())
    if root.tag != "PickedPoints":
        raise ValueError("it is not MeshLab's PickedPoints")
    points = [point.attrib for point in root.iter("point")]
    rows = [
        (index, [point.get(axis, "") if point.get("active", "1") != "0" else "" for axis in "xyz"])
        for index, point in enumerate(points, 1)
    ]
    try:
        vertices = parse_shape(rows, range(3))
    except ValueError as error:
        raise ValueError(str(error).replace("on line", "in point", 1)) from error
    return RawMesh(vertices, landmark_labels=tuple(p.get("name", "").strip() for p in points))
