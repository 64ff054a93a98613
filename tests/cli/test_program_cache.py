"""The cache of executables that are loaded without tracing."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compilation_cache

import geomjax as gj
from geomjax._core import compilation
from geomjax.cli import program_cache, sources
from geomjax.cli.cache import ValidatingCache

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="enabled only on a CPU")

X = np.arange(3, dtype=np.float32)
traces = []


def create_scaling(factor):
    def scale(power, x):
        traces.append(factor)
        return gj.Solution(factor * x**power, True, 1, 0.0)

    return scale


@pytest.fixture
def start_run(tmp_path, monkeypatch):
    """Return a function that simulates a new process, and returns its program."""
    entries = ValidatingCache(str(tmp_path), max_size=10**7)
    monkeypatch.setattr(compilation_cache, "_cache", entries)
    monkeypatch.setattr(compilation_cache, "_cache_initialized", True)
    monkeypatch.setattr(compilation_cache, "is_cache_used", lambda _: True)
    monkeypatch.setattr(compilation_cache, "_is_cache_enabled", lambda: True)
    packages = {*program_cache._KEYED_PACKAGES, __name__.partition(".")[0]}
    monkeypatch.setattr(program_cache, "_KEYED_PACKAGES", packages)

    def start(factor=2, digest="a", later_digest=None):
        traces.clear()
        monkeypatch.setattr(program_cache, "compute_source_digest", lambda: later_digest or digest)
        monkeypatch.setattr(compilation, "_store", program_cache.ProgramCache(entries, digest))
        return compilation.CachedProgram(create_scaling(factor), static_argnums=0)

    return start


def test_second_run_does_not_trace(start_run):
    for expected_traces in [2], []:
        program = start_run()
        assert program.eval_shape(2, X).value.shape == (3,)
        result = program(2, X)
        assert jax.tree.structure(result) == jax.tree.structure(gj.Solution(X, True, 1, 0.0))
        assert result.value.tolist() == [0, 2, 8]
        assert traces == expected_traces


def test_programs_of_the_last_run_are_prefetched(start_run):
    for factor, prefetched_count, expected_traces in (2, 0, [2]), (2, 1, []), (3, 1, [3]):
        program = start_run(factor)
        with compilation._store.prefetch("fit"):
            assert len(compilation._store._prefetched) == prefetched_count
            assert program(2, X).value.tolist() == [0, factor, 4 * factor]
        assert traces == expected_traces


def test_key_covers_closure_arguments_source_and_configuration(start_run):
    start_run()(2, X)
    assert start_run(factor=3)(2, X).value.tolist() == [0, 3, 12]
    assert start_run()(3, X).value.tolist() == [0, 2, 16]
    assert start_run()(2, X[1:]).value.tolist() == [2, 8]
    assert start_run()(2, X.astype(np.int32)).value.dtype == np.int32
    start_run(digest="b")(2, X)
    assert traces
    with jax.default_matmul_precision("highest"):
        start_run()(2, X)
    assert traces


def test_program_is_not_stored_after_a_source_edit(start_run):
    start_run(later_digest="b")(2, X)
    start_run()(2, X)
    assert traces


def test_code_of_other_packages_is_not_stored(start_run, monkeypatch):
    monkeypatch.setattr(program_cache, "_KEYED_PACKAGES", {"geomjax", "jax", "jaxlib", "numpy"})
    for _ in range(2):
        start_run()(2, X)
        assert traces


@pytest.mark.parametrize("is_compressed", [False, True])
def test_corrupt_entry_is_replaced(start_run, tmp_path, is_compressed):
    start_run()(2, X)
    [path] = tmp_path.glob("geomjax_executable-*-cache")
    content = bytearray(compilation_cache.decompress_executable(path.read_bytes()))
    content[len(content) // 2] ^= 1
    path.write_bytes(compilation_cache.compress_executable(content) if is_compressed else content)
    for expected_traces in [2], []:
        assert start_run()(2, X).value.tolist() == [0, 2, 8]
        assert traces == expected_traces


def test_transformations_trace_the_function(start_run):
    program = start_run()
    assert jax.grad(lambda x: jnp.sum(program(2, x).value))(X).tolist() == [0, 4, 8]


def test_source_digest_changes_with_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(sources, "_list_source_files", lambda: [tmp_path / "a.py"])
    digests = []
    for text in "x = 1", "x = 22", "x = 1":
        (tmp_path / "a.py").write_text(text)
        digests.append(sources.compute_source_digest())
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.slow
def test_cached_command_reproduces_its_scores(tmp_path):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    for name in "ab":
        command = [sys.executable, "-m", "geomjax", "demo", "--out", tmp_path / name]
        subprocess.run(command, env=environment, check=True)
    assert [*tmp_path.glob("cache/geomjax_executable-*")]
    assert (tmp_path / "a/scores.csv").read_text() == (tmp_path / "b/scores.csv").read_text()
