"""The record of a run, run.json: its versions, devices, options and digests."""

import hashlib
import json
import platform
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from geomjax.batching import LazyArray, map_in_threads
from geomjax.mesh import Cohort

type Record = dict[str, Any]


SHORT_DIGEST_LENGTH = 16  # hexadecimal digits in a run's identifier or a checkpoint's name


def get_versions() -> dict[str, str]:
    packages = "geomjax", "jax", "jaxlib", "numpy", "scipy"
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def compute_digest(*values: Any) -> str:
    """Return the SHA-256 digest of arrays and of values that JSON can represent."""
    state = hashlib.sha256()
    for value in values:
        is_array = isinstance(value, np.ndarray)
        state.update(value.tobytes() if is_array else json.dumps(value, default=str).encode())
    return state.hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_shape_digests(cohort: Cohort, features: Iterable[str] = ()) -> np.ndarray:
    """Return 32 bytes per subject for its coordinates as they were read, and for each feature."""

    def hash_shape(vertices: np.ndarray) -> np.ndarray:
        return np.frombuffer(hashlib.sha256(vertices.tobytes()).digest(), np.uint8)

    arrays = map(LazyArray.from_array, [cohort.stored, *(cohort.values[name] for name in features)])
    return np.hstack([x.apply_to_rows(hash_shape, (np.uint8, 32), map_in_threads) for x in arrays])


def create_record(command: str, options: dict[str, Any], **entries: Any) -> Record:
    """Return the entries that every command records."""
    devices = jax.devices()
    return {
        "command": command,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": get_versions(),
        "devices": {
            "platform": devices[0].platform,
            "kinds": sorted({device.device_kind for device in devices}),
            "count": len(devices),
            "processes": jax.process_count(),
        },
        "options": options,
        **entries,
    }


def write_record(path: Path, content: Record) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_record(path: Path, command: str) -> Record | None:
    """Return the record at `path`, or None unless that file is a record of `command`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads(path.read_bytes())
        if content["command"] == command and "geomjax" in content["versions"]:
            return content
    return None
