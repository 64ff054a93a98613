"""The table of formats."""

import subprocess
import sys

from geomjax.io.formats.registry import FORMATS


def test_writable_formats_declare_their_cells():
    for suffix, entry in FORMATS.items():
        assert bool(entry.write) == (entry.supports("landmarks") or entry.supports("triangles")), (
            suffix
        )


def test_formats_import_without_jax():
    script = """
import importlib.util, sys
for name in "geomjax", "geomjax.io":
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
import geomjax.io.formats.label_images, geomjax.io.formats.registry, geomjax.io.formats.shapeworks
assert "jax" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
