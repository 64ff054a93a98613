"""Conversion from the coordinate system and unit that a file states to LPS millimetres."""

import unicodedata
from collections import Counter

import numpy as np

from geomjax.io.formats.raw_mesh import RawMesh

_SIGNS = {"LPS": (1, 1, 1), "RAS": (-1, -1, 1)}
_MILLIMETRES = {"nm": 1e-6, "um": 1e-3, "mm": 1.0, "cm": 10.0, "m": 1000.0, "in": 25.4}
_UNIT_NAMES = {"μm": "um", "micron": "um", "microns": "um", "inch": "in", "inches": "in"} | {
    f"{prefix}{metre}": unit
    for prefix, unit in [
        ("nano", "nm"),
        ("micro", "um"),
        ("milli", "mm"),
        ("centi", "cm"),
        ("", "m"),
    ]
    for metre in ("metre", "metres", "meter", "meters")
}


def parse_unit(text: str) -> str | None:
    """Return the symbol of a unit of length, or None for other text."""
    name = unicodedata.normalize("NFKC", text).casefold().strip("()[] ")
    return name if name in _MILLIMETRES else _UNIT_NAMES.get(name)


def convert_to_millimetres(points: np.ndarray, unit: str | None) -> np.ndarray:
    """Convert coordinates from `unit`. They are unchanged if it is None."""
    if unit is None:
        return points
    if (symbol := parse_unit(unit)) is None:
        raise ValueError(f"its unit '{unit}' is none of {', '.join(_MILLIMETRES)}")
    return points * _MILLIMETRES[symbol]


def convert_to_lps(points: np.ndarray, frame: str | None) -> np.ndarray:
    """Convert (..., 3) coordinates from `frame`. They are unchanged if it is None."""
    if frame is None:
        return points
    if frame not in _SIGNS:
        raise ValueError(f"its coordinate system '{frame}' is neither LPS nor RAS")
    return points * _SIGNS[frame]


def transform_shape(shape: RawMesh, affine: np.ndarray) -> RawMesh:
    """Apply a (3, 4) or (4, 4) affine. Triangles keep facing outwards under a reflection."""
    matrix, translation = affine[:3, :3], affine[:3, 3]
    faces = shape.faces[:, ::-1] if np.linalg.det(matrix) < 0 else shape.faces
    return shape._replace(vertices=shape.vertices @ matrix.T + translation, faces=faces)


def describe_frame(shape: RawMesh) -> str:
    """Return the frame and unit that a file states, and the conversion that was applied."""
    unit = shape.unit and (parse_unit(shape.unit) or shape.unit)
    if not (stated := " ".join(filter(None, [shape.frame, unit]))):
        return "not stated (unchanged)"
    targets = ["LPS"] * (shape.frame not in (None, "LPS")) + ["mm"] * (unit not in (None, "mm"))
    return f"{stated} (converted to {' '.join(targets)})" if targets else stated


def summarise_frames(counts: Counter[str]) -> str:
    """Return one line for the `counts` of the results of `describe_frame`."""
    return ", ".join(f"{count:,} {description}" for description, count in counts.most_common())
