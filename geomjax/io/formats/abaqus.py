"""Abaqus input files: flat, or as an assembly of part instances.

meshio keeps only the last *NODE block, and does not know that node numbers are local to a part.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from geomjax.io.formats.polygons import NOT_SIMPLICES, split_equal_polygons
from geomjax.io.formats.raw_mesh import NO_FACES, RawMesh, check_limits

_MAX_INCLUDE_DEPTH = 16
_GENERATORS = "NGEN", "NFILL", "NCOPY", "NMAP", "ELGEN", "ELCOPY"

# Element types. Group 1 is the node count, and the corners come first.
_TETRAHEDRON = re.compile(r"(?:[A-Z]*C|Q)3D(4|10)[A-Z]*")
_POLYGON = re.compile(
    r"(?:D?S|STRI|(?:SF)?M3D|[RF]3D|CPS|CPEG?|CG?AX|[AD]C2D|[AD]CAX)([34689])(?:[A-Z]*5?[A-Z]*)"
)
_OTHER_SOLID = re.compile(r"[A-Z]*(?:C3D|COH3D|GK3D)\d.*|(?:SC|CSS)[68].*")
_POINT_OR_LINE = re.compile(
    r"(?:B[23]|T[23]D|R2D|RB[23]D|[RSM]G?AX|PIPE|ELBOW|FRAME|CONN|SPRING|DASHPOT|JOINT|GAP|MASS"
    r"|ROTARYI|HEATCAP|DCOUP|DC1D).*"
)


class _Block(NamedTuple):
    """A keyword line and its data lines. Keywords and parameter names are in upper case."""

    keyword: str
    parameters: dict[str, str]
    lines: list[str]


@dataclass
class _Part:
    """A scope of node numbers: a part, an instance or the top level."""

    name: str
    node_blocks: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    element_blocks: list[_Block] = field(default_factory=list)


def read(path: Path) -> RawMesh:
    """Return all instances as one mesh, in the order of the file."""
    blocks = _split_blocks(path)
    node_count = sum(len(block.lines) for block in blocks if block.keyword == "NODE")
    element_lines = (line for block in blocks if block.keyword == "ELEMENT" for line in block.lines)
    check_limits(node_count, sum(not line.endswith(",") for line in element_lines))
    parts = [part for part in _assemble_parts(blocks) if part.node_blocks or part.element_blocks]
    meshes = [_build_mesh(part) for part in parts]
    corner_count = max((mesh.faces.shape[1] for mesh in meshes if len(mesh.faces)), default=0)
    if not corner_count:
        raise ValueError("it has no triangles or tetrahedra")
    cells, offset = [], 0
    for part, mesh in zip(parts, meshes, strict=True):
        if len(mesh.faces) and mesh.faces.shape[1] != corner_count:
            raise ValueError(
                f"{part.name} has only surface elements, and another part has tetrahedra; "
                "save them as separate files"
            )
        cells.append(mesh.faces.reshape(-1, corner_count) + offset)
        offset += len(mesh.vertices)
    return RawMesh(np.concatenate([mesh.vertices for mesh in meshes]), np.concatenate(cells))


def _read_lines(path: Path, depth: int = 0) -> Iterator[str]:
    """Yield the lines that are not comments, with those of included files in their position."""
    if depth > _MAX_INCLUDE_DEPTH:
        raise ValueError(f"its includes are nested over {_MAX_INCLUDE_DEPTH} deep, at {path.name}")
    if not path.is_file():
        raise ValueError(f"it includes {path}, which does not exist; copy that file too")
    check_limits(n_bytes=path.stat().st_size)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = (line for line in map(str.strip, file) if line and not line.startswith("**"))
        pending = ""
        for line in lines:
            if pending and "=" in line and not line.startswith("*"):
                line = pending + line  # a keyword line that ends in a comma can continue
            elif pending:
                yield from _expand_keyword(pending, path, depth)
            pending = line if line.startswith("*") else ""
            if not pending:
                yield line
            elif not pending.endswith(","):
                yield from _expand_keyword(pending, path, depth)
                pending = ""
        if pending:
            yield from _expand_keyword(pending, path, depth)


def _expand_keyword(line: str, path: Path, depth: int) -> Iterator[str]:
    keyword, parameters, _ = _parse_keyword(line)
    if keyword != "INCLUDE":
        yield line
    if keyword in ("INCLUDE", "NODE", "ELEMENT") and "INPUT" in parameters:
        yield from _read_lines(path.parent / parameters["INPUT"].replace("\\", "/"), depth + 1)


def _parse_keyword(line: str) -> _Block:
    keyword, *entries = re.findall(r'(?:"[^"]*"|[^,])+', line[1:]) or [""]
    pairs = (entry.partition("=") for entry in entries)
    parameters = {name.strip().upper(): value.strip().strip('"') for name, _, value in pairs}
    return _Block("".join(keyword.upper().split()), parameters, [])


def _split_blocks(path: Path) -> list[_Block]:
    blocks = [_Block("", {}, [])]
    for line in _read_lines(path):
        if line.startswith("*"):
            blocks.append(_parse_keyword(line))
        else:
            blocks[-1].lines.append(line)
    return blocks


def _assemble_parts(blocks: list[_Block]) -> list[_Part]:
    """Return the positioned instances, or the parts if there are none, and then the top level."""
    current = top_level = _Part("the model")
    parts, instances = dict[str, _Part](), list[tuple[_Part, _Block]]()
    system: list[str] = []
    for block in blocks:
        name = block.parameters.get("NAME", "")
        match block.keyword:
            case "PART" if name.upper() in parts:
                raise ValueError(f"it defines the part '{name}' twice")
            case "PART":
                current = parts[name.upper()] = _Part(f"the part '{name}'")
            case "INSTANCE":
                current = _Part(f"the instance '{name}'")
                instances.append((current, block))
            case "ENDPART" | "ENDINSTANCE":
                current, system = top_level, []
            case "SYSTEM":
                system = block.lines
            case "NODE":
                current.node_blocks.append(_parse_nodes(block, system))
            case "ELEMENT":
                current.element_blocks.append(block)
            case keyword if keyword in _GENERATORS:
                raise ValueError(
                    f"it generates its mesh with *{keyword}; export it with explicit nodes and "
                    "elements"
                )
    if current is not top_level:
        raise ValueError(f"it ends inside {current.name}, so it is truncated")
    node_count = 0
    for instance, block in instances:
        if (part := parts.get(block.parameters.get("PART", "").upper())) is None:
            raise ValueError(f"it does not define the part of {instance.name}")
        node_blocks = part.node_blocks + instance.node_blocks
        node_count += sum(len(numbers) for numbers, _ in node_blocks)
        check_limits(node_count)
        instance.node_blocks = [(n, _position_instance(x, block.lines)) for n, x in node_blocks]
        instance.element_blocks = part.element_blocks + instance.element_blocks
    return [*([instance for instance, _ in instances] or parts.values()), top_level]


def _parse_numbers(line: str, count: int) -> list[float]:
    """Return the first `count` fields. An empty or absent field is 0."""
    fields = line.upper().replace("D", "E").split(",")[:count]
    try:
        return [float(text.strip() or 0) for text in fields] + [0.0] * (count - len(fields))
    except ValueError:
        raise ValueError(f"it has {line[:60]!r} where numbers should be") from None


def _parse_nodes(block: _Block, system: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the node numbers and the Cartesian coordinates in the part."""
    table = np.array([_parse_numbers(line, 4) for line in block.lines]).reshape(-1, 4)
    points = table[:, 1:]
    match block.parameters.get("SYSTEM", "R").upper():
        case "R":
            pass
        case "C":
            radius, angle = points[:, 0], np.radians(points[:, 1])
            points = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), points[:, 2]])
        case other:
            raise ValueError(f"its nodes have SYSTEM={other}; export Cartesian coordinates")
    return table[:, 0].astype(int), _apply_local_system(points, system) if system else points


