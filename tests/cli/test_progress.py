"""The progress display."""

import io
import re
import sys

import jax
import pytest

from geomjax.cli.progress import ProgressDisplay
from geomjax.events import ProgressEvent, emit_event


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_estimates_remaining_time(monkeypatch, is_terminal):
    stream, now = io.StringIO(), [0.0]
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("geomjax.cli.progress.monotonic", lambda: now[0])
    progress = ProgressDisplay()
    progress.plan_stages({"First": 40, "Second": 60})
    for name, n in ("First", 40), ("Second", 60):
        with progress.track_stage(name):
            now[0] += 100 * (name == "First")  # compilation
            for _ in range(n):
                now[0] += 2
                emit_event(ProgressEvent(1))
    text = stream.getvalue()
    assert ("\r" in text) == is_terminal
    if is_terminal:
        assert re.search("Second .* took 2 min 0 s", text)
    else:
        assert "Second: 75% done, about 50 s left\n" in text


@pytest.mark.parametrize("compiling_item", [0, 1, 5, 30])
def test_estimate_excludes_set_up_and_compilation(monkeypatch, capsys, compiling_item):
    now = [0.0]
    monkeypatch.setattr("geomjax.cli.progress.monotonic", lambda: now[0])
    progress = ProgressDisplay()
    progress.plan_stages({"Work": 50})
    with progress.track_stage("Work"):
        now[0] += 20
        for item in range(50):
            if item == compiling_item:
                # The second trace contains the first.
                for name, elapsed, duration in [
                    ("jaxpr_trace", 4, 4),
                    ("jaxpr_trace", 6, 10),
                    ("backend_compile", 90, 90),
                ]:
                    now[0] += elapsed
                    event = f"/jax/core/compile/{name}_duration"
                    jax.monitoring.record_event_duration_secs(event, duration)
            now[0] += 1
            emit_event(ProgressEvent(1))
    estimates = re.findall(r"(\d+)% done, about (.*) left", capsys.readouterr().err)
    assert len(estimates) >= 4
    assert all(text == f"{max(50 - int(percent) // 2, 1)} s" for percent, text in estimates)
