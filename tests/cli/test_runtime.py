"""The warning about an unused CUDA plugin, with mocks."""

import sys
from argparse import Namespace

import jax
import pytest

from geomjax.cli import runtime


@pytest.mark.parametrize(
    ("plugin", "platforms", "backend", "expects_warning"),
    [
        ("xla_cuda13", None, "cpu", True),
        ("xla_cuda12", "cuda,cpu", "cpu", True),
        ("xla_cuda13", "cpu", "cpu", False),
        ("xla_cuda13", None, "gpu", False),
        ("xla_other", None, "cpu", False),
    ],
)
def test_cpu_fallback_is_reported(
    tmp_path, monkeypatch, capsys, plugin, platforms, backend, expects_warning
):
    (tmp_path / f"{plugin}.py").touch()
    namespace = Namespace(__spec__=Namespace(submodule_search_locations=[str(tmp_path)]))
    monkeypatch.setitem(sys.modules, "jax_plugins", namespace)
    monkeypatch.setattr(runtime, "entry_points", lambda group: [])
    monkeypatch.setattr(jax, "config", Namespace(values={"jax_platforms": platforms}))
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    runtime.warn_of_cpu_fallback()
    assert ("runs on the CPU" in capsys.readouterr().err) == expects_warning