def _apply_local_system(points: np.ndarray, lines: list[str]) -> np.ndarray:
    """*SYSTEM lists the origin, a point on the x axis, and a point in the xy plane."""
    origin, on_x_axis = np.reshape(_parse_numbers(lines[0], 6), (2, 3))
    if not "".join(lines[0].split(",")[3:]).strip():
        return points + origin
    x = on_x_axis - origin
    if len(lines) > 1:
        z = np.cross(x, _parse_numbers(lines[1], 3) - origin)
    else:
        x, z = x * [1, 1, 0], np.array([0, 0, 1])
    axes = np.array([x, np.cross(z, x), z])
    return points @ (axes / np.linalg.norm(axes, axis=1, keepdims=True)) + origin


def _position_instance(points: np.ndarray, lines: list[str]) -> np.ndarray:
    """Apply the translation, and then the rotation about the axis through two points."""
    if lines:
        points = points + _parse_numbers(lines[0], 3)
    if len(lines) > 1 and (numbers := np.array(_parse_numbers(lines[1], 7)))[6]:
        from scipy.spatial.transform import Rotation

        start, axis = numbers[:3], numbers[3:6] - numbers[:3]
        rotation = Rotation.from_rotvec(numbers[6] * axis / np.linalg.norm(axis), degrees=True)
        points = rotation.apply(points - start) + start
    return points


def _build_mesh(part: _Part) -> RawMesh:
    """Return the cells of the highest dimension: tetrahedra often come with their surface."""
    numbers = np.concatenate([np.empty(0, int), *(numbers for numbers, _ in part.node_blocks)])
    points = np.concatenate([np.empty((0, 3)), *(points for _, points in part.node_blocks)])
    unique, first_indices, counts = np.unique(numbers, return_index=True, return_counts=True)
    if len(unique) < len(numbers):
        raise ValueError(f"{part.name} defines node {unique[counts.argmax()]} twice")

    def index_corners(block: _Block, node_count: int, corner_count: int) -> np.ndarray:
        entries = np.array(" ".join(block.lines).replace(",", " ").split(), int)
        if len(entries) % (node_count + 1):
            raise ValueError(f"an element of {part.name} does not have {node_count} nodes")
        corners = entries.reshape(-1, node_count + 1)[:, 1 : corner_count + 1]
        if not (is_defined := np.isin(corners, unique)).all():
            raise ValueError(f"{part.name} uses node {corners[~is_defined][0]}, which is undefined")
        return first_indices[np.searchsorted(unique, corners)]

    triangles, tetrahedra = [NO_FACES], []
    for block in (block for block in part.element_blocks if block.lines):
        element_type = block.parameters.get("TYPE", "").upper()
        if match := _TETRAHEDRON.fullmatch(element_type):
            tetrahedra.append(index_corners(block, int(match[1]), 4))
        elif match := _POLYGON.fullmatch(element_type):
            corners = index_corners(block, int(match[1]), 3 if match[1] in "36" else 4)
            triangles.append(split_equal_polygons(corners))
        elif _OTHER_SOLID.fullmatch(element_type):
            raise ValueError(NOT_SIMPLICES)
        elif not _POINT_OR_LINE.fullmatch(element_type):
            raise ValueError(f"its element type '{element_type}' is not supported")
    return RawMesh(points, np.concatenate(tetrahedra or triangles))
