"""The reader subprocess."""

import sys

import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from geomjax.io.formats import isolation
from tests.helpers.mesh_files import TEXTS, TRIANGLES, read_content


def test_reader_timeout_or_exit_fails_only_one_file(tmp_path, monkeypatch):
    read_content(tmp_path, "a.vtk", TEXTS["old.vtk"])
    isolation._idle_processes[-1].kill()
    assert_array_equal(gj.read_mesh(tmp_path / "a.vtk").faces, TRIANGLES)

    monkeypatch.setattr(isolation, "CPU_TIMEOUT_SECONDS", 1.0)
    (tmp_path / "a.node").write_text("# meshio never stops searching for the header\n")
    with pytest.raises(gj.InputError, match="exceeded its CPU timeout of 1 s"):
        read_content(tmp_path, "a.ele", "# nothing\n")
    with pytest.raises(ValueError, match="corrupt"):
        isolation.run_in_subprocess(sys.exit, tmp_path)
