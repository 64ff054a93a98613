"""`read_mesh` and `write_mesh` in every format, with valid and corrupt files."""

import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from geomjax.io.formats.registry import FORMATS
from tests.helpers.mesh_files import (
    PLAIN_PLY,
    POINTS,
    TEXTS,
    TRIANGLES,
    format_ply,
    read_content,
)
from tests.helpers.oracle import corrupt_bytes

WRITABLE_SUFFIXES = [s for s, kind in FORMATS.items() if kind.write and kind.supports("triangles")]


@pytest.mark.parametrize("suffix", [*WRITABLE_SUFFIXES, ".PLY"])
def test_meshes_keep_their_numbering_and_precision(femurs, tmp_path, suffix):
    mesh, path = gj.Mesh(femurs.vertices[0] + 1e5, femurs.faces), tmp_path / f"genou é{suffix}"
    gj.write_mesh(path, mesh)
    loaded, rtol = gj.read_mesh(path), 1e-7 if suffix in (".gii", ".stl") else 1e-14
    assert_allclose(loaded.vertices[loaded.faces], mesh.vertices[mesh.faces], rtol=rtol)
    assert loaded.vertices.shape == mesh.vertices.shape
    assert suffix == ".stl" or np.array_equal(loaded.faces, mesh.faces)


@pytest.mark.parametrize("corners", [3, 4])
@pytest.mark.parametrize("suffix", sorted(set(WRITABLE_SUFFIXES) - {".stl"}))
def test_cells_and_values_round_trip_where_supported(tmp_path, capfd, suffix, corners):
    rng, kind = np.random.default_rng(0), FORMATS[suffix]
    values = {
        "depth": rng.normal(size=6).astype("f4"),
        "label": np.arange(6, dtype="i2"),
        "a <b>": rng.normal(size=6) > 0,
        "red": np.arange(250, 256).astype("u1"),
    }
    faces = np.arange(3)[:, None] + np.arange(corners)
    mesh = gj.Mesh(rng.normal(size=(6, 3)).astype("f4"), faces, values)
    if corners == 4 and not kind.supports("tetrahedra"):
        with pytest.raises(gj.InputError, match="cannot be written with tetrahedra"):
            gj.write_mesh(tmp_path / f"a{suffix}", mesh)
        return
    gj.write_mesh(tmp_path / f"a{suffix}", mesh)
    loaded = gj.read_mesh(tmp_path / f"a{suffix}")
    assert_array_equal(loaded.faces, mesh.faces)
    assert_allclose(loaded.vertices, mesh.vertices, rtol=1e-7)
    expected = [values[name] for name in sorted(values)] if kind.supports("values") else []
    assert_array_equal([loaded.values[name] for name in sorted(loaded.values)], expected)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", TEXTS)
def test_every_format_splits_quads_identically(tmp_path, name):
    mesh = read_content(tmp_path, name, TEXTS[name])
    assert_array_equal(mesh.vertices, POINTS)
    assert_array_equal(mesh.faces, TRIANGLES)


