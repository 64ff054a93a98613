"""Settings of the command's own process, which shorten its imports."""

import gc
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

_GC_THRESHOLD = 100_000  # allocations; tracing creates millions of long-lived objects
_PEEK_BYTES, _PEEK_ENTRIES = 4096, 16  # of a table or a directory, to guess the files' format


@contextmanager
def speed_up_imports(subjects: Path | None) -> Generator[None]:
    """Enclose the imports of a command that will read `subjects`. NumPy must not be imported."""
    # After each call, OpenBLAS's threads busy-wait for 2²⁸ cycles, on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    gc.disable()
    if subjects and mentions_vtk_files(subjects):
        _start_vtk_reader()
    for name in "f2py", "testing":  # SciPy's `from numpy import *` would load them
        _defer_numpy_module(name)
    yield
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    gc.enable()


def mentions_vtk_files(subjects: Path) -> bool:
    """Return whether the start of a table or of a directory's listing names a VTK file."""
    text = b""
    with suppress(OSError):
        if subjects.is_dir():
            text = b" ".join(map(os.fsencode, islice(subjects.iterdir(), _PEEK_ENTRIES)))
        elif subjects.is_file():  # reading a pipe would consume it
            with subjects.open("rb") as file:
                text = file.read(_PEEK_BYTES)
    return bool(re.search(rb"(?i)\.vt[kpu]\b", text))


def _start_vtk_reader() -> None:
    """The reader subprocess imports VTK on another core, while this process imports JAX."""
    from geomjax.io.formats.isolation import run_in_subprocess
    from geomjax.io.formats.vtk_files import import_readers

    def start_reader() -> None:
        with suppress(Exception):  # reading the first file reports it
            run_in_subprocess(import_readers, Path(__file__))

    threading.Thread(target=start_reader, daemon=True).start()


def _defer_numpy_module(name: str) -> None:
    import numpy as np

    full_name = f"numpy.{name}"
    if (
        full_name not in sys.modules
        and (spec := importlib.util.find_spec(full_name))
        and spec.loader
    ):
        spec.loader = loader = importlib.util.LazyLoader(spec.loader)
        sys.modules[full_name] = module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        setattr(np, name, module)
