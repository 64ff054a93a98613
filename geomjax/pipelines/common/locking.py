"""The lock that distinguishes a running job from a killed one."""

import errno
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from geomjax.errors import InputError
from geomjax.io.atomic import report_write_errors

_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


@contextmanager
def lock_record(record_path: Path, command: str) -> Generator[bool]:
    """Exclude other jobs that write `record_path`. Yields False if the file system has no locks.

    The operating system releases the lock when its process dies, on any host.
    """
    path = record_path.with_name(f".{record_path.name}.lock")
    # A soft lock would outlive a killed job, and block its requeued successor on another host.
    lock = FileLock(path, blocking=False, fallback_to_soft=False)
    with report_write_errors(record_path.parent):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another running job writes {record_path}, so `geomjax {command}` cannot. "
                "Wait for it to end, or change --out."
            ) from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
    try:
        yield lock.is_locked
    finally:
        # Unlinking before the release is safe: filelock rejects a lock on an unlinked file.
        with suppress(OSError):
            path.unlink()
        lock.release()