def test_limits_are_applied_before_the_data_is_parsed(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", vertices=np.zeros((10_000_001, 2), "u1"))
    with pytest.raises(ValueError, match="10,000,001 vertices"):
        FORMATS[".npz"].read(tmp_path / "a.npz")
    with pytest.raises(gj.InputError, match="10,000,001 vertices"):
        read_content(tmp_path, "a.obj", "v x y z\n" * 10_000_001)


@pytest.mark.parametrize(
    ("name", "n_vertices", "n_triangles"),
    [
        ("freesurferformats/cube.off", 8, 12),
        ("freesurferformats/cube.vtk", 8, 12),
        ("freesurferformats/lh.tinysurface", 5, 3),
        ("freesurferformats/lh.tinysurface.gii", 5, 3),
        ("jma/Norm_01_Calcaneus.particles", 4096, 0),
        ("ktch/landmarks_triangle.tps#50", 3, 0),
        ("lenz/KSBL_L_01_talus.ply", 20002, 40000),
        ("shanapy/example_hippocampus.vtk", 1002, 2000),
        ("statismo/hand-0.vtk", 1590, 0),
        ("statismo/hand-1.fcsv", 9, 0),
        ("trimesh/angle_block.STL", 398, 704),
        ("trimesh/box.obj", 8, 12),
        ("trimesh/fuze.obj", 502, 1000),
        ("trimesh/fuze_ascii.ply", 502, 1000),
        ("trimesh/negative_indices.obj", 8, 12),
        ("trimesh/suzanne.ply", 1966, 968),
    ],
)
def test_files_of_other_programs(data, name, n_vertices, n_triangles):
    mesh = gj.read_mesh(data / "formats" / name)
    assert (len(mesh.vertices), len(mesh.faces)) == (n_vertices, n_triangles)


@pytest.mark.parametrize("suffix", sorted(set(WRITABLE_SUFFIXES) - {".obj"}))
@pytest.mark.parametrize("fraction", [0, 0.01, 0.3, 0.9])
def test_truncated_meshes_are_reported(femurs, tmp_path, capfd, suffix, fraction):
    path = tmp_path / f"cut{suffix}"
    gj.write_mesh(path, femurs[0])
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(gj.InputError, match=f"cut{suffix} (cannot be read|is empty)"):
        gj.read_mesh(path)
    assert capfd.readouterr() == ("", "")


HUGE = 2_000_000_000


INVALID_FILES = {
    "huge.ply": (PLAIN_PLY.replace("vertex 5", f"vertex {HUGE}"), "limit is 10,000,000"),
    "long.ply": (PLAIN_PLY.replace("face 2", "face 9000000"), "truncated"),
    "word.ply": (PLAIN_PLY.replace("0.25", "0,25"), "cannot be read"),
    "nan.ply": (PLAIN_PLY.replace("0.25", "nan"), "vertex 4 .* not finite"),
    "index.ply": (PLAIN_PLY.replace("1 4 2", "1 5 2"), "vertices 0 to 5, but"),
    "huge.vtk": (TEXTS["old.vtk"].replace("POINTS 5", f"POINTS {HUGE}"), "limit"),
    "cells.vtk": (TEXTS["old.vtk"].replace("2 9\n", f"2 {10 * HUGE}\n"), "cannot be read"),
    "late.vtk": (TEXTS["old.vtk"].replace("POLYGONS 2", "\n" * 5000 + f"POLYGONS {HUGE}"), "limit"),
    "grid.vtk": (TEXTS["grid.vtk"].replace("CELLS 3", f"CELLS {HUGE}"), "limit"),
    "short.vtk": (TEXTS["grid.vtk"].replace("\n5\n", "\n24\n"), "cell 2 has too few points"),
    "pieces.vtp": ("<VTKFile><PolyData>" + 2 * '<Piece NumberOfPoints="6000000"/>', "12,000,000"),
    "huge.gii": (
        f'<GIFTI><DataArray Intent="NIFTI_INTENT_POINTSET" Dim0="{HUGE}" Dim1="3"/></GIFTI>',
        "limit is 10,000,000",
    ),
    "huge.msh": (f"$MeshFormat\n4.1 0 8\n$EndMeshFormat\n$Nodes\n1 {HUGE} 1 {HUGE}\n", "limit"),
    "nan.vtk": (TEXTS["old.vtk"].replace("0.25", "nan"), "vertex 4 .* not finite"),
    "cube.vtk": (TEXTS["grid.vtk"].replace("\n9\n", "\n12\n"), "solid cells other than"),
    "huge.off": (f"OFF\n{HUGE} 1 0\n", "limit"),
    "short.off": (TEXTS["bare.off"][:-2], "face 1 lacks"),
    "huge.stl": (bytes(80) + struct.pack("<I", HUGE), "limit"),
    "huge.tps": (f"LM={HUGE}\n1 2\n", "limit"),
    "lh.huge": (b"\xff\xff\xfe\n\n" + struct.pack(">ii", HUGE, 1), "limit"),
    "huge.mesh": (f"MeshVersionFormatted 2\nDimension 3\nVertices\n{HUGE}\n0 0 0 1\n", "limit"),
    "zero.obj": ("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 0 1 2", "counts from 1"),
    "comma.obj": ("v 0,5 0 0", "'0,5' where a number"),
    "a.doc": ("text", "not of a known format"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_files_report_cause(tmp_path, capfd, name):
    with pytest.raises(gj.InputError, match=f"{name}.*{INVALID_FILES[name][1]}"):
        read_content(tmp_path, name, INVALID_FILES[name][0])
    assert capfd.readouterr() == ("", "")


SEEDS = {**TEXTS, "binary.ply": format_ply("binary_little_endian"), "full.ply": format_ply("ascii")}


@pytest.mark.parametrize(
    "name", ["textured.obj", "coloured.off", "binary.ply", "full.ply", "old.vtk"]
)
@settings(max_examples=60)
@given(data=st.data())
def test_corrupt_bytes_give_mesh_or_input_error(tmp_path, name, data):
    content = corrupt_bytes(SEEDS[name], data)
    with suppress(gj.InputError):
        mesh = read_content(tmp_path, name, content)
        assert not len(mesh.faces) or np.isfinite(mesh.vertices[mesh.faces]).all()
