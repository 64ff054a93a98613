"""The output files of a job: which it may replace, and their all-or-nothing commit."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from geomjax.batching import distributed
from geomjax.errors import InputError
from geomjax.io.atomic import (
    Writer,
    remove_staging_directories,
    replace_files_atomically,
    report_write_errors,
)
from geomjax.pipelines.common.locking import lock_record
from geomjax.pipelines.common.provenance import (
    Record,
    compute_digest,
    hash_file,
    read_record,
    write_record,
)

TABLE_FILE, RECORD_FILE, REPORT_FILE = "scores.csv", "run.json", "report.html"

_MAX_LISTED_CONFLICTS = 5  # in an error message

type LegacyLookup = Callable[[Path, Record | None], Iterable[str]]


class Outputs:
    """The files of one job, for `CommandRun`. Only process 0 accesses the file system.

    A job calls `open` and `reserve` before it computes, and `commit` at its end. It owns the files
    that its previous record lists under "written", while their SHA-256 digests match. File names
    are relative to the directory of the record.

    Attributes:
        force: Whether files that the job does not own may be replaced. Inputs never are.
    """

    def __init__(self, force: bool = False):
        self.force = force
        self._cleanup = ExitStack()

    def close(self) -> None:
        """Release the lock, and remove the directories that were created and are still empty."""
        self._cleanup.close()

    def open(
        self,
        command: str,
        record_path: Path,
        inputs: Iterable[Path],
        list_legacy_files: LegacyLookup | None = None,
        *,
        keep_previous: bool = False,
    ) -> None:
        """Lock the record, and check that the previous run's files may be replaced.

        Args:
            command: The name under which the job is recorded.
            record_path: The job's record, which identifies it among jobs in one directory.
            inputs: The files that the job reads.
            list_legacy_files: Names the files of a run that recorded no digests, given the
                directory and the record, if there is one.
            keep_previous: Keep the previous run's files that this one does not write. It is for
                commands whose file names the user chooses.
        """
        self._command, self._record_path, self._directory = command, record_path, record_path.parent
        self._inputs, self._keep_previous = inputs, keep_previous
        if not distributed.is_main_process():
            return
        _check_file_type(record_path)
        self._create_directory()
        self._is_locked = self._cleanup.enter_context(lock_record(record_path, command))
        self._prepared_directories: set[Path] = set()
        self._previous_digests = self._read_digests(list_legacy_files)
        self.reserve(record_path.name)
        self._check_ownership(self._list_previous_files())

    def reserve(self, *names: str) -> None:
        """Raise unless the files `names` can be written and may be replaced."""
        if not distributed.is_main_process():
            return
        paths = [self._directory / name for name in names]
        for path in paths:
            _check_file_type(path)
            if self._is_input(path):
                raise InputError(f"{path} is an input, and would be overwritten. Change --out.")
        self._check_ownership(names)
        for directory in {path.parent for path in paths}:
            self._prepare_directory(directory)

    def reserve_matching(self, pattern: str, subdirectory: str = "") -> None:
        """Like `reserve`, for names in `subdirectory` that only the computation determines."""
        if not distributed.is_main_process():
            return
        directory = self._directory / subdirectory
        _check_directory_type(directory)
        paths = (path for path in sorted(directory.glob("*")) if re.fullmatch(pattern, path.name))
        self.reserve(*map(self.get_name, paths))
        self._prepare_directory(directory)

    def get_name(self, path: Path) -> str:
        """Return the name by which `reserve` and `commit` know `path`."""
        if path.is_relative_to(self._directory):
            return path.relative_to(self._directory).as_posix()
        parent = path.parent.resolve()
        with suppress(ValueError):  # another drive on Windows has no relative path
            parent = parent.relative_to(self._directory.resolve(), walk_up=True)
        return (parent / path.name).as_posix()

    def commit(
        self, writers: Mapping[str, Writer], record: Record, obsolete: Iterable[str] = ()
    ) -> list[Path]:
        """Write the files and the record in place of the previous run's, and return their paths.

        `obsolete` names reserved files to delete unless `writers` has them.
        """
        stale = [name for name in (*self._list_previous_files(), *obsolete) if name not in writers]
        digests = self._get_retained_digests()

        def write_file(name: str, path: Path) -> None:
            writers[name](path)
            digests[name] = hash_file(path)

        def write_manifest(path: Path) -> None:
            # The user or another job may have written a file during the computation.
            self._check_ownership([*writers, *stale])
            content = record | {"written": digests}
            write_record(path, content | {"record_sha256": compute_digest(content)})

        self.reserve(*writers, self._record_path.name)
        by_path: dict[Path, Writer] = {
            self._directory / name: partial(write_file, name) for name in writers
        }
        by_path[self._record_path] = write_manifest
        replace_files_atomically(by_path, [self._directory / name for name in stale])
        return list(by_path)

    def _create_directory(self) -> None:
        """Create the directory, and remove it at the end if it is still empty."""
        for path in reversed([self._directory, *self._directory.parents]):
            if not os.path.exists(path):
                self._cleanup.callback(_remove_if_empty, path)
        with report_write_errors(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)

    def _prepare_directory(self, directory: Path) -> None:
        """Delete a killed run's temporary files in `directory`, and check that it is writable."""
        if directory in self._prepared_directories:
            return
        self._prepared_directories.add(directory)
        if self._is_locked:
            remove_staging_directories(directory, self._record_path)
        with (
            report_write_errors(directory),
            tempfile.TemporaryFile(buffering=0, dir=_find_existing_ancestor(directory)) as file,
        ):
            file.write(b"\0")  # a full disk still allows empty files

    def _read_digests(self, list_legacy_files: LegacyLookup | None) -> dict[str, str | None]:
        """Return the digest of each file of the previous run, or None if it recorded none."""
        record = read_record(self._record_path, self._command)
        digests: dict[str, Any] = {}
        if record and isinstance(record.get("written"), dict):
            digests = dict(record["written"])
            if record.pop("record_sha256", None) != compute_digest(record):
                return digests | {self._record_path.name: "modified"}
        elif list_legacy_files:
            digests = dict.fromkeys(list_legacy_files(self._directory, record))
        if record:
            digests[self._record_path.name] = hash_file(self._record_path)
        return digests

    def _list_previous_files(self) -> list[str]:
        """Return the previous run's files that this run replaces or deletes."""
        if self._keep_previous:
            return []
        return [
            name
            for name in self._previous_digests
            if name != self._record_path.name
            and not (Path(name).anchor or ".." in Path(name).parts)
            and os.path.isfile(path := self._directory / name)
            and not self._is_input(path)
        ]

    def _get_retained_digests(self) -> dict[str, str]:
        return {
            name: sha256
            for name, sha256 in self._previous_digests.items()
            if self._keep_previous
            and sha256
            and name != self._record_path.name
            and os.path.exists(self._directory / name)
        }

    def _check_ownership(self, names: Iterable[str]) -> None:
        if self.force:
            return
        conflicts = [*filter(None, map(self._describe_conflict, names))]
        if conflicts:
            unlisted_count = len(conflicts) - _MAX_LISTED_CONFLICTS
            lines = conflicts[:_MAX_LISTED_CONFLICTS]
            if unlisted_count > 0:
                lines.append(f"The same holds for {unlisted_count} more files.")
            remedy = "Move such files, change --out, or pass --force to replace them."
            raise InputError("\n".join([*lines, remedy]))

    def _describe_conflict(self, name: str) -> str | None:
        path, command = self._directory / name, f"`geomjax {self._command}`"
        if not os.path.lexists(path):
            return None
        if name not in self._previous_digests:
            return f"{path} exists, and is not a recorded output of {command}."
        sha256 = self._previous_digests[name]
        if sha256 and not (path.is_file() and hash_file(path) == sha256):
            return f"{path} was modified after {command} wrote it."
        return None

    def _is_input(self, path: Path) -> bool:
        return (file_id := _get_file_id(path)) is not None and file_id in self._input_ids

    @cached_property
    def _input_ids(self) -> set[tuple[int, int] | None]:
        return set(map(_get_file_id, self._inputs))


def _check_file_type(path: Path) -> None:
    if os.path.exists(path) and not path.is_file():
        kind = "a directory" if path.is_dir() else "not a regular file"
        raise InputError(f"{path} is {kind}, where a file would be written. Change --out.")
    _check_directory_type(path.parent)


def _check_directory_type(directory: Path) -> None:
    if not (path := _find_existing_ancestor(directory)).is_dir():
        raise InputError(f"{path} is a file, where a directory is needed. Change --out.")


def _find_existing_ancestor(path: Path) -> Path:
    return next(filter(os.path.lexists, [path, *path.absolute().parents]))


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
