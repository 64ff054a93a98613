"""The interface through which a pipeline reports its progress."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol


class Progress(Protocol):
    """Work is measured in the items of `events.ProgressEvent`: one shape in one pass."""

    def plan_stages(self, stages: Mapping[str, float]) -> None:
        """Declare the next stages, each with its estimated work."""

    def track_stage(self, name: str) -> AbstractContextManager[object]:
        """Return a context in which a planned stage runs."""

    def skip_stage(self, name: str) -> None:
        """Report that a planned stage was restored from a checkpoint."""

    def print_message(self, text: str) -> None:
        """Show a line to the user."""
