"""Readers in a subprocess, so that a crash, an exit or an infinite loop fails only one file.

VTK crashes on some corrupt files, and meshio never returns on some truncated ones. A subprocess
starts on first use, serves one request at a time, and exits with its parent.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

# The base limits of a reader. They are added again for each `_BYTES_PER_LIMIT` of its file.
CPU_TIMEOUT_SECONDS = 10.0
MEMORY_LIMIT_BYTES = 10**9
_BYTES_PER_LIMIT = 1e7
IMAGE_LIMIT_FACTOR = 8  # multiplies them, because label images compress a thousandfold
_MAX_PROCESS_COUNT = 8  # each holds its own copy of a file library
_SECONDS_PER_PROCESS = 1.0  # of reading, above which another process is started
_MAX_CAUSE_LENGTH = 300  # characters of a library's message

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # each thread's buffer would count as memory
    "MALLOC_TOP_PAD_": str(2**24),  # releasing memory after each file costs more than reading it
}
_READY = b"geomjax is ready to read\n"

_idle_processes: list[subprocess.Popen] = []


class _ProcessLimit:
    """Admits one request at a time, and one more for each `_SECONDS_PER_PROCESS` of reading."""

    def __init__(self) -> None:
        self._slots, self._lock = threading.Semaphore(1), threading.Lock()
        self._slot_count, self._busy_seconds = 1, 0.0

    @contextmanager
    def admit_request(self) -> Generator[None]:
        with self._slots:
            start = monotonic()
            yield
        with self._lock:
            self._busy_seconds += monotonic() - start
            max_count = min(os.cpu_count() or 1, _MAX_PROCESS_COUNT)
            if self._slot_count < min(self._busy_seconds / _SECONDS_PER_PROCESS, max_count):
                self._slot_count += 1
                self._slots.release()


_process_limit = _ProcessLimit()


def run_in_subprocess[Result](
    read: Callable[[Path], Result], path: Path, limit_factor: float = 1
) -> Result:
    """Return `read(path)`, computed in a subprocess.

    `read` must be importable from this package. `limit_factor` multiplies the base resource limits.
    """
    files = filter(Path.is_file, path.iterdir()) if path.is_dir() else [path]
    limit_factor += sum(file.stat().st_size for file in files) / _BYTES_PER_LIMIT
    timeout = CPU_TIMEOUT_SECONDS * limit_factor
    request = read, path.absolute(), timeout, int(MEMORY_LIMIT_BYTES * limit_factor)
    with _process_limit.admit_request():
        try:
            process, is_new = _idle_processes.pop(), False
        except IndexError:
            process, is_new = _start_process(), True
        reply = _send_request(process, request)
        if reply is None and not is_new and not _has_timed_out(process):
            process = _start_process()  # an earlier file may have corrupted the process
            reply = _send_request(process, request)
        if reply is None:
            timeout_cause = f"exceeded its CPU timeout of {timeout:.0f} s"
            cause = timeout_cause if _has_timed_out(process) else "crashed"
            raise ValueError(f"the reader {cause}; the file may be corrupt or truncated")
        _idle_processes.append(process)
    if isinstance(reply, Exception):
        raise reply
    return reply


def serve() -> None:
    """Answer requests until the parent closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles interrupts
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # discard what libraries print
    replies.write(_READY)
    while True:
        replies.flush()
        read, path, seconds, n_bytes = pickle.load(sys.stdin.buffer)
        _set_limits(seconds, n_bytes)
        try:
            reply = read(path)
        except ImportError as error:
            reply = ImportError(str(error))
        except MemoryError:
            reply = ValueError("it declares far more data than it holds")
        except (Exception, SystemExit) as error:
            reply = ValueError(describe_cause(error))
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)


def describe_cause(error: BaseException) -> str:
    """Return a message for any exception that a library raises on a corrupt file."""
    text = " ".join(str(error).split()).rstrip(".")[:_MAX_CAUSE_LENGTH]
    if type(error) is ValueError and text:
        return text
    return "it is corrupt, truncated or of another format" + (f" ({text})" if text else "")


def _start_process() -> subprocess.Popen:
    process: Any = subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _ENVIRONMENT,
    )
    if sys.platform == "linux":
        with suppress(OSError):  # a larger pipe buffer avoids context switches
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 2**20)
    if not any(line.endswith(_READY) for line in process.stdout):
        _stop_process(process)
        raise ChildProcessError(f"{sys.executable} could not be started to read files.")
    return process


def _send_request(process: Any, request: tuple) -> Any:
    """Return the reply, or None if the process has exited."""
    try:
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except BaseException as error:
        _stop_process(process)
        if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
            return None
        raise


def _stop_process(process: subprocess.Popen) -> None:
    with suppress(OSError), process:
        process.kill()


@atexit.register
def _stop_idle_processes() -> None:
    while _idle_processes:
        _stop_process(_idle_processes.pop())


if sys.platform == "win32":

    def _set_limits(seconds: float, n_bytes: int) -> None:
        import faulthandler

        faulthandler.dump_traceback_later(10 * seconds, exit=True)  # wall time, hence the margin

    def _has_timed_out(process: subprocess.Popen) -> bool:
        return False

else:
    import fcntl
    import resource

    os.register_at_fork(after_in_child=_idle_processes.clear)

    def _set_limits(seconds: float, n_bytes: int) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # the job's limit is lower, or the system has none
            _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(resource.RLIMIT_DATA, (n_bytes, hard_limit))

    def _has_timed_out(process: subprocess.Popen) -> bool:
        return process.returncode == -signal.SIGPROF
