"""Every public name documents its parameters and has an example that runs."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import geomjax as gj
from tests.helpers import public_names
from tests.helpers.marks import mark_optimised

PUBLIC = {name: value for name, value in public_names.PUBLIC.items() if callable(value)}


def list_parameters(value):
    """Return the parameters of a function, or of a class's handwritten constructor."""
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    if function is None or inspect.unwrap(function).__code__.co_filename.startswith("<"):
        return []
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_is_complete(name):
    value = PUBLIC[name]
    text = value.__doc__ or ""
    undocumented = [p for p in list_parameters(value) if not re.search(rf"(?m)^ +\**{p}:", text)]
    assert not undocumented
    assert inspect.isclass(value) or re.search(
        r"Returns:|Yields:|-> None", f"{text}{inspect.signature(value)}"
    )
    assert ">>> " in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", mark_optimised(PUBLIC, lambda x: x in ("register", "Registration"))
)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"gj": gj, "jax": jax, "jnp": jnp, "np": np}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, namespace, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    result = runner.run(example, out=report.append)
    assert result.attempted
    assert not result.failed, "".join(report)
