"""Morphologika text files: sections of counts, names, labels and landmarks."""

import re

from geomjax.io.formats.points import create_specimen, parse_blocks
from geomjax.io.formats.raw_mesh import RawMesh, check_limits
from geomjax.io.formats.sheets import Rows

SIGNATURE = re.compile(r"(?im)^[ \t]*\[rawpoints\]")

type _Sections = dict[str, list[tuple[int, str]]]


def parse_specimens(content: str) -> list[RawMesh]:
    """Return the specimens, with `[names]`, `[labelvalues]` and `[groups]` as their labels."""
    sections: _Sections = {}
    section: list[tuple[int, str]] = []
    for line, text in enumerate(map(str.strip, content.split("\n")), 1):
        if match := re.match(r"\[(\w+)\]", text):
            section = sections.setdefault(match[1].lower(), [])
        elif text and (text[0] not in "'\"" or section is sections.get("rawpoints")):
            section.append((line, text))
    count, landmark_count, dimension = (
        _parse_count(sections, name) for name in ("individuals", "landmarks", "dimensions")
    )
    check_limits(landmark_count, subjects=count)
    if dimension not in (2, 3):
        raise ValueError(f"its [dimensions] must be 2 or 3, got {dimension}")

    blocks = _split_blocks(sections["rawpoints"], count, landmark_count)
    shapes, columns = parse_blocks(blocks, dimension), _parse_columns(sections, count)
    specimens = []
    for index, (shape, block) in enumerate(zip(shapes, blocks, strict=True)):
        if len(block) != landmark_count:
            shape = (
                f"the specimen on line {block[0][0]} has {len(block)} of {landmark_count} points"
            )
        specimens.append(create_specimen(shape, {k: cells[index] for k, cells in columns.items()}))
    return specimens


def _parse_count(sections: _Sections, name: str) -> int:
    lines = sections.get(name)
    if not lines or not (match := re.match(r"[1-9][0-9]{0,17}\b", lines[0][1])):
        raise ValueError(f"it needs a positive number under [{name}]")
    return int(match[0])


def _split_blocks(lines: list[tuple[int, str]], count: int, landmark_count: int) -> list[Rows]:
    """Split at the comments that usually precede each specimen, or else by the counts."""
    blocks: list[Rows] = [[]]
    for line, text in lines:
        if text[0] in "'\"":
            blocks.append([])
        else:
            blocks[-1].append((line, text.split()))
    blocks = [block for block in blocks if block]
    if len(blocks) == count:
        return blocks
    rows = [row for block in blocks for row in block]
    if len(rows) != count * landmark_count:
        raise ValueError(
            f"it has {len(rows):,} points, but its header declares {count:,} individuals of "
            f"{landmark_count:,} landmarks"
        )
    return [rows[start : start + landmark_count] for start in range(0, len(rows), landmark_count)]


def _parse_columns(sections: _Sections, count: int) -> dict[str, list[str]]:
    def split_words(name: str) -> list[str]:
        return [word for _, text in sections.get(name, []) for word in text.split()]

    columns = {}
    if "names" in sections:
        columns["id"] = [text for _, text in sections["names"]]
    names, values = split_words("labels"), split_words("labelvalues")
    if values:
        if len(values) != count * len(names):
            raise ValueError(f"its [labelvalues] need {len(names)} words for each individual")
        columns |= {name: values[index :: len(names)] for index, name in enumerate(names)}
    if words := split_words("groups"):
        sizes = [int(word) if word.isdecimal() else 0 for word in words[1::2]]
        if sum(sizes) != count or len(words) % 2:
            raise ValueError(f"its [groups] need names with sizes that add up to {count}")
        groups = [name for name, size in zip(words[::2], sizes, strict=True) for _ in range(size)]
        columns.setdefault("group", groups)
    if len(columns.get("id", range(count))) != count:
        raise ValueError(f"it has {len(columns['id'])} [names] for {count} individuals")
    return columns
