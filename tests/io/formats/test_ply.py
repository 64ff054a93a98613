"""PLY files."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from tests.helpers.mesh_files import POINTS, POLYGONS, ROWS, TRIANGLES, format_ply, read_content


@pytest.mark.parametrize("polygons", [POLYGONS, TRIANGLES], ids=["mixed", "triangles"])
@pytest.mark.parametrize(("kind", "shift"), [("float", 0), ("double", 1e9)])
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_with_values_textures_and_extra_elements(tmp_path, encoding, kind, shift, polygons):
    mesh = read_content(tmp_path, "a.ply", format_ply(encoding, kind, polygons, shift))
    assert_array_equal(mesh.vertices, POINTS + shift)
    assert_array_equal(mesh.faces, TRIANGLES)
    assert_array_equal(mesh.values["depth"], -np.arange(5))


@pytest.mark.parametrize(
    ("element", "last_line", "message"),
    [("face", "3 0 1", "truncated"), ("tristrips", "3 0 1 2", "strips")],
)
def test_ply_with_unreadable_faces_is_rejected(tmp_path, element, last_line, message):
    axes = "".join(f"property float {axis}\n" for axis in "xyz")
    header = f"ply\nformat ascii 1.0\nelement vertex 5\n{axes}element {element} 1\n"
    header += "property list uchar int vertex_indices\nend_header\n"
    with pytest.raises(gj.InputError, match=message):
        read_content(tmp_path, "a.ply", header + ROWS + last_line)
