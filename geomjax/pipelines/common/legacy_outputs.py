"""The files that a run of geomjax 0.1.0 wrote, whose records have no digests."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from geomjax.errors import InputError
from geomjax.io.models import BSCORE_FILE, MODEL_FILE, read_header
from geomjax.io.tables import read_table
from geomjax.pipelines.common.outputs import REPORT_FILE, TABLE_FILE
from geomjax.pipelines.common.provenance import Record


def list_recorded_files(unlisted: Iterable[str], _: Path, record: Record | None) -> list[str]:
    """`unlisted` are the files that the command always wrote and left out of its record."""
    return [*record.get("written", ()), *unlisted] if record else []


def list_fit_files(directory: Path, record: Record | None) -> Iterator[str]:
    notes = _read_notes(directory / MODEL_FILE)
    run = record.get("run") if record else notes.get("run")
    if record:
        yield from (TABLE_FILE, REPORT_FILE)
    if run and notes.get("run") == run and not notes.get("has_output_digests"):
        yield from (MODEL_FILE, *notes.get("mean_files", ()))
        if _read_notes(directory / BSCORE_FILE).get("run") == run:
            yield BSCORE_FILE


def list_score_files(name: str, directory: Path, record: Record | None) -> list[str]:
    """The record does not name the table, and tables that differ in extension share a record."""
    return [name] if record and "status" in _read_columns(directory / name) else []


def list_export_files(index_name: str, directory: Path, _: Record | None) -> list[str]:
    columns = _read_columns(directory / index_name)
    is_legacy = set(columns.get("exported_by", ())) == {"geomjax"}  # now followed by the version
    return [index_name, *columns.get("file", ())] if is_legacy else []


def list_demo_files(
    table_name: str, expected: dict[str, Any], directory: Path, _: Record | None
) -> list[str]:
    """The demo wrote no record, but its table has the `expected` columns and file names."""
    columns = _read_columns(directory / table_name)
    is_demo = [*columns] == [*expected] and columns["file"] == expected["file"]
    return [table_name, *columns["file"]] if is_demo else []


def _read_notes(path: Path) -> dict[str, Any]:
    with suppress(InputError, OSError):
        return read_header(path)["notes"]
    return {}


def _read_columns(path: Path) -> dict[str, list[str]]:
    with suppress(InputError, OSError):
        if path.is_file():
            return read_table(path)
    return {}
