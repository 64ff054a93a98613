"""OBJ files."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from tests.helpers.mesh_files import read_content


def test_textured_files_keep_their_order(data):
    obj, ply = (gj.read_mesh(data / "formats/trimesh" / n) for n in ("fuze.obj", "fuze_ascii.ply"))
    lines = (data / "formats/trimesh/fuze.obj").read_text().splitlines()
    assert_array_equal(obj.vertices, np.loadtxt([line[2:] for line in lines if line[:2] == "v "]))
    assert_allclose(ply.vertices, obj.vertices, atol=1e-6)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(*[st.floats(-1e9, 1e9)] * 3), min_size=3, max_size=8),
    st.randoms(use_true_random=False),
)
def test_any_obj_syntax_gives_the_same_mesh(tmp_path, points, random):
    lines, faces = [], []
    for n, point in enumerate(points, 1):
        lines += [
            f"v {' '.join(map(repr, point))}",
            *random.sample(["vt 0 1", "vn 0 0 1", "g", ""], 2),
        ]
        if n >= 3:
            faces.append(random.sample(range(n), 3))
            indices = [random.choice([i + 1, i - n]) for i in faces[-1]]
            lines.append(
                "f " + " ".join(f"{i}{random.choice(['', '/1', '//1', '/1/1'])}" for i in indices)
            )
    mesh = read_content(tmp_path, "a.obj", random.choice(["\n", "\r\n"]).join(lines))
    assert_array_equal(mesh.vertices, points)
    assert_array_equal(mesh.faces, faces)
