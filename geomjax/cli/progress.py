"""Progress with an estimate of the remaining time: a bar on a terminal, or lines in a log."""

import sys
from bisect import bisect_left
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from time import monotonic

import jax
from tqdm import tqdm

from geomjax.events import ProgressEvent, subscribe

_LOG_INTERVAL = 10.0  # seconds between lines, if the output is not a terminal
_SAMPLE_INTERVAL = 0.2  # seconds between the samples from which the rate is estimated
_MIN_ESTIMATE_FRACTION = 0.02  # of the work, before which no remaining time is shown
_MIN_ESTIMATE_SECONDS = 2.0  # of computation; threads deliver their results in bursts
_MIN_COMPILE_SECONDS = 0.01  # a trace has thousands of shorter ones within it
_OVERRUN_FRACTION = 0.25  # of a stage's planned work, assumed to remain once it exceeds its plan


class ProgressDisplay:
    """Implements `Progress`.

    The remaining time is for all planned stages, at the recent rate without compilation.
    """

    def __init__(self, silent: bool = False):
        self._silent, self._compilation = silent, _CompilationTimer()
        self.plan_stages({})

    def plan_stages(self, stages: Mapping[str, float]) -> None:
        self._remaining_work, self._completed_work = dict(stages), 0.0
        self._samples = list[tuple[float, float]]()  # completed work and time, without the set-up

    def skip_stage(self, name: str) -> None:
        del self._remaining_work[name]
        self.print_message(f"{name}: resumed from an unfinished run")

    def print_message(self, text: str) -> None:
        if not self._silent:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def track_stage(self, name: str) -> Generator[None]:
        is_terminal, planned_work = sys.stderr.isatty(), self._remaining_work[name]
        layout = "{desc:<20} {bar:30} {unit}"
        bar = tqdm(
            desc=name, total=1, unit="", bar_format=layout, disable=self._silent or not is_terminal
        )
        start_time = last_log_time = monotonic()

        def handle_event(event: object) -> None:
            nonlocal last_log_time
            if not isinstance(event, ProgressEvent):
                return
            self._completed_work += event.item_count
            if not self._samples or monotonic() - self._samples[-1][1] > _SAMPLE_INTERVAL:
                self._samples.append((self._completed_work, monotonic()))
            self._remaining_work[name] -= event.item_count
            if self._remaining_work[name] < -1:  # an iteration needs more passes than planned
                self._remaining_work[name] = planned_work * _OVERRUN_FRACTION
            if is_terminal:
                bar.unit = self._format_status()
                bar.update(self._get_completed_fraction() - bar.n)
            elif monotonic() - last_log_time >= _LOG_INTERVAL:
                self.print_message(f"{name}: {self._format_status()}")
                last_log_time = monotonic()

        if not is_terminal:
            status = f": {self._format_status()}" if self._completed_work else "..."
            self.print_message(f"{name}{status}")
        with bar, subscribe(handle_event), self._compilation.record():
            try:
                yield
            finally:
                del self._remaining_work[name]
            bar.n, bar.unit = 1, f"took {_format_duration(monotonic() - start_time)}"

    def _get_completed_fraction(self) -> float:
        total_work = self._completed_work + sum(self._remaining_work.values())
        return min(self._completed_work / total_work, 1)

    def _format_status(self) -> str:
        fraction = self._get_completed_fraction()
        if fraction < _MIN_ESTIMATE_FRACTION or not (rate := self._estimate_rate()):
            return f"{fraction:.0%} done"
        seconds = sum(self._remaining_work.values()) / rate
        return f"{fraction:.0%} done, about {_format_duration(seconds)} left"

    def _estimate_rate(self) -> float | None:
        """Return the items per second of the second half of the completed work, if it is known."""
        index = bisect_left(self._samples, (self._completed_work / 2,)) - 1
        earlier_work, earlier_time = self._samples[max(index, 0)]
        seconds = monotonic() - earlier_time - self._compilation.measure_since(earlier_time)
        if seconds < _MIN_ESTIMATE_SECONDS:
            return None
        return (self._completed_work - earlier_work) / seconds


class _CompilationTimer:
    """The intervals in which any thread traces, lowers or compiles."""

    def __init__(self) -> None:
        self._intervals: list[tuple[float, float]] = []

    @contextmanager
    def record(self) -> Generator[None]:
        def add_interval(event: str, duration_secs: float, **_: str | int) -> None:
            if event.startswith("/jax/core/compile/") and duration_secs > _MIN_COMPILE_SECONDS:
                self._intervals.append(((now := monotonic()) - duration_secs, now))

        jax.monitoring.register_event_duration_secs_listener(add_interval)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(add_interval)

    def measure_since(self, time: float) -> float:
        """Return the length of their union after `time`. Traces nest, and threads overlap."""
        seconds = 0.0
        for start, end in sorted(self._intervals):
            if end > time:
                seconds, time = seconds + end - max(start, time), end
        return seconds


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(max(round(seconds), 1), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
