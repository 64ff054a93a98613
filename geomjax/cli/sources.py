"""The digest of the package's source files."""

import hashlib
from functools import cache
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def compute_source_digest() -> str:
    """Return the digest of all source files. Later calls read only those that were modified."""
    state = hashlib.sha256()
    for path in _list_source_files():
        status = path.stat()
        state.update(_hash_file(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return state.hexdigest()


@cache
def _list_source_files() -> list[Path]:
    return sorted(_PACKAGE_DIRECTORY.rglob("*.py"), key=str)


@cache
def _hash_file(path: Path, *_: int) -> bytes:
    name = path.relative_to(_PACKAGE_DIRECTORY).as_posix()
    return hashlib.sha256(f"{name}\0".encode() + path.read_bytes()).digest()
