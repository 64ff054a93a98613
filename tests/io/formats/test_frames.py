"""Coordinate frames and units of mesh files, against VTK's and nibabel's writers and readers."""

import re

import meshio
import nibabel
import numpy as np
import pytest
import vtk
from nibabel.gifti import GiftiCoordSystem, GiftiDataArray, GiftiImage
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy

import geomjax as gj
from geomjax.cli import main
from geomjax.io.formats.registry import FORMATS
from geomjax.io.meshes import read_shape

LPS = np.array([[10.0, 20, 30], [14, 20, 30], [10, 25, 30], [10, 20, 36]])
FACES = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]], "i4")
NORMALS = np.tile([0.5, -0.25, 1], (4, 1))
FLIP = np.array([-1, -1, 1])
RAS = LPS * FLIP


def write_as_slicer(path, vertices, space, is_binary=True, normals=NORMALS):
    if path.suffix == ".obj":
        rows = [f"v {x} {y} {z}" for x, y, z in vertices]
        rows += [f"f {a} {b} {c}" for a, b, c in FACES + 1]
        path.write_text("\n".join([f"# 3D Slicer output. SPACE={space}", "", *rows]))
        return
    data = vtk.vtkUnstructuredGrid() if path.suffix == ".vtu" else vtk.vtkPolyData()
    points = vtk.vtkPoints()
    points.SetData(numpy_to_vtk(vertices, deep=True))
    data.SetPoints(points)
    data.Allocate(4)
    for face in FACES.tolist():
        data.InsertNextCell(vtk.VTK_TRIANGLE, 3, face)
    array = numpy_to_vtk(normals.astype("f4"), deep=True)
    array.SetName("Normals")
    data.GetPointData().SetNormals(array)
    writer = {
        ".vtk": vtk.vtkPolyDataWriter,
        ".stl": vtk.vtkSTLWriter,
        ".ply": vtk.vtkPLYWriter,
        ".vtp": vtk.vtkXMLPolyDataWriter,
        ".vtu": vtk.vtkXMLUnstructuredGridWriter,
    }[path.suffix]()
    if path.suffix in (".vtp", ".vtu"):
        field = vtk.vtkStringArray()
        field.SetName("SPACE")
        field.InsertNextValue(space)
        data.GetFieldData().AddArray(field)
        writer.SetDataMode(writer.Appended if is_binary else writer.Ascii)
    else:
        writer.SetFileType(vtk.VTK_BINARY if is_binary else vtk.VTK_ASCII)
        if path.suffix == ".ply":
            writer.AddComment(f"SPACE={space}")
        else:
            writer.SetHeader(f"3D Slicer output. SPACE={space}")
    writer.SetInputData(data)
    writer.SetFileName(str(path))
    assert writer.Write()


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("space", ["RAS", "LPS"])
@pytest.mark.parametrize("suffix", [".vtk", ".vtp", ".vtu", ".ply", ".stl", ".obj"])
def test_slicer_models_are_read_in_lps(tmp_path, suffix, space, is_binary):
    path, signs = tmp_path / f"a{suffix}", FLIP if space == "RAS" else 1
    write_as_slicer(path, LPS * signs, space, is_binary, NORMALS * signs)
    shape = read_shape(path)
    assert shape.frame == space
    assert_array_equal(shape.vertices[shape.faces], LPS[FACES])
    if suffix == ".ply":
        assert_array_equal(np.column_stack([shape.values[f"n{c}"] for c in "xyz"]), NORMALS)
    elif suffix.startswith(".vt"):
        assert_array_equal(shape.values["Normals"], NORMALS)


@pytest.mark.parametrize("suffix", [".stl", ".obj"])
def test_slicer_export_scale_is_undone(tmp_path, suffix):
    write_as_slicer(tmp_path / f"a{suffix}", RAS * 0.001, "RAS;SCALE=0.001")
    mesh = gj.read_mesh(tmp_path / f"a{suffix}")
    assert_allclose(mesh.vertices[mesh.faces], LPS[FACES], rtol=1e-7)


