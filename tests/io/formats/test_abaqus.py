"""Abaqus input files: parts, instances, includes and element types."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from tests.helpers.rounding import assert_within_rounding

CORNERS = np.vstack([np.zeros(3), np.eye(3)])
NODES = "*Node\n1, 0., 0., 0.\n2, 1.D0\n** a comment\n3, , 1\n4, 0, 0, 1, 0.5, 0.5, 0.5\n"
TETRAHEDRON = NODES + "*Element, type=C3D4\n1, 1, 2, 3, 4\n"


def format_part(name, body=TETRAHEDRON):
    return f"*Part, name={name}\n{body}*End Part\n"


def format_instance(name, part, body=""):
    return f"*Instance, name={name}, part={part}\n{body}*End Instance\n"


def read_text(directory, text):
    (directory / "a.inp").write_text(text)
    return gj.read_mesh(directory / "a.inp")


def test_node_numbers_are_local_to_each_part(tmp_path):
    other = "*NODE\n4,5,0,0\n3,6,0,0\n*node\n2,5,1,0\n1,5,0,1\n*element,\ntype=c3d4h\n7,4,3,\n2,1\n"
    mesh = read_text(tmp_path, format_part("A") + format_part("B", other))
    assert_array_equal(mesh.vertices, [*CORNERS, *CORNERS + np.array([5, 0, 0])])
    assert_array_equal(mesh.faces, [[0, 1, 2, 3], [4, 5, 6, 7]])


def test_instances_are_translated_and_then_rotated(tmp_path):
    text = (
        format_part('"Bone, left"')
        + format_part("Empty", "")
        + "*Assembly, name=Assembly\n"
        + format_instance("A", '"BONE, left"')
        + format_instance("B", '"Bone, left"', "10, 0, 0\n1, 0, 0, 1, 0, 5, 90\n")
        + format_instance("Independent", "Empty", "0, 0, 7\n" + TETRAHEDRON)
        + "*Node\n1, 9, 9, 9\n*Element, type=SpringA\n1, A.1, B.1\n*End Assembly\n"
        + "*Step\n*Node Output\nU, RF\n*End Step\n"
    )
    mesh = read_text(tmp_path, text)
    rotated = [[1, 9, 0], [1, 10, 0], [0, 9, 0], [1, 9, 1]]
    translated = CORNERS + np.array([0, 0, 7])
    assert_within_rounding(
        mesh.vertices, [*CORNERS, *rotated, *translated, [9, 9, 9]], multiple=4, dtype=float
    )
    assert_array_equal(mesh.faces, np.arange(12).reshape(3, 4))


def test_includes_share_the_node_numbers(tmp_path):
    (tmp_path / "nodes.txt").write_text(NODES.removeprefix("*Node\n"))
    (tmp_path / "cells.txt").write_text("*Element, type=C3D4\n1, 1, 2, 3, 4\n")
    mesh = read_text(tmp_path, "*Node, input=nodes.txt\n*Include, input=cells.txt\n")
    assert_array_equal(mesh.vertices[mesh.faces[0]], CORNERS)


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("1, 2, 3", CORNERS + np.array([1, 2, 3])),
        ("0, 0, 0, 0, 2, 1", [[0, 0, 0], [0, 1, 0], [-1, 0, 0], [0, 0, 1]]),
        ("1, 0, 0, 1, 2, 0\n1, 1, 3", [[1, 0, 0], [1, 1, 0], [1, 0, 1], [2, 0, 0]]),
    ],
)
def test_local_coordinate_systems_are_applied(tmp_path, system, expected):
    assert_allclose(read_text(tmp_path, f"*System\n{system}\n{TETRAHEDRON}").vertices, expected)


@pytest.mark.parametrize(
    ("element_types", "node_count", "expected"),
    [
        ("C3D10 C3D10MH DC3D10", 10, [[0, 1, 2, 3]]),
        ("S3R M3D3 R3D3 STRI3 SFM3D3", 3, [[0, 1, 2]]),
        ("STRI65 CPE6", 6, [[0, 1, 2]]),
        ("S4R5 M3D4R R3D4 CAX4P", 4, [[0, 1, 2], [0, 2, 3]]),
        ("S8R", 8, [[0, 1, 2], [0, 2, 3]]),
    ],
)
def test_elements_give_their_corners(tmp_path, element_types, node_count, expected):
    numbers = range(1, node_count + 1)
    nodes = "".join(f"{n}, {n}, {n**2}, {n**3}\n" for n in numbers)
    for name in element_types.split():
        element = f"*Element, type={name}\n1, {', '.join(map(str, numbers))}\n"
        assert read_text(tmp_path, f"*Node\n{nodes}{element}").faces.tolist() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TETRAHEDRON + NODES, "defines node 1 twice"),
        (TETRAHEDRON.replace("3, 4\n", "3, 5\n"), "uses node 5"),
        (TETRAHEDRON.replace("3, 4\n", "3\n"), "does not have 4 nodes"),
        (TETRAHEDRON.replace("C3D4", "C3D8R"), "solid cells other than"),
        (TETRAHEDRON.replace("C3D4", "U1"), "'U1' is not supported"),
        (TETRAHEDRON + "*NGEN\n1, 4\n", r"\*NGEN"),
        ("*Part, name=A\n" + TETRAHEDRON, "ends inside the part 'A'"),
        (format_part("A") + format_instance("I", "B"), "part of the instance 'I'"),
        (format_part("A") + format_part("B", TETRAHEDRON.replace("C3D4", "S4")), "'B' has only"),
        ("*Include, input=a.inp\n", "nested"),
        ("*Include, input=b.inp\n", "b.inp, which does not exist"),
    ],
)
def test_invalid_files_report_cause(tmp_path, text, cause):
    with pytest.raises(gj.InputError, match=cause):
        read_text(tmp_path, text)
