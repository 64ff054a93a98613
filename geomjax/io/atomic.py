"""Atomic replacement of one file, and all-or-nothing replacement of several."""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import contextmanager
from pathlib import Path

from geomjax.errors import InputError

type PathLike = str | os.PathLike[str]

type Writer = Callable[[Path], None]

_TEMPORARY_PREFIX = ".geomjax-tmp-"
_WRITE_FAILED = "Write failed"


@contextmanager
def atomic_write(path: PathLike, suffix: str | None = None) -> Generator[Path]:
    """Yield a path to write, which becomes `path` if the block ends without an error.

    It ends in `suffix`, or else in that of `path`.
    """
    path = Path(path)
    name = f"{_TEMPORARY_PREFIX}{secrets.token_hex(6)}{suffix or path.suffix}"
    temporary_path = path.with_name(name)
    with report_write_errors(path):
        _prepare_target(path)
        try:
            yield temporary_path
            _sync_file(temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def replace_files_atomically(writers: Mapping[Path, Writer], stale: Iterable[Path]) -> None:
    """Write the files of `writers` and delete `stale`, or change nothing if any step fails.

    Writers run in order, in a staging directory beside their target. All old files are then moved
    away before any new one is moved in, so even a killed process never leaves a mixture. The last
    writer's file is removed last and created first, so it can serve as a manifest.
    """
    targets = [*(path for path in stale if path not in writers), *writers]
    suffix = secrets.token_hex(6)
    staging = {
        directory: directory / f"{_get_staging_prefix(directory, targets[-1])}{suffix}"
        for directory in {path.parent for path in targets}
    }
    staged_paths = {path: staging[path.parent] / "new" / path.name for path in writers}
    backup_paths = {path: staging[path.parent] / "old" / path.name for path in targets}
    is_committed = False
    try:
        for path, write in writers.items():
            _stage_file(path, staged_paths[path], write)
        _swap_files(staged_paths, backup_paths)
        is_committed = True
    finally:
        # After a failed rollback, the backups are the only copies.
        if is_committed or not any(map(os.path.lexists, backup_paths.values())):
            for directory in staging.values():
                shutil.rmtree(directory, ignore_errors=True)


def remove_staging_directories(directory: Path, manifest: Path) -> None:
    """Delete the staging directories of killed replacements whose last file was `manifest`."""
    for path in directory.glob(f"{_get_staging_prefix(directory, manifest)}*"):
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def report_write_errors(path: Path) -> Generator[None]:
    """Make an `OSError` name `path`, where it would name a temporary file or no file."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        message = cause if cause.startswith(_WRITE_FAILED) else f"{_WRITE_FAILED} ({cause})"
        raise OSError(error.errno or errno.EIO, message, str(path)) from error


def _get_staging_prefix(directory: Path, manifest: Path) -> str:
    # A relative path is the same on hosts that mount the file system at different paths.
    try:
        name = os.path.relpath(manifest, directory)
    except ValueError:  # another drive on Windows
        name = os.path.abspath(manifest)
    return f"{_TEMPORARY_PREFIX}{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}-"


def _stage_file(path: Path, staged_path: Path, write: Writer) -> None:
    with report_write_errors(path):
        _prepare_target(path)
        staged_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write(staged_path)
        except InputError as error:
            raise InputError(str(error).replace(str(staged_path), str(path))) from error
        _sync_file(staged_path)


def _swap_files(staged_paths: Mapping[Path, Path], backup_paths: Mapping[Path, Path]) -> None:
    try:
        for path, backup_path in backup_paths.items():
            if path.is_symlink() or path.is_file():
                with report_write_errors(path):
                    backup_path.parent.mkdir(parents=True, exist_ok=True)
                    path.rename(backup_path)
        for path in reversed([*staged_paths]):
            with report_write_errors(path):
                staged_paths[path].replace(path)
    except BaseException:
        # The state is read from the disk, because an interrupt can follow any rename.
        for path, staged_path in staged_paths.items():
            if not staged_path.exists():
                path.unlink(missing_ok=True)
        for path in reversed([*backup_paths]):
            if os.path.lexists(backup_paths[path]):
                backup_paths[path].rename(path)
        raise


def _prepare_target(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