@pytest.mark.parametrize("suffix", [".vtk", ".vtu", ".ply", ".stl", ".obj", ".off", ".mesh"])
def test_untagged_meshes_are_unchanged(tmp_path, suffix):
    meshio.write(tmp_path / f"a{suffix}", meshio.Mesh(LPS, [("triangle", FACES)]))
    shape = read_shape(tmp_path / f"a{suffix}")
    assert (shape.frame, shape.unit) == (None, None)
    assert_array_equal(shape.vertices[shape.faces], LPS[FACES])


@pytest.mark.parametrize("suffix", [s for s, f in FORMATS.items() if f.supports("triangles")])
def test_every_writer_records_its_frame(tmp_path, suffix):
    gj.write_mesh(tmp_path / f"a{suffix}", gj.Mesh(LPS, FACES))
    shape = read_shape(tmp_path / f"a{suffix}")
    assert shape.frame == ("RAS" if suffix == ".gii" else "LPS")
    assert_array_equal(shape.vertices[shape.faces], LPS[FACES])


@pytest.mark.parametrize(
    ("suffix", "reader_type", "get_header"),
    [
        (".vtk", vtk.vtkPolyDataReader, lambda reader: reader.GetHeader()),
        (".stl", vtk.vtkSTLReader, lambda reader: reader.GetHeader()),
        (".obj", vtk.vtkOBJReader, lambda reader: reader.GetComment()),
        (".ply", vtk.vtkPLYReader, lambda reader: reader.GetComments().GetValue(0)),
        (
            ".vtp",
            vtk.vtkXMLPolyDataReader,
            lambda r: "SPACE=" + r.GetOutput().GetFieldData().GetAbstractArray("SPACE").GetValue(0),
        ),
    ],
)
def test_frame_is_recorded_where_slicer_reads_it(tmp_path, suffix, reader_type, get_header):
    gj.write_mesh(tmp_path / f"a{suffix}", gj.Mesh(LPS, FACES))
    reader = reader_type()
    reader.SetFileName(str(tmp_path / f"a{suffix}"))
    reader.Update()
    assert "SPACE=LPS" in get_header(reader)
    points = vtk_to_numpy(reader.GetOutput().GetPoints().GetData())
    assert_array_equal(np.unique(points, axis=0), np.unique(LPS, axis=0))


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".off", ".stl", ".msh", ".mesh"])
def test_meshio_reads_tagged_files(tmp_path, suffix):
    gj.write_mesh(tmp_path / f"a{suffix}", gj.Mesh(LPS, FACES))
    mesh = meshio.read(tmp_path / f"a{suffix}", "gmsh" if suffix == ".msh" else None)
    assert_array_equal(mesh.points[mesh.cells_dict["triangle"]], LPS[FACES])


def test_check_command_reports_frames(tmp_path, capsys):
    write_as_slicer(tmp_path / "a.vtk", RAS, "RAS")
    write_as_slicer(tmp_path / "b.vtp", RAS * [1.1, 1, 1], "RAS")
    write_as_slicer(tmp_path / "c.obj", LPS * [1, 1.1, 1], "LPS")
    meshio.write(tmp_path / "d.off", meshio.Mesh(LPS * [1, 1, 1.1], [("triangle", FACES)]))
    assert main(["check", str(tmp_path)]) == 0
    expected = "2 RAS (converted to LPS), 1 LPS, 1 not stated (unchanged)"
    assert re.search(f"Coordinates +{re.escape(expected)}", capsys.readouterr().out)


def test_gifti_is_written_in_scanner_ras(tmp_path):
    gj.write_mesh(tmp_path / "a.gii", gj.Mesh(LPS, FACES))
    points = nibabel.load(tmp_path / "a.gii").darrays[0]
    assert_array_equal(points.data, RAS)
    assert points.coordsys.dataspace == nibabel.nifti1.xform_codes.code["scanner"]


def test_left_shapes_in_ras_are_converted_and_mirrored(tmp_path):
    write_as_slicer(tmp_path / "right.vtk", LPS, "LPS")
    write_as_slicer(tmp_path / "left.vtk", RAS * [-1, 1, 1], "RAS")
    (tmp_path / "s.csv").write_text("file,side\nright.vtk,R\nleft.vtk,L\n")
    assert_array_equal(gj.read_cohort(tmp_path / "s.csv", side="side").vertices, [LPS, LPS])


