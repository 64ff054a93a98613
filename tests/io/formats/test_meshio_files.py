"""The formats that meshio reads."""

import meshio
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from geomjax.cli import main
from geomjax.io.formats import isolation
from tests.helpers.mesh_files import POINTS


@pytest.mark.parametrize("suffix", [".cgns", ".h5m", ".hmf", ".med"])
def test_hdf5_format_names_missing_h5py(tmp_path, monkeypatch, capsys, suffix):
    (tmp_path / "h5py.py").write_text("raise ModuleNotFoundError(name='h5py')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        isolation, "_idle_processes", []
    )  # a new reader process gets the new sys.path
    path = tmp_path / f"mesh{suffix}"
    path.write_bytes(b"\x89HDF")
    assert main(["flatten", str(path), f"--out={tmp_path / 'flat.vtk'}"]) == 1
    isolation._stop_idle_processes()
    assert f"{path} is stored as HDF5 and needs h5py" in capsys.readouterr().err


MESHIO_SUFFIXES = ".avs .cgns .exo .ele .h5m .inp .mdpa .med .meshb .post .su2 .tec .vol .xdmf"


@pytest.mark.parametrize("suffix", MESHIO_SUFFIXES.split())
def test_meshio_formats_are_read(tmp_path, suffix):
    if suffix in (".cgns", ".h5m", ".med", ".xdmf"):
        pytest.importorskip("h5py")
    cells = np.array([[0, 1, 2, 3], [1, 2, 3, 4]])
    meshio.write(tmp_path / f"a{suffix}", meshio.Mesh(POINTS, [("tetra", cells)]))
    mesh = gj.read_mesh(tmp_path / f"a{suffix}")
    assert_allclose(mesh.vertices, POINTS)
    assert_array_equal(mesh.faces, cells)
