"""The settings of the command's own process."""

import subprocess
import sys

from geomjax.cli.startup import mentions_vtk_files


def test_vtk_files_are_detected_in_a_table_or_directory(tmp_path):
    (table := tmp_path / "subjects.csv").write_text("file\na.ply\n")
    assert not any(map(mentions_vtk_files, [table, tmp_path, tmp_path / "absent"]))
    table.write_text("file\na.VTP\n")
    (tmp_path / "a.vtk").touch()
    assert mentions_vtk_files(table)
    assert mentions_vtk_files(tmp_path)


def test_deferred_modules_work_and_the_reader_starts_without_jax(tmp_path):
    (tmp_path / "a.vtk").touch()
    script = """
import gc, pathlib, sys, threading
from geomjax.cli.startup import speed_up_imports
with speed_up_imports(pathlib.Path(sys.argv[1])):
    import scipy.sparse
assert gc.isenabled() and not {"jax", "numpy.f2py.f2py2e"} & sys.modules.keys()
from numpy.testing import assert_equal
for thread in threading.enumerate()[1:]:
    thread.join()
assert_equal(len(sys.modules["geomjax.io.formats.isolation"]._idle_processes), 1)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
