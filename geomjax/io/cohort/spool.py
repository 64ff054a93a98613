"""Temporary storage for arrays: in memory up to a limit, and then in a file."""

import os
import tempfile
import threading
import weakref
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import IO, NamedTuple

import numpy as np

MAX_MEMORY_BYTES = 2**27  # per spool; later arrays go to the file


class _DiskLocation(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


type SpoolHandle = np.ndarray | _DiskLocation


class Spool:
    """Any thread may `add` and `get`. The file is unlinked, so it cannot leak."""

    def __init__(self) -> None:
        self._memory_bytes = self._disk_bytes = 0
        self._lock = threading.Lock()

    def add(self, array: np.ndarray) -> SpoolHandle:
        with self._lock:
            if self._memory_bytes + array.nbytes <= MAX_MEMORY_BYTES:
                self._memory_bytes += array.nbytes
                return np.array(array, order="C")  # a view could keep its file's buffer alive
            handle = _DiskLocation(self._disk_bytes, array.shape, array.dtype)
            try:
                self._file.seek(handle.offset)
                self._file.write(np.ascontiguousarray(array).data)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"The cohort cannot be stored in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a directory with enough space for its coordinates."
                ) from error
            self._disk_bytes += array.nbytes
            return handle

    def get(self, handle: SpoolHandle) -> np.ndarray:
        if isinstance(handle, np.ndarray):
            return handle
        n_bytes = prod(handle.shape) * handle.dtype.itemsize
        if hasattr(os, "pread"):  # forked processes share the file's position
            content = os.pread(self._file.fileno(), n_bytes, handle.offset)
        else:
            with self._lock:
                self._file.seek(handle.offset)
                content = self._file.read(n_bytes)
        return np.frombuffer(content, handle.dtype).reshape(handle.shape)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="geomjax-")  # noqa: SIM115
        weakref.finalize(self, _close_file, file)
        return file


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries to write again
        file.close()
