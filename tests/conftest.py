import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import geomjax as gj
from geomjax.cli.cache import enable_compilation_cache
from tests.helpers.marks import mark_slow

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
gc.set_threshold(50_000, 20, 100)  # tracing creates millions of long-lived objects


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile everything as for users")


def pytest_configure(config):
    # The workers inherit these. BLAS threads would only compete with the other worker.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # they share one GPU
    if not config.option.optimised and not hasattr(config, "workerinput"):
        flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """On small meshes, LLVM's optimisations cost far more time than they save."""
    is_disabled = not (item.config.option.optimised or item.get_closest_marker("optimised"))
    jax.config.update("jax_disable_most_optimizations", is_disabled)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_disabled)


@pytest.fixture(scope="session", autouse=True)
def _share_compilation_cache(request):
    """Workers, the commands that they start and later runs share a cache, apart from the user's."""
    options = {
        "jax_compilation_cache_dir": str(request.config.cache.mkdir("compiled")),
        "jax_compilation_cache_max_size": 2**31,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    enable_compilation_cache()


@pytest.fixture(autouse=True)
def _free_compiled_code():
    """A program takes up to thousands of memory maps, and Linux allows a process 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=[np.float32, mark_slow(np.float64)], ids=["float32", "float64"])
def dtype(request):
    """Run in each precision. Float32 is run with JAX's default setting, as most users have it."""
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["pdm", mark_slow("dcm"), "fcm", mark_slow("glm")])
def space_type(request):
    """Run in each mesh space. `in_every_space` puts all four in the quick tier."""
    return gj.spaces.SPACES[request.param]


@pytest.fixture(scope="session")
def femurs():
    """A small cohort. Most tests use this size, so that they share compiled programs."""
    cohort = gj.datasets.femur_cohort(12, 150)
    return gj.Cohort(cohort.vertices.astype(float), cohort.faces, cohort.names, cohort.columns)


@pytest.fixture(scope="session")
def diseased(femurs):
    return femurs.columns["group"] == "diseased"


@pytest.fixture(scope="session")
def data():
    if "GEOMJAX_DATA" not in os.environ:
        pytest.skip("GEOMJAX_DATA is not set")
    return Path(os.environ["GEOMJAX_DATA"])
