"""The lazy import of the public names."""

import subprocess
import sys

import pytest

import geomjax as gj


def test_public_names_load_on_first_use():
    script = """
import sys, geomjax
assert not hasattr(geomjax, "__wrapped__") and "jax" not in sys.modules
assert "fcm" in geomjax.spaces.SPACES and "fit_model" in dir(geomjax)
from geomjax import *
assert fit_model is geomjax.models.fit_model and viz is geomjax.viz
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["fit_modle", "_private", "a.b", ""])
def test_unknown_name_raises_attribute_error(name):
    with pytest.raises(AttributeError, match="has no attribute"):
        getattr(gj, name)
