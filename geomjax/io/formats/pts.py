"""Landmark Editor's .pts files."""

import re
from pathlib import Path

from geomjax.io.formats import landmark_tables
from geomjax.io.formats.points import parse_shape
from geomjax.io.formats.raw_mesh import RawMesh, check_limits
from geomjax.io.formats.sheets import read_text

_HEADER = re.compile(r"(?i)\s*version\b.*\n\s*(?:n_points:\s*)?([0-9]{1,18})\s*\n")


def read(path: Path) -> list[RawMesh]:
    """Read labelled points after a version and a count, or else a plain table."""
    text = read_text(path)
    if not (header := _HEADER.match(text)):
        return landmark_tables.read(path)
    check_limits(count := int(header[1]))
    lines = enumerate(text[header.end() :].split("\n"), header[0].count("\n") + 1)
    rows = [(line, row.split()) for line, row in lines if row.strip("{} \t")]
    if len(rows) != count or not rows:
        raise ValueError(f"it has {len(rows)} points, but its header declares {count}")
    width = min(max(len(words) for _, words in rows), 4)
    has_labels = width == 4 or rows[0][1][0][:1].isalpha()
    dimension = max(width - has_labels, 2)
    labels = tuple(" ".join(words[:-dimension]) for _, words in rows)
    rows = [(line, words[max(len(words) - dimension, has_labels) :]) for line, words in rows]
    return [RawMesh(parse_shape(rows, range(dimension)), landmark_labels=labels)]
