"""All-or-nothing replacement of files."""

import errno
import os
from pathlib import Path

import pytest

from geomjax.io.atomic import replace_files_atomically
from tests.helpers.outputs import create_writer, read_files


@pytest.mark.parametrize("error", [PermissionError(errno.EACCES, "Denied"), KeyboardInterrupt()])
@pytest.mark.parametrize("failing_index", range(6))
def test_failed_rename_rolls_back(tmp_path, monkeypatch, error, failing_index):
    for name in "a.txt", "b.txt", "stale.txt":
        (tmp_path / name).write_text("old")
    expected, calls, rename = read_files(tmp_path), [], os.replace

    def rename_or_fail(source, target):
        calls.append(source)
        if len(calls) == failing_index + 1:
            raise error
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_or_fail)
    monkeypatch.setattr(os, "replace", rename_or_fail)
    writers = {tmp_path / f"{stem}.txt": create_writer("new") for stem in "abc"}
    with pytest.raises(type(error)) as raised:
        replace_files_atomically(writers, [tmp_path / "stale.txt"])
    assert read_files(tmp_path) == expected
    if isinstance(error, OSError):
        assert Path(raised.value.filename).parent == tmp_path