@pytest.fixture
def volume():
    """Return an oblique volume's header, and RAS in FreeSurfer's surface coordinates for it."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec([0.2, 0.4, -0.1]).as_matrix() * [-1, 2, 1.5]
    affine[:3, 3] = 5, -7, 11
    header = nibabel.MGHImage(np.zeros((8, 10, 12), "u1"), affine).header
    to_surface = header.get_vox2ras_tkr() @ np.linalg.inv(affine)
    return header, nibabel.affines.apply_affine(to_surface, RAS)


@pytest.mark.parametrize("case", ["surface", "scanner", "invalid", "short_tag"])
def test_freesurfer_surfaces_lie_on_their_volume(tmp_path, volume, case):
    header, vertices = volume
    info = dict(zip(["xras", "yras", "zras"], header["Mdc"], strict=True))
    info |= {"cras": header["Pxyz_c"], "volume": [8, 10, 12], "voxelsize": header["delta"]}
    info |= {
        "filename": "orig.mgz",
        "valid": "0" if case == "invalid" else "1  # volume info valid",
    }
    info["head"] = [20] if case == "short_tag" else [2, 0, 20]
    path = tmp_path / "lh.white"
    vertices = RAS if case in ("scanner", "invalid") else vertices
    nibabel.freesurfer.write_geometry(path, vertices, FACES, volume_info=info)
    if case == "scanner":
        old, new = (np.array([2, flag, 20], ">i4").tobytes() for flag in (0, 1))
        path.write_bytes(path.read_bytes().replace(old, new))
    mesh = gj.read_mesh(path)
    assert_allclose(mesh.vertices, LPS, atol=1e-4)
    assert_array_equal(mesh.faces, FACES)


def write_gifti(path, vertices, system=None, metadata=None):
    points = GiftiDataArray(vertices.astype("f4"), "pointset", coordsys=system, meta=metadata)
    nibabel.save(GiftiImage(darrays=[points, GiftiDataArray(FACES, "triangle")]), path)
    return path


@pytest.mark.parametrize("dataspace", ["unknown", "scanner"])
def test_gifti_volume_geometry_is_applied_once(tmp_path, volume, dataspace):
    header, vertices = volume
    rows = zip("XYZC", [*header["Mdc"], header["Pxyz_c"]], strict=True)
    metadata = {f"VolGeom{a}_{c}": str(r[i]) for a, r in rows for i, c in enumerate("RAS")}
    system = GiftiCoordSystem(dataspace, "talairach", np.diag([1.1, 1.2, 0.9, 1]))
    vertices = RAS if dataspace == "scanner" else vertices
    path = write_gifti(tmp_path / "a.gii", vertices, system, metadata)
    assert_allclose(gj.read_mesh(path).vertices, LPS, atol=1e-4)


def test_gifti_scanner_transform_is_chosen_among_several(tmp_path):
    affine = np.diag([-2.0, 1, 1, 1])
    affine[:3, 3] = 3, 4, 5
    vertices = nibabel.affines.apply_affine(np.linalg.inv(affine), RAS)
    path = write_gifti(tmp_path / "a.gii", vertices, GiftiCoordSystem(0, "scanner", affine))
    other = GiftiCoordSystem(0, "talairach", np.diag([3.0, 3, 3, 1])).to_xml().decode()
    other = re.sub(r"<\?xml.*?>", "", other)
    path.write_text(path.read_text().replace("<Data>", f"{other}<Data>", 1))
    mesh = gj.read_mesh(path)
    assert_array_equal(mesh.vertices, LPS)
    assert_array_equal(mesh.faces, FACES[:, ::-1])


def test_gifti_without_any_frame_is_unchanged(tmp_path):
    assert_array_equal(gj.read_mesh(write_gifti(tmp_path / "a.gii", LPS)).vertices, LPS)


def test_freesurfer_surface_and_its_gifti_conversion_are_both_ras(data):
    path = data / "formats/freesurferformats/lh.tinysurface"
    assert_allclose(gj.read_mesh(path).vertices, nibabel.freesurfer.read_geometry(path)[0] * FLIP)
    stored = nibabel.load(f"{path}.gii").darrays[0].data
    assert_allclose(gj.read_mesh(f"{path}.gii").vertices, stored * FLIP)
